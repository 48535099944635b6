"""One FFI call, with the plan as its attributes. `src/common/decode.cc` is the other end."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_gemv._planning.heuristic import Candidate
from jax_gemv._planning.kernels.cpu_sweeps import SYMMETRIC
from jax_gemv._planning.problem import Problem
from jax_gemv._product.form import (
    STACK,
    Form,
    Operands,
    align,
    only,
    product_dtype,
    without,
)
from jax_gemv._product.lowering.layout import Layout, Stack
from jax_gemv._product.reinterpreted import array_of
from jax_gemv._runtime import settings
from jax_gemv._runtime.native import target

MOST_CONSTANT_PLACES = 4096
"""Derived: with more matrices, a launch that counts them costs nothing beside their products."""


class Extras(NamedTuple):
    """What a call has that its `Problem` doesn't say, since no plan depends on it."""

    has_index: bool = False
    has_places: bool = False
    has_alpha: bool = False
    y_dtype: str = ""
    shares_x: bool = False
    """Whether all matrices take the same vectors."""


def _index(operands: Operands, form: Form, layout: Layout) -> dict[str, Any]:
    """Which matrix each batch reads, unless that is simply the next one.

    A given index goes as it is, beside constants, since on a GPU any arithmetic costs a launch.
    """
    sizes, steps, batch, own = layout.sizes, layout.steps, layout.batch, form.axes.index or ""
    if operands.index is None and batch == "".join(steps) and batch in form.axes.a:
        return {}
    if operands.index is not None and batch == own and list(steps) == [STACK]:
        return {"index": operands.index}
    xp: Any = np if layout.problem.batch <= MOST_CONSTANT_PLACES else jnp
    shape = [sizes[axis] for axis in batch]
    grid = dict(zip(batch, xp.indices(shape, np.int32), strict=True))
    offsets = positions = xp.zeros(shape, np.int32)
    for axis in only(batch, form.axes.a):
        offsets = offsets + grid[axis] * steps[axis]
    if operands.index is None:
        return {"index": offsets}
    for axis in own:
        positions = positions * sizes[axis] + grid[axis]
    return {"index": operands.index, "places": xp.stack([positions, offsets], -1)}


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
        index=None,
    )
    if form.axes.rows and operands.rows.size > 1:
        native = native._replace(rows=arrange("rows", batch))
    if form.axes.alpha or form.axes.beta:
        scalars = [name for name in ("alpha", "beta") if name in operands.named()]
        native = native._replace(**{name: arrange(name, batch, vectors) for name in scalars})
    if operands.y is not None:
        native = native._replace(y=arrange("y", batch, vectors, layout.outputs))
    return native.named() | _index(operands, form, layout)


def launch(
    named: dict[str, jax.Array], problem: Problem, candidate: Candidate, stack: Stack, **more: Any
) -> jax.Array:
    """The call itself, on operands as the handler takes them."""
    overwrites_y = "y" in named and named["y"].dtype == problem.out_dtype
    aliases = {list(named).index("y"): 0} if overwrites_y else {}
    length = problem.depth if problem.structure == "gram" else problem.outputs
    shape = (problem.batch, problem.vectors, length)
    results = [jax.ShapeDtypeStruct(shape, jnp.dtype(problem.out_dtype))]
    if candidate.launch.scratch_bytes:
        results.append(jax.ShapeDtypeStruct((candidate.launch.scratch_bytes,), np.uint8))
    if "places" in named:
        more |= {"entries": np.int64(stack.entries), "entry_step": np.int64(stack.step)}
    if problem.may_round_x:
        more["rounds_x"] = True
    if problem.cutoff:
        more["cuts_depth"] = problem.cutoff == "depth"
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
        stack=np.int64(stack.matrices),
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
    out = launch(named, problem, candidate, layout.stack, structure="gram", outputs=outputs)
    axes = layout.batch + layout.vectors + layout.depth
    return align(out.reshape([layout.sizes[axis] for axis in axes]), axes, form.axes.x)


def extras(operands: Operands, form: Form, layout: Layout) -> Extras:
    found = jax.eval_shape(lambda: _native(operands, form, layout))
    return Extras(
        has_index="index" in found,
        has_places="places" in found,
        has_alpha="alpha" in found,
        y_dtype=found["y"].dtype.name if "y" in found else "",
        shares_x=found["x"].shape[0] < layout.problem.batch,
    )


def call(operands: Operands, form: Form, layout: Layout, candidate: Candidate) -> jax.Array:
    problem, sizes, batch, vectors = layout.problem, layout.sizes, layout.batch, layout.vectors
    more = {"structure": problem.structure} if candidate.kernel == SYMMETRIC.name else {}
    out = launch(_native(operands, form, layout), problem, candidate, layout.stack, **more)

    axes = batch + vectors + layout.outputs
    out = out.reshape([sizes[axis] for axis in axes])
    if summed := without(axes, form.out_axes):
        out = out.sum([axes.index(axis) for axis in summed], product_dtype(operands, form))
    return align(out, without(axes, summed), form.out_axes).astype(form.out_dtype)
