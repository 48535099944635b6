"""Check every kernel on this device against float64; exit with 1 on a mismatch."""

import argparse
import dataclasses
import itertools
from collections.abc import Iterator

import jax
import numpy as np
from tqdm import tqdm

from jax_gemv._api.explain import decisions
from jax_gemv._measure.cases import Case
from jax_gemv._measure.random_operands import TYPES
from jax_gemv._planning.heuristic import candidates
from jax_gemv._planning.kernels import NAMES
from jax_gemv._planning.tuning import pinned
from jax_gemv._runtime import native
from jax_gemv._runtime.devices import Other
from jax_gemv._util.table import as_text

SHAPES = ((1, 75, 2080), (12, 130, 352))
"""Vectors, rows and columns: no size is a multiple of a whole tile."""
SIDE = 211
"""That of a symmetric matrix, which has squares both on and off the diagonal."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--format", nargs="+", type=str.lower, choices=TYPES, default=TYPES, help="default: all"
    )


def _errors(case: Case) -> Iterator[tuple[str, float]]:
    """Each launch's kernel, and its largest error as a share of the bound."""
    a, x = case.operands()
    x = x.reshape(case.vectors, -1)
    expected = case.expected(a, x)
    for decision in decisions(case.ours, a, x):
        for candidate in candidates(decision.problem, decision.device):
            if candidate.kernel in NAMES and candidate.kernel != "xla":
                with pinned(decision.device, {decision.problem: candidate}):
                    share = expected.share(case.ours(a, x))
                yield candidate.kernel, share


def _for_solvers(case: Case) -> Iterator[Case]:
    """With f64 and complex vectors, a part of the rows, a symmetric matrix, and a Gram product."""
    if case.stored.bits < 64:
        yield dataclasses.replace(case, x_dtype="complex128")
    yield dataclasses.replace(case, counted=case.rows // 2)
    if not case.transposed:
        yield dataclasses.replace(case, structure="gram")
        yield dataclasses.replace(case, rows=SIDE, columns=SIDE, structure="hermitian")


def _cases(formats: list[str]) -> Iterator[Case]:
    for format, shape, transposed in itertools.product(formats, SHAPES, (False, True)):
        vectors, rows, columns = shape
        stored = Case(format).stored
        columns += -columns % (stored.span or 1)
        x_dtype = "float32" if stored.bits == 16 else ""  # A 16-bit result would hide errors.
        yield (case := Case(format, rows, columns, vectors, transposed, x_dtype))
        if not stored.quantized and shape == SHAPES[0]:
            yield from _for_solvers(case)


def run(arguments: argparse.Namespace) -> int:
    device = native.default_device()
    if isinstance(device, Other):
        print(f"No kernel runs on {device.name}: {device.reason}")
        return 1
    found: dict[tuple[str, str], list[float]] = {}
    with jax.enable_x64():
        for case in tqdm(list(_cases(arguments.format)), "Checking", leave=False):
            for kernel, error in _errors(case):
                found.setdefault((kernel, case.format), []).append(error)
    worst = {key: np.max(found[key]) for key in sorted(found, key=lambda key: key[0])}
    rows = [
        (*key, str(len(found[key])), f"{error:.3f}", "ok" if error <= 1 else "MISMATCH")
        for key, error in worst.items()
    ]
    print(as_text(("kernel", "format", "launches", "error / bound", ""), rows))
    failures = sum(row[-1] != "ok" for row in rows)
    print(f"\n{device.name}: {len(rows) - failures} ok, {failures} mismatched")
    return int(failures > 0)
