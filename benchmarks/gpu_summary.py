"""Turns the GPU benchmark's timings into tables, and holds them against the goals."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from gpu_cases import EIGHT_VECTORS, GOAL_CASES, MODEL_CASES, QUANTIZED_GOALS, GpuCase

from jax_gemv._measure.cases import OURS
from jax_gemv._measure.timing import Timing
from jax_gemv._util.table import as_text

COPY = "copy"
BASELINE = "our bfloat16, one vector"
PEERS = ("XLA dot", "XLA sum", "cuBLAS")
LARGE_BYTES = 128e6
LEAST_MISS = 1.03
"""A plan that beats the heuristic's by less is within the noise."""


@dataclass(frozen=True)
class Result:
    case: GpuCase
    plan: str
    nbytes: int
    timings: dict[str, Timing]
    """Of one race."""
    estimates: dict[str, float]
    """The cost model's seconds for each plan that was timed."""

    def fastest(self, *prefixes: str) -> str | None:
        names = [name for name in self.timings if name.startswith(prefixes)]
        return min(names, key=lambda name: self.timings[name].seconds, default=None)

    def speedup_over(self, *prefixes: str) -> float:
        name = self.fastest(*prefixes)
        return self.timings[OURS].speedup_over(self.timings[name]) if name else float("nan")

    @property
    def share_of_copy(self) -> float:
        return self.speedup_over(COPY)


def _is_large(case: GpuCase) -> bool:
    format = case.stored
    size = case.rows * case.columns * format.bits / 8
    return (
        size >= LARGE_BYTES and case.vectors == 1 and not (format.quantized or case.is_for_solvers)
    )


def goals(results: Sequence[Result]) -> Iterator[list[str]]:
    """Rows of the goal, its figure, how many cases stand behind that, and the verdict."""
    found = {result.case: result for result in results}

    def row(
        name: str,
        cases: Sequence[GpuCase],
        figure: Callable[[Result], float],
        goal: float,
        over: Callable[[list[float]], float] = min,
    ) -> list[str]:
        figures = [figure(found[case]) for case in cases if case in found]
        text = f"{name} {'<=' if over is max else '>='} {goal:g}"
        if not figures:
            return [text, "", f"0 of {len(cases)}", "unmeasured"]
        value = over(figures)
        met = value <= goal if over is max else value >= goal
        verdict = "MISSED" if not met else "met" if len(figures) == len(cases) else "met so far"
        return [text, f"{value:.3f}", f"{len(figures)} of {len(cases)}", verdict]

    def against(*names: str) -> Callable[[Result], float]:
        return lambda result: result.speedup_over(*names)

    for transposed, layout in enumerate(("matvec", "vecmat")):
        large = [c for c in {*GOAL_CASES, *found} if _is_large(c) and c.transposed == transposed]
        yield row(f"{layout} from 128 MB: share of a copy", large, lambda r: r.share_of_copy, 0.9)
    name = "model shapes: speed against the best peer"
    yield row(f"{name}, mean", MODEL_CASES, against(*PEERS), 1.1, statistics.geometric_mean)
    yield row(f"{name}, worst", MODEL_CASES, against(*PEERS), 0.97)
    name = "bfloat16: time of 8 vectors against one"
    yield row(name, EIGHT_VECTORS, lambda r: 1 / r.speedup_over(BASELINE), 1.15, max)
    for case, goal in QUANTIZED_GOALS.items():
        yield row(f"{case.format}: speed against our bfloat16", [case], against(BASELINE), goal)


def _microseconds(result: Result, prefix: str) -> str:
    name = result.fastest(prefix)
    return f"{result.timings[name].seconds * 1e6:.1f}" if name else ""


def _product(result: Result) -> list[str]:
    return [
        str(result.case),
        result.plan,
        *(_microseconds(result, name) for name in (OURS, *PEERS)),
        f"{result.nbytes / result.timings[OURS].seconds / 1e9:.0f}",
        f"{result.share_of_copy:.0%}",
        f"{result.speedup_over(*PEERS):.2f}x",
        f"{result.timings[OURS].noise:.1%}",
    ]


def misses(results: Sequence[Result]) -> Iterator[list[str]]:
    """Where another plan, XLA's included, beat the heuristic's."""
    for result in results:
        best = result.fastest(*result.estimates, "XLA")
        if best and (gain := 1 / result.speedup_over(best)) > LEAST_MISS:
            yield [str(result.case), result.plan, best, f"{gain:.2f}x"]


def tables(results: Sequence[Result]) -> str:
    results = sorted(
        {result.case: result for result in results}.values(), key=lambda r: str(r.case)
    )
    times = [f"{name} us" for name in ("ours", *PEERS)]
    header = ["product", "plan", *times, "GB/s", "of a copy", "against the best peer", "noise"]
    parts = [
        as_text(header, list(map(_product, results))),
        as_text(
            ["the heuristic missed on", "its plan", "a faster one", "by"], list(misses(results))
        ),
        as_text(["goal", "figure", "cases", "verdict"], list(goals(results))),
    ]
    return "\n\n".join(parts)
