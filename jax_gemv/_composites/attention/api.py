"""`dot_product_attention`, and the checks of its arguments."""

import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_gemv._api.arguments import as_array, compiled_when_eager
from jax_gemv._api.matvec import as_int32
from jax_gemv._composites.attention.inputs import FAR, Inputs, Window
from jax_gemv._composites.attention.operation import attend
from jax_gemv._product.form import sum_dtype
from jax_gemv._product.precision import Precision, canonical_precision
from jax_gemv._weights.formats import FLOATS


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    index: ArrayLike | None = None,
    precision: lax.PrecisionLike = None,
) -> jax.Array:
    """`jax.nn.dot_product_attention`, which doesn't read the slots that are hidden.

    Unlike JAX's, a query with no visible slot gives zeros, and NaN in a hidden slot reaches no
    output. Sums are kept in f32. docs/decoding.md shows it in a decoder.

    Args:
        query: `(B, T, N, H)` or `(T, N, H)`. It may be wider than the keys, and the result has its
            shape and type.
        key: `(B, S, K, H)` or `(S, K, H)`. Each of the `K` serves `N / K` neighbouring heads.
        value: Like `key`.
        bias: Is added to the scores. It broadcasts to `(B, N, T, S)`.
        mask: True where a query sees a slot. It broadcasts likewise.
        scale: Multiplies the scores. By default `H ** -0.5`.
        is_causal: Hides slot `s` from query `t` if `s > t`.
        query_seq_lengths: `(B,)` of int32. The queries after so many see nothing.
        key_value_seq_lengths: `(B,)` of int32. The slots after so many are hidden.
        local_window_size: How many slots a query sees before its own and after it, or one number
            for both.
        index: An integer that picks a layer, from keys and values with one more axis in front.
            Nothing is copied. A negative one wraps once, then is clamped.
        precision: As for `matvec`.

    Example:
        >>> q, kv = jnp.ones((1, 2, 4)), jnp.arange(3.0)[:, None, None] * jnp.ones((3, 1, 4))
        >>> jax_gemv.dot_product_attention(0 * q, kv, kv, mask=jnp.arange(3) < 2)[0, 0]
        Array([0.5, 0.5, 0.5, 0.5], dtype=float32)
    """
    given = {"query": query, "key": key, "value": value, "bias": bias, "mask": mask}
    given |= {"token_counts": query_seq_lengths, "slot_counts": key_value_seq_lengths}
    for name in ("token_counts", "slot_counts"):
        if isinstance(given[name], list | tuple):
            given[name] = jnp.asarray(given[name])
    arrays = {
        n: as_array(v, _NAMES.get(n, n)) for n, v in given.items() if v is not None or n in _NEEDED
    }
    inputs = Inputs(**arrays, index=None if index is None else as_int32(index, "index"))
    static = _window(local_window_size, is_causal), canonical_precision(precision)
    return _attention(static, inputs, None if scale is None else as_array(scale, "scale"))


_NEEDED = ("query", "key", "value")
_NAMES = {"token_counts": "query_seq_lengths", "slot_counts": "key_value_seq_lengths"}


def _window(sizes: Any, is_causal: bool) -> Window:
    both = sizes if isinstance(sizes, tuple | list) else [FAR if sizes is None else sizes] * 2
    try:
        before, after = (max(-FAR, min(operator.index(size), FAR)) for size in both)
    except (TypeError, ValueError):
        raise TypeError(
            f"local_window_size must be an integer or a pair of them, not {sizes!r}."
        ) from None
    return Window(before, min(after, 0) if is_causal else after)


def _with_rank(array: jax.Array, name: str, rank: int = 4, stacked: bool = False) -> jax.Array:
    if array.ndim > rank + stacked or array.ndim < 4 * stacked:
        wanted = f"{rank} or {rank + 1} with an index" if stacked else rank
        raise ValueError(f"{name} ndim should be {wanted}, but it has shape {array.shape}.")
    return lax.expand_dims(array, range(stacked, rank + 2 * stacked - array.ndim))


def _require(array: jax.Array, name: str, shape: Sequence[Any], dtype: Any = None) -> None:
    if dtype is not None and array.dtype != dtype:
        raise ValueError(f"{name} dtype should be {np.dtype(dtype)}, but got {array.dtype}.")
    if array.shape != tuple(shape):
        raise ValueError(f"{name} shape should be {tuple(shape)}, but got {array.shape}.")


def _checked(inputs: Inputs) -> Inputs:
    """With all their axes."""
    is_stacked = inputs.index is not None
    query = _with_rank(inputs.query, "query")
    key, value = (_with_rank(getattr(inputs, n), n, 4, is_stacked) for n in ("key", "value"))
    (batch, slots, keys, size), (_, tokens, heads, _) = key.shape[-4:], query.shape
    if key.dtype.name not in FLOATS:
        raise ValueError(f"key dtype should be one of {', '.join(FLOATS)}, but got {key.dtype}.")
    _require(value, "value", key.shape, key.dtype)
    is_wider = query.dtype.name in FLOATS and query.dtype.itemsize > key.dtype.itemsize
    _require(query, "query", (batch, tokens, heads, size), None if is_wider else key.dtype)
    if keys == 0 or heads % keys:
        raise ValueError(
            f"The number of query heads must be a multiple of key/value heads, but got {heads} "
            f"vs {keys}."
        )
    if is_stacked and (inputs.index.ndim or key.shape[0] == 0):
        raise ValueError(
            f"index must be one integer, and the stack not empty, but their shapes are "
            f"{inputs.index.shape} and {key.shape}. For an index per sequence, use vmap."
        )

    others = {}
    for name, array in inputs.named().items():
        if name in _NAMES:
            _require(array, _NAMES[name], (batch,), np.int32)
        elif name in ("bias", "mask"):
            others[name] = array = _with_rank(array, name)
            sizes = zip(array.shape, (batch, heads, tokens, slots), strict=True)
            shape = [1 if own == 1 else whole for own, whole in sizes]
            _require(array, name, shape, bool if name == "mask" else None)
    return inputs._replace(key=key, query=query, value=value, **others)


@compiled_when_eager
def _attention(static: tuple[Window, Precision], inputs: Inputs, scale: Any) -> jax.Array:
    inputs = jax.tree.map(jnp.asarray, inputs)
    shape, dtype = inputs.query.shape, inputs.query.dtype
    if np.ndim(scale):
        raise ValueError(f"scale must be one number, but has shape {np.shape(scale)}.")
    inputs, total = _checked(inputs), sum_dtype(dtype)
    scale = lax.rsqrt(jnp.asarray(inputs.key.shape[-1], total)) if scale is None else scale
    inputs = inputs._replace(
        query=inputs.query.astype(total) * jnp.asarray(scale, total),
        bias=None if inputs.bias is None else inputs.bias.astype(total),
    )
    return attend(inputs, *static).astype(dtype).reshape(shape)
