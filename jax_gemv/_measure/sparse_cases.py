"""The sparse products that `check`, `bench` and the benchmarks run."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_gemv._api.matvec import matvec, vecmat
from jax_gemv._measure.cases import Product
from jax_gemv._measure.timing import Contender
from jax_gemv._product.form import sum_dtype
from jax_gemv._product.verifying.bound import error_share, wide
from jax_gemv._product.verifying.random_operands import host_floats

PATTERNS = ("poisson2d", "poisson3d", "random", "power-law")
DEGREE = 16
"""The entries in a graph's row, on average."""


@functools.lru_cache(1)
def places(pattern: str, size: int) -> tuple[np.ndarray, np.ndarray, int]:
    """The rows and columns of the entries, sorted, and the matrix's side, which is about `size`."""
    rng = np.random.default_rng(0)
    if pattern.startswith("poisson"):
        rank = int(pattern[-2])
        side = max(round(size ** (1 / rank)), 1)
        grid = np.arange(size := side**rank).reshape([side] * rank)
        lines = [np.moveaxis(grid, axis, 0) for axis in range(rank)]
        pairs = [(grid, grid), *((g[1:], g[:-1]) for g in lines), *((g[:-1], g[1:]) for g in lines)]
        rows, columns = (np.concatenate(each, axis=None) for each in zip(*pairs, strict=True))
    elif pattern == "random":
        rows, columns = np.arange(size).repeat(DEGREE), rng.integers(0, size, DEGREE * size)
    else:  # Both a row's and a column's number of entries fall off as a power of its rank.
        ranks = (size * rng.random((2, DEGREE * size)) ** 3).astype(int)
        rows, columns = (rng.permutation(size)[each] for each in ranks)
    rows, columns = np.divmod(np.unique(rows * size + columns), size)
    return rows, columns, size


@dataclass(frozen=True)
class SparseCase:
    pattern: str
    dtype: str = "float32"
    kind: str = "BCSR"
    transposed: bool = False
    size: int = 1 << 18
    vectors: int = 1

    def __str__(self) -> str:
        vectors = f", {self.vectors} vectors" if self.vectors > 1 else ""
        name = "vecmat" if self.transposed else "matvec"
        return f"{self.pattern} {self.dtype} {self.kind} {name}{vectors}"

    def precision(self) -> Any:
        return jax.enable_x64(self.dtype in ("float64", "complex128"))

    def operands(self) -> tuple[Any, jax.Array]:
        from jax.experimental import sparse

        rng, (rows, columns, size) = np.random.default_rng(0), places(self.pattern, self.size)
        indices = [np.stack([rows, columns], 1)]
        if self.kind == "BCSR":
            indices = [columns, np.searchsorted(rows, np.arange(size + 1))]
        leaves = host_floats(rng, rows.shape, self.dtype), *(i.astype(np.int32) for i in indices)
        a = getattr(sparse, self.kind)(leaves, shape=(size, size), indices_sorted=True)
        shape = (self.vectors, size) if self.vectors > 1 else (size,)
        return a, jnp.asarray(host_floats(rng, shape, sum_dtype(jnp.dtype(self.dtype))))

    def ours(self, a: Any, x: jax.Array) -> jax.Array:
        return vecmat(x, a) if self.transposed else matvec(a, x)

    def plain_forms(self) -> dict[str, Product]:
        def matmul(a: Any, x: jax.Array) -> jax.Array:
            if not self.transposed:
                return (a @ x.T).T
            return x.conj() @ (a.to_bcoo() if self.kind == "BCSR" else a)

        return {"@": matmul}

    def share(self, result: Any, a: Any, x: Any) -> float:
        """The largest error, as a share of the bound: an eps of the sizes for each term."""
        rows, columns, size = places(self.pattern, self.size)
        outputs, inputs = (columns, rows) if self.transposed else (rows, columns)
        terms = wide(a.data) * (wide(x).conj() if self.transposed else wide(x))[..., inputs]
        exact, sizes = np.zeros(x.shape, terms.dtype), np.zeros(x.shape)
        np.add.at(exact.T, outputs, terms.T)
        np.add.at(sizes.T, outputs, abs(terms).T)
        counts = np.bincount(outputs, minlength=size) + 4
        return error_share(np.asarray(result), exact, counts * jnp.finfo(x.dtype).eps * sizes)

    def check(self, contenders: dict[str, Contender], a: Any, x: jax.Array) -> None:
        for name, contender in contenders.items():
            if not self.share(contender.result, a, x) <= 1:
                raise ArithmeticError(
                    f"The result of {name} is wrong on {self}, so it isn't timed."
                )

    def nbytes(self, a: Any, x: jax.Array) -> float:
        """What the product must move: the matrix, the vectors and the results."""
        return sum(leaf.nbytes for leaf in jax.tree.leaves(a)) + 2 * x.nbytes
