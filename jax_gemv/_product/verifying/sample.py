"""A launch on small seeded operands, with the result that NumPy gives in float64."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from jax_gemv._planning.heuristic import Candidate, restore
from jax_gemv._planning.kernels.cpu import rounds_x
from jax_gemv._planning.problem import Problem
from jax_gemv._product.form import WEIGHTS
from jax_gemv._product.lowering import ffi
from jax_gemv._product.lowering.layout import Stack
from jax_gemv._product.verifying.bound import PIECE_WEIGHTS, error_share, exact_and_bound, wide
from jax_gemv._product.verifying.random_operands import host_floats, host_leaves
from jax_gemv._runtime.devices import Cpu, Gpu
from jax_gemv._util.integers import ceil_div
from jax_gemv._weights import codes
from jax_gemv._weights.formats import BLOCK, SUPERBLOCK

MOST_MATRIX_BYTES = 16 << 20
"""A sample keeps the true depth, unless its matrices would then be larger than this."""
MOST_ELEMENTS = 1 << 20
"""Likewise, those of its vectors."""
TF32_ERROR = 2**-9
"""Derived: a product of two operands that were cut to 11 bits is off by at most this share."""
ROUNDING_ERROR = 1 / 64000
"""The most that 16 bits take from an element of `x`, as a share of its run's largest."""


def _shortened(length: int, most: int, period: int) -> int:
    """To about `most`, keeping the remainder on which alignment and tails depend."""
    return min(length, ceil_div(most, period) * period + length % period)


def shrunk(problem: Problem, tile: tuple[int, int]) -> Problem:
    """Like the problem, with only enough outputs and vectors for several tiles and a tail."""
    p, group = problem, problem.group_size
    is_grouped = p.format.quantized and group < p.row_stride
    along = group if is_grouped else SUPERBLOCK if p.format.quantized else BLOCK
    outputs = _shortened(p.outputs, 2 * tile[0], along if p.transposed else 1)
    outputs = min(p.outputs, outputs + (along if p.transposed else 3))
    vectors, batch = min(p.vectors, 2 * tile[1] + 1), min(p.batch, 2)
    most = MOST_MATRIX_BYTES * 8 // p.format.bits // (2 * batch * outputs)
    most = min(most, MOST_ELEMENTS // (batch * vectors))
    depth = _shortened(p.depth, max(most, 1), BLOCK if p.transposed else along)
    small = replace(p, outputs=outputs, depth=depth, vectors=vectors, batch=batch)
    gap = p.row_stride - p.columns
    stride = small.columns + (gap if p.format.quantized else _shortened(gap, 1, BLOCK))
    group = group if is_grouped or not group else stride
    return replace(small, row_stride=stride, matrix_stride=small.rows * stride, group_size=group)


class Sample:
    """Operands for a problem whose matrices follow each other. Nothing is compiled to make them."""

    def __init__(self, problem: Problem, extras: ffi.Extras) -> None:
        self.problem, p, rng = problem, problem, np.random.default_rng(0)
        step = p.batch if extras.has_places else 1
        entries = 2 if extras.has_places else p.batch + extras.has_index
        self._stack = Stack(entries * step, entries, step)
        shape = entries * step, p.rows, p.row_stride
        if p.format.quantized:
            leaves = host_leaves(rng, p.format, shape, p.group_size, p.scale_dtype)
        else:
            leaves = codes.Leaves(host_floats(rng, shape, p.format.name), None)
        self._leaves = leaves
        named = {name: leaf for name, leaf in zip(WEIGHTS, leaves, strict=True) if leaf is not None}
        x_shape = 1 if extras.shares_x else p.batch, p.vectors, p.depth
        named["x"] = host_floats(rng, x_shape, p.x_dtype)
        # An index counts from the end, which takes a kernel one more step.
        self._matrices = -np.arange(1, p.batch + 1) if extras.has_index else np.arange(p.batch)
        if extras.has_places:
            named["index"] = np.array([-1], np.int32)
            named["places"] = np.array([(0, step + each) for each in self._matrices], np.int32)
        elif extras.has_index:
            named["index"] = self._matrices.astype(np.int32)
        if p.cutoff:
            whole = getattr(p, p.cutoff)
            named["rows"] = np.array([whole - whole // 5, whole // 3][: p.batch], np.int32)
        for name in ("alpha",) * extras.has_alpha + ("beta",) * bool(extras.y_dtype):
            named[name] = rng.uniform(0.5, 2, (p.batch, p.vectors)).astype(p.sum_dtype)
        if extras.y_dtype:
            named["y"] = host_floats(rng, (p.batch, p.vectors, p.outputs), extras.y_dtype)
        self.operands = named

    def _weights(self, matrix: int, rows: slice) -> np.ndarray:
        p, leaves = self.problem, jax.tree.map(lambda leaf: leaf[matrix, rows], self._leaves)
        dense: Any = leaves.codes
        if p.format.quantized:
            dense = codes.dequantize(leaves, p.format, np.float64, np)
        return wide(dense[:, : p.columns])

    def _sums(self, b: int, device: Cpu | Gpu) -> np.ndarray:
        """One batch's exact sums and their bound, on a first axis of 2."""
        p, named = self.problem, self.operands
        x = wide(named["x"][b % len(named["x"])])
        counted = named["rows"][b] if p.cutoff else None
        if p.cutoff == "depth":
            x[:, counted:] = 0
        found, step = np.zeros((2, p.vectors, p.outputs)), ceil_div(PIECE_WEIGHTS, p.row_stride)
        how = p.sum_dtype, p.format if p.format.quantized else None, p.transposed
        for rows in (slice(start, start + step) for start in range(0, p.rows, step)):
            weights = self._weights(self._matrices[b], rows)
            weights, part = (weights.T, x[:, rows]) if p.transposed else (weights, x)
            into = found if p.transposed else found[..., rows]
            into += exact_and_bound(weights, part, *how)
            if p.accuracy == "one_pass" and p.format.name == "float32":
                into[1] += 8 * TF32_ERROR * np.sqrt(part**2 @ weights.T**2)
            elif isinstance(device, Cpu) and rounds_x(p, device):
                into[1] += ROUNDING_ERROR * abs(part).max(-1, keepdims=True) * abs(weights).sum(-1)
        if p.cutoff == "outputs":
            found[..., counted:] = 0
        return found

    def expected(self, device: Cpu | Gpu) -> tuple[np.ndarray, np.ndarray]:
        """The exact result, and how far off a kernel's may be."""
        p, named = self.problem, self.operands
        exact, bound = np.stack([self._sums(b, device) for b in range(p.batch)], 1)
        if "alpha" in named:
            exact, bound = (each * wide(named["alpha"])[..., None] for each in (exact, bound))
        addend = wide(named["beta"])[..., None] * wide(named["y"]) if "y" in named else 0
        return exact + addend, bound + np.finfo(p.sum_dtype).eps * (abs(exact) + abs(addend))

    def call(self, candidate: Candidate, device: Cpu | Gpu) -> Callable[[Any], jax.Array]:
        """The launch as a function of the operands. It doesn't keep them alive in JAX's caches."""
        fitted = restore(candidate.kernel, candidate.launch.params, self.problem, device)
        assert fitted is not None, "a launch fits any smaller problem"
        return partial(ffi.launch, problem=self.problem, candidate=fitted, stack=self._stack)


Tries = Sequence[tuple[Sample, Sequence[Candidate]]]


def error_shares(tries: Tries, device: Cpu | Gpu) -> list[list[float]]:
    """Each launch's largest error as a share of the bound. One program runs them all."""
    calls = [[sample.call(each, device) for each in own] for sample, own in tries]

    def program(operands: list[dict[str, jax.Array]]) -> list[list[jax.Array]]:
        return [[call(named) for call in own] for own, named in zip(calls, operands, strict=True)]

    results = jax.jit(program)([sample.operands for sample, _ in tries])
    expected = (sample.expected(device) for sample, _ in tries)
    return [
        [error_share(np.asarray(result), *right) for result in each]
        for each, right in zip(results, expected, strict=True)
    ]
