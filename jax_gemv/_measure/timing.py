"""Times products fairly, on JAX's default device: for `autotune`, `bench` and benchmarks/.

    copies = cold_copies(a)
    timings = race({"ours": compiled(matvec, copies, x), "read": streaming_read(a.nbytes)})
    share = timings["ours"].speedup_over(timings["read"])

Machines drift, so compare only the timings of one race.
"""

import functools
import math
import random
import statistics
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gemv._runtime import gpus, native

K = TypeVar("K", bound=Hashable)
Product = Callable[..., Any]

CACHE_MULTIPLE = 8
"""Copies total this many times the last cache, which may keep a part of any cycle of reads."""
MAX_TOTAL_BYTES = 1 << 30
MAX_COPIES = 128
"""Each copy is one more product to compile."""
WARM_COPIES = 8
SAMPLE_SECONDS = 0.02
"""The least time for one sample: hundreds of times a dispatch from Python."""
PASS_SECONDS = 0.1
"""A product too slow for memory to matter runs on only as many copies as fit in this time."""
_NO_HOISTING: dict[str, Any] = {"xla_disable_hlo_passes": "while-loop-invariant-code-motion"}
"""Otherwise XLA widens or dequantizes each matrix once, before the timed loop."""
_ONE_GRAPH: dict[str, Any] = {
    "xla_gpu_graph_min_graph_size": 1,
    "xla_gpu_command_buffer_scheduling_mode": "SERIALIZE",
}
"""However few the kernels, they are a CUDA graph in which each waits for the one before."""
GRAPH_PRODUCTS = 64
GRAPH_BYTES = 8e9
"""A graph holds either so many products or so many bytes, beside which its own launch is small."""


@dataclass(frozen=True)
class Contender:
    run: Callable[[int], object]
    """Makes that many passes, and waits for them."""
    products: float
    """How many one pass computes."""
    result: Any = None
    """One product's result, to check before believing its time."""


@dataclass(frozen=True)
class Timing:
    samples: tuple[float, ...]
    """Seconds per product, in each round."""

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)

    @property
    def noise(self) -> float:
        """The median deviation of the samples, as a share of `seconds`."""
        return statistics.median(abs(s - self.seconds) for s in self.samples) / self.seconds

    def speedup_over(self, other: "Timing") -> float:
        """The median of the rounds' ratios, from which slow drift cancels."""
        return statistics.median(b / a for a, b in zip(self.samples, other.samples, strict=True))


def _on_cpu() -> bool:
    return next(iter(jnp.zeros(()).devices())).platform == "cpu"


def _cache_bytes() -> int:
    if not _on_cpu():
        return getattr(gpus.device_of("cuda"), "l2_bytes", 64 << 20)
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return max((int(size.read_text().strip("K\n")) << 10 for size in sizes), default=64 << 20)


def copy_count(nbytes: int) -> int:
    """How many copies to cycle through. What is too small to outgrow the cache is timed in it."""
    total = min(CACHE_MULTIPLE * _cache_bytes(), MAX_TOTAL_BYTES)
    if nbytes * MAX_COPIES * 4 < total:
        return WARM_COPIES
    return min(math.ceil(total / nbytes), MAX_COPIES)


def cold_copies(matrix: Any) -> list[Any]:
    """Copies of a pytree of arrays, enough that each has left the cache when its turn returns."""
    count = copy_count(sum(leaf.nbytes for leaf in jax.tree.leaves(matrix)))
    return [jax.tree.map(jnp.array, matrix) for _ in range(count)]


@functools.cache
def _cpu_target(name: str) -> str:
    handler = native.load("_cpu").timing_handlers()[name]
    jax.ffi.register_ffi_target(native.target(name), handler, platform="cpu")
    return native.target(name)


def _cpu_pass(product: Product, copies: list[Any], x: jax.Array) -> jax.Array:
    """XLA on a CPU ignores barriers and overlaps independent work, but can't see into a call."""
    like = jax.ShapeDtypeStruct(x.shape, x.dtype)
    after = jax.ffi.ffi_call(_cpu_target("after"), like, input_output_aliases={0: 0})
    for copy in copies:
        x = after(x, *jax.tree.leaves(product(copy, x)))
    return x


def _gpu_pass(product: Product, copies: list[Any], carry: Any) -> Any:
    """Barriers cost no launch. They keep the order, and keep work on a matrix inside the loop."""
    x, results = carry[0], []
    for copy in copies:
        copy, x = lax.optimization_barrier((copy, x))
        x, result = lax.optimization_barrier((x, product(copy, x)))
        results.append(result)
    return x, results


def _seconds(run: Callable[[], object]) -> float:
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


def graph_order(copies: Sequence[Any]) -> list[int]:
    """The copies that one CUDA graph reads, in turn: XLA's graph and a peer's alike."""
    nbytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(copies[0]))
    products = min(GRAPH_BYTES / nbytes, GRAPH_PRODUCTS)
    return list(range(len(copies))) * math.ceil(products / len(copies))


def graph_loop(
    product: Product, order: Sequence[int], replays: int, *operands: Any
) -> jax.stages.Compiled:
    """A program of `(copies, x, rest)` that replays one CUDA graph of the products in `order`.

    The count of replays is a constant. With a traced one, XLA would copy the loop's condition to
    the host after each, and leave the GPU idle meanwhile.
    """

    def loop(copies: list[Any], x: jax.Array, rest: Any) -> Any:
        def body(_: jax.Array, carry: Any) -> Any:
            return _gpu_pass(lambda a, x: product(a, x, *rest), [copies[i] for i in order], carry)

        result = jax.tree.map(jnp.zeros_like, jax.eval_shape(product, copies[0], x, *rest))
        return lax.fori_loop(0, replays, body, (x, [result] * len(order)))

    return jax.jit(loop).lower(*operands).compile(_NO_HOISTING | _ONE_GRAPH)


def _gpu_contender(product: Product, seconds: float, *operands: Any) -> Contender:
    """Only the last pass is waited for, so the host stays ahead. The result is the graph's own."""
    order = graph_order(operands[0])[: math.ceil(PASS_SECONDS / seconds)]
    replays = math.ceil(SAMPLE_SECONDS / (seconds * len(order)))
    executable = graph_loop(product, order, replays, *operands)

    def run(passes: int) -> Any:
        for _ in range(passes - 1):
            executable(*operands)
        return jax.block_until_ready(executable(*operands))

    return Contender(run, replays * len(order), run(2)[-1][-1])


def _cpu_contender(product: Product, seconds: float, *operands: Any) -> Contender:
    copies = operands[0][: math.ceil(PASS_SECONDS / seconds)]
    operands = (copies, *operands[1:])

    def loop(passes: jax.Array, copies: list[Any], x: jax.Array, rest: Any) -> jax.Array:
        def body(_: jax.Array, x: jax.Array) -> jax.Array:
            return _cpu_pass(lambda a, x: product(a, x, *rest), copies, x)

        return lax.fori_loop(0, passes, body, x)

    executable = jax.jit(loop).lower(np.int32(1), *operands).compile(_NO_HOISTING)

    def run(passes: int) -> None:
        jax.block_until_ready(executable(np.int32(passes), *operands))

    return Contender(run, len(copies))


def compiled(product: Product, copies: Sequence[Any], x: Any, *rest: Any) -> Contender:
    """`product(copy, x, *rest)` for each copy in turn, inside one compiled loop.

    It compiles at once, so call it within whatever context `product` needs. `x` is an array.
    """
    x, rest = jax.tree.map(jnp.asarray, (x, rest))
    once = jax.jit(product).lower(copies[0], x, *rest).compile()
    result = jax.block_until_ready(once(copies[0], x, *rest))
    seconds = _seconds(lambda: jax.block_until_ready(once(copies[0], x, *rest)))
    if _on_cpu():
        return replace(_cpu_contender(product, seconds, list(copies), x, rest), result=result)
    return _gpu_contender(product, seconds, list(copies), x, rest)


def temporaries(fn: Callable[..., Any], *args: Any) -> int:
    """The bytes that the compiled function needs beside its arguments and results."""
    memory: Any = jax.jit(fn).lower(*args).compile().memory_analysis()
    return memory.temp_size_in_bytes


def eager(product: Callable[[Any], Any], matrices: Sequence[Any] = (None,)) -> Contender:
    """`product(matrix)` for each in turn, called from Python: for peers, and for whole programs."""

    def run(passes: int) -> None:
        for matrix in list(matrices) * passes:
            jax.block_until_ready(product(matrix))

    return Contender(run, len(matrices), product(matrices[0]))


def _read(words: jax.Array, x: jax.Array) -> Any:
    return jax.ffi.ffi_call(_cpu_target("read"), jax.ShapeDtypeStruct((), jnp.uint32))(words, x)


@functools.cache
def _stream() -> Contender:
    """Its products are bytes."""
    move, trips, size = (_read, 1, 16) if _on_cpu() else (jnp.bitwise_xor, 2, 64)
    words = jnp.arange(size << 20, dtype=jnp.uint32)
    contender = compiled(move, cold_copies(words), jnp.ones(1, jnp.uint32))
    return Contender(contender.run, contender.products * trips * words.nbytes)


def streaming_read(nbytes: float) -> Contender:
    """Just moves so many bytes: by reading them on the CPU, and as a copy does on a GPU."""
    return replace(_stream(), products=_stream().products / nbytes)


def _passes_per_sample(contender: Contender, least: float) -> int:
    passes = 1
    contender.run(passes)  # A first run is slow.
    while (seconds := _seconds(functools.partial(contender.run, passes))) < least / 2:
        passes = math.ceil(passes * least / seconds)
    return math.ceil(passes * least / seconds)


def race(
    contenders: Mapping[K, Contender],
    rounds: int = 7,
    pause: float = 0,
    sample_seconds: float = 0,
) -> dict[K, Timing]:
    """Times the contenders in turn, round after round.

    Each round has another order, since a contender is slowed by what ran before it.

    Args:
        pause: Seconds to wait before each sample, for another library's threads to stop spinning.
        sample_seconds: In place of `SAMPLE_SECONDS`.
    """
    least = sample_seconds or SAMPLE_SECONDS
    passes = {name: _passes_per_sample(each, least) for name, each in contenders.items()}
    samples: dict[K, list[float]] = {name: [] for name in contenders}
    for seed in range(rounds):
        for name, contender in random.Random(seed).sample(list(contenders.items()), len(passes)):
            time.sleep(pause)
            contender.run(1)  # Absorbs what the last one left behind, such as freeing its memory.
            seconds = _seconds(functools.partial(contender.run, passes[name]))
            samples[name].append(seconds / (passes[name] * contender.products))
    return {name: Timing(tuple(found)) for name, found in samples.items()}
