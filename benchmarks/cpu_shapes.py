"""Random products, and a race that is quick enough for hundreds of them."""

import math
import time
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

import jax_gemv
from jax_gemv._measure.cases import PEER_SLACK, Case
from jax_gemv._measure.timing import Contender, Timing, compiled
from jax_gemv._planning.heuristic import Candidate, candidates
from jax_gemv._planning.problem import Problem
from jax_gemv._planning.tuning import pinned
from jax_gemv._product.explaining.plan import decisions
from jax_gemv._runtime import native
from jax_gemv._weights.formats import BLOCK, FORMATS

K = TypeVar("K", bound=Hashable)

SIDES = (32, 8192)
MOST_WEIGHTS = 1 << 24
MOST_PRODUCTS = 1 << 28
"""Multiply-adds, which take some 5 ms."""
COPIES = 2
SAMPLE_SECONDS = 1e-3
OUTCLASSED = 1.5
"""What is so many times slower than the best in the first rounds gets no more."""


@dataclass(frozen=True)
class Shape(Case):
    """A case that may be a batch of products, on matrices that may be picked from a stack."""

    batch: int = 1
    picked: bool = False

    def __str__(self) -> str:
        name = f"{self.batch} x {super().__str__()}" if self.batch > 1 else super().__str__()
        return f"{name}, picked" if self.picked else name

    def operands(self) -> tuple[Any, jax.Array]:
        a, x = super().operands()
        if self.batch == 1 and not self.picked:
            return a, x
        return jax.tree.map(lambda v: _copy(np.broadcast_to(v, (self.batch, *v.shape))), (a, x))

    def ours(self, a: Any, x: jax.Array, kernel: str | None = None) -> jax.Array:
        if self.picked:  # By an index that XLA can't foresee.
            index = jnp.isnan(x.ravel()[0]).astype(np.int32)
            return jax_gemv.matvec(a, x[0], index=index)
        return (jax.vmap(super().ours) if self.batch > 1 else super().ours)(a, x)


def _copy(values: Any) -> jax.Array:
    return jnp.asarray(np.array(values))


def log_uniform(rng: np.random.Generator, least: float, most: float) -> int:
    return round(math.exp(rng.uniform(math.log(least), math.log(most))))


def random_sides(
    rng: np.random.Generator, format: str, vectors: int, sides: tuple[int, int] = SIDES
) -> tuple[int, int]:
    """Rows and columns. A quantized row has whole groups."""
    kind = FORMATS[format]
    while True:
        rows, columns = log_uniform(rng, *sides), log_uniform(rng, *sides)
        columns += -columns % (kind.span or BLOCK if kind.quantized else 1)
        if rows * columns <= min(MOST_WEIGHTS, MOST_PRODUCTS / vectors):
            return rows, columns


class Track:
    """A shape's operands, on which to compile contenders. Use it within `shape.precision()`."""

    def __init__(self, shape: Case) -> None:
        self.shape = shape
        a, self._x = shape.operands()
        self._copies = [a, *(jax.tree.map(_copy, a) for _ in range(COPIES - 1))]
        (decision,) = decisions(jax_gemv.explain(shape.ours, a, self._x))
        self.problem: Problem = decision.problem

    def contender(self, form: Callable[[Any, jax.Array], jax.Array]) -> Contender:
        return compiled(form, self._copies, self._x)

    def planned(self, candidate: Candidate) -> Contender:
        with pinned(native.cpu(), {self.problem: candidate}):
            return self.contender(self.shape.ours)

    def candidates(self) -> dict[str, Candidate]:
        """The best ranked launch of each kernel and method, the heuristic's choice first."""
        found: dict[str, Candidate] = {}
        for candidate in candidates(self.problem, native.cpu()):
            params = candidate.launch.params
            ways = [f"{name}={params[name]}" for name in _WAYS if params.get(name)]
            found.setdefault(" ".join([candidate.kernel, *ways]), candidate)
        return found

    def check(self, contenders: Iterable[Contender]) -> None:
        """Raises unless all agree as closely as a peer must. Tests hold the kernels to float64."""
        first, *others = (np.asarray(each.result, np.float64) for each in contenders)
        for other in others:
            if not np.abs(other - first).max() <= PEER_SLACK * np.abs(first).max():
                raise ArithmeticError(f"The results for {self.shape} differ, so it isn't timed.")


_WAYS = ("method", "swapped", "multiply_sum")


def _sample(contender: Contender, passes: int) -> float:
    started = time.perf_counter()
    contender.run(passes)
    return time.perf_counter() - started


def _passes(contender: Contender) -> int:
    contender.run(1)
    passes = 1
    while (seconds := _sample(contender, passes)) < SAMPLE_SECONDS:
        passes = math.ceil(2 * passes * SAMPLE_SECONDS / seconds)
    return passes


def quick_race(contenders: Mapping[K, Contender], heats: int, finals: int = 0) -> dict[K, Timing]:
    """As `race`, with short samples. Those that aren't outclassed in the heats run the finals."""
    passes = {name: _passes(contender) for name, contender in contenders.items()}
    samples: dict[K, list[float]] = {name: [] for name in contenders}
    running = list(contenders)
    for finished in range(heats + finals):
        if finished == heats:
            best = min(map(min, samples.values()))
            running = [name for name in running if min(samples[name]) < OUTCLASSED * best]
        for name in running if len(running) > 1 or finished < heats else ():
            products = passes[name] * contenders[name].products
            samples[name].append(_sample(contenders[name], passes[name]) / products)
    return {name: Timing(tuple(found)) for name, found in samples.items()}
