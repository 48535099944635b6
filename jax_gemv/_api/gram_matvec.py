"""`gram_matvec`, the product of the normal equations."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_gemv._api import arguments
from jax_gemv._api.arguments import (
    Matrix,
    Options,
    as_array,
    as_matrix,
    compiled_when_eager,
    shape_of,
)
from jax_gemv._api.matvec import broadcast, matvec, vecmat
from jax_gemv._planning.kernels.cpu_sweeps import GRAM
from jax_gemv._planning.selection import refused
from jax_gemv._product.form import KERNEL_TYPES, sum_dtype
from jax_gemv._product.gram import Factor, GramForm, gram
from jax_gemv._product.precision import is_algorithm
from jax_gemv._product.sharding.explicit import explicit_axes
from jax_gemv._weights.quantized_matrix import QuantizedMatrix


def gram_matvec(
    a: Matrix,
    x: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: jax.NamedSharding | jax.P | None = None,
    kernel: str | None = None,
) -> jax.Array:
    """`aᴴ @ (weights * (a @ x))`, for matrices `(..., M, K)` and vectors `(..., K)`.

    On a CPU it reads a dense matrix from memory once, where two products read it twice. `a @ x`
    stays in the type of the sums.

    Args:
        a: An array or a `QuantizedMatrix`.
        x: The vectors. Batch dimensions broadcast with those of `a` and `weights`.
        weights: One for each row, `(..., M)`, or a scalar.
        kernel: "cpu_gram" or "xla", to force it.
        precision: As for `matvec`, and so are the remaining arguments.

    Example:
        >>> a = jnp.array([[1.0, 2.0], [3.0, 4.0], [0.0, 1.0]])
        >>> jax_gemv.gram_matvec(a, jnp.array([1.0, -1.0]), weights=jnp.array([1.0, 0.0, 2.0]))
        Array([-1., -4.], dtype=float32)
    """
    options = arguments.options(precision, preferred_element_type, out_sharding, kernel)
    if kernel not in (None, GRAM.name, "xla"):
        raise refused(kernel, "computes a single product", [GRAM.name, "xla"])
    weights = None if weights is None else as_array(weights, "weights")
    return _gram(options, as_matrix(a, "a"), as_array(x, "x"), weights)


def _batch_shape(a: Any, x: Any, weights: Any) -> tuple[int, ...]:
    a_shape, x_shape, w_shape = shape_of(a), shape_of(x), shape_of(weights)
    if len(a_shape) < 2 or not x_shape or a_shape[-1] != x_shape[-1]:
        raise ValueError(
            f"a must have shape (..., M, K) and x (..., K), but they have {a_shape} and {x_shape}."
        )
    if w_shape and w_shape[-1] not in (1, a_shape[-2]):
        raise ValueError(
            f"weights has shape {w_shape}, but a has {a_shape[-2]} rows. Pass one for each row."
        )
    shapes = a_shape[:-2], x_shape[:-1], w_shape[:-1]
    return broadcast("The batch shapes of a, x and weights,", *shapes)


def _why_two(a: Any, x: jax.Array, weights: Any, options: Options) -> str | None:
    """What is known while tracing to rule the one kernel out."""
    if isinstance(a, QuantizedMatrix) or not jnp.issubdtype(jnp.result_type(a), jnp.inexact):
        return "needs a matrix of floats or complex numbers"
    if weights is not None and jnp.iscomplexobj(weights):
        return "needs real weights"
    meshes = [jax.typeof(array).sharding.mesh for array in jax.tree.leaves((a, x, weights))]
    if options.out_sharding is not None or any(map(explicit_axes, meshes)):
        return "can't run on a mesh"
    return "takes no algorithm as its precision" if is_algorithm(options.precision) else None


@compiled_when_eager
def _gram(options: Options, a: Any, x: Any, weights: Any) -> jax.Array:
    batch = _batch_shape(a, x, weights)
    promoted, _ = arguments.promote(a, *jax.tree.leaves((x, weights)))
    out_dtype = arguments.result_dtype(promoted, options.out_dtype)
    total = sum_dtype(promoted) if jnp.issubdtype(promoted, jnp.inexact) else out_dtype
    x = jnp.asarray(x).astype(total)
    if (why := _why_two(a, x, weights, options)) is not None:
        if options.kernel == GRAM.name:
            raise refused(GRAM.name, why, ["xla"])
        with jax.numpy_dtype_promotion("standard"):
            return _as_two(a, x, weights, options).astype(out_dtype)

    a = arguments.weights(a, "", promoted)[0]["a"]
    if weights is not None:
        weights = jnp.asarray(weights).astype(jnp.finfo(x.dtype).dtype)
        weights = jnp.broadcast_to(weights, (*weights.shape[:-1], a.shape[-2]))
    x = jnp.broadcast_to(x, (*batch, x.shape[-1]))
    factors = [] if weights is None else [weights]
    form = GramForm(options.precision, options.kernel, (Factor(),) * len(factors))
    return gram(a, x, factors, form).astype(out_dtype)


def _as_two(a: Any, x: jax.Array, weights: Any, options: Options) -> jax.Array:
    """As two ordinary products. `x` has the sums' type, which the caller didn't ask for."""
    if not isinstance(a, QuantizedMatrix) and jnp.result_type(a).name not in KERNEL_TYPES:
        a = jnp.asarray(a).astype(x.dtype)  # JAX promotes no 8-bit float.
    shared: dict[str, Any] = {"precision": options.precision, "kernel": options.kernel}
    rows = matvec(a, x, out_sharding=_rows_sharding(a, x), **shared)
    if weights is not None:
        rows = rows * lax.broadcast_to_rank(jnp.asarray(weights).astype(x.dtype), rows.ndim)
    return vecmat(rows, a, out_sharding=options.out_sharding, **shared).conj()


def _rows_sharding(a: Any, x: jax.Array) -> jax.P | None:
    """That of `a @ x` on an explicit mesh: each axis is split as the matrix's is, or as `x`'s."""
    sharding = jax.typeof(jax.tree.leaves(a)[0]).sharding
    if not explicit_axes(sharding.mesh):
        return None
    parts = list(sharding.spec.partitions)
    is_swapped = isinstance(a, QuantizedMatrix) and a.axis == -2
    of_a = [*parts[:-2], parts[-1 if is_swapped else -2]]
    of_x = [*jax.typeof(x).sharding.spec.partitions[:-1], None]
    rank, used = max(len(of_a), len(of_x)), set(jax.tree.leaves(parts))
    of_a, of_x = ([None] * (rank - len(each)) + each for each in (of_a, of_x))
    of_x = [None if used & set(jax.tree.leaves(part)) else part for part in of_x]
    return jax.P(*(mine or other for mine, other in zip(of_a, of_x, strict=True)))
