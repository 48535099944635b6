"""A product on XLA, for a large matrix that XLA's dot can't read as it lies.

The dot would first write the whole matrix out: dequantized, widened, picked or masked. Here a loop
hands it one piece at a time, so that only a piece is ever written.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_gemv._planning.kernels import base
from jax_gemv._product.form import STACK, WEIGHTS, Form, Operands, product_dtype, without
from jax_gemv._product.sharding.shards import Run, runs_of_codes
from jax_gemv._product.xla.halves import half_type
from jax_gemv._product.xla.reference import finish, unfinished
from jax_gemv._runtime.devices import Cpu, Device, is_cpu
from jax_gemv._util.jax_internals import UPDATES_16_BITS_IN_PLACE
from jax_gemv._weights.formats import FORMATS

GEMM_TILE = 128
"""Derived: a piece is a multiple of this long where it can be, so that it fills a GEMM's tiles."""


def _dense_axes(form: Form) -> str:
    """Those of the matrix that the dot is given."""
    masked = form.axes.rows if form.cutoff not in form.out_axes else None
    return "".join(dict.fromkeys((masked or "") + (form.axes.index or "") + form.axes.a))


def _dot_dtype(operands: Operands, form: Form, device: Device | None) -> Any:
    """The type in which the dot reads the matrix. A CPU widens narrow floats, but for AMX."""
    if (half := half_type(operands, form, device)) is not None:
        return half
    dtype = operands.a.dtype
    has_amx = isinstance(device, Cpu) and device.xla_has_amx and dtype == jnp.bfloat16
    is_read = dtype == operands.x.dtype and (has_amx or not is_cpu(device))
    return dtype if is_read else product_dtype(operands, form)


def _written_bytes(operands: Operands, form: Form, device: Device | None) -> int:
    sizes, dtype = form.sizes(operands), _dot_dtype(operands, form, device)
    is_as_it_lies = (
        operands.a.dtype == dtype
        and form.covers(operands)
        and not (form.format or form.conjugated or STACK in form.axes.a)
        and form.cutoff in form.out_axes
    )
    weights = math.prod(sizes[axis] for axis in without(_dense_axes(form), STACK))
    return 0 if is_as_it_lies else weights * dtype.itemsize


def needs_pieces(operands: Operands, form: Form, device: Device | None) -> bool:
    """Never if the matrix has a symbolic size, which a loop can't be planned for."""
    written = _written_bytes(operands, form, device)
    is_known = not jax.export.is_symbolic_dim(written)
    return is_known and written > base.PIECE_BYTES and 0 not in form.sizes(operands).values()


def _packed_length(operands: Operands, form: Form, axis: str) -> int:
    """The weights that a quantized matrix stores along `axis`, if that is its packed one, or 0."""
    if form.format is None or axis != form.axes.a[-1]:
        return 0
    return FORMATS[form.format].weights_in(operands.a.shape[-1])


def _unit(operands: Operands, form: Form, axis: str) -> int:
    """Pieces start at multiples of this: codes stay with their scales."""
    stored = _packed_length(operands, form, axis)
    if not stored:
        return 1
    if operands.permutation is not None:
        return stored
    return stored // runs_of_codes(operands, form)


def _axis_to_cut(operands: Operands, form: Form) -> str | None:
    """Cutting a batch is free. Each other piece rereads `x`, or reads and writes the result."""
    sizes = form.sizes(operands)

    def merit(axis: str) -> tuple[bool, int]:
        is_kept = axis in form.out_axes
        return is_kept and axis in form.axes.x, sizes[axis] * (2 if is_kept else 1)

    axes = without(_dense_axes(form), STACK)
    long_enough = [axis for axis in axes if sizes[axis] > _unit(operands, form, axis)]
    return max(long_enough, key=merit, default=None)


def _slice(array: jax.Array, start: Any, length: int, dimension: int) -> jax.Array:
    if array.dtype == jnp.bfloat16 and not UPDATES_16_BITS_IN_PLACE:
        # Tied to the loop's counter, the whole array can't be widened before the loop.
        array, start = lax.optimization_barrier((array, start))
    return lax.dynamic_slice_in_dim(array, start, length, dimension)


def _piece(
    operands: Operands, form: Form, axis: str, start: Any, length: int
) -> tuple[Operands, Form]:
    """The product on `length` entries of `axis`."""
    stored, unit = _packed_length(operands, form, axis), _unit(operands, form, axis)

    def cut(name: str, array: jax.Array) -> jax.Array:
        dimension = getattr(form.axes, name).find(axis)
        if dimension < 0 or array.shape[dimension] == 1:
            return array
        if not (stored and name in WEIGHTS):
            return _slice(array, start, length, dimension)
        per_unit = array.shape[-1] * unit // stored
        first, count = start // unit * per_unit, -(-length // unit) * per_unit
        return _slice(array, first, count, dimension)

    piece = operands.fill(cut(name, array) for name, array in operands.named().items())
    if axis == form.cutoff:
        piece = piece._replace(rows=jnp.maximum(piece.rows, 0) - jnp.int32(start))
    sizes = form.sizes(operands) | {axis: length}
    return piece, form.replace(out_shape=tuple(sizes[each] for each in form.out_axes))


def _sums(run: Run, operands: Operands, form: Form, device: Device | None) -> jax.Array:
    """A bare product. Pieces that are still too large are cut along another axis."""
    written, axis = _written_bytes(operands, form, device), _axis_to_cut(operands, form)
    if written <= base.PIECE_BYTES or axis is None:
        return run(operands, form)
    size, unit = form.sizes(operands)[axis], _unit(operands, form, axis)
    fitting, tile = size * base.PIECE_BYTES // written, math.lcm(unit, GEMM_TILE)
    step = fitting // tile * tile or fitting // unit * unit or unit
    whole_pieces, dimension = (size - 1) // step, form.out_axes.find(axis)

    def piece(start: Any, length: int) -> jax.Array:
        return _sums(run, *_piece(operands, form, axis, start, length), device)

    def add_piece(i: jax.Array, total: jax.Array) -> jax.Array:
        if dimension < 0:
            return total + piece(i * step, step)
        return lax.dynamic_update_slice_in_dim(total, piece(i * step, step), i * step, dimension)

    # The last piece, which may be short, starts the result.
    start = whole_pieces * step
    last = piece(start, size - start)
    padding = [(start if each == axis else 0, 0) for each in form.out_axes]
    return lax.fori_loop(0, whole_pieces, add_piece, jnp.pad(last, padding))


def in_pieces(run: Run, operands: Operands, form: Form, device: Device | None) -> jax.Array:
    """`run(operands, form)`, for the operands of one device."""
    return finish(_sums(run, *unfinished(operands, form), device), operands, form)
