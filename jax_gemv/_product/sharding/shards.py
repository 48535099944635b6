"""One device's part of a product whose letters are split, on an explicit or an automatic mesh.

The matrix stays where it is. Along most letters the other operands and the result are split as it
is. A letter is *loose* if they can't be: its shards are uneven, or the product reads only the start
of it. The others are then whole along it, and each device cuts out or fills in its own stretch.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gemv._product.form import (
    SELECTION,
    STACK,
    WEIGHTS,
    Form,
    Operands,
    align,
    counting,
    only,
    without,
)
from jax_gemv._product.xla.reference import clamp_index, finish, unfinished
from jax_gemv._weights.formats import BLOCK, FORMATS

Run = Callable[[Operands, Form], jax.Array]


def stored_sizes(operands: Operands, form: Form) -> dict[str, int]:
    """Each letter's size, counting the weights that `a` holds but the product doesn't read."""
    shape = list(operands.a.shape)
    if form.format:
        shape[-1] = FORMATS[form.format].weights_in(shape[-1])
    return form.sizes(operands) | dict(zip(form.axes.a, shape, strict=True))


def runs_of_codes(operands: Operands, form: Form) -> int:
    """Into how many parts, at the most, a quantized row splits without cutting through a group."""
    assert form.format is not None
    format, groups = FORMATS[form.format], operands.scales.shape[-1]
    stored = format.weights_in(operands.a.shape[-1])
    return stored // (format.span or (BLOCK if groups == 1 else stored // groups))


def cuts_groups(operands: Operands, form: Form, counts: Mapping[str, int]) -> bool:
    if form.format is None or form.axes.a[-1] not in counts:
        return False
    return runs_of_codes(operands, form) % counts[form.axes.a[-1]] != 0


class Shards:
    """A product cut into `counts[letter]` parts along each of some letters.

    Args:
        operands: The whole ones, or their types.
        whole_result: Makes every split letter of the result loose.
    """

    def __init__(
        self, operands: Operands, form: Form, counts: Mapping[str, int], whole_result: bool = False
    ) -> None:
        self._form, self._counts = form, counts
        self._shapes = {name: operand.shape for name, operand in operands.named().items()}
        self._sizes, stored = form.sizes(operands), stored_sizes(operands, form)
        self._lengths = {
            axis: (stored[axis] + count - 1) // count for axis, count in counts.items()
        }
        self._loose = "".join(
            axis
            for axis, count in counts.items()
            if self._lengths[axis] * count != self._sizes[axis]
            or (whole_result and axis in form.out_axes)
        )
        self._tight = without("".join(counts), self._loose)
        self.summed = without("".join(counts), only(self._tight, form.out_axes))
        """The letters along which the devices' results are added up."""

    def split_axes(self, name: str | None = None) -> list[str | None]:
        """For each axis of an operand, or else of the result, its letter if it is split."""
        axes = self._form.out_axes if name is None else getattr(self._form.axes, name)
        if name not in WEIGHTS:
            return [axis if axis in self._tight else None for axis in axes]
        # One scale for a whole row, or one permutation for all rows, serves every shard.
        pairs = zip(axes, self._shapes[name], strict=True)
        return [axis if axis in self._counts and size != 1 else None for axis, size in pairs]

    def product(
        self,
        run: Run,
        local: Operands,
        position: Callable[[str], jax.Array],
        add_up: Callable[[jax.Array], jax.Array],
    ) -> jax.Array:
        """This device's part of the result. The parts of a split sum are added before rounding.

        Args:
            position: Which of a letter's parts this device has.
            add_up: Sums over the devices that differ only along the `summed` letters.
        """
        form = self._with_lengths(self._form, self._tight)
        if form.symmetry and only(form.symmetry.axes, "".join(self._counts)):
            form = form.replace(symmetry=None)

        def start(axis: str) -> jax.Array:
            return position(axis).astype(np.int32) * np.int32(self._lengths[axis])

        local, form = self._within_cutoff(local, form, start)
        if not self.summed:
            return run(local, form)
        bare, plain = unfinished(local, form)
        for axis in without(self._loose, STACK):
            bare, plain = self._cut_out(bare, plain, axis, start(axis))
        if STACK in self._counts:
            total = self._from_own_matrices(run, bare, plain, start(STACK))
        else:
            total = run(bare, plain)
        for axis in only(self._loose, form.out_axes):
            total = self._filled_in(total, axis, start(axis))
        return finish(add_up(total), local, form)

    def _with_lengths(self, form: Form, axes: str) -> Form:
        sizes = zip(form.out_axes, form.out_shape, strict=True)
        shape = tuple(self._lengths[axis] if axis in axes else size for axis, size in sizes)
        return form.replace(out_shape=shape)

    def _within_cutoff(
        self, local: Operands, form: Form, start: Callable[[str], jax.Array]
    ) -> tuple[Operands, Form]:
        """With `rows` counted from this shard's start. Unread weights count as beyond it."""
        kept = form.out_axes + (form.axes.index or "") + STACK
        unread = without(only(form.axes.a[-2:], self._loose), kept)
        if unread and local.rows is None:
            local = local._replace(rows=np.int32(self._sizes[unread[-1]]))
            form = form.with_axes(rows="").replace(cutoff=unread[-1])
        if form.cutoff not in self._counts:
            return local, form
        rows = jnp.clip(local.rows, 0, self._sizes[form.cutoff]) - start(form.cutoff)
        return local._replace(rows=jnp.clip(rows, 0, self._lengths[form.cutoff])), form

    def _cut_out(
        self, local: Operands, form: Form, axis: str, start: jax.Array
    ) -> tuple[Operands, Form]:
        """The product along this device's stretch of a loose letter."""
        length, changed = self._lengths[axis], {}
        for name, array in local.group(("x", *SELECTION)).items():
            if axis in (axes := getattr(form.axes, name)):
                widths = [(0, 0)] * array.ndim
                widths[axes.index(axis)] = 0, length * self._counts[axis] - self._sizes[axis]
                padded = jnp.pad(array, widths)
                changed[name] = lax.dynamic_slice_in_dim(padded, start, length, axes.index(axis))
        is_codes_padding = form.format is not None and axis == form.axes.a[-1]
        if axis not in form.out_axes + form.cutoff and not is_codes_padding:
            # XLA pads an uneven shard with anything, and a zero in `x` wouldn't hide a NaN.
            is_read = counting(length, axis, form.axes.a) < self._sizes[axis] - start
            for name, leaf in local.group(WEIGHTS).items():
                changed[name] = jnp.where(is_read, leaf, jnp.zeros((), leaf.dtype))
        return local._replace(**changed), self._with_lengths(form, axis)

    def _filled_in(self, part: jax.Array, axis: str, start: jax.Array) -> jax.Array:
        """Whole along a loose letter, with zeros for the other devices' stretches."""
        at, shape = self._form.out_axes.index(axis), list(part.shape)
        shape[at] *= self._counts[axis]
        whole = lax.dynamic_update_slice_in_dim(jnp.zeros(shape, part.dtype), part, start, at)
        return lax.slice_in_dim(whole, 0, self._sizes[axis], axis=at)

    def _from_own_matrices(
        self, run: Run, local: Operands, form: Form, start: jax.Array
    ) -> jax.Array:
        """The product where `index` picks one of this device's matrices, and 0 elsewhere."""
        index = clamp_index(local.index, self._sizes[STACK]) - start
        own: Any = jnp.clip(index, 0, self._lengths[STACK] - 1)
        sizes, summed = form.sizes(local), without(form.axes.index, form.out_axes)
        axes = summed + form.out_axes
        apart = form.replace(out_axes=axes, out_shape=tuple(sizes[axis] for axis in axes))
        each = run(local._replace(index=own), apart)
        is_own = align(own == index, form.axes.index, axes)
        return jnp.where(is_own, each, jnp.zeros((), each.dtype)).sum(range(len(summed)))
