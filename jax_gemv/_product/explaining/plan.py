"""What the lowering decided, for `explain` and `autotune`."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import jax

from jax_gemv._planning.heuristic import Candidate
from jax_gemv._planning.problem import Problem
from jax_gemv._runtime import settings
from jax_gemv._runtime.devices import Cpu, Gpu

_numbers = itertools.count()


@dataclass(frozen=True)
class Decision:
    """A product that kernels can serve, and the launch that it got."""

    problem: Problem
    device: Cpu | Gpu
    candidate: Candidate = field(compare=False)
    is_forced: bool


def _detail(**options: Any) -> Any:
    return field(kw_only=True, compare=False, repr=False, **options)


@dataclass(frozen=True)
class Plan:
    """How one product runs. Plans come from `explain`; the constructor is private.

    Attributes:
        kernel: The kernel's name, as `kernel=` takes it.
        reason: Why it was chosen, in a line whose wording may change.
        copied_bytes: How much of the matrix the compiled program writes out before this product
            can read it: 0 for an argument that is read in place. None if that can't be found out.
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
    copied_bytes: int | None = field(default=None, kw_only=True, compare=False)
    source: str = field(default="", kw_only=True, compare=False)
    _copied_by: str = _detail(default="")
    """The step that makes the copy."""
    _weights: int = _detail(default=0)
    """How many the product reads, or 0 if neither side is a matrix."""
    _leaves: int = _detail(default=1)
    """How many of a kernel's operands make up the matrix."""
    _tag: str = _detail(default_factory=lambda: f"jax_gemv_plan_{next(_numbers)}_")
    """The name scope by which its operations are found in the compiled program."""
    _shard: "Recorder | None" = field(default=None, kw_only=True, compare=False, repr=False)
    """Under automatic sharding, this gets the real plan while XLA compiles."""


@dataclass(eq=False)
class Recorder:
    """Collects one lowering's plans. Each is a new cache key, so no earlier lowering is reused."""

    gpu: Gpu | None = None
    """What to plan for, instead of the platform's device. Such a program is never run."""
    plans: list[Plan] = field(default_factory=list)
    unfused: list[Decision] = field(default_factory=list)
    """The composite operations that could be fused but aren't, and so have no plan of their own."""
    number: int = field(default_factory=_numbers.__next__)


def tagged(plan: Plan) -> contextlib.AbstractContextManager[Any]:
    """Around the plan's operations. It does nothing unless `explain` is listening."""
    is_listening = settings.explanation.value is not None
    return jax.named_scope(plan._tag) if is_listening else contextlib.nullcontext()


def record(found: Plan | Decision) -> None:
    if (recorder := settings.explanation.value) is not None:
        (recorder.plans if isinstance(found, Plan) else recorder.unfused).append(found)


@contextlib.contextmanager
def amending(change: Callable[[list[Plan]], list[Plan]]) -> Iterator[None]:
    """Changes the plans that are recorded meanwhile."""
    plans = recorder.plans if (recorder := settings.explanation.value) else []
    first = len(plans)
    yield
    plans[first:] = change(plans[first:])


def with_note(note: str, plan: Plan) -> Plan:
    return replace(plan, reason=f"{plan.reason}; {note}")
