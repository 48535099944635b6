"""XLA's dot gets a matrix that it would write out in pieces."""

import jax
import numpy as np
import oracle
import pytest
from backends import EMULATOR
from oracle import bf16, normal

from jax_gemv import matvec, vecmat
from jax_gemv._api.explain import decisions
from jax_gemv._planning.heuristic import restore
from jax_gemv._planning.kernels import base
from jax_gemv._planning.kernels.base import XLA_DOT
from jax_gemv._planning.tuning import pinned


@pytest.fixture
def in_pieces(monkeypatch):
    """Runs a function's product as a dot, on pieces of a few rows."""
    monkeypatch.setattr(base, "PIECE_BYTES", 20000)

    def run(fn, *args):
        with EMULATOR.active():
            (decision,) = decisions(fn, *args)
            problem, device = decision.problem, decision.device
            with (
                pinned(device, {problem: restore("xla", XLA_DOT, problem, device)}),
                EMULATOR.runs(),
            ):
                lowered = jax.jit(fn).lower(*args)
                assert "stablehlo.while" in lowered.as_text()
                return np.asarray(lowered.compile()(*args))

    return run


@pytest.mark.parametrize("format", ["uint4", "q4_k", "q5_0", "nvfp4"])
@pytest.mark.parametrize("shape", [(77, 256), (9, 2304)])
def test_quantized_weights_in_both_layouts(in_pieces, rng, format, shape):
    matrix = oracle.Quantized(rng, shape, format, 64)
    x, y = normal(rng, (5, shape[1])), normal(rng, (5, shape[0]))
    matrix.assert_matvec(in_pieces(matvec, matrix.q, x), x)
    matrix.assert_vecmat(in_pieces(vecmat, y, matrix.q), y)


@pytest.mark.parametrize("shape", [(301, 40), (40, 301)])
def test_index_and_rows(in_pieces, rng, shape):
    a, index, rows = normal(rng, (3, *shape), bf16), np.array([2, 0]), np.array([29, 1000])
    x, y = normal(rng, (4, 2, shape[1])), normal(rng, (4, 2, shape[0]))
    read = np.where(np.arange(shape[0])[:, None] < rows[:, None, None], oracle.wide(a[index]), 0)
    a[2, 29:] = np.nan
    options = {"index": index, "rows": rows}
    oracle.assert_matvec(in_pieces(lambda a, x: matvec(a, x, **options), a, x), read, x)
    oracle.assert_matvec(in_pieces(lambda a, y: vecmat(y, a, **options), a, y), read.mT, y)
