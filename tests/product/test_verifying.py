"""A launch proves itself before its first use, and XLA stands in for one that is wrong."""

import concurrent.futures
import socket
import warnings

import backends
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import planted
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import P, lax
from oracle import bf16, f32, normal
from processes import ROOT, python

from jax_gemv import explain, gemv, matvec, vecmat
from jax_gemv._api.explain import decisions
from jax_gemv._planning.heuristic import candidates
from jax_gemv._planning.tuning import pinned
from jax_gemv._runtime import settings

# For each kernel, a matrix and a number of vectors that it serves. Four devices can split them.
PRODUCTS = {
    "warp": (f32, (64, 28), 1),
    "vectorized": (bf16, (36, 1024), 1),
    "column": (bf16, (256, 128), 1),
    "mma": (bf16, (64, 512), 3),
    "tiled_tf32": (f32, (64, 160), 20),
}


@pytest.fixture(params=[backends.EMULATOR, *backends.GPU], ids=lambda backend: backend.name)
def cuda(request):
    with request.param.active() as active:
        yield active


def on_a_mesh(kind):
    def run(product, a, x):
        mesh = jax.make_mesh((4,), ("d",), (kind,), devices=jax.devices("cpu"))
        with jax.set_mesh(mesh):
            return np.asarray(jax.jit(product)(jax.device_put(a, P("d")), jax.device_put(x, P())))

    return run


def in_shard_map(product, a, x):
    mesh = jax.sharding.Mesh(jax.devices("cpu"), "d")
    return jax.shard_map(product, mesh=mesh, in_specs=(P("d"), P()), out_specs=P(None, "d"))(a, x)


def guarded(product, a, x):
    a, x = jax.device_put((a, x))
    with jax.transfer_guard("disallow"), jax.debug_nans(), jax.numpy_rank_promotion("raise"):
        return jax.jit(product)(a, x)


WAYS = {
    "eagerly": lambda product, a, x: product(a, x),
    "scan": lambda product, a, x: lax.scan(lambda _, x: (0, product(a, x)), 0, x[None])[1][0],
    "guards": guarded,
    "shard_map": lambda *args: jax.jit(in_shard_map, static_argnums=0)(*args),
    "explicit mesh": on_a_mesh(jax.sharding.AxisType.Explicit),
    "ordinary mesh": on_a_mesh(jax.sharding.AxisType.Auto),
}


def preferring(kernel, fn, *args):
    """A tuning that gives the products of `fn` to this kernel."""
    (found,) = decisions(fn, *args)
    best = next(each for each in candidates(found.problem, found.device) if each.kernel == kernel)
    return pinned(found.device, {found.problem: best})


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kernel", PRODUCTS)
def test_a_faulty_kernel_gives_right_results_and_one_warning(rng, kernel, way):
    dtype, shape, vectors = PRODUCTS[kernel]
    a, x = normal(rng, shape, dtype), normal(rng, (vectors, shape[1]))

    def product(a, x):
        return vecmat(x, lax.optimization_barrier(a.T)) if kernel == "column" else matvec(a, x)

    shard = a[: len(a) // 4] if "mesh" in way or way == "shard_map" else a
    with (
        backends.EMULATOR.active(),
        preferring(kernel, product, shard, x),
        planted.fault(kernel) as tried,
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        oracle.assert_matvec(WAYS[way](product, a, x), a, x)
        oracle.assert_matvec(WAYS[way](lambda a, x: -product(a, -x), a, x), a, x)
    (warning,) = caught
    assert len(tried) == 1
    for part in (f"{kernel}(", "times the error bound", "h100 (sm_90", jax.__version__):
        assert part in str(warning.message)


def test_a_right_kernel_is_tried_once_and_then_runs(cuda, rng):
    a, x = normal(rng, (3000, 512), bf16), normal(rng, 512)
    with planted.fault() as tried, warnings.catch_warnings(action="error"):
        matvec(a, x, kernel="vectorized")
        with cuda.runs("vectorized"):
            oracle.assert_matvec(jax.jit(lambda: matvec(a, x, kernel="vectorized"))(), a, x)
    ((small, *_),) = tried
    assert small.depth == 512 and small.outputs < 1000


def test_a_forced_kernel_that_is_wrong_raises(cuda, rng):
    with planted.fault("mma"), pytest.raises(RuntimeError, match=r"Don't force mma.*off by"):
        matvec(normal(rng, (64, 512), bf16), normal(rng, 512), kernel="mma")


def test_a_launch_that_fails_is_left_to_xla(cuda, rng):
    def refused(out, named):
        return jax.ffi.ffi_call("jax_gemv_vectorized", out)(out)

    a, x = normal(rng, (36, 1024), bf16), normal(rng, 1024)
    with (
        preferring("vectorized", matvec, a, x),
        planted.fault("vectorized", refused),
        pytest.warns(RuntimeWarning, match="fails with"),
    ):
        oracle.assert_matvec(matvec(a, x), a, x)
        assert "failed its check" in explain(matvec, a, x)[0].reason


@pytest.mark.parametrize(
    ("operand", "product"),
    [
        ("index", lambda a, x, **k: matvec(a[:, 0], x, index=1, **k)),
        ("places", lambda a, x, **k: matvec(a, jnp.stack([x] * 3), index=1, **k)),
        ("rows", lambda a, x, **k: matvec(a[0, 0], x, rows=9, **k)),
        ("alpha", lambda a, x, **k: gemv(2.0, a[0, 0], x, **k)),
        ("beta", lambda a, x, **k: gemv(2.0, a[0, 0], x, 3.0, x[:36], **k)),
    ],
)
def test_a_launch_is_tried_with_the_operands_that_it_will_get(cuda, rng, operand, product):
    a, x = normal(rng, (2, 3, 36, 256), bf16), normal(rng, 256)
    with planted.fault("vectorized", lambda out, named: out + (operand in named)):
        matvec(a[0, 0], x, kernel="vectorized")
        with pytest.raises(RuntimeError, match="off by"):
            product(a, x, kernel="vectorized")


def test_nothing_is_tried_for_a_program_that_is_not_run_here(cuda, rng):
    args = normal(rng, (64, 512), bf16), normal(rng, 512)
    with planted.fault() as tried:
        explain(matvec, *args)
        explain(matvec, *args, device="l4")
        jax.export.export(jax.jit(matvec))(*args)
        if cuda.emulated:
            jax.jit(matvec).trace(*args).lower(lowering_platforms=("cuda",))
        with settings.verifies(False):
            matvec(*args, kernel="mma")
    assert tried == []


@given(
    format=st.sampled_from(["float32", "float16", "uint4", "int8", "q4_k", "nvfp4", "mxfp4"]),
    group=st.sampled_from([None, 32, 96]),
    rows=st.integers(1, 700),
    blocks=st.integers(1, 9),
    vectors=st.integers(1, 40),
    transposed=st.booleans(),
    dtype=st.sampled_from(["float32", "bfloat16"]),
    precision=st.sampled_from([None, "default"]),
)
def test_no_right_launch_is_refused(
    format, group, rows, blocks, vectors, transposed, dtype, precision
):
    rng = np.random.default_rng(rows)
    columns = 256 * blocks if format == "q4_k" else 96 * blocks - 5 * (format[0] == "f")
    shape = rows, columns
    a = (
        normal(rng, shape, format)
        if format[0] == "f"
        else oracle.Quantized(rng, shape, format, group).q
    )
    x = jnp.ones((vectors, rows if transposed else columns), dtype)

    def product(a, x):
        return (
            vecmat(x, a, precision=precision) if transposed else matvec(a, x, precision=precision)
        )

    with (
        backends.EMULATOR.active(),
        planted.fault() as tried,
        warnings.catch_warnings(action="error"),
    ):
        found = explain(product, a, x)[0]._decision
        for each in {c.kernel: c for c in candidates(found.problem, found.device)}.values():
            with pinned(found.device, {found.problem: each}):
                jax.jit(product).lower(a, x)
    assert tried


def two_processes(faults, **variables):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"

    def run(rank):
        script = ROOT / "tests/support/two_processes.py"
        options = {"JAX_GEMV_EMULATE": "h100", **variables}
        return python(script, coordinator, rank, faults[rank], check=False, **options)

    with backends.EMULATOR.active(), concurrent.futures.ThreadPoolExecutor(2) as pool:
        return list(pool.map(run, (0, 1)))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("faults", "message"),
    [
        (("vectorized", "vectorized"), "times the error bound"),
        (("none", "vectorized"), "times the error bound"),
        (("none", "tuning"), "the same tuning file"),
    ],
    ids=["both faulty", "one faulty", "one tuned"],
)
def test_two_processes_both_end_with_an_error(faults, message):
    ended = two_processes(faults)
    assert all(each.returncode != 0 and "65536" not in each.stdout for each in ended)
    errors = "".join(each.stderr for each in ended)
    assert message in errors and "JAX_GEMV_GPU_KERNELS=0" in errors


@pytest.mark.thorough
@pytest.mark.parametrize(("fault", "kernels"), [("none", 1), ("vectorized", 0)])
def test_two_processes_that_agree_compute_the_product(fault, kernels):
    ended = two_processes((fault, fault), JAX_GEMV_GPU_KERNELS=kernels)
    assert [(each.returncode, each.stdout.split()[-1]) for each in ended] == [(0, "65536.0")] * 2
