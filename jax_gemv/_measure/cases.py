"""The products that `check`, `bench` and the benchmarks run, in our spelling and in plain JAX's."""

import functools
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_gemv._api.matvec import matvec, vecmat
from jax_gemv._composites.gram_matvec import gram_matvec
from jax_gemv._measure.accuracy import Expected
from jax_gemv._measure.timing import Contender
from jax_gemv._product.verifying.random_operands import COMPLEX, random_matrix
from jax_gemv._weights.formats import FORMATS, SUPERBLOCK, Format
from jax_gemv._weights.quantized_matrix import QuantizedMatrix

OURS = "jax_gemv"
READ = "read"
GROUP_SIZE = 32
PEER_SLACK = 0.04
"""Derived: a peer that rounds `x` to 8 bits is off by about an eighth of this, and at most half."""
ROUNDING_SLACK = PEER_SLACK / 128
"""Derived: the same for 16 bits, below the largest of a longer run."""

Product = Callable[[Any, jax.Array], jax.Array]


@dataclass(frozen=True)
class Case:
    """A product on a stored matrix of `rows` by `columns`."""

    format: str
    rows: int = 4096
    columns: int = 4096
    vectors: int = 1
    transposed: bool = False
    x_dtype: str = ""
    """By default the matrix's own type, or f32 for a quantized one."""
    structure: str = "general"
    """An `assume_a`, or "gram" for `gram_matvec`."""
    counted: int | None = None
    """The argument `rows`."""
    rounds: bool = False
    """Whether it passes `precision="default"`."""

    def __str__(self) -> str:
        name = "vecmat" if self.transposed else "matvec"
        name = {"general": name, "gram": "gram_matvec"}.get(self.structure, self.structure)
        vectors = f", {self.vectors} vectors" if self.vectors > 1 else ""
        types = f"{self.format} with {self.x_dtype}" if self.x_dtype else self.format
        counted = "" if self.counted is None else f", rows={self.counted}"
        rounds = ", 16 bits" if self.rounds else ""
        return f"{types} {name} {self.rows}x{self.columns}{vectors}{counted}{rounds}"

    @property
    def stored(self) -> Format:
        """What the kernels read."""
        return FORMATS[COMPLEX.get(self.format, self.format)]

    def precision(self) -> Any:
        """A context in which the case's types exist."""
        return jax.enable_x64(bool({self.format, self.x_dtype} & {"float64", "complex128"}))

    def operands(self) -> tuple[Any, jax.Array]:
        rng = np.random.default_rng(0)
        size = SUPERBLOCK if self.stored.subscales else GROUP_SIZE
        group_size = size if self.columns % size == 0 else None
        a = random_matrix(rng, self.format, (self.rows, self.columns), group_size)
        if self.structure in ("symmetric", "hermitian"):
            a = a + (a.T.conj() if self.structure == "hermitian" else a.T)
        depth = self.rows if self.transposed else self.columns
        shape = (self.vectors, depth) if self.vectors > 1 else depth
        dtype = self.x_dtype or ("float32" if self.stored.quantized else self.format)
        x: Any = rng.standard_normal(shape)
        x = x + 1j * rng.standard_normal(shape) if dtype in COMPLEX else x
        return a, jnp.asarray(x.astype(jnp.dtype(dtype)))

    def ours(self, a: Any, x: jax.Array, kernel: str | None = None) -> jax.Array:
        if self.structure == "gram":
            return gram_matvec(a, x, kernel=kernel)
        options: Any = {"rows": self.counted, "assume_a": self.structure, "kernel": kernel}
        options["precision"] = "default" if self.rounds else None
        return vecmat(x, a, **options) if self.transposed else matvec(a, x, **options)

    def nbytes(self, a: Any, x: jax.Array) -> float:
        """What the product must read of the matrix."""
        return a.nbytes * min(self.counted or self.rows, self.rows) / self.rows

    def _dense(self, a: Any) -> jax.Array:
        if self.counted is None:
            return dense(a)
        return jnp.where(np.arange(self.rows)[:, None] < self.counted, dense(a), 0)

    def expected(self, a: Any, x: Any) -> Expected:
        if self.structure == "gram":
            return Expected.of_gram(a, x)
        if self.counted is not None and isinstance(a, QuantizedMatrix):
            raise ValueError("A case with rows= needs a dense matrix.")
        return Expected(a if self.counted is None else self._dense(a), x, self.transposed)

    def plain_forms(self) -> dict[str, Product]:
        """Plain JAX at our accuracy. The forms differ tenfold, and each wins somewhere."""
        precision = "default" if jax.default_backend() == "cpu" else "highest"

        def by_name(a: jax.Array, x: jax.Array, transposed: bool) -> jax.Array:
            with jax.default_matmul_precision(precision):
                return jnp.vecmat(x, a) if transposed else jnp.matvec(a, x)

        def matmul(a: jax.Array, x: jax.Array, transposed: bool) -> jax.Array:
            product = functools.partial(jnp.matmul, precision=precision)
            return product(x.conj(), a) if transposed else product(a, x.T).T

        def multiply_and_sum(a: jax.Array, x: jax.Array, transposed: bool) -> jax.Array:
            wide = a.astype(jnp.result_type(a, x, jnp.float32))
            summed, kept = (-2, -1) if transposed else (-1, -2)
            terms = wide * jnp.expand_dims(x.conj() if transposed else x, kept)
            return terms.sum(summed).astype(
                x.dtype if self.stored.quantized else jnp.result_type(a, x)
            )

        def whole(form: Any, a: Any, x: jax.Array) -> jax.Array:
            out = form(self._dense(a), x, self.transposed)
            return form(a, out, True).conj() if self.structure == "gram" else out

        forms = {"jnp": by_name, "@": matmul, "multiply, sum": multiply_and_sum}
        return {name: functools.partial(whole, form) for name, form in forms.items()}

    def wrong(
        self, contenders: dict[str, Contender], a: Any, x: jax.Array, ours: Container[str] = (OURS,)
    ) -> list[str]:
        """Those that disagree with float64. Peers may round `x` for weights of up to 16 bits."""
        expected, slack = self.expected(a, x), PEER_SLACK if self.stored.bits <= 16 else 0
        results = ((name, each.result) for name, each in contenders.items())
        own = ROUNDING_SLACK if self.rounds else 0
        return [n for n, y in results if not expected.is_right(y, own if n in ours else slack)]

    def check(self, contenders: dict[str, Contender], a: Any, x: jax.Array) -> None:
        if wrong := self.wrong(contenders, a, x):
            raise ArithmeticError(
                f"The result of {wrong[0]} is wrong on {self}, so it isn't timed."
            )


def dense(a: Any, dtype: Any = jnp.float32) -> jax.Array:
    return a.dequantize(dtype) if isinstance(a, QuantizedMatrix) else a
