"""Times launches of one problem on cold random operands, once their results are checked."""

import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gemv._api import arguments
from jax_gemv._composites.gram import Gram
from jax_gemv._measure import timing
from jax_gemv._measure.accuracy import TF32_SLACK, Expected
from jax_gemv._planning.heuristic import Candidate
from jax_gemv._planning.problem import Problem
from jax_gemv._planning.tuning import pinned
from jax_gemv._product.form import STACK, Form, Operands
from jax_gemv._product.primitive import product
from jax_gemv._product.verifying.random_operands import random_floats, random_matrix
from jax_gemv._runtime.devices import Cpu, Gpu

MOST_COPIED_BYTES = 160 << 20
"""What the cold copies may add to the matrix."""
MOST_TEMPORARY_BYTES = 64 << 20
"""A plan that writes out more of the matrix than this can't win, and is not run."""
_PRECISIONS = {"one_pass": lax.Precision.DEFAULT, "float32": None, "highest": lax.Precision.HIGHEST}


class Trial:
    """Make it, and use it, where JAX's default device is the one to measure."""

    def __init__(self, problem: Problem, device: Cpu | Gpu) -> None:
        self.problem, self.device = problem, device
        self._is_gram, rng = problem.structure == "gram", np.random.default_rng(0)
        # The Gram kernel reads a complex or sliced matrix as it does a plain one.
        p = replace(problem, in_place=False, row_stride=problem.depth) if self._is_gram else problem
        # XLA compiles a dot with an axis of length 1 differently, so such axes are left out.
        self._batch = "b" if p.batch > 1 else ""
        self._vectors = "v" if p.vectors > 1 else ""
        stack = (p.batch + 1,) if p.in_place else (p.batch,) * len(self._batch)
        # Where matrices lie between each other's rows, as a cache's heads do, gaps are left out.
        has_gaps = not p.format.quantized and p.matrix_stride >= p.rows * p.row_stride
        columns = p.row_stride if has_gaps else p.columns
        a = random_matrix(
            rng, p.format.name, (*stack, p.rows, columns), p.group_size, p.scale_dtype
        )
        lead = (p.batch,) * len(self._batch) + (p.vectors,) * len(self._vectors)
        self._x = random_floats(rng, (*lead, p.depth), p.x_dtype)
        index = jnp.arange(p.batch, dtype=np.int32).reshape(lead[: len(self._batch)])
        self._index = index if p.in_place else None

        first = a[0] if stack else a
        first = first if columns == p.columns else first[:, : p.columns]
        x = self._x[0] if self._batch else self._x
        self._expected = (
            Expected.of_gram(first, x) if self._is_gram else Expected(first, x, p.transposed)
        )
        count = min(timing.copy_count(a.nbytes), 1 + MOST_COPIED_BYTES // a.nbytes)
        self._copies = [a, *(jax.tree.map(jnp.array, a) for _ in range(count - 1))]

    def _product(self, a: Any, x: jax.Array, index: jax.Array | None) -> jax.Array:
        p, lead = self.problem, self._batch + self._vectors
        if self._is_gram:
            return Gram(_PRECISIONS[p.accuracy], None)(a[:, None] if lead == "bv" else a, x)
        axes = (STACK if p.in_place else self._batch) + ("km" if p.transposed else "mk")
        leaves, stored, format = arguments.weights(a, axes)
        form = Form(
            axes=Operands(**stored, x=lead + "k", index=self._batch),
            out_axes=lead + "m",
            out_shape=(*x.shape[:-1], p.outputs),
            out_dtype=jnp.dtype(p.out_dtype),
            format=format,
            precision=_PRECISIONS[p.accuracy],
        )
        return product(Operands(**leaves, x=x, index=index), form)

    def writes_out_the_matrix(self, candidate: Candidate) -> bool:
        if candidate.kernel != "xla" or 8 * self.problem.weights <= MOST_TEMPORARY_BYTES:
            return False
        with pinned(self.device, {self.problem: candidate}):
            size = timing.temporaries(self._product, self._copies[0], self._x, self._index)
        return size > MOST_TEMPORARY_BYTES

    def contenders(self, candidates: Iterable[Candidate]) -> dict[str, timing.Contender]:
        """By the candidates' names. One whose result is wrong is left out, with a warning."""
        slack, found = TF32_SLACK if self.problem.accuracy == "one_pass" else 0, {}
        if self.problem.format.quantized and self.problem.x_dtype == "bfloat16":
            slack *= 8  # A GPU's dot then rounds the weights to bf16, which has three bits fewer.
        for candidate in candidates:
            with pinned(self.device, {self.problem: candidate}):
                contender = timing.compiled(self._product, self._copies, self._x, self._index)
            result = contender.result[0] if self._batch else contender.result
            if self._expected.is_right(result, slack):
                found[str(candidate)] = contender
            else:
                message = f"jax_gemv dropped {candidate} for {self.problem}: its result is wrong."
                warnings.warn(message, RuntimeWarning, stacklevel=2)
        return found
