"""Picks the plan: the forced kernel, else the tuned plan, else the heuristic's."""

from collections.abc import Iterable

from jax_gemv._planning import heuristic
from jax_gemv._planning.heuristic import Candidate
from jax_gemv._planning.problem import Problem
from jax_gemv._planning.tuning import tuned
from jax_gemv._runtime.devices import Cpu, Gpu


def refused(kernel: str, why: str, fitting: Iterable[str]) -> ValueError:
    return ValueError(f"kernel {kernel!r} {why}. Kernels that fit: {', '.join(sorted(fitting))}.")


def select(problem: Problem, device: Cpu | Gpu, forced: str | None) -> tuple[Candidate, str]:
    """The candidate to run, and the reason."""
    if forced is None and (best_tuned := tuned(problem, device)) is not None:
        return best_tuned, f"tuned on this device; {best_tuned.launch.note}"
    ranked = heuristic.candidates(problem, device)
    if forced is not None:
        if (why := heuristic.refusal(forced, problem, device)) is not None:
            raise refused(forced, why, {candidate.kernel for candidate in ranked})
        best = next(candidate for candidate in ranked if candidate.kernel == forced)
        return best, f"forced; {best.launch.note}"
    return ranked[0], heuristic.reason(ranked, problem, device)
