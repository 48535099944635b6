"""Conjugate gradients on an ordinary mesh of four CPU devices, with and without `accelerate`.

JAX fixes its count of devices when it starts, so each case runs in a process of its own.
"""

import dataclasses
import json
import os
import subprocess
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from cpu_report import PLAIN, Goal, Result, Results, markdown, ms, shown
from jax import P
from peers import lead_over

import jax_gemv
from jax_gemv._measure.cases import OURS
from jax_gemv._measure.timing import Contender, race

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
    def solve(a: jax.Array, b: jax.Array) -> jax.Array:
        return jax.scipy.sparse.linalg.cg(lambda v: FORMS[form](a, v), b, tol=0, maxiter=STEPS)[0]

    return solve


def _contender(solve: Any, *args: jax.Array) -> Contender:
    compiled = jax.jit(solve).lower(*args).compile()

    def run(passes: int) -> None:
        for _ in range(passes):
            compiled(*args).block_until_ready()

    return Contender(run, 1, np.asarray(compiled(*args)))


def _measure(split: str) -> Result:
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("d", "e"))
    a, b = _system()
    args = jax.device_put((a, b), tuple(jax.NamedSharding(mesh, s) for s in (SPLITS[split], P())))
    contenders = {f"{PLAIN} {form}": _contender(_solver(form), *args) for form in FORMS}
    contenders[OURS] = _contender(jax_gemv.accelerate(_solver("a @ v")), *args)
    wide = a.astype(np.float32)
    for name, contender in contenders.items():
        residual = np.linalg.norm(wide @ contender.result - b) / np.linalg.norm(b)
        if not residual <= TOLERANCE:
            raise ArithmeticError(f"{name} leaves a residual of {residual:.1e}, so isn't timed.")
    timings = race(contenders, ROUNDS)
    goals = [
        Goal("speed against the same solve", lead_over(timings, f"{PLAIN} a @ v"), 2),
        Goal("speed against plain JAX's best", lead_over(timings, PLAIN), 1),
    ]
    return Result({name: timing.seconds for name, timing in timings.items()}, goals)


def sharded_solve(split: str) -> Result:
    variables = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(DEVICES)}
    found = json.loads(subprocess.check_output([sys.executable, __file__, split], env=variables))
    return Result(found["seconds"], [Goal(**goal) for goal in found["goals"]])


def mesh(results: Results) -> str:
    rows = [
        [
            split.capitalize(),
            *(ms(result.best(name)) for name in (f"{PLAIN} a @ v", PLAIN, OURS)),
            *(shown(goal.figure, ".1f", "×") for goal in result.goals),
        ]
        for split, result in results["mesh"].items()
    ]
    header = ["Split by", "Plain JAX", "Its fastest form", "Under `accelerate`", "Speed-up"]
    return markdown([*header, "Over the fastest"], rows)


PARTS = {"mesh": (sharded_solve, list(SPLITS))}
TABLES = {"mesh": mesh}

if __name__ == "__main__":
    print(json.dumps(dataclasses.asdict(_measure(sys.argv[1]))))
