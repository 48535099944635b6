"""Conjugate gradients on an ordinary mesh of four CPU devices, with and without `accelerate`.

JAX fixes its count of devices when it starts, so each case runs in a process of its own.
"""

import multiprocessing
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from cpu_report import PLAIN, Goal, Result, ratio, table, time_of
from jax import P
from peers import lead_over

import jax_gemv
from jax_gemv._measure.cases import OURS
from jax_gemv._measure.timing import eager, race

DEVICES = 4
SIZE = 8192
STEPS = 10
ROUNDS = 5
TOLERANCE = 1e-4
"""Of the relative residual. Ten steps on this matrix leave a tenth of that."""
SPLITS = {"rows": P(("d", "e")), "columns": P(None, ("d", "e")), "both": P("d", "e")}
FORMS = {
    "a @ v": lambda a, v: a @ v,
    "v @ a": lambda a, v: v @ a,
    "multiply and sum": lambda a, v: (a * v).sum(-1),
}
"""The ways to write a symmetric matrix's product in plain JAX. The first is accelerated."""


def _system() -> tuple[np.ndarray, np.ndarray]:
    """The matrix's eigenvalues lie between 0.5 and 1.5."""
    rng = np.random.default_rng(0)
    a = rng.random((SIZE, SIZE), np.float32) - np.float32(0.5)
    a = (a + a.T) * np.float32(0.6 / SIZE**0.5)
    np.fill_diagonal(a, 1)
    return a.astype(jnp.bfloat16), rng.standard_normal(SIZE, np.float32)


def _solver(form: str) -> Any:
    def solve(system: tuple[jax.Array, jax.Array]) -> jax.Array:
        a, b = system
        return jax.scipy.sparse.linalg.cg(lambda v: FORMS[form](a, v), b, tol=0, maxiter=STEPS)[0]

    return solve


def _measure(split: str) -> Result:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("d", "e"))
    a, b = _system()
    args = jax.device_put((a, b), tuple(jax.NamedSharding(mesh, s) for s in (SPLITS[split], P())))
    solvers = {f"{PLAIN} {form}": _solver(form) for form in FORMS}
    solvers[OURS] = jax_gemv.accelerate(_solver("a @ v"))
    contenders = {name: eager(jax.jit(solve), [args]) for name, solve in solvers.items()}
    wide = a.astype(np.float32)
    for name, contender in contenders.items():
        residual = np.linalg.norm(wide @ np.asarray(contender.result) - b) / np.linalg.norm(b)
        if not residual <= TOLERANCE:
            raise ArithmeticError(f"{name} leaves a residual of {residual:.1e}, so isn't timed.")
    timings = race(contenders, ROUNDS)
    return Result.of(timings, Goal("speed against plain JAX's best", lead_over(timings, PLAIN), 2))


def sharded_solve(split: str) -> Result:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_measure, [split])


_COLUMNS = {
    "Plain JAX's fastest form": time_of(PLAIN),
    "Under `accelerate`": time_of(OURS),
    "Speed-up": ratio("best", ".1f"),
}
PARTS = {"mesh": (sharded_solve, list(SPLITS))}
TABLES = {"mesh": table("mesh", "Split by", _COLUMNS)}
