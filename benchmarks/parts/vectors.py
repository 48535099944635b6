"""The benchmark's parts for many vectors on narrow weights, and for the heuristic's choices."""

import dataclasses

import jax
import numpy as np
from cpu_report import PLAIN, Goal, Result, Results, markdown, ratio, table, time_of
from peers import lead_over

from jax_gemv._api.explain import decisions
from jax_gemv._measure.cases import OURS, Case, dense
from jax_gemv._measure.timing import cold_copies, compiled, race, temporaries
from jax_gemv._planning.heuristic import Candidate, candidates
from jax_gemv._planning.tuning import pinned
from jax_gemv._weights.formats import BLOCK, FORMATS

COUNTS = (64, 512)
MANY_CASES = [
    dataclasses.replace(case, vectors=vectors)
    for case in [
        Case("bfloat16", x_dtype="float32"),
        Case("bfloat16", transposed=True, x_dtype="float32"),
        Case("q4_k"),
        *(Case(format, rounds=True) for format in ("int8", "int4", "q4_k")),
    ]
    for vectors in COUNTS
]
FEW_CASES = [
    Case(format, vectors=vectors, rounds=True)
    for format in ("int8", "int4", "q4_k", "q6_k")
    for vectors in (4, 8)
]
CHECKED_VECTORS = 16
CHOICES = 200
CHOICE_FORMATS = ("float32", "bfloat16", "float64", "float16", "int8", "int4", "q4_k", "q6_k")
MOST_PRODUCTS = 1 << 28
"""Multiply-adds, which take some 5 ms."""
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
    share = temporaries(case.ours, a, x) / wide.nbytes
    goals = [
        Goal(
            "speed against XLA on f32 weights",
            lead_over(timings, PLAIN),
            1.5 if case.rounds else 0.9,
        ),
        Goal("temporaries, of the f32 matrix", share, 1 / 8, at_most=True),
    ]
    return Result.of(timings, *goals)


def few_vectors(case: Case) -> Result:
    (a, x), alone = case.operands(), dataclasses.replace(case, vectors=1)
    copies = cold_copies(a)
    contenders = {OURS: compiled(case.ours, copies, x)}
    case.check(contenders, a, x)
    timings = race(contenders | {"one": compiled(alone.ours, copies, x[0])})
    return Result.of(
        timings, Goal("time against one vector", 1 / lead_over(timings, "one"), 5, True)
    )


def random_cases(seed: int = 0) -> list[Case]:
    """The sizes are spread evenly on a logarithmic scale. A quantized row has whole groups."""
    rng, cases = np.random.default_rng(seed), list[Case]()
    while len(cases) < CHOICES:
        format = FORMATS[CHOICE_FORMATS[len(cases) % len(CHOICE_FORMATS)]]
        sizes = np.exp(rng.uniform(np.log([32, 32, 0.6]), np.log([8192, 8192, 64])))
        rows, columns, vectors = map(round, sizes)
        columns += -columns % (format.span or BLOCK if format.quantized else 1)
        if rows * columns * max(vectors, 16) <= MOST_PRODUCTS:
            cases.append(Case(format.name, rows, columns, vectors, bool(rng.integers(2))))
    return cases


def choice(case: Case) -> Result:
    """What the heuristic picks, against each of our other kernels and methods, and JAX's forms."""
    with case.precision():
        a, x = case.operands()
        copies, forms = [a, jax.tree.map(jax.numpy.array, a)], case.plain_forms()
        if case.vectors > MOST_SUMMED_VECTORS:
            del forms["multiply, sum"]
        contenders = {f"{PLAIN} {name}": compiled(form, copies, x) for name, form in forms.items()}
        (found,) = decisions(case.ours, a, x)
        ways: dict[str, Candidate] = {}
        for each in candidates(found.problem, found.device):
            ways.setdefault(f"{each.kernel} {each.launch.params.get('method', '')}".strip(), each)
        chosen, *others = ways
        contenders[OURS] = compiled(case.ours, copies, x)
        for name in set(others) - {"xla"}:
            with pinned(found.device, {found.problem: ways[name]}):
                contenders[name] = compiled(case.ours, copies, x)
        case.check(contenders, a, x)
        timings = race(contenders, 9, sample_seconds=1e-3)
    behind = 1 / lead_over(timings, "")
    return Result.of(
        timings,
        Goal(f"time of {chosen} against the best", behind, CLOSE, at_most=True),
        Goal("time against jnp", 1 / lead_over(timings, f"{PLAIN} jnp"), 1.5, at_most=True),
    )


def choices_table(results: Results) -> str:
    rows = []
    for label, least in (("All", 0), ("Those of over 10 µs", 10e-6)):
        ratios = [r.figure("best") for r in results["choices"].values() if r.best(OURS) > least]
        shares = (np.mean(np.less_equal(ratios, bound)) for bound in (CLOSE, 1.25))
        rows.append([label, str(len(ratios)), *(f"{s:.0%}" for s in shares), f"{max(ratios):.2f}×"])
    return markdown(["Products", "Count", "Within 10% of the best", "Within 25%", "Worst"], rows)


PARTS = {"many": (many_vectors, MANY_CASES), "choices": (choice, random_cases())}
PARTS |= {"few": (few_vectors, FEW_CASES)}
_MANY = {"Milliseconds": time_of(OURS), "Against XLA on f32 weights": ratio("speed")}
TABLES = {"many": table("many", "Case", _MANY), "choices": choices_table}
TABLES |= {
    "few": table("few", "Case", {"Milliseconds": time_of(OURS), "Times one vector's": ratio("one")})
}
