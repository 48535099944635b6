"""`matvec` under `jit` and `vmap`: the kernel chosen, the error, and the speed beside plain JAX."""

import statistics
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_gemv

SIZE = 4096
MATRICES = 8  # Together they outgrow the cache, so that each product reads from memory.
ROUNDS = 7

Product = Callable[[Array, Array], Array]

PLAIN_JAX: dict[str, Product] = {
    "jnp.matvec": jnp.matvec,
    "multiply and sum": lambda a, x: (a.astype(jnp.float32) * x).sum(-1),
}


def race(products: dict[str, Product], matrices: list[Array], x: Array) -> dict[str, float]:
    """Median seconds per call from Python, over interleaved rounds through all the matrices."""
    compiled = {name: jax.jit(product) for name, product in products.items()}
    samples: dict[str, list[float]] = {name: [] for name in products}
    for _ in range(1 + ROUNDS):
        for name, product in compiled.items():
            started = time.perf_counter()
            jax.block_until_ready([product(a, x) for a in matrices])
            samples[name].append((time.perf_counter() - started) / len(matrices))
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


def main() -> None:
    rng = np.random.default_rng(0)
    a = jnp.asarray(rng.standard_normal((SIZE, SIZE), np.float32) / SIZE**0.5, jnp.bfloat16)
    matrices, exact_a = [jnp.array(a) for _ in range(MATRICES)], np.asarray(a, np.float64)
    products = {"jax_gemv": jax_gemv.matvec, **PLAIN_JAX}
    batched = {name: jax.vmap(product, in_axes=(None, 0)) for name, product in products.items()}
    device = jax.devices()[0].device_kind
    print(f"A {SIZE} x {SIZE} bfloat16 matrix and float32 vectors, on {device}")

    for title, forms, shape in [("jit", products, (SIZE,)), ("jit of vmap", batched, (4, SIZE))]:
        x = jnp.asarray(rng.standard_normal(shape, np.float32))
        (plan,) = jax_gemv.explain(forms["jax_gemv"], a, x)
        exact = np.asarray(x, np.float64) @ exact_a.T
        error = np.abs(np.asarray(jax.jit(forms["jax_gemv"])(a, x)) - exact).max()
        seconds = race(forms, matrices, x)
        ours = seconds.pop("jax_gemv")
        print(f"\n{title}, x of shape {shape}")
        print(f"  kernel    {plan.kernel}: {plan.reason}")
        print(
            f"  error     {error / np.abs(exact).max():.1e} of the largest output, against float64"
        )
        print(f"  time      {ours * 1e3:.3f} ms, {a.nbytes / ours / 1e9:.1f} GB/s")
        for name, theirs in seconds.items():
            print(f"  speed-up  {theirs / ours:.2f}x over plain JAX's {name}")


if __name__ == "__main__":
    main()
