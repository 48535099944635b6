"""Unmodified MLPs on one vector, with and without `accelerate`.

python benchmarks/accelerate.py [speed] [depth] [tracing]
"""

import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jax_gemv
from jax_gemv._measure.timing import cold_copies, compiled, eager, race, temporaries
from jax_gemv._util.table import as_text

WIDTH = 4096
LAYERS = 4
# Each layer rounds its result to bf16, and either side may round it the other way.
TOLERANCE = 2 * LAYERS * 2.0**-8

Apply = Callable[[Any, jax.Array], Any]


def flax_mlp() -> tuple[Apply, Any]:
    rngs = nnx.Rngs(0)
    layers = [nnx.Linear(WIDTH, WIDTH, param_dtype=jnp.bfloat16, rngs=rngs) for _ in range(LAYERS)]
    graph, state = nnx.split(nnx.Sequential(*(f for layer in layers for f in (layer, jnp.tanh))))
    return lambda state, x: nnx.merge(graph, state)(x), state


def equinox_mlp() -> tuple[Apply, Any]:
    key = jax.random.key(0)
    mlp = eqx.nn.MLP(WIDTH, WIDTH, WIDTH, LAYERS - 1, jnp.tanh, dtype=jnp.bfloat16, key=key)
    arrays, rest = eqx.partition(mlp, eqx.is_array)
    return lambda arrays, x: eqx.combine(arrays, rest)(x), arrays


def scanned_mlp(layers: int = 32, width: int = 1024, dtype: Any = jnp.float32) -> tuple[Apply, Any]:
    """The worst case for a weight gradient: many layers, in a type that XLA is good at."""

    def apply(stack: jax.Array, x: jax.Array) -> jax.Array:
        return jax.lax.scan(lambda x, w: (jnp.tanh(w @ x), None), x, stack)[0]

    return apply, jax.random.normal(jax.random.key(0), (layers, width, width), dtype) / width**0.5


MODELS = {
    f"Flax NNX, {LAYERS} bf16 layers of {WIDTH}": flax_mlp,
    f"Equinox, {LAYERS} bf16 layers of {WIDTH}": equinox_mlp,
    "scan, 32 f32 layers of 1024": scanned_mlp,
}


def weight_gradient(apply: Apply) -> Apply:
    return jax.grad(lambda weights, x: apply(weights, x).sum(dtype=jnp.float32))


def check(ours: Any, theirs: Any) -> None:
    for pair in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        found, expected = map(functools.partial(np.asarray, dtype=np.float32), pair)
        error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
        if not error <= TOLERANCE:
            raise ArithmeticError(f"The accelerated result is off by {error:.1e}, so isn't timed.")


def compare(plain: Apply, fast: Apply, weights: Any, dtype: Any = None) -> list[str]:
    like = jax.tree.leaves(weights)[0]
    x = jax.random.normal(jax.random.key(1), like.shape[-1:], dtype or like.dtype)
    copies = cold_copies(weights)
    contenders = {"plain": compiled(plain, copies, x), "fast": compiled(fast, copies, x)}
    check(contenders["fast"].result, contenders["plain"].result)
    timings = race(contenders, rounds=5)
    return [
        *(f"{timing.seconds * 1e3:.1f} ms" for timing in timings.values()),
        f"{timings['fast'].speedup_over(timings['plain']):.2f}x",
        f"{temporaries(fast, weights, x) / 1e6:.2f} MB",
    ]


def speed() -> str:
    rows = []
    for name, make in MODELS.items():
        print(f"Timing {name} on {jax.devices()[0].device_kind}", flush=True)
        plain, weights = make()
        fast = jax_gemv.accelerate(plain)
        gradients = weight_gradient(plain), weight_gradient(fast)
        rows.append([name, "forward", *compare(plain, fast, weights)])
        rows.append([name, "weight gradient", *compare(*gradients, weights)])
    return as_text(["model", "pass", "plain", "accelerated", "speed-up", "its temporaries"], rows)


def depth() -> str:
    """The weight gradient of a scan, which must not cost more for each layer as it gets deeper."""

    def indexed(stack: jax.Array, x: jax.Array) -> jax.Array:
        def layer(x: jax.Array, i: jax.Array) -> tuple[jax.Array, None]:
            return jnp.tanh(jax_gemv.matvec(stack, x, index=i)), None

        return jax.lax.scan(layer, x, jnp.arange(len(stack)))[0]

    rows = []
    for layers in (10, 100):
        plain, stack = scanned_mlp(layers, 512, jnp.bfloat16)
        for name, ours in (("accelerate", jax_gemv.accelerate(plain)), ("index=", indexed)):
            gradients = weight_gradient(plain), weight_gradient(ours)
            rows.append([str(layers), name, *compare(*gradients, stack, jnp.float32)])
    return as_text(["bf16 layers", "by", "plain", "ours", "speed-up", "our temporaries"], rows)


def bare_layer(w: jax.Array, x: jax.Array) -> jax.Array:
    """The worst case, with next to nothing for JAX itself to trace."""
    return jnp.tanh(x @ w.T)


def residual_layer(w: jax.Array, x: jax.Array) -> jax.Array:
    return x + jax.nn.gelu(jax.nn.standardize(x) @ w.T)


def tracing() -> str:
    """The time to trace and lower an unrolled model."""

    def lower(wrap: Callable[[Apply], Apply], layer: Apply, layers: int) -> object:
        def apply(weights: list[jax.Array], x: jax.Array) -> jax.Array:
            return functools.reduce(lambda x, w: layer(w, x), weights, x)

        weights = [jax.ShapeDtypeStruct((WIDTH, WIDTH), jnp.bfloat16)] * layers
        return jax.jit(wrap(apply)).lower(weights, jax.ShapeDtypeStruct((WIDTH,), jnp.float32))

    rows, wraps = [], {"plain": lambda fn: fn, "fast": jax_gemv.accelerate}
    for layer, layers in itertools.product((bare_layer, residual_layer), (10, 100, 1000)):
        run = functools.partial(lower, layer=layer, layers=layers)
        plain, fast = race({name: eager(run, [wrap]) for name, wrap in wraps.items()}, 3).values()
        times = (f"{found.seconds * 1e3:.0f} ms" for found in (plain, fast))
        rows.append([f"{layers} x {layer.__name__}", *times, f"{plain.speedup_over(fast):.2f}x"])
    return as_text(["model", "plain", "accelerated", "ratio"], rows)


TABLES = {"speed": speed, "depth": depth, "tracing": tracing}


if __name__ == "__main__":
    for table in sys.argv[1:] or TABLES:
        print(TABLES[table](), end="\n\n", flush=True)
