"""Checks of the arguments that several commands take."""

import argparse
import itertools
import os
from collections.abc import Sequence

from jax_gemv._product.verifying.random_operands import COMPLEX, stored_length
from jax_gemv._weights.formats import FORMATS


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def check_shapes(
    shapes: Sequence[tuple[int, int]], formats: Sequence[str], vectors: Sequence[int]
) -> None:
    """Raises before any work if a stored matrix doesn't fit its format or this machine."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for (rows, columns), format in itertools.product(shapes, formats):
        stored = COMPLEX.get(format, format)
        stored_length(stored, columns, None)
        bits = FORMATS[stored].bits * (2 if format in COMPLEX else 1)
        needed = 2 * (rows * columns * bits // 8 + 4 * max(vectors) * (rows + columns))
        if needed > memory:
            raise ValueError(
                f"{rows} rows of {columns} {format} weights with {max(vectors)} vectors need "
                f"{needed / 1e9:.0f} GB, but this machine has {memory / 1e9:.0f} GB. "
                "Pass smaller sizes."
            )
