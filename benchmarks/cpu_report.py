"""The results of benchmarks/cpu.py: how they are stored, printed and plotted."""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from jax_gemv._measure.cases import OURS, READ
from jax_gemv._measure.timing import Timing
from jax_gemv._util.table import as_text

PLAIN = "plain JAX"
CACHED = "in the cache"
COLORS = {
    OURS: "#0072b2",
    PLAIN: "#e69f00",
    "NumPy": "#999999",
    "PyTorch": "#cc79a7",
    "ggml": "#009e73",
}


@dataclass(frozen=True)
class Goal:
    name: str
    figure: float
    target: float
    """0 is the target of a figure that is only reported."""
    at_most: bool = False

    @property
    def is_met(self) -> bool:
        return self.figure <= self.target if self.at_most else self.figure >= self.target


@dataclass(frozen=True)
class Result:
    seconds: dict[str, float]
    """By contender. A library's forms have names that start with its own."""
    goals: list[Goal]

    @classmethod
    def of(cls, timings: Mapping[str, Timing], *goals: Goal) -> "Result":
        return cls({name: timing.seconds for name, timing in timings.items()}, list(goals))

    def best(self, library: str) -> float:
        """The seconds of its fastest form, or NaN if it has none."""
        forms = (seconds for name, seconds in self.seconds.items() if name.startswith(library))
        return min(forms, default=math.nan)

    def figure(self, name: str) -> float:
        """The first ratio whose name contains this, or NaN."""
        return next((goal.figure for goal in self.goals if name in goal.name), math.nan)


Results = dict[str, dict[str, Result]]
"""By part, then by case."""


def read(folder: Path) -> tuple[dict[str, dict[str, str]], Results]:
    """Each stored part's machine, and its results."""
    machines, results = {}, {}
    for path in sorted(folder.glob("*.json")):
        document = json.loads(path.read_text())
        if "cases" in document:
            machines[path.stem] = document["machine"]
            results[path.stem] = {
                case: Result(found["seconds"], [Goal(**goal) for goal in found["goals"]])
                for case, found in document["cases"].items()
            }
    return machines, results


def write(folder: Path, part: str, machine: dict[str, str], cases: dict[str, Result]) -> None:
    document = json.dumps({"machine": machine, "cases": cases}, indent=1, default=asdict)
    (folder / f"{part}.json").write_text(document + "\n")


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |".replace("  ", " ") for row in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])


def shown(value: float | None, spec: str, unit: str = "") -> str:
    return "" if value is None or math.isnan(value) else f"{value:{spec}}{unit}"


def ms(seconds: float, unit: str = "") -> str:
    return shown(seconds * 1e3, ".2f" if seconds < 0.01 else ".1f", unit)


Column = Callable[[Result], str]
Table = Callable[[Results], str]


def time_of(library: str) -> Column:
    return lambda result: ms(result.best(library))


def ratio(name: str, spec: str = ".2f") -> Column:
    return lambda result: shown(result.figure(name), spec, "" if "%" in spec else "×")


def table(part: str, title: str, columns: Mapping[str, Column]) -> Table:
    """One for the manual, with a row for each of the part's cases."""

    def row(case: str, result: Result) -> list[str]:
        return [case.replace(" 4096x4096", ""), *(cell(result) for cell in columns.values())]

    return lambda results: markdown([title, *columns], (row(*r) for r in results[part].items()))


def _libraries(results: dict[str, Result]) -> list[str]:
    return [name for name in COLORS if any(r.best(name) > 0 for r in results.values())]


def _goals(results: Results) -> str:
    rows = []
    for part, cases in results.items():
        goals = [(case, goal) for case, result in cases.items() for goal in result.goals]
        if part == "sweep":  # Too many to list.
            goals.sort(key=lambda pair: pair[1].figure)
            goals = goals[: 3 + sum(not goal.is_met for _, goal in goals)]
            part = f"sweep, slowest of {len(cases)}"
        for case, goal in goals:
            target = f"{'<=' if goal.at_most else '>='} {goal.target}"
            target = target if goal.target or goal.at_most else ""
            verdict = "" if goal.is_met else "MISSED"
            rows.append([part, case, goal.name, f"{goal.figure:.2f}", target, verdict])
    return as_text(["part", "case", "ratio", "measured", "goal", ""], rows)


def tables(results: Results) -> str:
    found = []
    for part in ("peers", "formats", "profile"):
        if cases := results.get(part):
            columns = {name: time_of(name) for name in (READ, CACHED, *_libraries(cases))}
            found.append(table(part, "Milliseconds", columns)(results))
    return "".join(f"\n{text}\n" for text in [*found, _goals(results)])


def plot(results: Results, title: str, path: Path) -> None:
    """Each library's best form, as a share of a streaming read's speed."""
    from matplotlib.figure import Figure

    cases = results["peers"]
    figure = Figure(figsize=(11, 4), layout="constrained")
    axes = figure.subplots()
    libraries, width = _libraries(cases), 0.16
    for place, result in enumerate(cases.values()):
        present = [name for name in libraries if result.best(name) > 0]
        for i, name in enumerate(present):
            share = 100 * result.best(READ) / result.best(name)
            middle = place + (i - (len(present) - 1) / 2) * width
            axes.bar(middle, share, width, color=COLORS[name], label=name)
    axes.axhline(100, color="black", linewidth=0.8, linestyle="--")
    labels = [case.replace(" 4096x4096", "").replace(", ", "\n") for case in cases]
    axes.set_xticks(range(len(cases)), [label.replace(" ", "\n", 1) for label in labels])
    axes.set(ylabel="% of a streaming read's speed", title=f"4096 x 4096, cold weights: {title}")
    axes.margins(x=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    handles = dict(zip(*reversed(axes.get_legend_handles_labels()), strict=True))
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path, dpi=100)
