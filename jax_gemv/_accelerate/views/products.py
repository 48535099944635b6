"""Computes a product with a view from the view's source.

The product's letters are given to the pieces of the view. The matrix stays as it lies, and it is
the vectors and the result that are rearranged.
"""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

from jax_gemv._accelerate.views.view import (
    Piece,
    View,
    clamped,
    factors,
    size_of,
    without_gradients,
)
from jax_gemv._api import arguments
from jax_gemv._product.form import (
    EPILOGUE,
    GAINS,
    SELECTION,
    STACK,
    WEIGHTS,
    Form,
    Operands,
    align,
    counting,
    letters,
    sum_dtype,
    without,
)
from jax_gemv._product.primitive import product


def is_transpose(view: View) -> bool:
    """Whether the view has exactly the axes of `source[picks]`, in any order."""
    own = [view.source_axis(axis) for axis in range(len(view.axes))]
    return None not in own and len(own) == len(view.source_shape) - len(view.picks)


def _runs(view: View, form: Form) -> list[list[Piece]]:
    """The pieces as they lie, joined where an axis of the source needn't be split for this."""
    letter = {
        piece: name for name, own in zip(form.axes.a, view.axes, strict=True) for piece in own
    }

    def role(piece: Piece) -> tuple[int, bool, bool]:
        return piece.axis, letter[piece] in form.axes.x, letter[piece] in form.out_axes

    pieces = [piece for piece in view.pieces if piece.size > 1]
    return [list(run) for _, run in itertools.groupby(pieces, role)]


def summed_pieces(view: View, form: Form) -> set[Piece]:
    pairs = zip(form.axes.a, view.axes, strict=True)
    return {piece for name, own in pairs if name not in form.out_axes for piece in own}


def _cut_letter(view: View, form: Form) -> str | None:
    """That of the part, if a product on the whole matrices has the results that are wanted."""
    named = list(zip(form.axes.a, view.axes, strict=True))
    cut = [(name, own) for name, own in named if any(p.axis == view.cut for p in own)]
    picks = [(name, own) for name, own in named if any(p.axis < 0 for p in own)]
    if len(cut) != 1 or any(len(own) != 1 for _, own in cut + picks):
        return None
    is_bare = not form.axes.group((*EPILOGUE, *SELECTION)) and not form.kernel and not form.symmetry
    is_kept = all(name in form.out_axes for name, _ in cut + picks)
    return cut[0][0] if is_bare and is_kept and cut[0][0] not in form.axes.x else None


def _uncut(view: View, form: Form) -> tuple[View, Form]:
    """The same product, on the whole of the matrices that the view has a part of."""
    assert view.cut is not None
    letter, size = _cut_letter(view, form), view.source_shape[view.cut]
    named = zip(form.axes.a, view.axes, strict=True)
    axes = tuple((Piece(view.cut, 1, size),) if name == letter else own for name, own in named)
    sizes = zip(form.out_axes, form.out_shape, strict=True)
    shape = tuple(size if name == letter else own for name, own in sizes)
    return view.replace(axes=axes, start=None, cut=None), form.replace(out_shape=shape)


def _read_part(form: Form, view: View, others: Operands) -> jax.Array:
    whole, whole_form = _uncut(view, form)
    out, letter = read(whole_form, whole, others), _cut_letter(view, form) or ""
    axis = form.out_axes.index(letter)
    start = clamped(view.start, out.shape[axis] - form.out_shape[axis])
    if start.size == 1:
        return lax.dynamic_slice_in_dim(out, start.reshape(()), form.out_shape[axis], axis)
    named = zip(view.axes, form.axes.a, strict=True)
    picks = sorted(((own[0].axis, -own[0].stride, own[0].size, name) for own, name in named if own))
    picks = [each for each in picks if each[0] < 0]
    axes = "".join(name for *_, name in picks)
    start = align(start.reshape([size for *_, size, _ in picks]), axes, form.out_axes)
    places = start + counting(form.out_shape[axis], letter, form.out_axes)
    return jnp.take_along_axis(out, places, axis, mode="clip")


def _with_nan_beyond(view: View, form: Form, others: Operands) -> tuple[Form, Operands]:
    """A vector turns to NaN where the last pick is out of bounds, as its matrix would."""
    if not view.fills:
        return form, others
    pick, size = view.picks[-1], view.source_shape[len(view.picks) - 1]
    is_inside = (clamped(pick, size - 1).astype(pick.dtype) == pick).reshape(others.index.shape)
    axes = without(form.axes.index, form.axes.x) + form.axes.x
    factor = jnp.where(is_inside, 1, np.nan).astype(others.x.dtype)
    x = align(others.x, form.axes.x, axes) * align(factor, form.axes.index, axes)
    return form.with_axes(x=axes), others._replace(x=x)


def can_read(view: View, form: Form, is_sharded: bool) -> bool:
    """Whether `read` can compute the product that `form` describes for the real array."""
    has_scalars = bool(form.axes.group((*EPILOGUE, *GAINS)))
    if (view.picks and form.axes.index is not None) or (view.is_scaled and has_scalars):
        return False
    if view.cut is not None:
        return _cut_letter(view, form) is not None and can_read(*_uncut(view, form), is_sharded)
    if not is_transpose(view) or view.fills:
        is_bare = not has_scalars and not form.axes.group(SELECTION)
        if is_sharded or not is_bare or form.kernel:
            return False
    runs, summed = _runs(view, form), summed_pieces(view, form)
    named = zip(form.axes.a, view.axes, strict=True)
    free = {piece for name, own in named if name not in form.axes.x for piece in own}
    if not view.is_quantized:
        own = {run[0] for run in runs if run[0].axis >= 0}
        return is_transpose(view) or bool(own & summed and own & free)
    # Its groups can't be split or joined, and of its last two axes a kernel sums over one.
    axes = [run[0].axis for run in runs if run[0].axis >= 0]
    core = [run[0] for run in runs if run[0].axis >= len(view.source_shape) - 2]
    roles = sorted((piece in summed, piece in free) for piece in core)
    return len(set(axes)) == len(axes) and roles == [(False, True), (True, False)]


def with_kept_promise(form: Form, view: View) -> Form:
    """Without `assume_a`, unless what was promised of the view holds for its source too."""
    if form.symmetry is None:
        return form
    # i times an antisymmetric matrix is Hermitian.
    is_turned = form.symmetry.kind == "hermitian" and not all(map(_is_real, view.scalars))
    is_kept = is_transpose(view) and not view.is_quantized and not is_turned
    return form if is_kept else form.replace(symmetry=None)


def _is_real(atom: Any) -> bool:
    return not np.imag(atom.val).any() if isinstance(atom, Literal) else atom.aval.dtype.kind != "c"


def read(form: Form, view: View, others: Operands) -> jax.Array:
    """The product of `form`, with `view` as its matrix. `others` has the remaining operands."""
    if view.cut is not None:
        return _read_part(form, view, others)
    view = without_gradients(view)
    view = view.conjugate() if form.conjugated else view
    is_complex = not view.is_quantized and jnp.iscomplexobj(view.source)
    form = form.replace(conjugated=view.conjugated and is_complex)
    total = sum_dtype(view.dtype, others.x.dtype)
    if total != np.float32:
        others = others._replace(x=others.x.astype(total))  # The sum's type must stay.
    if view.scalars:
        gains = dict(zip(GAINS, factors(view), strict=False))
        divisors = (name for name, how in zip(gains, view.scalings, strict=True) if how.divides)
        form = form.with_axes(**dict.fromkeys(gains, "")).replace(divisors=tuple(divisors))
        others = others._replace(**gains)
    out = (_read_transpose if is_transpose(view) else _read_pieces)(form, view, others)
    return -out if view.negated else out


def flat_stack(stack: Any, shape: tuple[int, ...], picks: tuple[Any, ...]) -> tuple[Any, jax.Array]:
    """`stack` with the axes that `picks` index made one, and the index along that."""
    index = clamped(picks[0], shape[0] - 1)
    for pick, size in zip(picks[1:], shape[1:], strict=False):
        index = index.reshape(()) * size + clamped(pick, size - 1)
    count, size = len(picks), math.prod(shape[: len(picks)])
    return jax.tree.map(lambda leaf: leaf.reshape(size, *leaf.shape[count:]), stack), index


def _product(form: Form, view: View, source: Any, axes: str, others: Operands) -> jax.Array:
    form, others = _with_nan_beyond(view, form, others)
    leaves, named, format = arguments.weights(source, axes)
    return product(others._replace(**leaves), form.with_axes(**named).replace(format=format))


def _read_transpose(form: Form, view: View, others: Operands) -> jax.Array:
    order = np.argsort([own[0].axis for own in view.axes])
    source, axes = view.source, "".join(form.axes.a[axis] for axis in order)
    if view.picks:
        source, index = flat_stack(source, view.source_shape, view.picks)
        axes, form = STACK + axes, form.with_axes(index="")
        others = others._replace(index=index.reshape(()))
    return _product(form, view, source, axes, others)


def _read_pieces(form: Form, view: View, others: Operands) -> jax.Array:
    fresh = letters(form.axes.a + form.axes.x + form.out_axes)
    runs = _runs(view, form)
    name = {piece: next(fresh) for run in runs for piece in run}
    sizes = dict(zip(form.axes.x + form.out_axes, others.x.shape + form.out_shape, strict=True))
    sizes |= {letter: piece.size for piece, letter in name.items()}
    parts = {
        letter: "".join(name[piece] for piece in own if piece in name)
        for letter, own in zip(form.axes.a, view.axes, strict=True)
    }
    # A run goes by the letter of its first piece.
    members = {name[run[0]]: "".join(name[piece] for piece in run) for run in runs}
    run_sizes = sizes | {name[run[0]]: size_of(run) for run in runs}

    def spelled(axes: str, spelling: dict[str, str]) -> str:
        return "".join(spelling.get(letter, letter) for letter in axes)

    def in_runs(axes: str) -> str:
        """The axes that the matrix lacks, and then its runs among `axes`, as they lie."""
        pieces = spelled(axes, parts)
        return without(axes, form.axes.a) + "".join(run for run in members if run in pieces)

    def shape(axes: str, known: dict[str, int]) -> tuple[int, ...]:
        return tuple(known[letter] for letter in axes)

    x_axes, x_pieces = in_runs(form.axes.x), spelled(form.axes.x, parts)
    x = align(others.x.reshape(shape(x_pieces, sizes)), x_pieces, spelled(x_axes, members))
    others = others._replace(x=x.reshape(shape(x_axes, run_sizes)))

    source, stack, index_axes = view.source, "", None
    axes = "".join(name[run[0]] for run in runs if run[0].axis >= 0)
    if view.picks:
        source, index = flat_stack(source, view.source_shape, view.picks)
        stack, index_axes = STACK, without("".join(members), axes)
        others = others._replace(index=index.reshape(shape(index_axes, run_sizes)))
    front = (*source.shape[: len(stack)], *shape(axes, run_sizes))
    if view.is_quantized:
        source = jax.tree.map(lambda leaf: leaf.reshape(*front[:-2], *leaf.shape[-2:]), source)
    else:
        source = source.reshape(front)

    out_axes = in_runs(form.out_axes)
    by_runs = form.with_axes(x=x_axes, index=index_axes).replace(
        out_axes=out_axes, out_shape=shape(out_axes, run_sizes), out_sharding=None
    )
    out = _product(by_runs, view, source, stack + axes, others)
    out_pieces = spelled(out_axes, members)
    out = align(out.reshape(shape(out_pieces, sizes)), out_pieces, spelled(form.out_axes, parts))
    return jnp.reshape(out, form.out_shape)


def read_leaves(form: Form, view: View, others: Operands) -> jax.Array:
    """As `read`, for a quantized `form`, whose leaves are picked from those that `view` lists."""
    stacks, index = flat_stack(without_gradients(view).source, view.source_shape, view.picks)
    named = dict(zip(form.axes.group(WEIGHTS), stacks, strict=True))
    form = form.with_axes(index="", **dict.fromkeys(named, STACK + form.axes.a))
    return product(others._replace(index=index.reshape(()), **named), form)
