"""What the lowering decided, for `explain` and `autotune`."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from jax_gemv._planning.heuristic import Candidate
from jax_gemv._planning.problem import Problem
from jax_gemv._runtime import settings
from jax_gemv._runtime.devices import Cpu, Device, Gpu


@dataclass(frozen=True)
class Decision:
    """A product that kernels can serve, and the launch that it got."""

    problem: Problem
    device: Cpu | Gpu
    candidate: Candidate = field(compare=False)
    is_forced: bool


@dataclass(frozen=True)
class Plan:
    """How one product runs. Plans come from `explain`; the constructor is private.

    Attributes:
        kernel: The kernel's name, as `kernel=` takes it.
        reason: Why it was chosen, in a line whose wording may change.
        copied_bytes: How much of the matrix the program writes out before this product can read
            it: 0 for an argument that is read in place.
        source: The `file:line` of the product in the user's code.

    Example:
        >>> a, x = jnp.ones((4096, 7), jnp.bfloat16), jnp.ones(7, jnp.bfloat16)
        >>> (plan,) = jax_gemv.explain(jax_gemv.matvec, a, x, device="h100")
        >>> plan.kernel
        'warp'
    """

    kernel: str
    reason: str
    _product: str = field(repr=False)
    _decision: Decision | None = field(default=None, repr=False)
    copied_bytes: int = field(default=0, kw_only=True, compare=False)
    source: str = field(default="", kw_only=True, compare=False)
    _copied_by: str = field(default="", kw_only=True, compare=False, repr=False)
    """The step that makes the copy."""
    _has_matrix: bool = field(default=True, kw_only=True, compare=False, repr=False)
    _is_per_shard: bool = field(default=False, kw_only=True, compare=False, repr=False)
    """Whether the real plans are made only while XLA compiles."""


def decisions(plans: Iterable[Plan]) -> list[Decision]:
    """What lies behind those plans that had kernels to choose from."""
    return [plan._decision for plan in plans if plan._decision is not None]


@dataclass(eq=False)
class Recorder:
    """Collects one lowering's plans. Each is a new cache key, so no earlier lowering is reused."""

    device: Device | None
    """What to plan for, instead of the platform's device."""
    plans: list[Plan] = field(default_factory=list)
    compiles: bool = False
    """Whether the program is compiled too, for the plans of the shards that XLA chooses."""
    number: int = field(default_factory=itertools.count().__next__)


def record(plan: Plan) -> None:
    if (recorder := settings.explanation.value) is not None:
        recorder.plans.append(plan)


@contextlib.contextmanager
def noting(note: str) -> Iterator[None]:
    """Adds to the reasons of the plans that are recorded meanwhile."""
    plans = recorder.plans if (recorder := settings.explanation.value) else []
    first = len(plans)
    yield
    plans[first:] = [replace(plan, reason=f"{plan.reason}; {note}") for plan in plans[first:]]
