"""The benchmark's parts for many vectors on narrow weights, and for the heuristic's choices."""

import dataclasses
import itertools
import statistics
from typing import Any

import jax
import numpy as np
from cpu_report import PLAIN, Goal, Result, Results, markdown, ms, shown
from cpu_shapes import Track, log_uniform, quick_race, random_sides
from peers import lead_over

from jax_gemv._measure.cases import OURS, Case, dense
from jax_gemv._measure.timing import compiled, race

COUNTS = (64, 256, 1024)
MANY_CASES = [
    Case(format, vectors=vectors, transposed=transposed, x_dtype="float32")
    for format, transposed in [
        ("bfloat16", False),
        ("bfloat16", True),
        ("int4", False),
        ("q4_k", False),
    ]
    for vectors in COUNTS
]
CHECKED_VECTORS = 16
CHOICES = 200
CHOICE_FORMATS = ("float32", "bfloat16", "float64", "float16", "int8", "int4", "q4_k", "q6_k")
CLOSE = 1.1
MOST_SUMMED_VECTORS = 8
"""With more, a multiply and sum is far behind, and slow to time."""


def many_vectors(case: Case) -> Result:
    """Arithmetic bounds these, so two copies are enough to keep them out of the inner caches."""
    a, x = case.operands()
    wide = dense(a).astype(np.float32)
    forms = dataclasses.replace(case, format="float32").plain_forms()
    contenders = {OURS: compiled(case.ours, [a, jax.tree.map(jax.numpy.array, a)], x)}
    copies = [wide, jax.numpy.array(wide)]
    contenders |= {f"{PLAIN} {name}": compiled(forms[name], copies, x) for name in ("jnp", "@")}
    some = np.linspace(0, case.vectors - 1, CHECKED_VECTORS, dtype=int)
    sampled = {
        name: dataclasses.replace(c, result=c.result[some]) for name, c in contenders.items()
    }
    case.check(sampled, a, x[some])
    timings = race(contenders, 5)
    memory: Any = jax.jit(case.ours).lower(a, x).compile().memory_analysis()
    share = memory.temp_size_in_bytes / wide.nbytes
    goals = [
        Goal("speed against XLA on f32 weights", lead_over(timings, PLAIN), 0.9),
        Goal("temporaries, of the f32 matrix", share, 1 / 8, at_most=True),
    ]
    return Result({name: timing.seconds for name, timing in timings.items()}, goals)


def _random_cases() -> list[Case]:
    rng, cases = np.random.default_rng(0), []
    for format in itertools.islice(itertools.cycle(CHOICE_FORMATS), CHOICES):
        vectors, transposed = log_uniform(rng, 0.6, 64), bool(rng.integers(2))
        cases.append(Case(format, *random_sides(rng, format, vectors), vectors, transposed))
    return cases


def choice(case: Case) -> Result:
    """What the heuristic picks, against each of our other kernels and each of JAX's forms."""
    with case.precision():
        track = Track(case)
        (chosen, _), *others = track.candidates().items()
        contenders = {OURS: track.contender(case.ours)}
        contenders |= {name: track.planned(c) for name, c in others if c.kernel != "xla"}
        forms = case.plain_forms()
        if case.vectors > MOST_SUMMED_VECTORS:
            del forms["multiply, sum"]
        if case.vectors == 1:  # It is the same dot.
            del forms["jnp"]
        contenders |= {f"{PLAIN} {name}": track.contender(form) for name, form in forms.items()}
        track.check(contenders.values())
        timings = quick_race(contenders, 2, 13)
    best = min(timings.values(), key=lambda timing: timing.seconds)
    rounds = zip(timings[OURS].samples, best.samples, strict=False)
    ratio = statistics.median(ours / theirs for ours, theirs in rounds)
    goal = Goal(f"time of {chosen} against the best", max(ratio, 1), CLOSE, at_most=True)
    return Result({name: timing.seconds for name, timing in timings.items()}, [goal])


def many_table(results: Results) -> str:
    rows = []
    for name, group in itertools.groupby(
        results["many"].items(), lambda item: item[0].split(",")[0]
    ):
        cells = [
            f"{ms(result.best(OURS), ' ms')}, {shown(result.figure('speed'), '.2f', '×')}"
            for _, result in group
        ]
        rows.append([name.replace(" with float32", "").removesuffix(" 4096x4096"), *cells])
    return markdown(["Case", *(f"{count} vectors" for count in COUNTS)], rows)


def choices_table(results: Results) -> str:
    rows = []
    for label, least in (("All", 0), ("Those of over 10 µs", 10e-6)):
        ratios = [r.figure("best") for r in results["choices"].values() if r.best(OURS) > least]
        shares = (np.mean(np.less_equal(ratios, bound)) for bound in (CLOSE, 1.25))
        rows.append([label, str(len(ratios)), *(f"{s:.0%}" for s in shares), f"{max(ratios):.2f}×"])
    return markdown(["Products", "Count", "Within 10% of the best", "Within 25%", "Worst"], rows)


PARTS = {"many": (many_vectors, MANY_CASES), "choices": (choice, _random_cases())}
TABLES = {"many": many_table, "choices": choices_table}
