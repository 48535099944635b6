"""Checks and conversions of arguments that every public product shares."""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jax_gemv._planning.kernels import check_name
from jax_gemv._product.form import BYTES, KERNEL_TYPES, WEIGHTS, Form, Operands
from jax_gemv._product.precision import Precision, canonical_precision
from jax_gemv._product.primitive import product
from jax_gemv._product.sharding.explicit import canonical_sharding
from jax_gemv._product.xla.fallback import is_pending, with_pending_reduction
from jax_gemv._weights.quantized_matrix import QuantizedMatrix

Matrix = jax.typing.ArrayLike | QuantizedMatrix
F = TypeVar("F", bound=Callable[..., jax.Array])


class Options(NamedTuple):
    precision: Precision
    out_dtype: np.dtype | None
    out_sharding: Any
    kernel: str | None


def options(precision: Any, out_dtype: Any, out_sharding: Any, kernel: str | None) -> Options:
    check_name(kernel)
    if out_dtype is not None:
        try:
            out_dtype = jax.dtypes.canonicalize_dtype(out_dtype)
        except TypeError:
            raise TypeError(
                f"preferred_element_type must be a dtype, such as jnp.float32, not {out_dtype!r}."
            ) from None
    if not isinstance(out_sharding, jax.NamedSharding | jax.P | None):
        raise TypeError(
            f"out_sharding must be a PartitionSpec or a NamedSharding, not {out_sharding!r}."
        )
    return Options(canonical_precision(precision), out_dtype, out_sharding, kernel)


def compiled_when_eager(fn: F) -> F:
    """`jit` with a static first argument, but only for concrete arrays.

    Tracers go straight to the primitive: an inner `jit` would hide where the matrix comes from.
    """
    compiled = jax.jit(fn, static_argnums=0)

    @functools.wraps(fn)
    def call(static: Any, *arrays: Any) -> jax.Array:
        is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(arrays))
        return (fn if is_traced else compiled)(static, *arrays)

    return call  # type: ignore[return-value]


def as_array(value: Any, name: str) -> Any:
    if isinstance(value, jax.Array | np.ndarray | np.generic | int | float | complex):
        return value
    if isinstance(value, QuantizedMatrix):
        raise TypeError(
            f"{name} must be an array, not {value}. Only the matrix can be quantized, as in "
            "matvec(a, x) and vecmat(x, a). Swap the arguments, or call .dequantize()."
        )
    if type(value).__module__.startswith("scipy.sparse"):
        raise TypeError(
            f"{name} is a SciPy matrix. Convert it once, outside of any loop: "
            f"jax.experimental.sparse.BCSR.from_scipy_sparse({name})."
        )
    if type(value).__module__.startswith("jax.experimental.sparse"):
        raise TypeError(
            f"{name} must be an array, not {value}. Only the matrix of matvec(a, x) and "
            "vecmat(x, a) can be sparse, as a BCSR or a BCOO. Use those, or call .todense()."
        )
    if hasattr(value, "__jax_array__"):
        return value.__jax_array__()
    raise TypeError(
        f"{name} must be an array, not {type(value).__name__}. Convert it with jnp.asarray."
    )


def is_sparse(value: Any) -> bool:
    """JAX's sparse module is slow to import, and a program with such a matrix has done so."""
    sparse = sys.modules.get("jax.experimental.sparse")
    return sparse is not None and isinstance(value, sparse.BCSR | sparse.BCOO)


def as_matrix(value: Any, name: str) -> Any:
    return value if isinstance(value, QuantizedMatrix) else as_array(value, name)


def shape_of(value: Any) -> tuple[int, ...]:
    return getattr(value, "shape", ())


def promote(a: Any, *vectors: Any) -> tuple[np.dtype, bool]:
    """The type that `jnp` gives these operands, and whether it is weak.

    A quantized matrix counts as a Python float, so that the result has its vector's type.
    """
    if isinstance(a, QuantizedMatrix):
        floats = [v for v in vectors if jnp.issubdtype(jnp.result_type(v), jnp.inexact)]
        return jnp.result_type(*floats or [np.float32]), False
    return jax.dtypes.result_type(a, *vectors, return_weak_type_flag=True)


def result_dtype(promoted: np.dtype, preferred: np.dtype | None) -> np.dtype:
    if preferred is None:
        return promoted
    for kind, name in ((jnp.complexfloating, "complex"), (jnp.inexact, "floating-point")):
        if jnp.issubdtype(promoted, kind) and not jnp.issubdtype(preferred, kind):
            raise TypeError(
                f"preferred_element_type {preferred} can't hold a {promoted} product. "
                f"Pass a {name} type."
            )
    return preferred


def weights(a: Any, axes: str, promoted: np.dtype | None = None) -> tuple[dict, dict, str | None]:
    """The matrix's operands, their axes as stored, and its quantized format.

    A matrix of floats or bytes is never widened here: the kernels read it as it is.
    """
    if isinstance(a, QuantizedMatrix):
        stored = axes if a.axis == -1 else axes[:-2] + axes[-1] + axes[-2]
        named = zip(WEIGHTS, a._leaves(), strict=True)
        leaves = {name: leaf for name, leaf in named if leaf is not None}
        return leaves, dict.fromkeys(leaves, stored), a.format
    a = jnp.asarray(a)
    if promoted is not None:
        is_byte = a.dtype.name in BYTES and promoted.name in KERNEL_TYPES
        if a.weak_type or not (is_byte or jnp.issubdtype(a.dtype, jnp.inexact)):
            a = a.astype(promoted)
    return {"a": a}, {"a": axes}, None


def run(operands: Operands, form: Form, options: Options) -> jax.Array:
    arrays = operands.present()
    sharding = canonical_sharding(options.out_sharding, len(form.out_axes), *arrays)
    form = form.replace(precision=options.precision, out_sharding=sharding, kernel=options.kernel)
    if is_pending(sharding) or any(is_pending(jax.typeof(array).sharding) for array in arrays):
        return with_pending_reduction(operands, form)
    return product(operands, form)
