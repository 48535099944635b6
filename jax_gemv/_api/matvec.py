"""`matvec` and `vecmat`."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_gemv._api import arguments, sparse
from jax_gemv._api.arguments import (
    Matrix,
    Options,
    as_array,
    as_matrix,
    compiled_when_eager,
    shape_of,
)
from jax_gemv._product.form import STACK, Form, Operands, Symmetry, letters
from jax_gemv._product.xla.reference import clamp_index
from jax_gemv._weights.quantized_matrix import QuantizedMatrix

_INT32 = np.iinfo(np.int32)
_STRUCTURES = {name: name for name in ("general", "symmetric", "hermitian")}
_STRUCTURES |= {name[:3]: name for name in _STRUCTURES}


def matvec(
    a: Matrix,
    x: ArrayLike,
    *,
    index: ArrayLike | tuple[ArrayLike, ...] | None = None,
    rows: ArrayLike | None = None,
    assume_a: str = "general",
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: jax.NamedSharding | jax.P | None = None,
    kernel: str | None = None,
) -> jax.Array:
    """The product of matrices `(..., M, K)` and vectors `(..., K)`, as `jnp.matvec`.

    Sums are kept in f32 (f64 for f64) and rounded once. A matrix narrower than `x` is read as it
    is, and `x` is not rounded to its type. docs/numerics.md has the error bounds.

    Args:
        a: An array, a `QuantizedMatrix`, or a sparse `BCSR` or `BCOO`.
        x: The vectors. Batch dimensions broadcast with those of `a`.
        index: Computes `matvec(a[index], x)` without copying the matrix. An integer array, or a
            tuple of them for several leading axes. A negative index wraps once, then is clamped.
        rows: An integer, traced or not. Only so many rows of `a` are read, and the rest count as
            0, even if they hold NaN. It broadcasts with the batch dimensions, and is clamped.
        assume_a: "symmetric" or "hermitian" promises that `a` is, so that a kernel may read either
            triangle. Both must be valid.
        precision: None keeps f32 accuracy at any batch size. "default" and "high" allow one TF32
            pass on a GPU, and 16 bits of `x` on a quantized matrix. "highest" allows no TF32.
        preferred_element_type: The result's type, instead of the promoted one.
        out_sharding: The result's sharding over explicit mesh axes, as for `jnp.matmul`.
        kernel: Forces a kernel by name. One that can't serve raises an error that lists those
            that can.

    Example:
        >>> a = jnp.array([[1, 2], [3, 4]], jnp.bfloat16)
        >>> jax_gemv.matvec(a, jnp.array([1.0, 0.5], jnp.float32))
        Array([2., 5.], dtype=float32)
    """
    options = precision, preferred_element_type, out_sharding, kernel
    return _checked("mk", a, x, _selection(index, rows), _structure(assume_a), options)


def vecmat(
    x: ArrayLike,
    a: Matrix,
    *,
    index: ArrayLike | tuple[ArrayLike, ...] | None = None,
    rows: ArrayLike | None = None,
    assume_a: str = "general",
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: jax.NamedSharding | jax.P | None = None,
    kernel: str | None = None,
) -> jax.Array:
    """The product of vectors `(..., K)` and matrices `(..., K, N)`, as `jnp.vecmat`.

    A complex `x` is conjugated. The arguments are those of `matvec`; with `rows`, the elements of
    `x` beyond it are ignored too.

    Example:
        >>> jax_gemv.vecmat(jnp.array([1.0, 0.5]), jnp.array([[1.0, 2.0], [3.0, 4.0]]))
        Array([2.5, 4. ], dtype=float32)
    """
    options = precision, preferred_element_type, out_sharding, kernel
    return _checked("km", a, x, _selection(index, rows), _structure(assume_a), options)


def _checked(core: str, a: Any, x: Any, selection: Any, structure: str, options: Any) -> jax.Array:
    if not arguments.is_sparse(a):
        static = core, structure, arguments.options(*options)
        return _product(static, as_matrix(a, "a"), as_array(x, "x"), *selection)
    if selection[0] or selection[1] is not None:
        raise ValueError(
            f"index and rows need a dense or quantized matrix, not {a}. Slice it first."
        )
    _check_shapes(core, structure, a, x := as_array(x, "x"))
    broadcast("The batch shapes of a and x,", a.shape[:-2], shape_of(x)[:-1])
    return sparse.product((core == "km", structure, sparse.options(*options)), a, x)


def _check_shapes(core: str, structure: str, a: Any, x: Any) -> None:
    wanted = "(..., M, K) and x (..., K)" if core == "mk" else "(..., K, N) and x (..., K)"
    a_shape, x_shape = shape_of(a), shape_of(x)
    if len(a_shape) < 2 or not x_shape or a_shape[core.index("k") - 2] != x_shape[-1]:
        raise ValueError(f"a must have shape {wanted}, but they have {a_shape} and {x_shape}.")
    if structure != "general" and a_shape[-1] != a_shape[-2]:
        raise ValueError(
            f"assume_a={structure!r} needs a square matrix, but a has shape {a_shape}. "
            "Pass assume_a='general'."
        )


def _structure(assume_a: Any) -> str:
    if not isinstance(assume_a, str) or assume_a not in _STRUCTURES:
        raise ValueError(
            f"assume_a must be 'general', 'symmetric' or 'hermitian', not {assume_a!r}."
        )
    return _STRUCTURES[assume_a]


def _selection(index: Any, rows: Any) -> tuple[tuple[Any, ...], Any]:
    parts = () if index is None else index if isinstance(index, tuple) else (index,)
    indices = tuple(as_int32(part, "index") for part in parts)
    return indices, None if rows is None else as_int32(rows, "rows")


def as_int32(value: Any, name: str) -> Any:
    """Wider values saturate, since wrapping them would pick the wrong end."""
    index = jnp.asarray(value) if jax.export.is_symbolic_dim(value) else as_array(value, name)
    dtype = index.dtype if hasattr(index, "dtype") else np.dtype(type(index))
    if not jnp.issubdtype(dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers, not {dtype}. Convert it with astype(int).")
    if isinstance(index, int):
        return np.int32(min(max(index, _INT32.min), _INT32.max))
    if jnp.iinfo(dtype).max > _INT32.max:
        index = index.clip(max(jnp.iinfo(dtype).min, _INT32.min), _INT32.max)
    return index.astype(np.int32)


def broadcast(what: str, *shapes: tuple[int, ...]) -> tuple[int, ...]:
    try:
        return jnp.broadcast_shapes(*shapes)
    except (ValueError, TypeError):
        shown = " and ".join(map(str, shapes))
        raise ValueError(f"{what} {shown} don't broadcast. Make each size equal, or 1.") from None


def _flatten_stack(a: Any, indices: tuple[Any, ...]) -> tuple[Any, jax.Array]:
    """`a` with its indexed axes merged into one, and the index along that."""
    count, shape = len(indices), shape_of(a)
    if count > len(shape) - 2:
        raise ValueError(
            f"index picks along {count} leading axes, but a has shape {shape}, with only "
            f"{len(shape) - 2} before its matrices. Pass a stack, such as (E, M, K)."
        )
    if 0 in shape[:count]:
        raise ValueError(f"index can't pick from an empty stack: a has shape {shape}.")
    if count == 1:
        return a, jnp.asarray(indices[0])
    batch = broadcast("The indices' shapes", *map(shape_of, indices))
    flat = jnp.zeros(batch, np.int32)
    for index, size in zip(indices, shape, strict=False):
        flat = flat * size + jnp.broadcast_to(clamp_index(jnp.asarray(index), size), batch)
    size = math.prod(shape[:count])
    return jax.tree.map(lambda leaf: leaf.reshape(size, *leaf.shape[count:]), a), flat


def _name_batch(value: Any, start: int, axes: str, sizes: dict[str, int]) -> tuple[Any, str]:
    """Matches dimensions from `start` on with `axes`, dropping those that only broadcast."""
    own = dict(zip(axes, shape_of(value)[start:], strict=False))
    dropped = [start + i for i, axis in enumerate(axes) if own[axis] != sizes[axis]]
    if dropped:
        value = jax.tree.map(lambda leaf: jnp.squeeze(leaf, dropped), value)
    return value, "".join(axis for axis in axes if own[axis] == sizes[axis])


@compiled_when_eager
def _product(
    static: tuple[str, Any, Options], a: Any, x: Any, indices: tuple[Any, ...], rows: Any
) -> jax.Array:
    core, structure, options = static
    _check_shapes(core, structure, a, x)
    a_shape, x_shape = shape_of(a), shape_of(x)
    promoted, is_weak = arguments.promote(a, x)
    x = jnp.asarray(x).astype(promoted)
    if core == "km" and jnp.iscomplexobj(x):
        x = x.conj()

    a, index = _flatten_stack(a, indices) if indices else (a, None)
    stack = STACK if indices else ""
    a_batch = shape_of(a)[len(stack) : -2]
    matrices = shape_of(index) + a_batch
    batch = broadcast("The batch shapes of a and x,", matrices, x_shape[:-1])
    if rows is not None:
        batch = broadcast("The batch shape and that of rows,", batch, shape_of(rows))
        each = broadcast("The shapes of x and rows,", x_shape[:-1], shape_of(rows))
        x = jnp.broadcast_to(x, (*each, x_shape[-1]))
    sizes = dict(zip(letters(core), batch, strict=False))
    names = "".join(sizes)

    def last(count: int) -> str:
        return names[len(names) - count :]

    a, a_axes = _name_batch(a, len(stack), last(len(a_batch)), sizes)
    x, x_axes = _name_batch(x, 0, last(x.ndim - 1), sizes)
    index_axes = rows_axes = None
    if rows is not None:
        rows, rows_axes = _name_batch(jnp.asarray(rows), 0, last(len(shape_of(rows))), sizes)
    if index is not None:
        index, index_axes = _name_batch(index, 0, last(len(matrices))[: index.ndim], sizes)
    leaves, axes, format = arguments.weights(a, stack + a_axes + core, promoted)
    form = Form(
        axes=Operands(**axes, x=x_axes + "k", index=index_axes, rows=rows_axes),
        out_axes=names + "m",
        out_shape=(*batch, a_shape[core.index("m") - 2]),
        out_dtype=arguments.result_dtype(promoted, options.out_dtype),
        weak_type=is_weak and options.out_dtype is None,
        format=format,
        cutoff="" if rows is None else core[0],
    )
    if structure != "general" and format is None and rows is None:
        form = form.replace(symmetry=Symmetry(structure, core))
    return arguments.run(Operands(**leaves, x=x, index=index, rows=rows), form, options)


def matmul(lhs: Any, rhs: Any) -> jax.Array:
    """`lhs @ rhs` with `jnp.matmul`'s shapes, where one of them is a `QuantizedMatrix`."""
    is_left = isinstance(lhs, QuantizedMatrix)
    q, x = (lhs, as_array(rhs, "x")) if is_left else (rhs.T, as_array(lhs, "x"))
    left, right = shape_of(lhs if is_left else x), shape_of(x if is_left else rhs)
    if not left or not right or left[-1] != right[-min(len(right), 2)]:
        raise ValueError(f"@ needs shapes (..., M, K) and (..., K, N), not {left} and {right}.")
    if len(shape_of(x)) < 2:
        return matvec(q, x)
    each_vector = jax.tree.map(lambda leaf: leaf[..., None, :, :], q) if q.ndim > 2 else q
    return matvec(each_vector, x.mT).mT if is_left else matvec(each_vector, x)
