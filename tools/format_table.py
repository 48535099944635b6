"""Writes src/common/format_table.h from the formats that Python declares."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from jax_gemv._weights.formats import FORMATS, PACKINGS, Format

HEADER = Path(__file__).parents[1] / "src/common/format_table.h"
_SHORT_NAMES = {
    "float32": "f32",
    "float64": "f64",
    "bfloat16": "bf16",
    "float16": "f16",
    "float8_e4m3fn": "fp8",
}
_TEMPLATE = """\
// Generated from jax_gemv/_weights/formats.py by `python tools/format_table.py`. Don't edit.
#pragma once

#include <string_view>

#include "common/format.h"

namespace jax_gemv {{

struct NamedFormat {{
  std::string_view name;
  Packing packing;
  Format format;
}};

constexpr bool IsDeclared(Packing packing, int number, int low_bits, int high_bits) {{
  return packing == Packing(number) && LowBits(packing) == low_bits &&
         HighBits(packing) == high_bits;
}}

// clang-format off
static_assert(kPackings == {count});
{packings}

// The table, unit, bias, span, subgroup, subscales, offsets and exponent scales, and any floats.
inline constexpr NamedFormat kFormats[] = {{
{formats}
}};
// clang-format on

}}  // namespace jax_gemv
"""


def _enumerator(name: str) -> str:
    return "k" + _SHORT_NAMES.get(name, name).capitalize()


def _braced(items: Iterable[Any], separator: str = ", ") -> str:
    return "{" + separator.join(map(str, items)) + "}"


def _words(sixteen_bytes: np.ndarray) -> str:
    return _braced(f"{word:#010x}" for word in sixteen_bytes.copy().view("<u4"))


def _floats(format: Format) -> str:
    if format.table is None or format.has_integer_values:
        return "{}"
    values, line = np.array(format.table, "<f4"), ",\n        "
    fours = (", ".join(f"{value!s}F" for value in four) for four in values.reshape(4, 4))
    planes = map(_words, values.view(np.uint8).reshape(16, 4).T)
    return "\n      " + _braced([_braced(fours, line), _braced(planes, line)], line[:-1])


def _row(format: Format) -> str:
    integers = format.table if format.table and format.has_integer_values else ()
    traits = (
        _words(np.array(integers, np.int8)),
        format.unit,
        format.bias,
        format.span or 0,
        format.group_size if format.subscales else 0,
        f"Subscales::{_enumerator(format.subscales or 'none')}",
        str(format.has_offsets).lower(),
        str(format.exponent_scales).lower(),
        _floats(format),
    )
    start = f'    {{"{format.name}", Packing::{_enumerator(format.packing.name)},'
    end = _braced(traits).replace(" \n", "\n") + "},"
    return start + ("\n     " if format.table else " ") + end


def source() -> str:
    packings = (
        f"static_assert(IsDeclared(Packing::{_enumerator(name)}, {number}, "
        f"{packing.low_bits}, {packing.high_bits}));"
        for number, (name, packing) in enumerate(PACKINGS.items())
    )
    return _TEMPLATE.format(
        count=len(PACKINGS),
        packings="\n".join(packings),
        formats="\n".join(map(_row, FORMATS.values())),
    )


if __name__ == "__main__":
    HEADER.write_text(source(), encoding="utf-8")
