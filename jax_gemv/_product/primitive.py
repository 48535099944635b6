"""The JAX primitive behind every product, and its rules but for the derivatives."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jax_gemv._product.form import EPILOGUE, GAINS, STACK, WEIGHTS, Form, Operands, letters
from jax_gemv._product.lowering.lower import lower
from jax_gemv._product.sharding.explicit import result_sharding
from jax_gemv._util import jax_internals

product_p = Primitive("jax_gemv")


def varying_alike(arrays: list[Any]) -> list[Any]:
    """Under `shard_map`, JAX wants the operands of one operation to vary over the same axes."""
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    if every := frozenset().union(*varying):
        missing = [tuple(every - axes) for axes in varying]
        arrays = [lax.pcast(a, axes, to="varying") for a, axes in zip(arrays, missing, strict=True)]
    return arrays


def product(operands: Operands, form: Form) -> jax.Array:
    """Binds the primitive. Operands that are None are dropped from the form too."""
    absent = {name: None for name in form.axes.named() if getattr(operands, name) is None}
    arrays = varying_alike(operands.present())
    return product_p.bind(*arrays, form=form.with_axes(**absent) if absent else form)


@product_p.def_abstract_eval
def _abstract_eval(*avals: Any, form: Form) -> Any:
    operands = form.axes.fill(avals)
    return operands.x.update(
        shape=form.out_shape,
        dtype=form.out_dtype,
        weak_type=form.weak_type,
        sharding=result_sharding(operands, form),
    )


def evaluate_compiled(primitive: Primitive) -> None:
    """Has a primitive run through `jit` on concrete arrays."""
    compiled = jax.jit(lambda own, *arrays: primitive.bind(*arrays, **dict(own)), static_argnums=0)

    @primitive.def_impl
    def evaluate(*arrays: jax.Array, **params: Any) -> jax.Array:
        # On a NaN, `jit` would run its function again without compiling it, and come back here.
        with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
            out = compiled(tuple(params.items()), *arrays)
        for kind, setting, test in (
            ("nan", jax.debug_nans, jnp.isnan),
            ("inf", jax.debug_infs, jnp.isinf),
        ):
            if setting.value and jax.device_get(test(out).any()):
                message = f"invalid value ({kind}) encountered in jax_gemv's product"
                raise FloatingPointError(message)
        return out


def _look_up(*arrays: jax.Array, form: Form) -> object:
    """What `checkify` needs to see of `a[index]`, and of dividing it."""
    operands = form.axes.fill(arrays)
    seen = [1 / divisor for divisor in operands.group(form.divisors).values()]
    if operands.index is not None:
        seen.append(jnp.zeros(operands.a.shape[form.axes.a.index(STACK)], bool)[operands.index])
    return seen


def _batch(axis: Any, arrays: Sequence[Any], dims: Sequence[int | None], *, form: Form) -> Any:
    """Gives the new axis a letter, wherever it lies in each operand."""
    if all(dim is None for dim in dims):
        return product_p.bind(*arrays, form=form), None
    operands, axes = form.axes.fill(arrays).named(), form.axes.named()
    at = {name: dim for name, dim in zip(operands, dims, strict=True) if dim is not None}

    to_front: list[str] = []
    if form.format and at.keys() & WEIGHTS:
        to_front += form.axes.group(WEIGHTS)
    elif form.kernel and at.get("a") == len(axes["a"]):
        to_front.append("a")  # A forced kernel needs the layout that was written.
    per_vector = {"alpha", "beta", "rows", *GAINS}
    if "x" not in at and (at.keys() & per_vector or at.keys() <= set(EPILOGUE)):
        to_front.append("x")
    for name in to_front:
        operands[name] = batching.bdim_at_front(
            operands[name], at.get(name), axis.size, axis.explicit_mesh_axis
        )
        at[name] = 0

    letter = next(letters("".join(axes.values()) + form.out_axes))
    axes = {name: axes[name][:dim] + letter + axes[name][dim:] for name, dim in at.items()}
    sharding = form.out_sharding
    if sharding is not None:
        parts = (axis.explicit_mesh_axis, *sharding.spec.partitions)
        sharding = sharding.update(spec=sharding.spec.update(partitions=parts))
    form = form.with_axes(**axes).replace(
        out_axes=letter + form.out_axes,
        out_shape=(axis.size, *form.out_shape),
        out_sharding=sharding,
    )
    return product(Operands(**operands), form), 0


evaluate_compiled(product_p)
batching.fancy_primitive_batchers[product_p] = _batch
jax_internals.checkify_as_dot(product_p, _look_up)
# A cached lowering is emitted as a function, and could not see where its operands come from.
mlir.register_lowering(product_p, lower, cacheable=False)
