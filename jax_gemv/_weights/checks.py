"""Checks of the arguments from which a `QuantizedMatrix` is made."""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_gemv._weights.codes import nan_where
from jax_gemv._weights.formats import BLOCK, FORMATS, GGUF_NAMES, QUANTIZED, WHOLE_CODES, Format
from jax_gemv._weights.pieces import pieces

_SCALE_DTYPES = ("float16", "bfloat16", "float32")


def quantized_format(format: Any) -> Format:
    name = format.lower() if isinstance(format, str) else np.dtype(format).name
    if ours := GGUF_NAMES.get(name.upper()):
        raise ValueError(f"format {format!r} is unknown. Pass {ours!r} with group_size={BLOCK}.")
    if name not in QUANTIZED:
        raise ValueError(f"format {format!r} is unknown. The formats are: {', '.join(QUANTIZED)}.")
    return FORMATS[name]


def check_whole_codes(format: Format, method: str, instead: str) -> None:
    if format.name not in WHOLE_CODES:
        raise ValueError(
            f"{method} serves {', '.join(WHOLE_CODES)}, not {format.name}. Use {instead}."
        )


def matrix_axis(axis: int, shape: tuple[int, ...], name: str) -> int:
    """-1 or -2, so that it means the same whatever the stack's dimensions."""
    if len(shape) < 2:
        raise ValueError(f"{name} must be a matrix or a stack of them, but has shape {shape}.")
    axis = operator.index(axis)
    from_end = axis - len(shape) if axis >= 0 else axis
    if from_end not in (-1, -2):
        raise ValueError(f"axis is {axis}, but must be one of the last two of {shape}: -1 or -2.")
    return from_end


def check_group_size(group_size: int, length: int) -> None:
    if not isinstance(group_size, int | np.integer):
        raise TypeError(f"group_size must be an integer or None, not {group_size!r}.")
    if group_size > 0 and group_size % BLOCK == 0 and length % group_size == 0:
        return
    fitting = [size for size in range(BLOCK, length + 1, BLOCK) if length % size == 0]
    below = [size for size in fitting if size < group_size][-1:]
    above = [size for size in fitting if size > group_size][:1]
    nearest = "".join(f"{size}, or " for size in below + above)
    raise ValueError(
        f"group_size {group_size} must be a multiple of {BLOCK} that divides the axis's length, "
        f"{length}. Use {nearest}None for one scale per output."
    )


@jax.jit
def _device_range(values: jax.Array) -> tuple[jax.Array, jax.Array]:
    wide = _comparable(values)
    # On a CPU, the minimum and maximum of a large array may miss a NaN.
    return wide.min(), jnp.where(jnp.isnan(wide).any(), jnp.nan, wide.max())


def _comparable(values: Any) -> Any:
    """4-bit and 8-bit floats don't compare with wider numbers, and the bounds need f32's range."""
    return values if values.dtype.itemsize >= 4 else values.astype(np.float32)


@contextlib.contextmanager
def _at_once() -> Iterator[None]:
    """Concrete arrays are read even inside a traced function, and may hold anything."""
    with jax.ensure_compile_time_eval(), jax.debug_nans(False), jax.debug_infs(False):
        yield


def _range(piece: Any) -> tuple[float, float]:
    """The largest is NaN if any value is."""
    if isinstance(piece, jax.Array):
        least, most = jax.device_get(_device_range(piece))
        return float(least), float(most)
    wide = _comparable(piece)
    return float(wide.min()), float(wide.max())


def largest_size(array: Any) -> float:
    """Of a concrete array's values. It is NaN if any of them is."""
    if array.size == 0:
        return 0.0
    with _at_once():
        ends = [_range(piece) for _, piece in pieces(array, int(np.argmax(array.shape)))]
    return float(np.abs(ends).max())


def check_values(array: Any, name: str, low: float, high: float, wanted: str) -> None:
    """Names a value that is NaN or out of range. Traced values can't be checked."""
    if isinstance(array, jax.core.Tracer) or array.size == 0:
        return
    along = int(np.argmax(array.shape)) if array.ndim else 0
    with _at_once():
        for start, piece in pieces(array, along):
            least, most = _range(piece)
            if low <= least and most <= high:
                continue
            host = np.asarray(jax.device_get(piece), np.float64)
            where = np.unravel_index(np.argmin((low <= host) & (host <= high)), host.shape)
            shown = [int(i) + (start if axis == along else 0) for axis, i in enumerate(where)]
            raise ValueError(f"{name}{shown} is {host[where]:g}, but must be {wanted}.")


def as_numeric(value: Any, name: str) -> Any:
    """An array of real numbers. NumPy's stay on the host, to be checked at full width."""
    array = value if isinstance(value, jax.Array) else np.asarray(value)
    if not (jnp.issubdtype(array.dtype, jnp.floating) or jnp.issubdtype(array.dtype, jnp.integer)):
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}.")
    return array


def checked_codes(codes: Any, format: Format) -> Any:
    codes = as_numeric(codes, "codes")
    assert format.code_range is not None
    low, high = format.code_range
    is_float = jnp.issubdtype(jnp.dtype(format.name), jnp.floating)
    if codes.dtype != format.name and (is_float or not jnp.issubdtype(codes.dtype, jnp.integer)):
        raise TypeError(
            f"{format.name} codes must be {format.name if is_float else 'integers'}, not "
            f"{codes.dtype}. Convert them with astype, or use quantize to round weights."
        )
    check_values(codes, "codes", low, high, f"from {low} to {high} in {format.name}")
    return codes


def nan_where_unfit(
    codes: Any, scales: jax.Array, offsets: jax.Array | None, format: Format, axis: int
) -> jax.Array:
    """The scales, with NaN over each traced code or factor that would raise if it were concrete."""
    assert format.code_range is not None
    if isinstance(codes, jax.core.Tracer) and codes.dtype != format.name:
        (low, high), wide = format.code_range, codes.astype(np.float32)
        scales = nan_where(((wide < low) | (wide > high)).any(axis, keepdims=True), scales)
    for factors in (scales, offsets):
        if isinstance(factors, jax.core.Tracer):
            scales = nan_where(jnp.isinf(factors), scales)
    return scales


def _check_unambiguous(length: int, groups: int) -> None:
    """Sizes are mostly powers of two, so one with a short last group is as likely as equal ones."""
    equal = length // groups
    power = 2 ** (equal - 1).bit_length()
    if power != equal and (groups - 1) * power < length:
        raise ValueError(
            f"{groups} scales for {length} codes may be groups of {equal}, or of {power} with a "
            f"short last one. Pass group_size={equal} or group_size={power}; after q.to_codes(), "
            "pass q.group_size."
        )


def _checked_group_size(
    scales: tuple[int, ...], codes: tuple[int, ...], axis: int, stated: int | None
) -> int | None:
    """The stated size, under which the last group may be short, or that which the shapes imply."""
    length, groups = codes[axis], scales[axis] if len(scales) == len(codes) else 0
    others_match = groups and np.array_equal(np.delete(scales, axis), np.delete(codes, axis))
    expected = [str(size) for size in codes]
    if stated is None:
        expected[axis] = f"{length} / group_size"
        fits = others_match and length % groups == 0
        fix = ", with 1 for one scale per output. If the last group is short, pass group_size"
    else:
        if not isinstance(stated, int | np.integer):
            raise TypeError(f"group_size must be an integer or None, not {stated!r}.")
        if stated <= 0 or stated % BLOCK:
            raise ValueError(f"group_size {stated} must be a positive multiple of {BLOCK}.")
        count = max(1, -(-length // stated))
        expected[axis], fits = str(count), others_match and groups == count
        fix = f" for group_size={stated}"
    if not fits:
        raise ValueError(
            f"scales have shape {scales}, but codes of shape {codes} grouped along axis {axis} "
            f"need ({', '.join(expected)}){fix}."
        )
    if stated is not None:
        return int(stated) if stated <= length else None
    if groups > 1:
        check_group_size(length // groups, length)
        _check_unambiguous(length, groups)
    return length // groups if groups > 1 else None


def checked_scales(
    scales: Any,
    offsets: Any,
    shape: tuple[int, ...],
    axis: int,
    format: Format,
    group_size: int | None,
) -> tuple[jax.Array, jax.Array | None, int | None]:
    """The scales and offsets in one type, and the group size."""
    if format.has_offsets != (offsets is not None):
        raise ValueError(
            f"{format.name} weights are scale * code + offset. Pass offsets, or zeros."
            if format.has_offsets
            else f"{format.name} has no offsets. Leave them out, or use uint8 or uint4."
        )
    scales = _checked_factor(scales, "scales")
    group_size = _checked_group_size(scales.shape, shape, axis, group_size)
    if offsets is None:
        return scales, None, group_size
    offsets = _checked_factor(offsets, "offsets")
    if offsets.shape != scales.shape:
        raise ValueError(
            f"offsets have shape {offsets.shape}, but need the scales' {scales.shape}."
        )
    if offsets.dtype != scales.dtype:
        return scales.astype(np.float32), offsets.astype(np.float32), group_size
    return scales, offsets, group_size


def _checked_factor(value: Any, name: str) -> jax.Array:
    value = as_numeric(value, name)
    dtype = jax.dtypes.canonicalize_dtype(value.dtype)
    if dtype.name not in _SCALE_DTYPES:
        raise TypeError(f"{name} must be float16, bfloat16 or float32, not {dtype}. Use astype.")
    largest = float(np.finfo(np.float32).max)
    check_values(value, name, -largest, largest, "finite")
    return jnp.asarray(value, dtype)
