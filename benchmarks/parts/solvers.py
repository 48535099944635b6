"""The benchmark's part for unmodified solvers, with and without `accelerate`."""

import importlib.util
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import peers
from cpu_report import PLAIN, Goal, Result, ratio, table, time_of

import jax_gemv
from jax_gemv._measure.cases import OURS
from jax_gemv._measure.timing import cold_copies, eager, race
from jax_gemv._product.verifying.random_operands import random_floats

SIZE = 4096
TOLERANCE = 1e-4
"""Of the two results' difference. Both sides take the same steps, in f32."""


def gmres(a: jax.Array, b: jax.Array) -> jax.Array:
    return jax.scipy.sparse.linalg.gmres(a, b, tol=0, restart=20, maxiter=1)[0]


def schroedinger(h: jax.Array, state: jax.Array) -> jax.Array:
    import diffrax

    term = diffrax.ODETerm(lambda t, psi, h: -1j * (h @ psi))
    return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 0.3, 0.1, state, h).ys


def normal_equations(a: jax.Array, b: jax.Array) -> jax.Array:
    import lineax

    solver = lineax.Normal(lineax.CG(rtol=0, atol=0, max_steps=20))
    return lineax.linear_solve(lineax.MatrixLinearOperator(a), b, solver, throw=False).value


# A program, the types of its matrix and its vector, and the goal.
PROGRAMS: dict[str, tuple[Callable[..., jax.Array], str, str, float]] = {
    "JAX's GMRES, complex64": (gmres, "complex64", "complex64", 2),
    "Diffrax, an f32 H and a complex state": (schroedinger, "float32", "complex64", 4),
    "Lineax's `Normal(CG)`, f32": (normal_equations, "float32", "float32", 1.7),
}


def solver(name: str) -> Result:
    (fn, a_dtype, b_dtype, goal), rng = PROGRAMS[name], np.random.default_rng(0)
    noise = rng.standard_normal((SIZE, SIZE), np.float32) / np.float32(4 * SIZE**0.5)
    a = np.eye(SIZE, dtype=a_dtype) + (noise + 1j * noise.T if a_dtype == "complex64" else noise)
    copies, b = cold_copies(jnp.asarray(a, a_dtype)), random_floats(rng, (SIZE,), b_dtype)
    plain, ours = jax.jit(fn), jax.jit(jax_gemv.accelerate(fn))
    # A solve reads its matrix many times, so it is as cold as it is for a user: at the start.
    contenders = {
        PLAIN: eager(lambda a: plain(a, b), copies),
        OURS: eager(lambda a: ours(a, b), copies),
    }
    expected, found = (contender.result for contender in contenders.values())
    if not np.linalg.norm(found - expected) <= TOLERANCE * np.linalg.norm(expected):
        raise ArithmeticError(f"The results of {name} differ, so it isn't timed.")
    timings = race(contenders, 5)
    return Result.of(
        timings, Goal("speed against plain JAX", peers.lead_over(timings, PLAIN), goal)
    )


PARTS = {"solvers": (solver, list(PROGRAMS) if importlib.util.find_spec("diffrax") else [])}
_TIMES = {"Plain JAX": time_of(PLAIN), "Under `accelerate`": time_of(OURS)}
TABLES = {"solvers": table("solvers", "Program", _TIMES | {"Speed-up": ratio("speed", ".1f")})}
