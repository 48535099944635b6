"""The launches that the CPU's kernels offer, and those that they accept from a tuning."""

import backends
import numpy as np
import pytest
from direct import Product, problem_of
from hypothesis import given
from hypothesis import strategies as st

from jax_gemv._planning.heuristic import candidates
from jax_gemv._planning.kernels.cpu import FLOAT, INTEGER, LATE_SCALE, launch_from
from jax_gemv._runtime.devices import Cpu

AVX2 = Cpu("avx2", 2)
FITTING = {"threads": 64, "vectors": 16, "outputs": 7, "depth": 64, "method": INTEGER}


@pytest.mark.parametrize(
    ("isa", "format", "methods"),
    [
        ("portable", "int4", {LATE_SCALE, FLOAT}),
        ("portable", "uint4", {FLOAT}),
        ("avx2", "uint4", {INTEGER, FLOAT}),
        ("portable", "q6_k", {FLOAT}),
        ("avx2", "iq4_nl", {INTEGER, FLOAT}),
        ("avx2", "int8", {LATE_SCALE, FLOAT}),
        ("avx512", "uint8", {INTEGER, FLOAT}),
        ("avx512", "float8_e4m3fn", {LATE_SCALE, FLOAT}),
        ("avx512", "bfloat16", {FLOAT}),
    ],
)
def test_every_method_is_offered_and_integers_come_first_for_one_vector(isa, format, methods):
    cpu = Cpu(isa, 2)
    for vectors in (1, 4):
        problem = problem_of(format, 4096, 4096, vectors=vectors)
        ours = [each.launch for each in candidates(problem, cpu) if each.kernel == "cpu_dot"]
        assert {launch.params["method"] for launch in ours} == methods
        assert all(launch_from(problem, cpu, launch.params) for launch in ours)
        if vectors == 1 and INTEGER in methods:
            assert ours[0].params["method"] == INTEGER


@pytest.mark.parametrize(
    "change",
    [
        {"threads": 0},
        {"threads": 2**63},
        {"threads": True},
        {"vectors": 17},
        {"outputs": 2049},
        {"outputs": 7.0},
        {"depth": 48},
        {"depth": 32},
        {"method": INTEGER + 1},
        {"lanes": 1},
    ],
    ids=str,
)
def test_parameters_that_do_not_fit_give_no_launch(change):
    problem = problem_of("int4", 512, 16384)
    assert launch_from(problem, AVX2, FITTING).params == FITTING
    assert launch_from(problem, AVX2, FITTING | change) is None


@given(
    transposed=st.booleans(),
    threads=st.sampled_from([1, 3, 2**63 - 1]),
    vectors=st.integers(1, 16),
    across=st.sampled_from([1, 5, 2048]),
    along=st.sampled_from([32, 96, 2048]),
)
def test_any_accepted_launch_keeps_the_contract(cpu, transposed, threads, vectors, across, along):
    """Same-signed terms are the worst case for a long chain of partial sums."""
    rng = np.random.default_rng(0)
    problem = problem_of("float32", 37, 8192, vectors=5, transposed=transposed)
    product = Product.random(problem, rng, lambda shape: rng.uniform(0.5, 1, shape))
    params = {"threads": threads, "vectors": vectors}
    if transposed:
        kernel, params = "cpu_axpy", params | {"outputs": along, "depth": 31 + across}
    else:
        kernel, params = "cpu_dot", params | {"outputs": across, "depth": along, "method": FLOAT}
    with cpu.runs(kernel):
        product.check(product.compiled(kernel, launch_from(problem, AVX2, params).params)())


@pytest.mark.parametrize("isa", backends.ISAS, ids=lambda isa: isa.name)
@pytest.mark.parametrize("format", ["int4", "uint8", "float8_e4m3fn"])
def test_a_method_that_the_instruction_set_lacks_is_still_right(isa, format, rng):
    problem = problem_of(format, 9, 256, vectors=5)
    product = Product.random(problem, rng, lambda shape: rng.uniform(0.5, 1, shape))
    with isa.active(), isa.runs("cpu_dot"):
        for method in (FLOAT, LATE_SCALE, INTEGER):
            product.check(product.compiled("cpu_dot", FITTING | {"method": method})())


@pytest.mark.parametrize("threads", [8, 16])
def test_each_of_many_threads_gets_several_boxes_of_a_decoders_matrix(threads):
    problem = problem_of("bfloat16", 3072, 576)
    params = candidates(problem, Cpu("avx2", threads))[0].launch.params
    assert params["threads"] == threads and 3072 / params["outputs"] >= 3 * threads
