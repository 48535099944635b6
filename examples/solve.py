"""Conjugate gradients on `jax_gemv.matvec`: kernel ridge regression, and a gradient through it."""

import argparse
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

import jax_gemv

Matvec = Callable[[Array, Array], Array]


def solve(matvec: Matvec, gram: Array, ridge: Array, targets: Array) -> Array:
    """The weights `w` for which `(gram + ridge * I) @ w = targets`."""
    return jax.scipy.sparse.linalg.cg(lambda w: matvec(gram, w) + ridge * w, targets, tol=1e-5)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=4096, help="the number of unknowns")
    size = parser.parse_args().size
    if size < 1:
        parser.error(f"--size is {size}, but must be at least 1")

    points = jax.random.uniform(jax.random.key(0), (size,), maxval=size / 10)
    gram = jnp.exp(-((points[:, None] - points) ** 2))
    truth, ridge = jnp.sin(points), jnp.float32(0.5)
    targets = truth + 0.3 * jax.random.normal(jax.random.key(1), (size,))

    compiled = jax.jit(solve, static_argnums=0)
    for name, matvec in [("jax_gemv.matvec", jax_gemv.matvec), ("jnp.matvec", jnp.matvec)]:
        compiled(matvec, gram, ridge, targets).block_until_ready()
        started = time.perf_counter()
        weights = compiled(matvec, gram, ridge, targets).block_until_ready()
        seconds = time.perf_counter() - started
        residual = (gram * weights).sum(-1) + ridge * weights - targets
        relative = jnp.linalg.norm(residual) / jnp.linalg.norm(targets)
        print(f"{name:16} {seconds * 1e3:8.1f} ms, relative residual {relative:.1e}")

    def error(ridge: Array, gram: Array) -> Array:
        weights = solve(jax_gemv.matvec, gram, ridge, targets)
        return jnp.mean((jax_gemv.matvec(gram, weights) - truth) ** 2)

    value, slope = jax.jit(jax.value_and_grad(error))(ridge, gram)
    print(
        f"The fit's mean squared error is {value:.4f}, and its derivative in the ridge {slope:.4f}."
    )


if __name__ == "__main__":
    main()
