"""examples/tensor_parallel.py on quantized checkpoints, in two processes of this machine."""

import concurrent.futures
import socket

import numpy as np
import oracle
import pytest
from processes import ROOT, python

import jax_gemv

SCRIPT = ROOT / "examples/tensor_parallel.py"
WIDTH, HIDDEN = 1024, 2048


def in_two_processes(*options):
    """What rank 0 prints."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"

    def run(rank):
        return python(
            SCRIPT, "--processes", 2, "--rank", rank, "--coordinator", coordinator, *options
        )

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        first, _ = pool.map(run, [0, 1])
    return first.stdout


@pytest.mark.parametrize(
    ("format", "layout", "mesh", "printed"),
    [
        ("q4_k", "out,in", "auto", "q4_k[1024x1024]"),
        ("int8", "in,out", "explicit", "int8[1024x1024]"),
    ],
)
@pytest.mark.thorough
def test_two_processes_split_a_quantized_checkpoint(rng, tmp_path, format, layout, mesh, printed):
    up, down = (oracle.Quantized(rng, s, format) for s in [(HIDDEN, WIDTH), (WIDTH, HIDDEN)])
    stored = {name: m.q.T if layout == "in,out" else m.q for name, m in [("a", up), ("b", down)]}
    jax_gemv.save(weights := tmp_path / "mlp.safetensors", stored)
    names = "--weights", weights, "--up", "a", "--down", "b"
    text = in_two_processes(*names, "--mesh", mesh, "--save", tmp_path / "y.npy")
    assert "On each of 2 devices" in text and "cpu_dot" in text and printed in text

    x = (np.random.default_rng(0).standard_normal(WIDTH) / WIDTH**0.5).astype(np.float32)
    h = oracle.matvec(up.weights, x)
    hidden = h / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (h + 0.044715 * h**3)))
    # GELU's slope and its own rounding at most double the first product's error.
    inherited = 2 * oracle.matvec(up.sizes, up.largest(x))
    magnitude = oracle.matvec(down.sizes, down.largest(hidden) + inherited)
    exact = oracle.matvec(down.weights, hidden)
    oracle.assert_within_bound(np.load(tmp_path / "y.npy"), exact, magnitude)


@pytest.mark.thorough
def test_it_writes_a_checkpoint_and_names_its_matrices_when_one_is_missing(tmp_path):
    path = tmp_path / "mlp.safetensors"
    python(SCRIPT, "--write", path, "--format", "int8", "--layout", "in,out")
    up = jax_gemv.load(path)["up"]
    assert (up.format, up.shape, up.axis) == ("int8", (1024, 4096), -2)
    failed = python(SCRIPT, "--weights", path, "--up", "gate", check=False)
    assert failed.returncode and "no matrix 'gate'" in failed.stderr and "down" in failed.stderr
