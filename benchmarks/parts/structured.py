"""The benchmark's parts for solvers' products and for `rows=`, with their tables."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import peers
from cpu_report import PLAIN, Goal, Result, ratio, table, time_of
from peers import lead_over
from scipy.linalg import blas

import jax_gemv
from jax_gemv._measure.cases import OURS, READ, Case
from jax_gemv._measure.timing import Contender, cold_copies, compiled, eager, race

GENERAL = "our general products"
PAIRS = [("complex64", ""), ("complex128", ""), ("float32", "complex64"), ("float64", "complex128")]
MIXED_CASES = [
    Case(format, transposed=transposed, x_dtype=x_dtype)
    for format, x_dtype in (*PAIRS, ("float32", "float64"), ("bfloat16", "float64"))
    for transposed in (False, True)
]
STRUCTURED_CASES = [
    *(Case(format, structure="symmetric") for format in ("float32", "float64", "bfloat16")),
    Case("float32", vectors=4, structure="symmetric"),
    Case("complex64", structure="hermitian"),
    *(
        Case(format, *shape, structure="gram")
        for shape in ((4096, 4096), (65536, 256))
        for format in ("float32", "float64")
    ),
    Case("float32", 256, 65536, structure="gram"),
    Case("complex64", structure="gram"),
]
ROWS_CASES = [
    Case(format, transposed=transposed, counted=512)
    for format in ("float32", "bfloat16")
    for transposed in (False, True)
]


def _numpy(case: Case, copies: list[Any], x: Any) -> dict[str, Contender]:
    """`@` would copy a narrower matrix, so that also gets the forms that don't."""
    if case.stored.bits == 16:
        return {}
    x = np.asarray(x).conj() if case.transposed else np.asarray(x)
    matrices = [np.asarray(copy).T if case.transposed else np.asarray(copy) for copy in copies]
    forms: dict[str, Callable[[Any], Any]] = {"@": lambda a: a @ x}
    if case.x_dtype.startswith("complex"):
        real, imag, both = x.real.copy(), x.imag.copy(), x.view(case.format).reshape(-1, 2)
        forms = {
            "two products": lambda a: a @ real + 1j * (a @ imag),
            "two vectors": lambda a: np.ascontiguousarray(a @ both).view(x.dtype)[:, 0],
        }
    elif case.x_dtype:
        forms = {"einsum": lambda a: np.einsum("mk,k->m", a, x)}
    return {f"NumPy {name}": eager(form, matrices) for name, form in forms.items()}


def mixed(case: Case) -> Result:
    with case.precision():
        a, x = case.operands()
        copies, forms = cold_copies(a), case.plain_forms()
        contenders = {OURS: compiled(case.ours, copies, x), **_numpy(case, copies, x)}
        contenders |= {f"{PLAIN} {n}": compiled(forms[n], copies, x) for n in list(forms)[1:]}
        # NumPy's einsum adds up in one chain, beyond our bound.
        case.check({name: c for name, c in contenders.items() if name != "NumPy einsum"}, a, x)
        timings = peers.race(contenders, 5, a.nbytes)
    has_goal = case.stored.bits > 16
    goals = [Goal("share of the streaming read", lead_over(timings, READ), 0.85 if has_goal else 0)]
    if has_goal:
        goals.append(Goal("speed against NumPy", lead_over(timings, "NumPy"), 1))
    return Result.of(timings, *goals)


def _scipy(case: Case, copies: list[Any], x: Any) -> dict[str, Contender]:
    routines = {"float32": blas.ssymv, "float64": blas.dsymv, "complex64": blas.chemv}
    if case.structure == "gram" or case.vectors > 1 or case.format not in routines:
        return {}
    # BLAS reads columns, and would copy anything but the transpose, which is the conjugate.
    routine, x = routines[case.format], np.asarray(x).conj()
    matrices = [np.asarray(copy).T for copy in copies]
    forms = {
        f"SciPy {name}": lambda a, lower=lower: routine(1, a, x, lower=lower).conj()
        for lower, name in enumerate(("upper", "lower"))
    }
    return {name: eager(form, matrices) for name, form in forms.items()}


def structured(case: Case) -> Result:
    def general(a: jax.Array, x: jax.Array) -> jax.Array:
        out = jax_gemv.matvec(a, x)
        return jax_gemv.vecmat(out, a).conj() if case.structure == "gram" else out

    with case.precision():
        a, x = case.operands()
        copies = cold_copies(a)
        contenders = {OURS: compiled(case.ours, copies, x), GENERAL: compiled(general, copies, x)}
        contenders |= _scipy(case, copies, x)
        case.check(contenders, a, x)
        timings = peers.race(contenders, 7, a.nbytes if case.structure == "gram" else a.nbytes / 2)
    has_goal = (
        case.format in ("float32", "float64") and case.vectors == 1 and case.rows >= case.columns
    )
    least = (1.5 if case.structure == "gram" else 1.6) if has_goal else 0
    goals = [Goal(f"speed against {GENERAL}", lead_over(timings, GENERAL), least)]
    if any(name.startswith("SciPy") for name in timings):
        goals.append(Goal("speed against SciPy", lead_over(timings, "SciPy"), int(has_goal)))
    return Result.of(timings, *goals)


def some_rows(case: Case) -> Result:
    """The part that is read needs more copies than the whole does, to leave the cache."""
    a, x = case.operands()
    whole, copies = dataclasses.replace(case, counted=None), cold_copies(a)
    more = [jnp.array(a) for _ in range(4 * len(copies))]
    contenders = {OURS: compiled(case.ours, more, x), GENERAL: compiled(whole.ours, copies, x)}
    case.check({OURS: contenders[OURS]}, a, x)
    whole.check({OURS: contenders[GENERAL]}, a, x)
    timings = race(contenders)
    return Result.of(timings, Goal("speed against all rows", lead_over(timings, GENERAL), 5))


PARTS: dict[str, tuple[Callable[[Any], Result], list[Any]]] = {
    "mixed": (mixed, MIXED_CASES),
    "structured": (structured, STRUCTURED_CASES),
    "rows": (some_rows, ROWS_CASES),
}
_TIMES = {"jax-gemv": time_of(OURS), "Plain JAX": time_of(PLAIN), "NumPy": time_of("NumPy")}
_HALVED = {"Read": time_of(READ), "jax-gemv": time_of(OURS)}
_HALVED |= {f"Against {name}": ratio(name) for name in (GENERAL, "SciPy")}
_ROWS = {"All rows": time_of(GENERAL), "Some": time_of(OURS), "Speed-up": ratio("all rows", ".1f")}
TABLES = {
    "mixed": table("mixed", "Case", _TIMES | {"Of a read's speed": ratio("streaming", ".0%")}),
    "structured": table("structured", "Case", _HALVED),
    "rows": table("rows", "Case", _ROWS),
}
