"""The emulator catches bugs planted in a real kernel, and lays out `mma` as NVIDIA's CuTe does."""

import collections
import ctypes
import re
from pathlib import Path

import numpy as np
import oracle
import pytest
import toolchain
from direct import ORDERS

HERE = Path(__file__).parent
WRONG = "a wrong result"
POISON = "a sum read poison"

# A piece of tiled_tf32.cu, what replaces it, and what must then be noticed.
BUGS = {
    "missing barrier": (
        "__syncthreads();  // This slab",
        "if (!BUG) __syncthreads();  // This slab",
        f"{POISON}|{WRONG}",
    ),
    "missing wait": (
        "WaitForCopies<kStages - 2>();",
        "if (!BUG) WaitForCopies<kStages - 2>();",
        POISON,
    ),
    "wait for too few copies": (
        "CommitCopies();",
        "if (!BUG || slab < 0) CommitCopies();",
        POISON,
    ),
    "read past the end": (
        "first + i < rows ?",
        "first + i < rows + BUG ?",
        "out-of-bounds load .* of [ax], ",
    ),
    "misaligned load": (
        "stride % 4 == 0",
        "(BUG || stride % 4 == 0)",
        "misaligned load of 16 bytes",
    ),
    "wrong fragment": (
        "lower[i], upper[i + 1],",
        "BUG ? upper[i + 1] : lower[i], BUG ? lower[i] : upper[i + 1],",
        WRONG,
    ),
    "write past the end": (
        "if (i >= outputs) return;",
        "if (i >= outputs + BUG) return;",
        "out-of-bounds store .* of out, ",
    ),
    "barrier that a warp skips": (
        "  const auto slot = ",
        "  if (BUG && Thread() >= kWarp) __syncthreads();\n  const auto slot = ",
        "threads diverge",
    ),
    "too little shared memory": (
        "sizeof(float) * kStages",
        "sizeof(float) * (kStages - BUG)",
        "out-of-bounds access .* of shared memory",
    ),
    "too much shared memory": (
        "{job.tiles, kThreads, ",
        "{job.tiles, kThreads, (BUG ? 3 : 1) * ",
        "bytes of shared memory, but the device has",
    ),
}


@pytest.fixture(scope="module")
def verdicts(tmp_path_factory):
    """A function from a bug's name to what is wrong under each order of the warps."""
    folder = tmp_path_factory.mktemp("planted")
    source = (toolchain.SOURCES / "cuda/kernels/tiled_tf32.cu").read_text()
    for name, (right, wrong, _) in BUGS.items():
        assert source.count(right) == 1, f"the place for the {name} is gone"
        source = source.replace(right, wrong.replace("BUG", f'(bug == "{name}")'))
    (folder / "tiled_tf32_with_bugs.cu").write_text(source)
    includes = [f"-I{folder}", f"-I{toolchain.SOURCES / 'emulator'}"]
    flags = ["-shared", "-fPIC", "-fvisibility=hidden", *includes]
    toolchain.compile_for_host(*flags, HERE / "planted_bugs.cc", "-o", folder / "planted.so")
    multiply = ctypes.CDLL(str(folder / "planted.so")).Multiply
    multiply.restype = ctypes.c_char_p

    rng = np.random.default_rng(0)
    a, x = oracle.normal(rng, (50, 163)), oracle.normal(rng, (11, 163))

    def verdict(bug, order):
        out = np.zeros((len(x), len(a)), np.float32)
        buffers = (array.ctypes for array in (a, x, out))
        complaint = multiply(bug.encode(), order, *buffers, *a.shape, len(x)).decode()
        try:
            oracle.assert_matvec(out, a, x)
        except AssertionError:
            return complaint or WRONG
        return complaint

    return lambda bug: [verdict(bug, order) for order in range(len(ORDERS))]


def test_each_planted_bug_is_caught_and_the_kernel_is_right_without(verdicts):
    assert verdicts("none") == [""] * len(ORDERS)
    for bug, (_, _, symptom) in BUGS.items():
        found = verdicts(bug)
        assert all(re.search(symptom, verdict) for verdict in found), (bug, found)
    assert verdicts("none") == [""] * len(ORDERS)


@pytest.mark.thorough
def test_the_mma_layouts_are_those_of_cute(tmp_path):
    # It is host code, but only nvcc knows where the CUDA headers that CuTe includes lie.
    options = ["-std=c++20", f"-I{toolchain.SOURCES}", "-isystem", toolchain.cute_headers(), "-c"]
    nvcc, compiled = toolchain.nvidia_tool("nvcc"), tmp_path / "layouts.o"
    toolchain.run(nvcc, *options, HERE / "cute_layouts.cc", "-o", compiled)
    toolchain.compile_for_host(compiled, "-o", tmp_path / "layouts")
    theirs, ours = collections.defaultdict(list), collections.defaultdict(list)
    for line in toolchain.run(tmp_path / "layouts").splitlines():
        type, matrix, *numbers = line.split()
        theirs[type, matrix].append(tuple(numbers[:2]))
        ours[type, matrix].append(tuple(numbers[2:]))
    assert ours == theirs
    assert {key: len(set(places)) for key, places in ours.items()} == {
        (type, matrix): size
        for type, depth in [("bf16", 16), ("f16", 16), ("tf32", 8)]
        for matrix, size in [("a", 16 * depth), ("b", depth * 8), ("c", 16 * 8)]
    }
