"""Reads a `dot_general` equation as a product, if it is shaped like a matvec."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jax_gemv._product.form import BYTES, KERNEL_TYPES, Form, Operands, letters, sum_dtype, without
from jax_gemv._product.precision import Precision, Unasked, canonical_precision, is_algorithm
from jax_gemv._product.xla.fallback import NoKernel

MOST_VECTORS = 64
"""Derived: with more, arithmetic bounds a product, and XLA's matmul is made for that."""
OUTPUTS_PER_VECTOR = 8
"""Derived: beside fewer outputs, the vectors are a matrix as much as the other side is."""
_EXACT_ALGORITHMS = {
    lax.DotAlgorithmPreset.BF16_BF16_F32: np.dtype(jnp.bfloat16),
    lax.DotAlgorithmPreset.F16_F16_F32: np.dtype(np.float16),
}


def is_small_side(vectors: int, outputs: int) -> bool:
    return vectors <= max(min(MOST_VECTORS, outputs // OUTPUTS_PER_VECTOR), 1)


def _shape(var: Any) -> tuple[int, ...]:
    return var.aval.shape


def _subscripts(eqn: JaxprEqn) -> tuple[tuple[str, str], str]:
    """The letters of the two operands' axes, and of the result's."""
    (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = eqn.params["dimension_numbers"]
    fresh = letters()
    lhs = "".join(next(fresh) for _ in _shape(eqn.invars[0]))
    partners = dict(zip((*rhs_summed, *rhs_batch), (*lhs_summed, *lhs_batch), strict=True))
    rhs_axes = range(len(_shape(eqn.invars[1])))
    rhs = "".join(lhs[partners[i]] if i in partners else next(fresh) for i in rhs_axes)
    return (lhs, rhs), "".join(lhs[i] for i in lhs_batch) + without(lhs, rhs) + without(rhs, lhs)


def _check_types(eqn: JaxprEqn) -> None:
    avals: list[Any] = [var.aval for var in (*eqn.invars, *eqn.outvars)]
    dtypes = [aval.dtype.name for aval in avals]
    drops_a_part = avals[2].dtype.kind != "c" and any(aval.dtype.kind == "c" for aval in avals)
    others = [name for name in dtypes if name not in KERNEL_TYPES]
    has_bytes = len(others) == 1 and others[0] in BYTES and dtypes[2] in KERNEL_TYPES
    if (others and not has_bytes) or drops_a_part:
        raise NoKernel(f"no kernel takes {dtypes[0]} and {dtypes[1]} to {dtypes[2]}")
    pending = [kind for aval in avals for kind in (aval.sharding.spec, aval.manual_axis_type)]
    if any(kind.unreduced or kind.reduced for kind in pending):
        raise NoKernel("a reduction across devices is pending")


def _precision(eqn: JaxprEqn) -> Precision:
    """An algorithm that keeps the operands' bits and sums in f32 is just what the kernels do."""
    asked, avals = eqn.params["precision"], [var.aval for var in eqn.invars]
    dtypes = {getattr(aval, "dtype", None) for aval in avals}
    if asked is None or dtypes == {_EXACT_ALGORITHMS.get(asked)}:
        return Unasked.AS_IN_XLA
    return canonical_precision(asked)


def _check_gain(eqn: JaxprEqn) -> None:
    """Only XLA can compute these, so an array is best left to it as it is."""
    if is_algorithm(_precision(eqn)):
        raise NoKernel(f"the precision is an algorithm, {eqn.params['precision']}")
    if any(jax.export.is_symbolic_dim(size) for var in eqn.invars for size in _shape(var)):
        raise NoKernel("the shapes are symbolic")


def vectors_dtype(eqn: JaxprEqn, matrix_side: int) -> np.dtype:
    """The type that the other operand needs, since it decides on complex or 64-bit sums."""
    avals: list[Any] = [var.aval for var in (*eqn.invars, *eqn.outvars)]
    total = sum_dtype(*(aval.dtype for aval in avals))
    own = avals[1 - matrix_side].dtype
    return own if total == np.float32 and own.name not in BYTES else total


def _matrix_side(depth: int, free: list[int], narrow_side: int | None) -> int:
    vectors, outputs = sorted(free)
    if depth <= 1:
        raise NoKernel("an outer product has no sum")
    if outputs <= 1:
        raise NoKernel("neither side is a matrix")
    if is_small_side(vectors, outputs):
        return int(free[1] > free[0])
    if narrow_side is None:
        raise NoKernel(f"neither side is small: {vectors} vectors for {outputs} outputs")
    return narrow_side


def form_of(
    eqn: JaxprEqn, matrix_side: int | None = None, narrow_side: int | None = None
) -> tuple[int, Form]:
    """Which operand of a `dot_general` equation is the matrix, and the form of the product.

    Raises `NoKernel` if it isn't shaped like a matvec. Two arguments name an operand that XLA would
    write out: `matrix_side` is the matrix in any case, and `narrow_side` where neither is small.
    """
    _check_types(eqn)
    if matrix_side is None:
        _check_gain(eqn)
    axes, out_axes = _subscripts(eqn)
    out: Any = eqn.outvars[0].aval
    sizes = dict(zip(out_axes, out.shape, strict=True))
    free = [math.prod(sizes[a] for a in without(axes[side], axes[1 - side])) for side in (0, 1)]
    summed = [i for i, axis in enumerate(axes[0]) if axis not in out_axes]
    depth = math.prod(_shape(eqn.invars[0])[i] for i in summed)
    matrix = _matrix_side(depth, free, narrow_side) if matrix_side is None else matrix_side
    return matrix, Form(
        axes=Operands(a=axes[matrix], x=axes[1 - matrix]),
        out_axes=out_axes,
        out_shape=out.shape,
        out_dtype=out.dtype,
        weak_type=out.weak_type,
        out_sharding=None if out.sharding.mesh.empty else out.sharding,
        precision=_precision(eqn),
    )
