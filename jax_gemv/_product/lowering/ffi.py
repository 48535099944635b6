"""One FFI call, with the plan as its attributes. `src/common/decode.cc` is the other end."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_gemv._planning.heuristic import Candidate
from jax_gemv._planning.kernels.cpu_sweeps import SYMMETRIC
from jax_gemv._product.form import (
    STACK,
    Form,
    Operands,
    align,
    counting,
    only,
    product_dtype,
    without,
)
from jax_gemv._product.lowering.layout import Layout
from jax_gemv._product.reinterpreted import array_of
from jax_gemv._product.xla.reference import clamp_index
from jax_gemv._runtime import settings
from jax_gemv._runtime.native import target


def _index(operands: Operands, form: Form, layout: Layout) -> jax.Array | None:
    """The matrix that each batch reads, unless that is simply the next one."""
    sizes, steps, batch = layout.sizes, layout.steps, layout.batch
    if operands.index is None and batch == "".join(steps) and batch in form.axes.a:
        return None
    terms = [counting(sizes[axis], axis, batch) * steps[axis] for axis in only(batch, form.axes.a)]
    if operands.index is not None:
        index = align(operands.index, form.axes.index, batch)
        # A lone index goes as it is: the kernels clamp it, which saves a launch on a GPU.
        terms.append(clamp_index(index, sizes[STACK]) * steps[STACK] if terms else index)
    total = sum(terms[1:], terms[0]) if terms else np.int32(0)
    return jnp.broadcast_to(total, [sizes[axis] for axis in batch]).ravel()


def _arranged(array: jax.Array, axes: str, layout: Layout, *groups: str) -> jax.Array:
    """With one dimension for each group of letters."""
    every = "".join(groups)
    array = jnp.broadcast_to(align(array, axes, every), [layout.sizes[axis] for axis in every])
    return array.reshape([math.prod(layout.sizes[axis] for axis in group) for group in groups])


def _native(operands: Operands, form: Form, layout: Layout) -> dict[str, jax.Array]:
    """The operands as the handler takes them."""
    batch, vectors = layout.batch, layout.vectors

    def arrange(name: str, *groups: str) -> jax.Array:
        return _arranged(getattr(operands, name), getattr(form.axes, name), layout, *groups)

    x = arrange("x", batch if only(batch, form.axes.x) else "", vectors, layout.depth)
    native = operands._replace(
        a=array_of(operands.a),
        x=x.astype(layout.problem.x_dtype),
        index=_index(operands, form, layout),
    )
    if form.axes.rows:
        native = native._replace(rows=arrange("rows", batch))
    if form.axes.alpha or form.axes.beta:
        scalars = [name for name in ("alpha", "beta") if name in operands.named()]
        native = native._replace(**{name: arrange(name, batch, vectors) for name in scalars})
    if operands.y is not None:
        native = native._replace(y=arrange("y", batch, vectors, layout.outputs))
    return native.named()


def _call(
    named: dict[str, jax.Array], length: int, layout: Layout, candidate: Candidate, **more: Any
) -> jax.Array:
    problem, sizes = layout.problem, layout.sizes
    overwrites_y = "y" in named and named["y"].dtype == problem.out_dtype
    aliases = {list(named).index("y"): 0} if overwrites_y else {}
    shape = (problem.batch, problem.vectors, length)
    results = [jax.ShapeDtypeStruct(shape, jnp.dtype(problem.out_dtype))]
    if candidate.launch.scratch_bytes:
        results.append(jax.ShapeDtypeStruct((candidate.launch.scratch_bytes,), np.uint8))
    # For an absent GPU, `explain` compiles the program on the CPU, which must know the call's name.
    is_stand_in = (recorder := settings.explanation.value) is not None and recorder.gpu is not None
    name = target("cpu_dot" if is_stand_in else candidate.kernel)
    out, *_ = jax.ffi.ffi_call(name, results, input_output_aliases=aliases)(
        *named.values(),
        kernel=candidate.kernel,
        launch={key: np.int64(value) for key, value in candidate.launch.params.items()},
        operands=" ".join(named),
        format=problem.format.name,
        sum_dtype=problem.sum_dtype,
        transposed=problem.transposed,
        row_stride=np.int64(problem.row_stride),
        matrix_stride=np.int64(problem.matrix_stride),
        stack=np.int64(1 + sum(step * (sizes[axis] - 1) for axis, step in layout.steps.items())),
        **more,
    )
    return out


def call_gram(
    operands: Operands,
    form: Form,
    layout: Layout,
    candidate: Candidate,
    diagonal: tuple[jax.Array, str] | None,
) -> jax.Array:
    """`aᵀ @ (diagonal * (a @ x))` with the axes of `x`, given `a @ x` and the diagonal's axes."""
    named, problem = _native(operands, form, layout), layout.problem
    if diagonal is not None:
        each = (layout.batch, layout.vectors) if diagonal[1] != layout.outputs else ()
        named["diagonal"] = _arranged(*diagonal, layout, *each, layout.outputs)
    outputs = np.int64(problem.outputs)
    out = _call(named, problem.depth, layout, candidate, structure="gram", outputs=outputs)
    axes = layout.batch + layout.vectors + layout.depth
    return align(out.reshape([layout.sizes[axis] for axis in axes]), axes, form.axes.x)


def call(operands: Operands, form: Form, layout: Layout, candidate: Candidate) -> jax.Array:
    problem, sizes, batch, vectors = layout.problem, layout.sizes, layout.batch, layout.vectors
    more: dict[str, Any] = {}
    if problem.cutoff:
        more["cuts_depth"] = problem.cutoff == "depth"
    if candidate.kernel == SYMMETRIC.name:
        more["structure"] = problem.structure
    out = _call(_native(operands, form, layout), problem.outputs, layout, candidate, **more)

    axes = batch + vectors + layout.outputs
    out = out.reshape([sizes[axis] for axis in axes])
    if summed := without(axes, form.out_axes):
        out = out.sum([axes.index(axis) for axis in summed], product_dtype(operands, form))
    return align(out, without(axes, summed), form.out_axes).astype(form.out_dtype)
