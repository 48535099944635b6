"""The benchmark's parts for unmodified MLPs on one vector, with and without `accelerate`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from cpu_report import PLAIN, Goal, Result, ratio, table, time_of
from peers import lead_over

import jax_gemv
from jax_gemv._measure.cases import OURS
from jax_gemv._measure.timing import Timing, cold_copies, compiled, eager, race

WIDTH = 4096
LAYERS = 4
# Each layer rounds its result to bf16, and either side may round it the other way.
TOLERANCE = 2 * LAYERS * 2.0**-8
AS_WRITTEN, WIDENED = f"{PLAIN} as written", f"{PLAIN} on f32 weights"

Apply = Callable[[Any, jax.Array], Any]


def flax_mlp() -> tuple[Apply, Any]:
    from flax import nnx

    rngs = nnx.Rngs(0)
    layers = [nnx.Linear(WIDTH, WIDTH, param_dtype=jnp.bfloat16, rngs=rngs) for _ in range(LAYERS)]
    graph, state = nnx.split(nnx.Sequential(*(f for layer in layers for f in (layer, jnp.tanh))))
    return lambda state, x: nnx.merge(graph, state)(x), state


def equinox_mlp() -> tuple[Apply, Any]:
    import equinox as eqx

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
    "A `scan` of 32 f32 layers of 1024": scanned_mlp,
}


def weight_gradient(apply: Apply) -> Apply:
    return jax.grad(lambda weights, x: apply(weights, x).sum(dtype=jnp.float32))


def check(ours: Any, theirs: Any) -> None:
    for pair in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        found, expected = map(functools.partial(np.asarray, dtype=np.float32), pair)
        error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
        if not error <= TOLERANCE:
            raise ArithmeticError(f"The accelerated result is off by {error:.1e}, so isn't timed.")


def compare(
    plain: Apply, ours: Apply, weights: Any, dtype: Any = None, widened: bool = False
) -> dict[str, Timing]:
    like = jax.tree.leaves(weights)[0]
    x = jax.random.normal(jax.random.key(1), like.shape[-1:], dtype or like.dtype)
    copies = cold_copies(weights)
    contenders = {AS_WRITTEN: compiled(plain, copies, x), OURS: compiled(ours, copies, x)}
    check(contenders[OURS].result, contenders[AS_WRITTEN].result)
    if widened:
        weights, x = jax.tree.map(lambda leaf: leaf.astype(jnp.float32), (weights, x))
        contenders[WIDENED] = compiled(plain, cold_copies(weights), x)
    return race(contenders, rounds=5)


def mlp(case: str) -> Result:
    plain, weights = MODELS[case]()
    ours = jax_gemv.accelerate(plain)
    timings = compare(plain, ours, weights, widened="bf16" in case)
    gradients = compare(weight_gradient(plain), weight_gradient(ours), weights)
    return Result.of(
        timings,
        Goal("speed against plain JAX's best", lead_over(timings, PLAIN), 1),
        Goal("speed of the weight gradient", lead_over(gradients, PLAIN), 1),
    )


def _indexed(stack: jax.Array, x: jax.Array) -> jax.Array:
    def layer(x: jax.Array, i: jax.Array) -> tuple[jax.Array, None]:
        return jnp.tanh(jax_gemv.matvec(stack, x, index=i)), None

    return jax.lax.scan(layer, x, jnp.arange(len(stack)))[0]


def depth(case: str) -> Result:
    """The weight gradient of a scan, which must not cost more for each layer as it gets deeper."""
    plain, stack = scanned_mlp(int(case.split()[0]), 512, jnp.bfloat16)
    ours = _indexed if "index=" in case else jax_gemv.accelerate(plain)
    timings = compare(weight_gradient(plain), weight_gradient(ours), stack, jnp.float32)
    return Result.of(timings, Goal("speed against plain JAX", lead_over(timings, PLAIN), 0))


def bare_layer(w: jax.Array, x: jax.Array) -> jax.Array:
    """The worst case, with next to nothing for JAX itself to trace."""
    return jnp.tanh(x @ w.T)


def residual_layer(w: jax.Array, x: jax.Array) -> jax.Array:
    return x + jax.nn.gelu(jax.nn.standardize(x) @ w.T)


def tracing(case: str) -> Result:
    """The time to trace and lower an unrolled model."""
    layer = bare_layer if "bare" in case else residual_layer
    weights = [jax.ShapeDtypeStruct((WIDTH, WIDTH), jnp.bfloat16)] * int(case.split()[0])

    def lower(wrap: Callable[[Apply], Apply]) -> object:
        def apply(weights: list[jax.Array], x: jax.Array) -> jax.Array:
            return functools.reduce(lambda x, w: layer(w, x), weights, x)

        return jax.jit(wrap(apply)).lower(weights, jax.ShapeDtypeStruct((WIDTH,), jnp.float32))

    wraps = {PLAIN: lambda fn: fn, OURS: jax_gemv.accelerate}
    timings = race({name: eager(lower, [wrap]) for name, wrap in wraps.items()}, 5)
    return Result.of(timings, Goal("time against plain JAX", 1 / lead_over(timings, PLAIN), 0))


PARTS: dict[str, Any] = {
    "mlps": (mlp, list(MODELS)),
    "depth": (depth, [f"{n} layers, {by}" for n in (10, 100) for by in ("accelerate", "index=")]),
    "tracing": (
        tracing,
        [f"{n} {kind} layers" for kind in ("residual", "bare") for n in (100, 1000)],
    ),
}
_MLPS = {"Plain JAX": time_of(AS_WRITTEN), "With f32 weights": time_of(WIDENED)}
_MLPS |= {"Under `accelerate`": time_of(OURS), "Against the faster": ratio("best", ".1f")}
_MLPS |= {"The weight gradient": ratio("gradient", ".1f")}
_TRACING = {"Plain JAX, ms": time_of(PLAIN), "Under `accelerate`, ms": time_of(OURS)}
TABLES = {"mlps": table("mlps", "Model", _MLPS), "tracing": table("tracing", "Model", _TRACING)}
