"""`explain` shows the plans, and `kernel=` forces one."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import EMULATOR
from oracle import bf16, f32

from jax_gemv import Plan, accelerate, explain, matvec, quantize, vecmat
from jax_gemv._measure.timing import temporaries


def shapes(a, x, dtype=bf16):
    return jax.ShapeDtypeStruct(a, dtype), jax.ShapeDtypeStruct(x, dtype)


def gradient(a, x):
    return jax.grad(lambda x: matvec(a, x).sum())(x)


@pytest.mark.parametrize(
    ("fn", "args", "kernel"),
    [
        (matvec, shapes((4096, 4096), (4096,)), "vectorized"),
        (matvec, shapes((4096, 7), (7,)), "warp"),
        (jax.vmap(matvec, (None, 0)), shapes((4096, 4096), (32, 4096), f32), "tiled_tf32"),
        (vecmat, shapes((4096, 4096), (4096,))[::-1], "column"),
        (gradient, shapes((4096, 4096), (4096,)), "column"),
        (matvec, shapes((4096, 4096), (8, 4096)), "mma"),
        (matvec, shapes((4096, 4096), (1024, 4096)), "xla"),
        (matvec, shapes((4096, 4096), (4096,), np.complex64), "vectorized"),
        (matvec, shapes((4096, 4096), (4096,), np.int32), "xla"),
    ],
)
def test_what_an_h100_gets(fn, args, kernel):
    (plan,) = explain(fn, *args, device="h100")
    assert isinstance(plan, Plan) and plan.kernel == kernel
    assert plan.reason and "\n" not in plan.reason


@pytest.mark.parametrize(
    ("fn", "args", "kernel"),
    [
        (matvec, shapes((16, 16), (4, 16), f32), "xla"),
        (vecmat, shapes((4, 8), (8, 4096), f32), "xla"),
        (matvec, shapes((1024, 1024), (4, 1024)), "cpu_dot"),
        (vecmat, shapes((4, 1024), (1024, 1024)), "cpu_axpy"),
    ],
)
def test_a_cpu_leaves_a_few_vectors_to_xla_only_on_a_small_matrix(fn, args, kernel):
    assert explain(fn, *args, device="cpu")[0].kernel == kernel


@pytest.mark.parametrize("device", ["h200", "a100", "L4", "cpu"])
def test_other_devices_need_not_be_present(device):
    (plan,) = explain(matvec, *shapes((4096, 4096), (4096,)), device=device)
    assert plan.kernel == ("cpu_dot" if device == "cpu" else "vectorized")


def test_plans_come_in_program_order_and_a_loop_counts_once(cpu):
    @jax.jit
    def fn(a, x):
        x = jax.lax.fori_loop(0, 5, lambda _, x: vecmat(x, a), x)
        return matvec(a, x), matvec(a, x, kernel="xla")

    args = jnp.ones((1024, 1024), bf16), jnp.ones(1024, bf16)
    fn(*args)  # Neither this compilation nor the first explanation may hide the plans.
    for _ in range(2):
        assert [plan.kernel for plan in explain(fn, *args)] == ["cpu_axpy", "cpu_dot", "xla"]


def test_it_does_not_run_the_function(cpu):
    with cpu.runs():
        explain(functools.partial(matvec, kernel="cpu_dot"), jnp.ones((9, 9)), jnp.ones(9))


def test_arguments_that_are_not_arrays_are_static():
    def fn(layer, repeats):
        return [matvec(layer["a"], i + layer["x"], kernel=layer["kernel"]) for i in range(repeats)]

    a, x = shapes((4, 4), (4,))
    assert [plan.kernel for plan in explain(fn, {"a": a, "x": x, "kernel": "xla"}, 3)] == [
        "xla"
    ] * 3


def test_the_result_prints_as_a_table():
    plans = explain(matvec, *shapes((4096, 4096), (4096,)), device="h100")
    header, row, total = str(plans).splitlines()
    assert "from the CPU's program, not the h100's" in total
    assert header.split() == ["product", "count", "kernel", "copied", "source", "reason"]
    assert row.index("vectorized") == header.index("kernel") and "4096x4096" in row
    assert ">vectorized</td>" in plans._repr_html_()


def test_an_unknown_device_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"'v100' is unknown.*cpu, a100, l4, h100, h200"):
        explain(matvec, *shapes((4, 4), (4,)), device="v100")


@pytest.mark.parametrize(
    ("kernel", "device", "dtype", "options", "message"),
    [
        (
            "tiled_tf32",
            "h100",
            bf16,
            {},
            "float32, but a is bfloat16. Kernels that fit: mma, vectorized, warp, xla.",
        ),
        (
            "tiled_tf32",
            "h100",
            f32,
            {"precision": "highest"},
            "Kernels that fit: vectorized, warp, xla.",
        ),
        ("warp", "cpu", f32, {}, "kernel 'warp' runs on a GPU, not on cpu"),
        ("cpu_dot", "l4", f32, {}, "kernel 'cpu_dot' runs on the CPU, not on l4"),
        ("cpu_axpy", "cpu", f32, {}, "Kernels that fit: cpu_dot, xla."),
        ("cpu_dot", "cpu", np.int32, {}, "not int32. Kernels that fit: xla."),
    ],
)
def test_a_forced_kernel_that_cannot_serve_raises_at_lowering(
    kernel, device, dtype, options, message
):
    fn, args = functools.partial(matvec, kernel=kernel, **options), shapes((64, 64), (64,), dtype)
    jax.eval_shape(fn, *args)
    with pytest.raises(ValueError, match=re.escape(message)):
        explain(fn, *args, device=device)


def test_one_tf32_pass_is_made_only_when_it_is_allowed():
    a, x = np.full((128, 256), 1 + 2**-12, f32), np.ones((64, 256), f32)
    with EMULATOR.active(), EMULATOR.runs("tiled_tf32"):
        for precision, expected in [(None, 256.0625), ("default", 256), ("high", 256)]:
            got = matvec(a, x, precision=precision, kernel="tiled_tf32")
            np.testing.assert_array_equal(got, expected)


def in_a_loop(step):
    def fn(a, x):
        made = step(a)
        return jax.lax.fori_loop(0, 3, lambda _, x: matvec(made, x), x)

    return fn


MATRIX_BYTES = 1024 * 1024 * 2
COPIES = {
    "an argument": (matvec, 0, "0"),
    "a folded transpose": (lambda a, x: matvec(a.T, x), 0, "0"),
    "a reshape, in calls": (jax.jit(in_a_loop(jax.jit(lambda a: a[None][0]))), 0, "0"),
    "a transpose outside a loop": (in_a_loop(jnp.transpose), MATRIX_BYTES, "2.1 MB by transpose"),
    "the same, accelerated": (accelerate(in_a_loop(jnp.transpose)), 0, "0"),
    "a power": (accelerate(lambda a, x: (a ** x[0]).T @ x), MATRIX_BYTES, "2.1 MB by pow"),
    "a slice": (lambda a, x: matvec(a[:512], x), MATRIX_BYTES // 2, "1.05 MB by slice"),
    "a scan's slice": (
        lambda a, x: jax.lax.map(lambda w: matvec(w, x), a.reshape(2, 512, 1024)),
        MATRIX_BYTES // 2,
        "1.05 MB by dynamic_slice",
    ),
    "what XLA is left with": (
        accelerate(lambda a, x: jnp.exp(a.astype(f32)) @ jnp.exp(a.astype(f32)).T),
        2 * MATRIX_BYTES,
        "by exp",
    ),
}


@pytest.mark.parametrize("name", COPIES)
def test_a_plan_says_what_is_copied_and_by_which_step(cpu, name):
    fn, copied, cell = COPIES[name]
    plans = explain(fn, *shapes((1024, 1024), (1024,)))
    assert [plan.copied_bytes for plan in plans] == [copied] and f" {cell} " in str(plans)


@pytest.mark.parametrize(
    ("fn", "vectors", "copied"),
    [
        (lambda q, x: matvec(q.dequantize(), x), 1, 4 * 512 * 512),
        (accelerate(lambda q, x: x @ q.dequantize().T), 1, 0),
        (accelerate(lambda q, x: x @ q.dequantize().T), 4096, 0),
        (lambda q, x: matvec(q, x, kernel="xla"), 4096, 4 * 512 * 512),
    ],
)
def test_a_dequantized_matrix_is_a_copy_unless_a_kernel_reads_its_codes(cpu, fn, vectors, copied):
    a, x = shapes((512, 512), (vectors, 512), f32)
    plans = explain(fn, jax.eval_shape(lambda a: quantize(a, "int8"), a), x)
    assert plans[0].copied_bytes == copied and ("by dequantize" in str(plans)) == bool(copied)


def test_a_plan_has_the_users_line(cpu):
    def fn(a, x):
        x = matvec(a, x)
        x = jax.jit(lambda a: jnp.einsum("ij,j", a, x))(a)
        x = jax.lax.map(lambda w: w @ x, a[None])[0]
        return a @ a, x

    first = fn.__code__.co_firstlineno
    plans = explain(accelerate(fn), *shapes((64, 64), (64,)))
    assert [plan.source for plan in plans] == [f"{__file__}:{first + i}" for i in (1, 2, 3, 4)]
    assert f"test_explain.py:{first + 1} " in str(plans)


def test_the_table_counts_repeated_rows_and_omits_products_of_two_vectors(cpu):
    def fn(a, x):
        for _ in range(3):
            x = a @ x
        return x @ x

    plans = explain(accelerate(fn), *shapes((1024, 1024), (1024,)))
    header, row, _ = str(plans).splitlines()
    assert len(plans) == 4 and row[header.index("count") :].split()[:2] == ["3", "cpu_dot"]


def test_keyword_arguments_reach_the_function(cpu):
    a, x = shapes((1024, 1024), (1024,))
    assert explain(matvec, a, x, kernel="xla")[0].reason.startswith("forced")
    assert explain(lambda a, *, x: matvec(a, x), a, x=x)[0].kernel == "cpu_dot"


def decode(cache, x):
    cache = cache.at[3].set(x)
    return cache, matvec(cache, x)


def test_a_cache_that_is_updated_is_a_copy_unless_it_is_donated(cpu):
    args = shapes((1024, 1024), (1024,), f32)
    assert explain(jax.jit(decode, donate_argnums=0), *args)[0].copied_bytes == 0
    assert explain(jax.jit(decode), *args)[0].copied_bytes == 4 << 20


@pytest.mark.parametrize("device", [None, "h100"])
def test_what_xla_optimizes_away_is_no_copy(cpu, device):
    def fn(a, x):
        return matvec(jnp.concatenate([a, a])[:1024] * 1, x)

    args = shapes((1024, 1024), (1024,), f32)
    assert temporaries(fn, *args) == 0
    assert explain(fn, *args, device=device)[0].copied_bytes == 0


def test_the_total_counts_temporaries_that_no_product_reads(cpu):
    def fn(a, x):
        return matvec(a, x) + jnp.sort(a)[:, 0]

    plans = explain(fn, *(args := shapes((1024, 1024), (1024,), f32)))
    assert plans[0].copied_bytes == 0 and plans.temporary_bytes == temporaries(fn, *args) >= 4 << 20
    assert "Temporaries: 4.2 MB" in str(plans)


@pytest.mark.parametrize(
    "fn",
    [
        lambda a, x: jax.lax.ragged_dot(x[None], a[None], jnp.ones(1, np.int32)),
        lambda a, x: jax.lax.conv(x[None, :, None], a[:, :, None], (1,), "VALID"),
    ],
    ids=["ragged_dot", "conv"],
)
def test_products_that_cannot_be_taken_are_listed(cpu, fn):
    (plan,) = explain(accelerate(fn), *shapes((64, 64), (64,), f32))
    assert plan.kernel == "xla" and plan.reason.startswith("left alone")


def test_plain_jax_is_told_to_accelerate():
    assert "pass jax_gemv.accelerate(fn)" in str(explain(jnp.matmul, *shapes((4, 4), (4,))))


ON_XLA = {
    "short rows": (lambda a, x: matvec(jnp.tanh(a), x), (100000, 16), f32, 4),
    "a small vecmat": (lambda a, x: jnp.sin(vecmat(x, jnp.tanh(a))), (200, 200), f32, 4),
    "widened": (functools.partial(matvec, kernel="xla"), (1024, 1024), bf16, 4),
    "in place": (functools.partial(matvec, kernel="xla"), (1024, 1024), f32, 0),
    "after another": (lambda a, x: matvec(a, jnp.tanh(a) @ x, kernel="xla"), (512, 512), f32, 0),
}


@pytest.mark.parametrize("name", ON_XLA)
def test_the_copy_is_found_for_one_vector_on_xla(cpu, name):
    fn, shape, dtype, each = ON_XLA[name]
    (plan,) = explain(fn, jax.ShapeDtypeStruct(shape, dtype), np.ones(shape[1], f32))
    assert (plan.kernel, plan.copied_bytes) == ("xla", each * shape[0] * shape[1])


@pytest.mark.parametrize("spec", [jax.P("d"), jax.P(None, "d")], ids=str)
@pytest.mark.parametrize("vectors", [1, 200])
def test_on_an_ordinary_mesh_the_copy_is_that_of_a_shard(cpu, spec, vectors):
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), "d"), spec)
    a, x = jax.ShapeDtypeStruct((1024, 1024), f32, sharding=sharding), np.ones((vectors, 1024), f32)
    assert explain(matvec, a, x)[0].copied_bytes == 0
    assert explain(lambda a, x: matvec(jnp.tanh(a), x), a, x)[0].copied_bytes == 1 << 20


def test_a_product_that_xla_merged_with_another_is_not_said_to_copy_nothing(cpu):
    def twice(a, x):
        return matvec(a * 2, x), matvec(a * 2, x)

    plans = explain(twice, *shapes((1024, 1024), (1024,), f32))
    assert {plan.copied_bytes for plan in plans} - {None} == {4 << 20}


def test_a_program_that_cannot_be_compiled_here_still_has_its_plans(cpu):
    mesh = jax.sharding.AbstractMesh((8,), ("d",), (jax.sharding.AxisType.Explicit,))
    a = jax.ShapeDtypeStruct((4096, 4096), bf16, sharding=jax.NamedSharding(mesh, jax.P("d")))
    with jax.sharding.use_abstract_mesh(mesh):
        plans = explain(matvec, a, shapes((), (4096,))[1], device="cpu")
    assert (plans[0].kernel, plans[0].copied_bytes, plans.temporary_bytes) == (
        "cpu_dot",
        None,
        None,
    )
    assert "512x4096" in str(plans) and "can't be compiled here" in str(plans)


def test_a_scan_over_stacked_weights_is_pointed_out_for_a_gpu():
    def scanned(stack, x):
        return jax.lax.scan(lambda x, a: (matvec(a, x), None), x, stack)[0]

    def is_noted(fn, device):
        args = jax.ShapeDtypeStruct((20, 2048, 2048), "bfloat16"), np.ones(2048, "float32")
        return "graph anew" in explain(fn, *args, device=device)[0].reason

    assert is_noted(scanned, "h100") and not is_noted(scanned, "cpu")
    assert not is_noted(accelerate(scanned), "h100")
