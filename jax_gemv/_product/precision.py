"""What the `precision` argument means."""

import enum
from typing import Any

import jax
from jax import lax

from jax_gemv._planning.problem import Accuracy


class Unasked(enum.Enum):
    AS_IN_XLA = enum.auto()
    """That of a dot which names none: DEFAULT on a GPU, and all of f32's bits on a CPU."""


Precision = lax.Precision | lax.DotAlgorithm | lax.DotAlgorithmPreset | Unasked | None

_STRICTNESS = (lax.Precision.DEFAULT, lax.Precision.HIGH, lax.Precision.HIGHEST)


def canonical_precision(precision: Any) -> Precision:
    """One hashable value for each spelling. It reads JAX's default, so call it while tracing."""
    if precision is None:
        precision = jax.default_matmul_precision.value
    if precision is None or isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return precision
    if isinstance(precision, str) and precision in lax.DotAlgorithmPreset.__members__:
        return lax.DotAlgorithmPreset[precision]
    is_pair = isinstance(precision, tuple | list) and len(precision) == 2
    members = precision if is_pair else [precision]
    if all(isinstance(member, str | lax.Precision) for member in members):
        try:
            return max((lax.Precision(member) for member in members), key=_STRICTNESS.index)
        except ValueError:
            pass
    raise ValueError(
        f"precision {precision!r} is unknown. Pass None, 'default', 'high', 'highest', a "
        "lax.Precision, a pair of those, or a lax.DotAlgorithm."
    )


def is_algorithm(precision: Precision) -> bool:
    return isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset)


def accuracy(precision: Precision, on_cpu: bool = False) -> Accuracy:
    if precision is None or (precision is Unasked.AS_IN_XLA and on_cpu):
        return "float32"
    return "highest" if precision == lax.Precision.HIGHEST else "one_pass"
