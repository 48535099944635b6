"""The products that the GPU benchmark times."""

import dataclasses
import functools
import random
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_gemv._measure.accuracy import Expected
from jax_gemv._measure.cases import Case, Product, dense
from jax_gemv._product.verifying.random_operands import random_matrix
from jax_gemv._weights.formats import FORMATS, QUANTIZED, WHOLE_CODES

MOST_SUMMED_VECTORS = 16
"""With more, a multiply and sum is far behind the dot, and slow to time."""


@dataclass(frozen=True)
class GpuCase(Case):
    """Float matrices are made on the device, since some are gigabytes."""

    group_size: int = 128

    @property
    def is_for_solvers(self) -> bool:
        """Whether it is other than a whole real matrix with vectors of its own type."""
        is_plain = self.format in FORMATS and self.structure == "general"
        return not is_plain or bool(self.x_dtype) or self.counted is not None

    def __str__(self) -> str:
        format = self.stored
        is_open = format.quantized and format.group_size is None
        return super().__str__() + (f", groups of {self.group_size}" if is_open else "")

    def shrunk(self) -> "GpuCase":
        """Small enough for the emulator."""
        rows, columns = (min(size, 256 - size % 2) for size in (self.rows, self.columns))
        counted = self.counted and self.counted * rows // self.rows
        return dataclasses.replace(self, rows=rows, columns=columns, counted=counted)

    def operands(self) -> tuple[Any, jax.Array]:
        """`x` has the matrix's type, and is bf16 for a quantized one."""
        rng, stored = np.random.default_rng(0), (self.rows, self.columns)
        if self.is_for_solvers:
            return super().operands()
        if FORMATS[self.format].quantized:
            dtype, a = "bfloat16", random_matrix(rng, self.format, stored, self.group_size)
        else:
            dtype = self.format
            a = jax.jit(lambda: jax.random.uniform(jax.random.key(0), stored, dtype, -1, 1))()
        depth = self.rows if self.transposed else self.columns
        shape = (self.vectors, depth) if self.vectors > 1 else (depth,)
        return a, jnp.asarray(rng.standard_normal(shape).astype(dtype))

    def plain_forms(self) -> dict[str, Product]:
        """XLA's two forms. Only f32 needs a precision to be as accurate as ours."""
        if self.is_for_solvers:
            forms = super().plain_forms()
            return {"XLA dot": forms["@"], "XLA sum": forms["multiply, sum"]}
        precision = "highest" if self.format == "float32" else None

        def dot(a: Any, x: jax.Array) -> jax.Array:
            axis = 0 if self.transposed else 1
            return jnp.tensordot(x, dense(a, x.dtype), (x.ndim - 1, axis), precision=precision)

        forms = {"XLA dot": dot}
        if self.vectors <= MOST_SUMMED_VECTORS:
            forms["XLA sum"] = super().plain_forms()["multiply, sum"]
        return forms

    def expected(self, a: Any, x: Any) -> Expected:
        if self.is_for_solvers:
            return super().expected(a, x)
        return Expected(a, x, self.transposed, sampled=True)


def _layers(hidden: int, keys: int, feed_forward: int, words: int) -> list[tuple[int, int]]:
    inputs = [(outputs, hidden) for outputs in (hidden, keys, feed_forward, words)]
    return [*inputs, (hidden, feed_forward)]


def _both_layouts(format: str, outputs: int, depth: int, vectors: int = 1) -> list[GpuCase]:
    return [
        GpuCase(format, outputs, depth, vectors),
        GpuCase(format, depth, outputs, vectors, True),
    ]


MODEL_SHAPES = [
    *_layers(4096, 1024, 14336, 128256),  # Llama-3-8B
    *_layers(8192, 1024, 28672, 128256),  # Llama-3-70B
    *_layers(576, 192, 1536, 49152),  # SmolLM2-135M
]
OTHER_SHAPES = [*((1 << n, 1 << n) for n in range(10, 15)), (64, 65536), (65536, 64), (4096, 4095)]

COMMON_IN_FILES = ("q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "q5_0", "iq4_xs", "mxfp4", "nvfp4")

MODEL_CASES = [GpuCase("bfloat16", *shape) for shape in MODEL_SHAPES]
EIGHT_VECTORS = _both_layouts("bfloat16", 8192, 8192, 8)
QUANTIZED_GOALS = {GpuCase("int8", 8192, 8192): 1.7, GpuCase("int4", 8192, 8192): 2.5}
SOLVER_CASES = [
    *(
        GpuCase(format, transposed=transposed, x_dtype=x_dtype, counted=counted)
        for format, x_dtype, counted in [
            ("complex64", "", None),
            ("complex128", "", None),
            ("float32", "complex64", None),
            ("float32", "float64", None),
            ("bfloat16", "float64", None),
            ("bfloat16", "", 512),
        ]
        for transposed in (False, True)
    ),
    *(GpuCase("float32", structure=structure) for structure in ("symmetric", "gram")),
]
GOAL_CASES = [
    *QUANTIZED_GOALS,
    *EIGHT_VECTORS,
    *(GpuCase("bfloat16", size, size, transposed=True) for size in (8192, 16384)),
    *MODEL_CASES,
]


@functools.cache
def sweep() -> list[GpuCase]:
    """Shuffled, so that a run that is cut short has some of each kind."""
    products = [("bfloat16", m, k, 1) for m, k in MODEL_SHAPES + OTHER_SHAPES]
    products += [("float32", m, k, 1) for m, k in OTHER_SHAPES]
    products += [(format, 4096, 4096, 1) for format in ("float16", "float64")]
    products += [(f, 4096, 4096, 1 << n) for f in ("bfloat16", "float32") for n in range(1, 7)]
    cases = [case for product in dict.fromkeys(products) for case in _both_layouts(*product)]
    for format in QUANTIZED:
        square = functools.partial(GpuCase, format, 8192, 8192)
        cases.append(square())
        if format in (*WHOLE_CODES, *COMMON_IN_FILES):
            cases += [square(vectors=8), square(transposed=True)]
        if format in WHOLE_CODES:
            cases.append(square(group_size=32))
    cases += SOLVER_CASES
    random.Random(0).shuffle(cases)
    return cases
