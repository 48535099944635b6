"""The rules that choose among the CPU's kernels and XLA."""

import itertools

import jax
import numpy as np
import oracle
import pytest
from direct import TYPES, problem_of
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_gemv
from jax_gemv._measure.timing import temporaries
from jax_gemv._planning.heuristic import candidates
from jax_gemv._planning.selection import select
from jax_gemv._runtime import native
from jax_gemv._runtime.devices import Cpu
from jax_gemv._runtime.native import xla_has_amx

ISAS = ("portable", "avx2", "avx512", "neon")


@pytest.mark.parametrize("isa", ISAS)
def test_every_problem_has_a_plan_whose_bits_do_not_follow_the_threads(isa):
    rng = np.random.default_rng(0)
    for (format, x_dtype), transposed, vectors in itertools.product(TYPES, (0, 1), (1, 3, 40)):
        sizes = (int(2 ** rng.uniform(0, 15)) for _ in range(2))
        fields = {
            "transposed": bool(transposed),
            "vectors": vectors,
            "in_place": rng.random() < 0.3,
        }
        problem = problem_of(format, *sizes, x_dtype, batch=int(rng.integers(1, 3)), **fields)
        chosen = set()
        for threads in (1, 2, 64):
            best, _ = select(problem, Cpu(isa, threads), None)
            free = {"threads", "outputs", *(["vectors"] if best.kernel == "cpu_panel" else [])}
            params = [item for item in best.launch.params.items() if item[0] not in free]
            chosen.add((best.kernel, *params))
        assert len(chosen) == 1, problem


@pytest.mark.parametrize("isa", ISAS[1:])
@pytest.mark.parametrize(
    ("format", "shape", "options", "kernel"),
    [
        ("float32", (8, 8), {}, "xla"),
        ("float32", (4096, 8), {}, "xla"),
        ("float32", (100003, 17), {}, "xla"),
        ("float32", (4096, 4096), {"structure": "gram"}, "cpu_gram"),
        ("float32", (64, 64), {"structure": "gram"}, "two_products"),
        ("float32", (4096, 4096), {"vectors": 1024}, "xla"),
        ("float32", (2000, 4000), {"vectors": 4, "transposed": True}, "cpu_axpy"),
        ("float32", (4096, 4096), {"structure": "symmetric"}, "cpu_symmetric"),
        ("bfloat16", (4096, 4096), {}, "cpu_dot"),
        ("bfloat16", (4096, 4096), {"vectors": 96}, "cpu_panel"),
        ("int4", (128256, 4096), {"vectors": 4096}, "cpu_panel"),
    ],
)
def test_each_kernel_wins_where_it_is_meant_to(isa, format, shape, options, kernel):
    assert candidates(problem_of(format, *shape, **options), Cpu(isa, 2))[0].kernel == kernel


@pytest.mark.parametrize(
    ("x_dtype", "options", "kernel"),
    [
        ("bfloat16", {"vectors": 96}, "xla"),
        ("bfloat16", {"vectors": 2}, "cpu_dot"),
        ("bfloat16", {"vectors": 96, "in_place": True}, "cpu_panel"),
        ("float32", {"vectors": 96}, "cpu_panel"),
    ],
)
def test_amx_gets_many_bf16_vectors_unless_xla_would_copy(x_dtype, options, kernel):
    problem = problem_of("bfloat16", 4096, 4096, x_dtype, **options)
    assert candidates(problem, Cpu("avx512", 2, xla_has_amx=True))[0].kernel == kernel


@pytest.mark.parametrize("heads_axis", [0, 1], ids=["stacked", "interleaved"])
def test_a_batch_of_bf16_matrices_is_not_widened_for_amx(monkeypatch, heads_axis):
    monkeypatch.setattr(native.load("_cpu"), "has_amx", lambda: True)
    monkeypatch.setattr(native, "xla_has_amx", xla_has_amx.__wrapped__)
    fn = jax.vmap(jax_gemv.matvec, (heads_axis, 0))
    a = jax.ShapeDtypeStruct(np.insert([1024, 1024], heads_axis, 4), oracle.bf16)
    x = jax.ShapeDtypeStruct((4, 16, 1024), oracle.bf16)
    (plan,) = jax_gemv.explain(fn, a, x)
    assert (plan.kernel == "xla") == (heads_axis == 0 and jax.__version_info__ >= (0, 12))
    assert plan.copied_bytes == 0


@pytest.mark.parametrize("transposed", [False, True])
def test_many_bf16_vectors_are_right_and_copy_nothing_on_this_processor(
    monkeypatch, rng, transposed
):
    def product(a, x):
        return jax_gemv.matvec(a.T if transposed else a, x)

    monkeypatch.setattr(native, "xla_has_amx", xla_has_amx)
    a, x = (oracle.normal(rng, (rows, 1024), oracle.bf16) for rows in (1024, 16))
    (plan,) = jax_gemv.explain(product, a, x)
    assert (plan.kernel == "xla", plan.copied_bytes) == (xla_has_amx(), 0)
    assert temporaries(product, a, x) < a.nbytes / 8
    oracle.assert_matvec(jax.jit(product)(a, x), a.T if transposed else a, x)


@pytest.mark.parametrize(
    ("format", "shape", "options", "reason"),
    [
        ("float32", (8, 8), {}, "so small"),
        ("float32", (100003, 17), {}, "only 17 weights"),
        ("float32", (4096, 4096), {"vectors": 129}, "over 128 vectors"),
        ("float32", (200, 200), {"vectors": 4, "transposed": True}, "so small a matrix"),
        ("float32", (80, 1000), {"vectors": 4, "transposed": True}, "down a few columns"),
        (
            "float32",
            (8, 4096),
            {"vectors": 32},
            "too few rows for a panel; reads the matrix 2 times",
        ),
        ("int4", (4096, 4096), {}, "one vector; reads the matrix once, in integers"),
        ("int4", (4096, 4096), {"vectors": 11}, "over 10 vectors; decodes each panel"),
        ("float32", (4096, 4096), {"structure": "gram"}, "memory bounds"),
        ("float32", (64, 256), {"structure": "gram"}, "stays in the cache"),
        ("float32", (64, 1 << 17), {"structure": "gram"}, "rows are too long"),
    ],
)
def test_the_reason_is_the_rule_that_applied(format, shape, options, reason):
    assert reason in select(problem_of(format, *shape, **options), Cpu("avx2", 64), None)[1]


@given(
    types=st.sampled_from(TYPES),
    sides=st.tuples(st.integers(64, 1 << 17), st.integers(64, 1 << 17)),
    options=st.fixed_dictionaries(
        {"transposed": st.booleans(), "vectors": st.integers(1, 4096), "in_place": st.booleans()}
    ),
    isa=st.sampled_from(ISAS),
)
@settings(max_examples=300)
def test_xla_gets_no_matrix_that_it_would_copy_unless_it_is_tiny(types, sides, options, isa):
    problem = problem_of(types[0], *sides, types[1], **options)
    if candidates(problem, Cpu(isa, 2))[0].kernel == "xla":
        assert not problem.in_place and problem.format.name == problem.sum_dtype
