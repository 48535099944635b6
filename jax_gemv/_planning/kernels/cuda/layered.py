"""Which formats are layered, with instances of their own. `src/cuda/layers.h` is the twin."""

from jax_gemv._weights.formats import FORMATS, Format, Packing


def is_layered(format: Format) -> bool:
    """Whether it is more than one array of 4-bit or 8-bit codes, with a float scale for a group."""
    traits = (format.table, format.subscales, format.exponent_scales, format.unit != 1)
    return format.bits in (1, 2, 3, 5, 6) or any(traits)


def layered_formats(packing: Packing) -> list[Format]:
    """Those that share a packing's layered instances."""
    return [each for each in FORMATS.values() if each.packing == packing and is_layered(each)]


def stages_sums(format: Format) -> bool:
    """Whether its instances of `mma` keep sums of the vectors, which offsets are multiplied by."""
    sharing = layered_formats(format.packing) if is_layered(format) else [format]
    return any(each.has_offsets for each in sharing)


def value_terms(format: Format) -> int:
    """Kernels decode a layered format's value as the sum of so many bf16."""
    return 1 if format.has_integer_values else 3
