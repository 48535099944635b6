"""What the heuristic needs to know about a kernel."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from jax_gemv._planning.problem import Problem

D = TypeVar("D")

XLA_DOT = {"multiply_sum": 0}
"""The `xla` kernel as a `lax.dot_general`."""
XLA_SWAPPED_DOT = {"multiply_sum": 0, "swapped": 1}
"""The same with its operands in the other order, for which a CPU has other code."""
XLA_MULTIPLY_SUM = {"multiply_sum": 1}
"""The `xla` kernel as a broadcast multiply and a sum, which XLA fuses with its neighbours."""
PIECE_BYTES = 16 << 20
"""Derived: XLA's dot gets a matrix that must be written out in pieces of this size. One stays in an
H100's L2 until it is read, and with a few dozen vectors its GEMM outlasts its launches."""


@dataclass(frozen=True)
class Launch:
    """One way to run a kernel on one problem."""

    params: Mapping[str, int]
    """What C++ gets as `Call::launch`, and what tuning files store."""
    note: str
    """A few words for `Plan.reason`: what this launch does."""
    seconds: float = math.nan
    """On a GPU, the cost model's estimate, which ranks it among all kernels' launches."""
    scratch_bytes: int = 0
    tile: tuple[int, int] = (1, 1)
    """On a GPU, how many outputs and vectors one block takes."""


@dataclass(frozen=True)
class Kernel(Generic[D]):
    name: str
    refusal: Callable[[Problem, D], str | None]
    """Why it can't serve, to follow "kernel 'name' ": "needs float32, but a is bfloat16"."""
    launches: Callable[[Problem, D], Iterable[Launch]]
    """At least one whenever there is no refusal. On a CPU, the best comes first."""
    restore: Callable[[Problem, D, Mapping[str, int]], Launch | None]
    """The launch with these parameters, however it ranks, or None if it isn't safe and accurate."""


def restore_xla(problem: Problem, device: object, params: Mapping[str, int]) -> Launch | None:
    """All of XLA's forms fit every problem, whichever of them the heuristic lists."""
    is_known = params in (XLA_DOT, XLA_SWAPPED_DOT, XLA_MULTIPLY_SUM)
    return Launch(params, "a tuned launch") if is_known else None
