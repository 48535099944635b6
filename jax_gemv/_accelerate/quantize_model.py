"""`quantize_model`: chooses a format for each of a model's weights, and quantizes them."""

import collections
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike

from jax_gemv._accelerate.showing import dequantized, is_quantized
from jax_gemv._accelerate.weight_uses import Weight, find_weights
from jax_gemv._util.static import is_array, split
from jax_gemv._weights.checks import largest_size, quantized_format
from jax_gemv._weights.formats import BLOCK, FORMATS, Format
from jax_gemv._weights.quantize import quantize

_SMALL_LEAF = 4096
"""Fewer weights than this, or a side shorter than a block, save nothing worth their error."""
_LEAST_BITS_AT_THE_ENDS = 6
"""For embeddings and the output matrix, whose errors no other layer averages out."""
_WITH_SHORT_BLOCKS = {
    "q2_k": "uint3",
    "q3_k": "iq4_nl",
    "q4_k": "uint4",
    "q5_k": "q5_1",
    "q6_k": "int8",
    "iq4_xs": "iq4_nl",
}
"""The next format that needs only blocks of 32. Groups of 16 are made up for with more bits."""
_LARGE_SHARE = 0.02
"""Of a model's bytes. Derived: this much of an f32 model is over a tenth of its 4-bit result."""
_MOST_NAMES = 5


class _Left(NamedTuple):
    """A leaf that stays dense."""

    name: str
    leaf: Any
    why: str


def quantize_model(
    fn: Callable[..., Any],
    params: Any,
    *args: Any,
    format: DTypeLike | Callable[[Any, Any], DTypeLike | None],
    group_size: int | None = None,
) -> Any:
    """`params` with its weight matrices quantized, for `accelerate(fn, dequantize=True)`.

    It traces `fn(params, *args)`, and quantizes the leaves that it uses as weights or embeddings,
    along the axes that the products sum over. Each remembers its type, and an array that is in
    several places stays one. Biases, norms, masks and other tables, caches, routers, thin adapters,
    small leaves and those that another operation needs whole stay as they are. A warning names the
    large ones. docs/existing-models.md says how each is told.

    Args:
        fn: The model, as `accelerate` takes it. It isn't run.
        params: Any pytree.
        *args: Its other arguments: arrays or `jax.ShapeDtypeStruct`s, and static leaves.
        format: As for `quantize`. A leaf that it doesn't fit gets the nearest that does and is no
            coarser, and embeddings and the output matrix get at least 6 bits. Or a function of
            each weight's key path and array, which returns its exact format, or None to leave it.
            A tied weight gets the finest of the answers for its paths.
        group_size: As for `quantize`, in the formats that don't fix their own.

    Example:
        >>> def apply(params, x):
        ...     return jnp.tanh(x @ params["kernel"] + params["bias"])
        >>> params, x = {"kernel": jnp.ones((256, 64)), "bias": jnp.ones(64)}, jnp.ones(256)
        >>> small = jax_gemv.quantize_model(apply, params, x, format="int8")
        >>> small["kernel"]
        QuantizedMatrix(int8[256,64], group_size=None, axis=-2, 16.5 kB)
        >>> jax_gemv.accelerate(apply, dequantize=True)(small, x).shape
        (64,)
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, not {type(fn).__name__}.")
    is_chosen = callable(format) and not isinstance(format, type)
    if not is_chosen:
        _check_format(format, group_size)
    named, structure = jax.tree.flatten_with_path(params, is_leaf=is_quantized)
    paths: dict[int, list[Any]] = {}
    for path, leaf in named:
        paths.setdefault(id(leaf), []).append(path)
    # An array that is in several places is one input, which has the uses of them all.
    dense = list({id(leaf): leaf for _, leaf in named if is_array(leaf)}.values())
    static, arrays = split(([None if is_array(leaf) else leaf for _, leaf in named], args))

    def model(own: list[Any], arrays: list[Any]) -> list[Any]:
        others, args = dequantized(static.fill(arrays), None)
        traced = dict(zip(map(id, dense), own, strict=True))
        given = (traced.get(id(leaf), v) for (_, leaf), v in zip(named, others, strict=True))
        results = split(fn(jax.tree.unflatten(structure, given), *args))[1]
        # A leaf that is only passed through comes back from `accelerate` as the matrix it was.
        passed = set(map(id, own))
        return [result for result in results if id(result) not in passed]

    with jax.disable_jit(False):
        weights, left = find_weights(jax.make_jaxpr(model)(dense, arrays), len(dense))
    small = {}
    for position, weight in sorted(weights.items()):
        leaf, places = dense[position], paths[id(dense[position])]
        if not isinstance(leaf, jax.core.Tracer) and not math.isfinite(largest_size(leaf)):
            left[position] = "it holds NaN or infinity"
            continue
        if is_chosen:
            asked = [format(path, leaf) for path in places]  # type: ignore[operator, call-arg]
            choice = _finest(asked, group_size)
        elif (choice := _suited(quantized_format(format), group_size, weight)) is None:
            left[position] = f"it is {weight.outputs} × {weight.depth}, which no such format suits"
        if choice is not None:
            try:
                small[id(leaf)] = weight.quantized(leaf, *choice)._standing_for(_dtype(leaf))
            except ValueError as error:
                raise ValueError(f"{_name(places[0])}: {error}") from None
    _warn_of(
        [_Left(_name(paths[id(dense[i])][0]), dense[i], why) for i, why in sorted(left.items())],
        {id(leaf): leaf for _, leaf in named if is_array(leaf) or is_quantized(leaf)}.values(),
    )
    return jax.tree.unflatten(structure, [small.get(id(leaf), leaf) for _, leaf in named])


def _name(path: Any) -> str:
    return f"params{jax.tree_util.keystr(path)}"


def _dtype(leaf: Any) -> np.dtype:
    """As `fn` sees it, which for NumPy's float64 may be float32."""
    return jax.dtypes.canonicalize_dtype(leaf.dtype)


def _bytes(leaf: Any) -> int:
    return leaf.nbytes if is_quantized(leaf) else math.prod(leaf.shape) * leaf.dtype.itemsize


def _warn_of(left: list[_Left], leaves: Iterable[Any]) -> None:
    """Has a line for each reason that keeps a large share of all the leaves' bytes dense."""
    total, groups, lines = sum(map(_bytes, leaves)), collections.defaultdict(list), []
    for each in sorted(left, key=lambda each: -_bytes(each.leaf)):
        if math.prod(each.leaf.shape) >= _SMALL_LEAF:
            groups[each.why].append((each.name, _bytes(each.leaf) / total))
    for why, group in groups.items():
        if sum(share for _, share in group) >= _LARGE_SHARE:
            named, rest = group[:_MOST_NAMES], [share for _, share in group[_MOST_NAMES:]]
            named += [(f"{len(rest)} more", sum(rest))] if rest else []
            names = ", ".join(f"{name} ({share:.1%})" for name, share in named)
            lines.append(f"\n  {names}: {why}.")
    if lines:
        warnings.warn(
            "jax_gemv.quantize_model leaves these dense, each with its share of the bytes:"
            + "".join(lines),
            stacklevel=3,
        )


def _check_format(format: Any, group_size: Any) -> None:
    """Raises what `quantize` would, even if no leaf turns out to get this format."""
    is_size = isinstance(group_size, int | np.integer) and group_size > 0
    fitting = jax.ShapeDtypeStruct((1, 256 * (group_size if is_size else 1)), np.float32)
    jax.eval_shape(lambda w: quantize(w, format, group_size=group_size), fitting)


def _as_chosen(format: Format, group_size: int | None) -> tuple[str, int | None]:
    return format.name, group_size if format.span is None else None


def _finest(formats: list[Any], group_size: int | None) -> tuple[str, int | None] | None:
    """Of those that were chosen for the places of one array. None is finer than any."""
    kinds = [quantized_format(format) for format in formats if format is not None]
    if len(kinds) < len(formats):
        return None
    return _as_chosen(max(kinds, key=lambda kind: kind.bits), group_size)


def _suited(
    format: Format, group_size: int | None, weight: Weight
) -> tuple[str, int | None] | None:
    sides = weight.depth, weight.outputs
    if min(sides) < BLOCK or sides[0] * sides[1] < _SMALL_LEAF:
        return None
    if (weight.is_embedding or weight.is_output) and format.bits < _LEAST_BITS_AT_THE_ENDS:
        format = FORMATS["q6_k"]
    for name, size in _no_coarser(format, group_size):
        if weight.depth % (FORMATS[name].span or size or 1) == 0:
            return name, size
    return None


def _no_coarser(format: Format, group_size: int | None) -> Iterator[tuple[str, int | None]]:
    """The format and its group size, and then what may take their place, the nearest first."""
    if format.span is not None:
        yield format.name, None
        if format.name in _WITH_SHORT_BLOCKS:
            yield _as_chosen(FORMATS[_WITH_SHORT_BLOCKS[format.name]], BLOCK)
    elif group_size is None:
        yield format.name, None
    else:
        yield from ((format.name, size) for size in range(group_size, 0, -BLOCK))
    if format.bits <= _LEAST_BITS_AT_THE_ENDS:
        yield "int8", None  # It fits any length, and its two more bits make up for one scale a row.
