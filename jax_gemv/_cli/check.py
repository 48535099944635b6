"""Check every kernel on this device against float64; exit with 1 on a mismatch."""

import argparse
import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jax_gemv._api.explain import decisions
from jax_gemv._composites.attention.api import dot_product_attention
from jax_gemv._composites.attention.fused import KERNEL as ATTENTION_KERNEL
from jax_gemv._measure.cases import Case
from jax_gemv._measure.sparse_cases import PATTERNS, SparseCase
from jax_gemv._planning.heuristic import Candidate, candidates
from jax_gemv._planning.kernels import NAMES
from jax_gemv._planning.problem import Problem
from jax_gemv._planning.tuning import pinned
from jax_gemv._product.lowering.ffi import Extras
from jax_gemv._product.verifying.bound import ERROR_FACTOR, error_share, wide
from jax_gemv._product.verifying.random_operands import COMPLEX, TYPES, host_floats, stored_length
from jax_gemv._product.verifying.sample import Sample, error_shares, shrunk
from jax_gemv._runtime import gpus, settings
from jax_gemv._runtime.devices import Cpu, Gpu, Other
from jax_gemv._sparse.operation import KERNEL as SPARSE_KERNEL
from jax_gemv._weights.formats import FLOATS, FORMATS, SUPERBLOCK

SHAPES = ((1, 75, 2080), (12, 130, 352))
"""Vectors, rows and columns: no size is a multiple of a whole tile."""
SIDE = 211
"""That of a symmetric matrix, which has squares both on and off the diagonal."""
EXTRAS = (
    (Extras(), ""),
    (Extras(has_index=True, has_alpha=True, y_dtype="float32"), ""),
    (Extras(has_index=True, has_places=True, shares_x=True), "depth"),
    (Extras(), "outputs"),
)
"""The small problems take turns with these, and with a cutoff."""
MODEL_SHAPES = ((1024, 4096), (4096, 4096), (14336, 4096), (4096, 14336), (128256, 4096))
"""Those of Llama 3's 8B model."""
MODEL_FORMATS = ("bfloat16", "int8", "int4", "q4_k", "q6_k")
MODEL_VECTORS = (1, 8)
SPARSE_SIZE = 8000
"""Rows enough for several slices."""

Errors = Iterator[tuple[str, float]]
"""Each launch's kernel, and its largest error as a share of the bound."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--format", nargs="+", type=str.lower, choices=TYPES, default=TYPES, help="default: all"
    )


def _ours(problem: Problem, device: Cpu | Gpu) -> list[Candidate]:
    return [c for c in candidates(problem, device) if c.kernel in NAMES and c.kernel != "xla"]


def _problem(name: str, vectors: int, rows: int, columns: int, transposed: bool) -> Problem:
    """With f32 vectors, since a 16-bit result would hide errors."""
    format, dtype = FORMATS[name], "float64" if name == "float64" else "float32"
    columns += -columns % (format.span or (SUPERBLOCK if format.subscales else 1))
    stride, span = stored_length(name, columns, SUPERBLOCK if format.subscales else 32)
    sizes = (columns, rows) if transposed else (rows, columns)
    stride = stride if format.quantized else columns
    problem = Problem(
        format, *sizes, stride, rows * stride, dtype, dtype, dtype, transposed, vectors
    )
    scales = "uint8" if format.exponent_scales else "float16"
    quantized = dataclasses.replace(problem, group_size=span, scale_dtype=scales)
    return quantized if format.quantized else problem


def _plain_errors(format: str, device: Cpu | Gpu) -> Errors:
    """Of every launch that the heuristic lists for some small problems."""
    tries, layouts = [], itertools.product(SHAPES, (False, True))
    for number, (shape, transposed) in enumerate(layouts, list(FORMATS).index(format)):
        extras, cutoff = EXTRAS[number % len(EXTRAS)]
        more: Any = {"cutoff": cutoff, "batch": 2 if extras.has_index else 1}
        problem = dataclasses.replace(_problem(format, *shape, transposed), **more)
        extras = extras._replace(y_dtype=extras.y_dtype and problem.sum_dtype)
        tries.append((Sample(problem, extras), _ours(problem, device)))
        rough = dataclasses.replace(problem, accuracy="one_pass")
        if rough.may_round_x if isinstance(device, Cpu) else format == "float32":
            tries.append((Sample(rough, extras), _ours(rough, device)))
    for (_, launches), shares in zip(tries, error_shares(tries, device), strict=True):
        yield from zip((launch.kernel for launch in launches), shares, strict=True)


def _model_errors(format: str, device: Cpu | Gpu) -> Errors:
    """Of the launches that a large model gets, each with its true depth."""
    seen = set()
    for shape, vectors, transposed in itertools.product(MODEL_SHAPES, MODEL_VECTORS, (False, True)):
        if transposed and (FORMATS[format].quantized or vectors > 1):
            continue
        rows, columns = shape[::-1] if transposed else shape
        problem = _problem(format, vectors, rows, columns, transposed)
        best = _ours(problem, device)[0]
        if (key := (small := shrunk(problem, best.launch.tile), str(best))) not in seen:
            seen.add(key)
            ((share,),) = error_shares([(Sample(small, Extras(has_index=True)), [best])], device)
            yield best.kernel, share


def _for_solvers(format: str) -> Iterator[Case]:
    """With complex and f64 vectors, a symmetric matrix, and a Gram product."""
    stored = Case(format).stored
    for transposed in () if stored.quantized else (False, True):
        x_dtype = "float32" if stored.bits == 16 else ""
        case = Case(format, *SHAPES[0][1:], 1, transposed, x_dtype)
        if format in COMPLEX:
            yield case
        if stored.bits < 64:
            yield dataclasses.replace(case, x_dtype="complex128")
        if not transposed:
            yield dataclasses.replace(case, structure="gram")
            yield dataclasses.replace(case, rows=SIDE, columns=SIDE, structure="hermitian")


def _solver_errors(case: Case) -> Errors:
    """Of each kernel's best launch."""
    a, x = case.operands()
    expected = case.expected(a, x)
    for decision in decisions(case.ours, a, x):
        ranked = _ours(decision.problem, decision.device)
        for kernel, best in {each.kernel: each for each in reversed(ranked)}.items():
            with pinned(decision.device, {decision.problem: best}):
                share = expected.share(case.ours(a, x))
            yield kernel, share


def _sparse_errors(format: str) -> Errors:
    ways = itertools.product(("BCSR", "BCOO"), (False, True))
    for pattern, vectors, (kind, transposed) in zip(
        PATTERNS[::-1], (1, 3, 4, 1), ways, strict=True
    ):
        case = SparseCase(pattern, format, kind, transposed, SPARSE_SIZE, vectors)
        a, x = case.operands()
        yield SPARSE_KERNEL, case.share(case.ours(a, x), a, x)


def _attention_errors(format: str) -> Errors:
    """With elements of at most 1/8, each score is under 1. Its error then counts twice."""
    rng, slots, size = np.random.default_rng(0), 300, 32
    key, value = (host_floats(rng, (slots, 2, size), format) for _ in "kv")
    for tokens in (1, 40):
        query, mask = (
            host_floats(rng, (tokens, 4, size), np.float32),
            rng.random((tokens, slots)) < 0.9,
        )
        scores = np.einsum("tnh,snh->nts", wide(query), wide(key).repeat(2, 1))
        weights = np.exp(scores) * mask
        weights /= weights.sum(-1, keepdims=True)
        exact, sizes = (
            np.einsum("nts,snh->tnh", weights, v.repeat(2, 1))
            for v in (wide(value), abs(wide(value)))
        )
        found = dot_product_attention(query, key, value, mask=mask, scale=1.0)
        bound = 3 * ERROR_FACTOR * np.finfo(np.float32).eps * sizes
        yield ATTENTION_KERNEL, error_share(np.asarray(found), exact, bound)


def _errors(format: str, device: Cpu | Gpu) -> Errors:
    if format in FORMATS:
        yield from _plain_errors(format, device)
    if format in MODEL_FORMATS:
        yield from _model_errors(format, device)
    for case in _for_solvers(format):
        if isinstance(device, Cpu) or case.structure == "general":
            yield from _solver_errors(case)
    if isinstance(device, Cpu) and (format in FLOATS or format in COMPLEX):
        yield from _sparse_errors(format)
    if isinstance(device, Cpu) and format in ("float32", "bfloat16", "float16"):
        yield from _attention_errors(format)


def run(arguments: argparse.Namespace) -> int:
    device = gpus.default_device()
    if isinstance(device, Other):
        print(f"No kernel runs on {device.name}: {device.reason}")
        return 1
    show = functools.partial(print, flush=True)
    row, verdicts = "{:15}{:15}{:>8}{:>15}  {}".format, collections.Counter[bool]()
    show(row("format", "kernel", "launches", "error / bound", ""))
    with jax.enable_x64(), settings.verifies(False):
        for format in arguments.format:
            found = collections.defaultdict(list)
            for kernel, share in _errors(format, device):
                found[kernel].append(share)
            for kernel, shares in sorted(found.items()):
                verdicts[is_ok := bool((worst := np.max(shares)) <= 1)] += 1
                show(
                    row(format, kernel, len(shares), f"{worst:.3f}", "ok" if is_ok else "MISMATCH")
                )
    show(f"\n{device.name}: {verdicts[True]} ok, {verdicts[False]} mismatched")
    return int(verdicts[False] > 0)
