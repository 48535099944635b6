"""A view: an array of a traced program, described as a way to read another one, its source.

A view is only a second description. The program still makes the real array for whatever needs it.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gemv._product.form import sum_dtype
from jax_gemv._weights.quantized_matrix import QuantizedMatrix


class Piece(NamedTuple):
    """An axis of the source, or a part that a reshape has split from it.

    An axis of 12 that is reshaped to (3, 4) has pieces of `size` 3 and 4, with `stride` 4 and 1.
    A negative `axis` is one of the last pick's, where that is an array.
    """

    axis: int
    stride: int
    size: int


Axes = tuple[tuple[Piece, ...], ...]


class Scaling(NamedTuple):
    """How one of a view's scalars applies."""

    divides: bool
    conjugated: bool = False


_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class View:
    """`source[picks]`, rearranged as `axes` says, cast to `dtype`, conjugated, and scaled.

    Its leaves are a jaxpr's variables while the program is followed, and arrays when it is read.
    """

    source: Any
    """An array or a `QuantizedMatrix`."""
    source_shape: tuple[int, ...] = field(metadata=_STATIC)
    axes: Axes = field(metadata=_STATIC)
    """The pieces that make up each axis of the view, the slowest first."""
    dtype: np.dtype = field(metadata=_STATIC)
    is_argument: bool = field(metadata=_STATIC, default=False)
    """Whether the source is in memory anyway, so that to read it late costs nothing."""
    picks: tuple[Any, ...] = ()
    """Indices of the source's leading axes, which are clamped."""
    fills: bool = field(metadata=_STATIC, default=False)
    """Whether the last pick gives NaN instead, where it is out of bounds."""
    start: Any = None
    """For each of the last pick's matrices, where its part along the axis `cut` begins."""
    cut: int | None = field(metadata=_STATIC, default=None)
    """The source's axis of which the view has only a part. Its piece then has that part's size."""
    scalars: tuple[Any, ...] = ()
    scalings: tuple[Scaling, ...] = field(metadata=_STATIC, default=())
    conjugated: bool = field(metadata=_STATIC, default=False)
    """Of the source alone, which may be real."""
    negated: bool = field(metadata=_STATIC, default=False)
    frozen: int | None = field(metadata=_STATIC, default=None)
    """After `stop_gradient`, how many of the scalars it covers besides the source."""
    label: int | None = field(metadata=_STATIC, default=None)
    """Which of a model's leaves the source is, while `quantize_model` looks for their uses."""

    @staticmethod
    def of(source: Any, aval: Any, **fields: Any) -> "View":
        """The whole of `source`, which has the shape and dtype of `aval`."""
        return View(source, aval.shape, whole_axes(aval.shape), aval.dtype, **fields)

    def replace(self, **changes: Any) -> "View":
        return replace(self, **changes)

    @property
    def is_quantized(self) -> bool:
        return isinstance(self.source, QuantizedMatrix)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(size_of(pieces) for pieces in self.axes)

    @property
    def pieces(self) -> list[Piece]:
        """In the order in which they lie in memory."""
        return sorted((p for axis in self.axes for p in axis), key=lambda p: (p.axis, -p.stride))

    @property
    def is_scaled(self) -> bool:
        return self.negated or bool(self.scalars)

    @property
    def has_whole_matrices(self) -> bool:
        """Whether its picks give nothing but the source's own matrices, and all of each."""
        return not self.fills and self.cut is None

    @property
    def is_bare_pick(self) -> bool:
        """Whether it is `source[picks]` for scalar picks of an array, up to `stop_gradient`."""
        count = len(self.picks)
        if not count or self.is_quantized or self.is_scaled or self.conjugated:
            return False
        if not self.has_whole_matrices:
            return False
        is_in_order = self.axes == whole_axes(self.source_shape[count:], first=count)
        return is_in_order and self.dtype == self.source.aval.dtype

    def source_axis(self, axis: int) -> int | None:
        """The axis of the source that this one of the view is, if it is the whole of one."""
        if len(self.axes[axis]) != 1:
            return None
        (piece,) = self.axes[axis]
        is_whole = piece.axis >= 0 and piece.size == self.source_shape[piece.axis]
        return piece.axis if is_whole else None

    def conjugate(self) -> "View":
        scalings = tuple(how._replace(conjugated=not how.conjugated) for how in self.scalings)
        return self.replace(conjugated=not self.conjugated, scalings=scalings)

    def transposed(self, permutation: Iterable[int]) -> "View":
        return self.replace(axes=tuple(self.axes[axis] for axis in permutation))

    def reshaped(self, shape: Sequence[int]) -> "View | None":
        """None where the new axes cut across the pieces, as (4, 6) does across (6, 4)."""
        left = _joined(piece for axis in self.axes for piece in axis if piece.size > 1)
        axes = []
        for size in shape:
            taken = []
            while size > 1:
                piece = left.pop(0)
                if piece.size > size and piece.size % size == 0:
                    rest = piece.size // size
                    left.insert(0, piece._replace(size=rest))
                    piece = Piece(piece.axis, piece.stride * rest, size)
                if size % piece.size:
                    return None
                taken.append(piece)
                size //= piece.size
            axes.append(tuple(taken))
        return self.replace(axes=tuple(axes))

    def picked(self, axis: int, index: Any, index_shape: tuple[int, ...] = ()) -> "View | None":
        """`index` along `axis`, which goes; the index's own axes come first.

        None unless that picks whole matrices from the front of the source.
        """
        is_next = self.source_axis(axis) == len(self.picks)
        if not is_next or len(self.source_shape) - len(self.picks) < 3:
            return None
        if any(piece.axis < 0 for piece in self.pieces) or not self.has_whole_matrices:
            return None
        own = whole_axes(index_shape, first=-len(index_shape))
        own = tuple(pieces if size_of(pieces) > 1 else () for pieces in own)
        axes = own + self.axes[:axis] + self.axes[axis + 1 :]
        return self.replace(axes=axes, picks=(*self.picks, index))

    def stacked(self) -> "View":
        """Undoes the last pick, which is a scalar: its axis comes back, in front."""
        axis = len(self.picks) - 1
        piece = Piece(axis, 1, self.source_shape[axis])
        return self.replace(axes=((piece,), *self.axes), picks=self.picks[:-1])


def whole_axes(shape: Sequence[int], first: int = 0) -> Axes:
    return tuple((Piece(axis, 1, size),) for axis, size in enumerate(shape, first))


def size_of(pieces: Iterable[Piece]) -> int:
    return math.prod(piece.size for piece in pieces)


def _joined(pieces: Iterable[Piece]) -> list[Piece]:
    """With those that follow each other in one axis of the source made one again."""
    joined: list[Piece] = []
    for piece in pieces:
        if joined and joined[-1][:2] == (piece.axis, piece.stride * piece.size):
            piece = piece._replace(size=piece.size * joined.pop().size)
        joined.append(piece)
    return joined


class Views(NamedTuple):
    """The views of a call's operands, with numbers for leaves, so that they can key a cache.

    The numbers count through the call's extra operands, and then through its own.
    """

    structure: Any
    slots: tuple[int, ...]
    extras: int

    @staticmethod
    def detach(views: Sequence[View | None], operands: Sequence[Any]) -> tuple["Views", list[Any]]:
        """Also returns the extra operands: the leaves that aren't among `operands`."""
        leaves, structure = jax.tree.flatten(tuple(views))
        own = {id(operand) for operand in operands}
        extras = list({id(leaf): leaf for leaf in leaves if id(leaf) not in own}.values())
        slots = {id(value): slot for slot, value in enumerate([*extras, *operands])}
        # An array that is passed twice must be its own source in both places.
        places = [
            len(extras) + i
            if view is not None and i < len(operands) and leaf is operands[i]
            else slots[id(leaf)]
            for i, view in enumerate(views)
            for leaf in jax.tree.leaves(view)
        ]
        return Views(structure, tuple(places), len(extras)), extras

    def attach(self, values: Sequence[Any]) -> list[View | None]:
        """The views on `values`: the extra operands, and then the call's own."""
        return list(jax.tree.unflatten(self.structure, [values[slot] for slot in self.slots]))


def clamped(index: jax.Array, last: int) -> jax.Array:
    """Between 0 and `last` as int32, from any integer type."""
    return jnp.clip(index, 0, min(last, jnp.iinfo(index.dtype).max)).astype(np.int32)


def without_gradients(view: View) -> View:
    """With its `stop_gradient` applied to the leaves."""
    if view.frozen is None:
        return view
    scalars = (*lax.stop_gradient(view.scalars[: view.frozen]), *view.scalars[view.frozen :])
    return view.replace(source=lax.stop_gradient(view.source), scalars=scalars, frozen=None)


def factors(view: View) -> list[jax.Array]:
    """Its scalars, each conjugated if it applies so, and in 32 bits at least."""
    wide = [jnp.reshape(scalar, ()).astype(sum_dtype(scalar.dtype)) for scalar in view.scalars]
    return [s.conj() if how.conjugated else s for s, how in zip(wide, view.scalings, strict=True)]


def scaled(array: jax.Array, view: View) -> jax.Array:
    """A part of the source as that of the view. It is narrowed last, to keep the scalars' range."""
    if view.scalars:
        array = array.astype(sum_dtype(array.dtype, view.dtype))
    for factor, how in zip(factors(view), view.scalings, strict=True):
        factor = factor.astype(array.dtype)
        array = array / factor if how.divides else array * factor
    array = array.astype(view.dtype)
    return -array if view.negated else array
