"""An ordinary mesh: XLA decides where the shards lie, and the kernels run on each."""

import functools
import re

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import oracle
import pytest
import sharded_programs
from jax import P, lax
from jax.sharding import AxisType, Mesh, NamedSharding
from oracle import bf16, f32, normal
from processes import python
from sharded_programs import SPLITS, collectives

import jax_gemv
from jax_gemv import accelerate, gemv, matvec, vecmat
from jax_gemv._api.explain import decisions
from jax_gemv._measure import autotuning
from jax_gemv._planning import heuristic
from jax_gemv._planning.tuning import pinned

MESH = Mesh(np.array(jax.devices("cpu")).reshape(2, 2), ("d", "e"))
ALL = ("d", "e")
dot = functools.partial(matvec, kernel="cpu_dot")
axpy = functools.partial(vecmat, kernel="cpu_axpy")


def place(value, *spec, mesh=MESH):
    return jax.device_put(value, NamedSharding(mesh, P(*spec)))


def constrain(value, *spec):
    """Inside `jit`, shards may be uneven."""
    return lax.with_sharding_constraint(value, NamedSharding(MESH, P(*spec)))


def run(backend, kernels, fn, *args):
    """The result, which exactly these kernels must compute, and the program's collectives."""
    compiled = jax.jit(fn).lower(*args).compile()
    with backend.runs(*kernels.split()):
        return jax.tree.map(np.asarray, compiled(*args)), collectives(compiled.as_text())


@pytest.mark.parametrize("format", ["bfloat16", "int4"])
@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("program", sharded_programs.PROGRAMS)
def test_each_split_has_our_calls_and_leaves_the_matrix_in_place(cpu, program, split, format):
    found = sharded_programs.report(MESH, program, split, format)
    sharded_programs.assert_in_place(found, program, split)


@pytest.mark.parametrize("format", ["bfloat16", "uint4", "q6_k"])
@pytest.mark.parametrize("split", SPLITS)
def test_both_layouts_on_each_split(cpu, rng, split, format):
    a_spec, x, y = SPLITS[split], normal(rng, (4, 1024)), normal(rng, (4, 16))
    matrix = oracle.Quantized(rng, (4, 16, 1024), "uint4" if format == "bfloat16" else format, 32)
    a = matrix.weights.astype(bf16) if format == "bfloat16" else matrix.q
    (there, back), _ = run(
        cpu, "cpu_dot cpu_axpy", lambda a, x, y: (dot(a, x), axpy(y, a)), place(a, *a_spec), x, y
    )
    if format == "bfloat16":
        oracle.assert_matvec(there, a, x)
        oracle.assert_matvec(back, a.mT, y)
    else:
        matrix.assert_matvec(there, x)
        matrix.assert_vecmat(back, y)


def test_vectors_split_apart_from_the_matrix_stay_where_they_are(cpu, rng):
    a, x = normal(rng, (16, 32)), normal(rng, (4, 32))
    got, moved = run(cpu, "cpu_dot", dot, place(a, "d"), place(x, "e"))
    oracle.assert_matvec(got, a, x)
    assert moved == []


def test_a_split_sum_is_rounded_once_after_the_epilogue(cpu):
    a, x = place(np.array([[256, 0, 0, 0, 0, 0, 1, 0]], bf16), None, ALL), np.ones(8, bf16)
    fn = functools.partial(gemv, kernel="cpu_dot")
    got, moved = run(cpu, "cpu_dot", lambda a, y: fn(2, a, x, 1, y), a, np.array([-512], bf16))
    assert got == [2] and moved == [("all-reduce", 1)]


@pytest.mark.parametrize("spec", [(ALL,), (None, ALL), ("d", "e")], ids=str)
@pytest.mark.parametrize("trans", "NT")
def test_a_block_reads_nothing_outside_it(cpu, rng, spec, trans):
    a, x = np.full((16, 16), np.nan, f32), normal(rng, 16)
    a[:10, :7] = normal(rng, (10, 7))
    block, kernel = (a[:10, :7], "cpu_dot") if trans == "N" else (a[:10, :7].T, "cpu_axpy")
    fn = functools.partial(gemv, 1, trans=trans, m=10, n=7, kernel=kernel)
    got, moved = run(cpu, kernel, fn, place(a, *spec), x)
    oracle.assert_matvec(got, block, x[: block.shape[1]])
    assert moved == [("all-reduce", len(block))]


@pytest.mark.parametrize(
    "spec", [(ALL,), (None, ALL), (None, None, ALL), (None, "d", "e")], ids=str
)
def test_the_padding_of_uneven_shards_is_not_read(cpu, rng, spec):
    a, x = normal(rng, (3, 7, 9)), normal(rng, (3, 9))

    def fn(ones, a, x):
        # XLA pads with zeros here, so the quotient's padding is NaN.
        a = constrain(a, *spec) / constrain(ones, *spec)
        return dot(a, x), axpy(x[:, :7], a, rows=6)

    (there, back), _ = run(cpu, "cpu_dot cpu_axpy", fn, np.ones_like(a), a, place(x))
    oracle.assert_matvec(there, a, x)
    oracle.assert_matvec(back, a[:, :6].mT, x[:, :6])


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("case", ["cut groups", "one scale a row", "padding", "act-order"])
def test_split_columns_of_awkward_quantized_matrices(cpu, rng, case, kind):
    mesh = jax.make_mesh((4,), ("d",), (kind,), devices=jax.devices("cpu"))
    length, format, group = {
        "cut groups": (192, "int4", 32),
        "one scale a row": (256, "int8", None),
        "padding": (100, "uint4", None),
        "act-order": (256, "int4", 32),
    }[case]
    matrix = oracle.Quantized(rng, (6, length), format, group)
    if case == "act-order":
        matrix.permute(rng)
    x, y = normal(rng, length), normal(rng, 6)
    q = jax.tree.map(lambda v: place(v, None, None if v.shape[1] % 4 else "d", mesh=mesh), matrix.q)
    out = NamedSharding(mesh, P()) if kind == AxisType.Explicit else None
    with jax.set_mesh(mesh):
        (there, back), moved = run(
            cpu, "cpu_dot cpu_axpy", lambda q: (dot(q, x), axpy(y, q, out_sharding=out)), q
        )
    matrix.assert_matvec(there, x)
    matrix.assert_vecmat(back, y)
    gathered = [size for name, size in moved if name == "all-gather"]
    assert max(gathered, default=0) < matrix.q.codes.size
    assert case == "cut groups" or max(size for _, size in moved) <= there.size + back.size


@pytest.mark.parametrize("spec", [(ALL,), ("d", "e"), (None, "e", "d")], ids=str)
def test_an_index_reads_only_the_matrices_that_it_picks(cpu, rng, spec):
    a, x, index = normal(rng, (4, 512, 1024)), normal(rng, 1024), np.array([-1, 0, 9])
    a[1:3] = np.nan
    ct = normal(rng, (3, 512))

    def fn(a, x, index):
        out, back = jax.vjp(lambda x: dot(a, x, index=index), x)
        return out, *back(ct)

    (got, dx), moved = run(cpu, "cpu_dot cpu_axpy", fn, place(a, *spec), place(x), index)
    picked = a[[3, 0, 3]]
    oracle.assert_matvec(got, picked, x)
    oracle.assert_matvec(dx, picked.reshape(-1, 1024).T, ct.ravel())
    assert max(size for _, size in moved) <= got.size + dx.size


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("spec", [(None, ALL), (None, "d", "e"), (ALL,)], ids=str)
def test_rows_counts_over_the_whole_matrix(cpu, rng, spec, kind):
    mesh = MESH.update(axis_types=(kind,) * 2)
    a, x, rows = (
        normal(rng, (4, 16, 16)),
        normal(rng, (4, 16)),
        np.array([-(2**31), 5, 8, 99], "i4"),
    )
    is_read = np.arange(16)[:, None] < rows[:, None, None]
    poisoned = place(np.where(is_read, a, np.nan), *spec, mesh=mesh)
    with jax.set_mesh(mesh):
        (there, back), _ = run(
            cpu,
            "cpu_dot cpu_axpy",
            lambda a, rows: (dot(a, x, rows=rows), axpy(x, a, rows=rows)),
            poisoned,
            rows,
        )
    oracle.assert_matvec(there, a * is_read, x)
    oracle.assert_matvec(back, (a * is_read).mT, x)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize(
    ("spec", "kernel"), [((None, "d", "e"), "cpu_dot"), ((ALL,), "cpu_symmetric")], ids=str
)
def test_symmetry_is_used_only_where_each_device_has_whole_matrices(cpu, rng, spec, kernel, kind):
    mesh = MESH.update(axis_types=(kind,) * 2)
    a, x = normal(rng, (4, 1024, 1024)), normal(rng, 1024)
    a = a + a.mT
    fn = functools.partial(matvec, assume_a="symmetric")
    with jax.set_mesh(mesh):
        oracle.assert_matvec(run(cpu, kernel, fn, place(a, *spec, mesh=mesh), x)[0], a, x)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_complex_and_gram_products(cpu, rng, kind):
    mesh = MESH.update(axis_types=(kind,) * 2)
    a, x = (normal(rng, s) + 1j * normal(rng, s) for s in [(512, 1024), 1024])
    w = normal(rng, 512)
    options = {"out_sharding": P()} if kind == AxisType.Explicit else {}

    def fn(a, x):
        return matvec(a, x), jax_gemv.gram_matvec(a, x, weights=w, **options)

    with jax.set_mesh(mesh):
        (rows, gram), moved = run(cpu, "cpu_dot cpu_axpy", fn, place(a, "d", "e", mesh=mesh), x)
    a = a.astype(complex)
    sizes = np.abs(a) @ np.abs(x)
    # Each part of a complex sum has twice the terms, and a Gram product is two sums.
    for got, exact, magnitude in [
        (rows, a @ x, 2 * sizes),
        (gram, a.conj().T @ (w * (a @ x)), 4 * np.abs(a).T @ (np.abs(w) * sizes)),
    ]:
        oracle.assert_within_bound(got.real, exact.real, magnitude)
        oracle.assert_within_bound(got.imag, exact.imag, magnitude)
    assert max(size for _, size in moved) <= 1024 + 512


@pytest.mark.parametrize("spec", [("d", "e"), ("d", None, "e"), ("d",), ("e",)], ids=str)
@pytest.mark.parametrize("manual", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_loop_inside_a_shard_map_over_some_axes(cpu, rng, spec, manual):
    a, x = normal(rng, (4, 8, 16)), normal(rng, (3, 16))
    mesh = MESH.update(axis_types=(manual, AxisType.Auto))

    @jax.shard_map(in_specs=(P("d"), P()), out_specs=P(None, "d"), axis_names={"d"}, mesh=mesh)
    def fn(a, xs):
        return lax.map(lambda x: dot(a, x, rows=5), xs)

    with jax.set_mesh(mesh):
        given = place(
            a, *(("d",) if manual == AxisType.Explicit and spec == ("e",) else spec), mesh=mesh
        )
        got, _ = run(cpu, "cpu_dot", fn, given, x)
    oracle.assert_matvec(got, a * (np.arange(8) < 5)[:, None], x[:, None])


def test_explicit_and_automatic_axes_together(cpu, rng):
    a, x = normal(rng, (16, 32)), normal(rng, 32)
    mesh = MESH.update(axis_types=(AxisType.Explicit, AxisType.Auto))
    with jax.set_mesh(mesh):
        args = place(a, "d", "e", mesh=mesh), x
        got, moved = run(cpu, "cpu_dot", dot, *args)
        assert jax.typeof(dot(*args)).sharding.spec == P("d")
    oracle.assert_matvec(got, a, x)
    assert moved == [("all-reduce", 8)]


def test_a_basis_that_grows_in_place(platform, rng):
    if platform.name == "gpu":
        pytest.skip("the mesh is of CPU devices")
    a, first = normal(rng, (64, 64)) / 8, normal(rng, 64)

    def fn(a, basis):
        def step(i, basis):
            row = gemv(1, a, basis[i], -1, basis[i + 1], kernel=platform.row_kernel)
            return basis.at[i + 1].set(row)

        return lax.fori_loop(0, 3, step, basis)

    basis = np.stack([first, *normal(rng, (3, 64))])
    got, _ = run(platform, platform.row_kernel, fn, place(a, "d", "e"), place(basis, None, "d"))
    for i in range(3):
        sizes = oracle.matvec(np.abs(a), np.abs(got[i])) + np.abs(basis[i + 1])
        oracle.assert_within_bound(got[i + 1], oracle.matvec(a, got[i]) - basis[i + 1], sizes)


def test_gradients_under_accelerate(cpu, rng):
    a, x, ct = normal(rng, (512, 1024), bf16), normal(rng, 1024), normal(rng, 512)
    fn = jax.value_and_grad(accelerate(lambda a, x: (a @ x) @ ct), (0, 1))
    (_, (da, dx)), moved = run(cpu, "cpu_dot cpu_axpy", fn, place(a, "d", "e"), place(x))
    oracle.assert_matvec(dx, a.T, ct)
    exact = np.outer(oracle.wide(ct), x)
    oracle.assert_within_bound(da, exact, np.abs(exact))
    assert max(size for _, size in moved) <= 1024


_SPECS = st.permutations(["d", "e", None, None]).map(lambda names: names[:3]) | st.permutations(
    [("e", "d"), None, None]
)


@hypothesis.given(st.data(), _SPECS, _SPECS, _SPECS, st.booleans(), st.booleans(), st.booleans())
def test_any_split_of_any_shape(cpu, data, a_spec, x_spec, out_spec, transposed, picks, limits):
    rng = np.random.default_rng(data.draw(st.integers(0, 2**32)))
    stack, vectors, m = rng.integers(1, 7, 3)
    k = rng.choice([1, 31, 64, 96, 128])
    matrix = oracle.Quantized(rng, (stack, m, k), "uint4", 32 if k % 32 == 0 else None)
    is_dense = data.draw(st.booleans())
    a = matrix.weights.astype(f32) if is_dense else matrix.q
    index = rng.integers(0, stack, 4) if picks else None
    x = normal(rng, (vectors, 4 if picks else stack, m if transposed else k))
    rows = rng.integers(0, m + 1, x.shape[1]) if limits else None

    def fn(a, x):
        a, x = jax.tree.map(lambda leaf: constrain(leaf, *a_spec), a), constrain(x, *x_spec)
        out = (
            axpy(x, a, index=index, rows=rows) if transposed else dot(a, x, index=index, rows=rows)
        )
        return constrain(out, *out_spec)

    got, _ = run(cpu, "cpu_axpy" if transposed else "cpu_dot", fn, place(a), x)
    key = index if picks else ...
    is_read = np.arange(m)[:, None] < (rows[:, None, None] if limits else m)
    matrix.weights, matrix.sizes = matrix.weights[key] * is_read, matrix.sizes[key]
    (matrix.assert_vecmat if transposed else matrix.assert_matvec)(got, x)


def test_devices_in_any_order_and_two_meshes(cpu, rng):
    a, x = normal(rng, (16, 32)), normal(rng, 32)
    devices = np.array(jax.devices("cpu"))[[2, 0, 3, 1]]
    square, line = Mesh(devices.reshape(2, 2), ALL), Mesh(devices, "f")
    got, _ = run(cpu, "cpu_dot", dot, place(a, "e", "d", mesh=square), place(x, "f", mesh=line))
    oracle.assert_matvec(got, a, x)


def test_eager_calls_and_float64_that_ends_before_compiling(cpu, rng):
    a, x = normal(rng, (16, 32), oracle.f64), normal(rng, 32, oracle.f64)
    with jax.enable_x64(), cpu.runs("cpu_dot"):
        args = place(a, "d", "e"), place(x)
        oracle.assert_matvec(dot(*args), a, x)
        lowered = jax.jit(lambda a, x: dot(a[:8], x)).lower(*args)
    compiled = lowered.compile()
    with jax.enable_x64():
        oracle.assert_matvec(compiled(*args), a[:8], x)


def test_explain_shows_a_shards_plan(cpu):
    a = jax.ShapeDtypeStruct((4096, 4096), bf16, sharding=NamedSharding(MESH, P(ALL)))
    x = np.ones(4096, f32)
    for device, kernel in [(None, "cpu_dot"), ("h100", "vectorized")]:
        (plan,) = jax_gemv.explain(matvec, a, x, device=device)
        assert (plan.kernel, plan.copied_bytes) == (kernel, 0)
        assert "on each shard" in plan.reason and "[1024x4096]" in plan._product


def test_without_the_partitioners_hook_xla_gets_the_product_with_a_warning():
    code = """
import jax, numpy as np
jax.config.update("jax_num_cpu_devices", 2)
del jax._src.interpreters.mlir.build_mlir_module_helper
import jax_gemv
a = np.ones((512, 512), jax.numpy.bfloat16)
a = jax.device_put(a, jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "d"), jax.P(None, "d")))
x = np.ones(512, "f4")
print(jax_gemv.matvec(a, x)[0], jax_gemv.explain(jax_gemv.matvec, a, x)[0].kernel)
"""
    done = python("-c", code)
    assert done.stdout == "512.0 xla\n" and "can't reach the partitioner" in done.stderr


def test_what_no_kernel_serves_is_left_to_xla_or_refused_at_once(cpu):
    a, x = place(np.ones((8, 8), np.int32), None, ALL), np.ones(8, np.int32)
    got, _ = run(cpu, "xla", matvec, a, x)
    assert got.tolist() == [8] * 8
    assert run(cpu, "xla", dot, place(np.ones((8, 0), f32), ALL), np.ones(0, f32))[0].sum() == 0
    with pytest.raises(ValueError, match="Kernels that fit"):
        matvec(a.astype(f32), x.astype(f32), kernel="cpu_axpy")


def test_a_tuning_applies_to_the_shards(cpu, rng):
    a, x = normal(rng, (1024, 1024), bf16), normal(rng, 1024)
    (shard,) = decisions(matvec, a[:256], x)
    xla = next(c for c in heuristic.candidates(shard.problem, shard.device) if c.kernel == "xla")
    run(cpu, "cpu_dot", matvec, place(a, ALL), x)
    with pinned(shard.device, {shard.problem: xla}):
        oracle.assert_matvec(run(cpu, "xla", matvec, place(a, ALL), x)[0], a, x)


def test_autotune_finds_the_shards_products(cpu, monkeypatch):
    def estimated(problem, device):
        (entry,) = pinned(device, {problem: heuristic.candidates(problem, device)[0]})._entries
        return entry

    monkeypatch.setattr(autotuning, "_entry", estimated)
    a, x = place(np.ones((1024, 512), bf16), "d", "e"), np.ones(512, f32)
    for fn in (matvec, matvec, accelerate(lambda a, x: a @ x)):
        (entry,) = jax_gemv.autotune(fn, a, x)._entries
        assert (entry.problem.outputs, entry.problem.depth) == (512, 256)
    with pytest.warns(UserWarning, match="It skips forced"):
        jax_gemv.autotune(dot, a, x)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_an_exported_function_holds_only_xlas_operations(cpu, rng, kind):
    a, x = normal(rng, (16, 32)), normal(rng, 32)
    mesh = MESH.update(axis_types=(kind,) * 2)
    args = place(a, "d", "e", mesh=mesh), place(x, mesh=mesh)
    # JAX itself can't call a function with a symbolic size on an explicit axis.
    (rows,) = jax.export.symbolic_shape("2 * n") if kind == AxisType.Auto else (16,)
    symbolic = jax.ShapeDtypeStruct((rows, 32), f32, sharding=args[0].sharding)
    with jax.set_mesh(mesh):
        exported = jax.export.export(jax.jit(matvec))(symbolic, args[1])
        assert not re.search(r"custom_call @jax_gemv", exported.mlir_module())
        oracle.assert_matvec(exported.call(*args), a, x)


CACHED = """
import os, jax, numpy as np, jax_gemv
from jax_gemv._runtime import native
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "d"), jax.P(None, "d"))
a, x = jax.device_put(np.ones((8, 64), "f4"), sharding), np.ones(64, "f4")
for rows in (None, 3):
    hits.clear()
    out = jax.jit(lambda a: jax_gemv.matvec(a, x, rows=rows, kernel="cpu_dot"))(a)
    print(sum(hits), np.asarray(out).sum())
print(native.load("_cpu").launch_counts()["cpu_dot"])
"""


@pytest.mark.thorough
def test_the_persistent_cache_serves_another_process(tmp_path):
    settings = {
        "JAX_NUM_CPU_DEVICES": 4,
        "JAX_COMPILATION_CACHE_DIR": tmp_path,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0,
    }
    first, second = (python("-c", CACHED, **settings).stdout.split() for _ in range(2))
    assert first == ["0", "512.0", "0", "192.0", "8"]
    assert second == ["1", "512.0", "1", "192.0", "8"]
