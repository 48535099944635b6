"""The benchmark's parts for sparse products and unmodified sparse solvers, against SciPy."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import peers
import scipy.sparse
import scipy.sparse.linalg
from cpu_report import PLAIN, Goal, Result, Results, markdown, ratio, table, time_of
from jax.experimental.sparse import BCOO, BCSR
from peers import lead_over

import jax_gemv
from jax_gemv._measure.cases import OURS, READ
from jax_gemv._measure.sparse_cases import PATTERNS, SparseCase, places
from jax_gemv._measure.timing import cold_copies, compiled, eager

PEER = "SciPy"
TYPES = ("float32", "float64")
KINDS = ("BCSR", "BCOO")
WAYS = [(kind, transposed) for transposed in (False, True) for kind in KINDS]
ROUNDS = 9
STEPS = 50
DAMPING = 0.85
PLAIN_COPIES = 2
"""Plain JAX is too slow for memory to matter."""


def _in_scipy(pattern: str, values: Any) -> Any:
    rows, columns, size = places(pattern, SparseCase.size)
    indices = rows.astype(np.int32), columns.astype(np.int32)
    return scipy.sparse.csr_array((np.asarray(values), indices), (size, size))


def product(case: SparseCase) -> Result:
    """SciPy always has its best format, CSR, and runs on one thread."""
    with case.precision():
        a, x = case.operands()
        copies, vector, theirs = cold_copies(a), np.asarray(x), _in_scipy(case.pattern, a.data)
        others = [theirs.copy().T if case.transposed else theirs.copy() for _ in copies]
        contenders = {
            OURS: compiled(case.ours, copies, x),
            PEER: eager(lambda matrix: matrix @ vector, others),
        }
        for kind in KINDS:
            stored = dataclasses.replace(case, kind=kind)
            own = [stored.operands()[0] for _ in range(PLAIN_COPIES)]
            contenders[f"{PLAIN} {kind}"] = compiled(stored.plain_forms()["@"], own, x)
        case.check(contenders, a, x)
        timings = peers.race(contenders, ROUNDS, case.nbytes(a, x))
    is_along_rows = case.kind == "BCSR" and not case.transposed
    share = 0.75 if is_along_rows and case.pattern.startswith("poisson") else 0
    return Result.of(
        timings,
        Goal("speed against SciPy", lead_over(timings, PEER), 1.8 if is_along_rows else 1.3),
        Goal("share of the streaming read", lead_over(timings, READ), share),
        Goal("speed against plain JAX", lead_over(timings, PLAIN), 0),
    )


def cg(a: Any, b: jax.Array) -> jax.Array:
    return jax.scipy.sparse.linalg.cg(lambda x: a @ x, b, tol=0, maxiter=STEPS)[0]


def _rank_step(a: Any, start: Any, ranks: Any) -> Any:
    return DAMPING * (a @ ranks) + (1 - DAMPING) * start


def pagerank(a: Any, b: jax.Array) -> jax.Array:
    return jax.lax.fori_loop(0, STEPS, lambda _, ranks: _rank_step(a, b, ranks), b)


def _with_scipy(is_cg: bool, a: Any, b: Any) -> Any:
    if is_cg:
        return scipy.sparse.linalg.cg(a, b, rtol=0, maxiter=STEPS)[0]
    return functools.reduce(lambda ranks, _: _rank_step(a, b, ranks), range(STEPS), b)


def solver(case: str) -> Result:
    program, pattern, dtype = case.split(", ")
    (rows, columns, size), is_cg = places(pattern, SparseCase.size), program == "CG"
    values = (
        np.where(rows == columns, 2 * int(pattern[-2]), -1)
        if is_cg
        else 1 / np.bincount(columns)[columns]
    )
    theirs = _in_scipy(pattern, values.astype(dtype))
    vector = np.random.default_rng(0).random(size).astype(dtype)
    contenders = {PEER: eager(lambda _: _with_scipy(is_cg, theirs, vector))}
    with jax.enable_x64(dtype == "float64"):
        fn, b = cg if is_cg else pagerank, jnp.asarray(vector)
        forms = {OURS: jax.jit(jax_gemv.accelerate(fn)), PLAIN: jax.jit(fn)}
        for kind in (BCSR, BCOO):
            a = kind.from_scipy_sparse(theirs)
            for name, form in forms.items():
                contenders[f"{name} {kind.__name__}"] = eager(functools.partial(form, b=b), [a])
        contenders[OURS] = contenders.pop(f"{OURS} BCSR")
        expected = contenders[PEER].result
        # All take the same steps, each of which loses some bits to the matrix's condition.
        allowed = np.finfo(dtype).eps ** 0.5 * np.linalg.norm(expected)
        for name, each in contenders.items():
            if not np.linalg.norm(each.result - expected) <= allowed:
                raise ArithmeticError(f"The result of {name} differs on {case}, so it isn't timed.")
        timings = peers.race(contenders, 5, STEPS * theirs.data.nbytes)
    return Result.of(
        timings,
        Goal("speed against plain JAX's faster format", lead_over(timings, PLAIN), 2),
        Goal("speed against SciPy", lead_over(timings, PEER), 1),
    )


def products_table(results: Results) -> str:
    rows = []
    for case in (SparseCase(pattern, dtype) for pattern in PATTERNS for dtype in TYPES):
        ways = (dataclasses.replace(case, kind=kind, transposed=way) for kind, way in WAYS)
        found = [results["sparse"][str(way)] for way in ways]
        columns = time_of(OURS), ratio("streaming", ".0%"), ratio("plain", ".1f")
        first = (column(found[0]) for column in columns)
        rows.append([f"{case.pattern}, {case.dtype}", *first, *map(ratio(PEER), found)])
    header = ["Matrix", "`BCSR`, ms", "Of a read's speed", "Against plain JAX", "Against SciPy"]
    return markdown([*header, "`BCOO`", "`BCSR` transposed", "`BCOO` transposed"], rows)


PRODUCTS = [SparseCase(p, dtype, *way) for p in PATTERNS for dtype in TYPES for way in WAYS]
SOLVERS = [f"{'CG' if 'poisson' in p else 'PageRank'}, {p}, {t}" for p in PATTERNS for t in TYPES]
PARTS: dict[str, Any] = {"sparse": (product, PRODUCTS), "sparse_solvers": (solver, SOLVERS)}
_SOLVERS = {"Under `accelerate`, ms": time_of(OURS), "Against plain JAX": ratio("plain", ".1f")}
_SOLVERS |= {"Against SciPy": ratio(PEER, ".1f")}
TABLES = {"sparse": products_table, "sparse solvers": table("sparse_solvers", "Program", _SOLVERS)}
