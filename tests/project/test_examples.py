"""The examples but for the decoder, as a user runs them."""

import concurrent.futures
import re
import socket

import numpy as np
import oracle
import pytest
from processes import ROOT, python

EXAMPLES = ROOT / "examples"


@pytest.mark.thorough
def test_the_quickstart_shows_the_kernel_the_error_and_the_speed():
    text = python(EXAMPLES / "quickstart.py").stdout
    assert text.count("kernel    cpu_dot") == 2 and text.count("speed-up") == 4
    assert [float(error) < 1e-6 for error in re.findall(r"error +(\S+)", text)] == [True, True]


@pytest.mark.thorough
def test_the_solver_converges():
    text = python(EXAMPLES / "solve.py", "--size", 512).stdout
    assert [float(value) < 1e-4 for value in re.findall(r"residual (\S+)", text)] == [True, True]


@pytest.mark.thorough
def test_two_processes_compute_what_one_does(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"

    def run(processes, rank):
        options = ["--processes", processes, "--rank", rank, "--coordinator", coordinator]
        saved = tmp_path / f"{processes}.npy"
        return python(EXAMPLES / "tensor_parallel.py", *options, "--save", saved).stdout

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        first, _ = pool.map(run, [2, 2], [0, 1])
    run(1, 0)
    assert "On each of 2 devices" in first and first.count("cpu_dot") == 2
    assert "2048x1024" in first and "1024x2048" in first
    one, two = (oracle.wide(np.load(tmp_path / f"{count}.npy")) for count in (1, 2))
    np.testing.assert_allclose(two, one, atol=1e-5 * np.abs(one).max())
