"""`matvec` and `vecmat` on `BCSR` and `BCOO` matrices, against SciPy."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental import sparse
from jax.experimental.sparse import BCOO, BCSR
from jax.test_util import check_grads
from oracle import bf16, c64, f32, normal, wide
from sparse_matrices import KINDS, Random, assert_product

import jax_gemv
from jax_gemv import explain, matvec, vecmat
from jax_gemv._runtime import native

WAYS = pytest.mark.parametrize(
    ("kind", "transposed"), list(itertools.product(KINDS, [False, True]))
)
TYPES = [
    *((name, name) for name in ("float32", "float64", "complex64", "complex128", "bfloat16")),
    *(("bfloat16", "float32"), ("float16", "float32"), ("float16", "float64")),
    *(("float32", "float64"), ("float32", "complex64"), ("complex64", "complex128")),
    *(("complex64", "float32"), ("float64", "float32"), ("int8", "float32")),
]


def product(transposed):
    return (lambda a, x, **options: vecmat(x, a, **options)) if transposed else matvec


@given(
    kind=st.sampled_from(KINDS),
    transposed=st.booleans(),
    shape=st.tuples(*[st.sampled_from([0, 1, 7, 300, 9000])] * 2),
    entries=st.sampled_from([0, 1, 50, 40000]),
    types=st.sampled_from(TYPES),
    index=st.sampled_from([np.int32, np.int64]),
    batch=st.sampled_from([(), (), (2,), (7,), (1, 3), (0,)]),
    seed=st.integers(0, 99),
)
def test_random_matrices_match_scipy(
    cpu, kind, transposed, shape, entries, types, index, batch, seed
):
    rng = np.random.default_rng(seed)
    with jax.enable_x64():
        matrix = Random(rng, kind, shape, entries, types[0], index)
        x = normal(rng, (*batch, shape[not transposed]), jnp.dtype(types[1]))
        is_empty = 0 in (*shape, *batch, matrix.a.nse)
        with cpu.runs("xla" if is_empty else "cpu_sparse"):
            got = np.asarray(product(transposed)(matrix.a, x))
        assert got.dtype == jnp.promote_types(*types)
    assert_product(got, matrix, x, transposed)


@WAYS
@pytest.mark.parametrize("kernel", ["cpu_sparse", "xla"])
def test_padding_repeats_and_negative_indices_mean_what_they_do_in_jax(
    cpu, kind, transposed, kernel
):
    values, columns = np.float32([1, 2, 4, 8, 16, 32, 64]), np.int32([2, 0, 2, -1, 3, -4, 3])
    if kind is BCSR:
        a = BCSR((values, columns, np.int32([0, 3, 6])), shape=(2, 3))
    else:
        a = BCOO((values, np.stack([np.int32([0, -2, 0, 1, 1, 1, 2]), columns], 1)), shape=(2, 3))
    x, expected = (
        (np.float32([1, 100]), [2, 0, 805])
        if transposed
        else (np.float32([1, 10, 100]), [502, 800])
    )
    with cpu.runs(kernel):
        assert product(transposed)(a, x, kernel=kernel).tolist() == expected
    assert product(transposed)(a.todense(), x).tolist() == expected


@given(st.sampled_from(KINDS), st.booleans(), st.integers(0, 999))
def test_any_indices_give_jaxs_result(cpu, kind, transposed, seed):
    rng = np.random.default_rng(seed)
    a, x = Random(rng, kind, (50, 60), 300).a, normal(rng, 50 if transposed else 60)
    wild = rng.choice([-(2**31), 2**31 - 1, -61, -60, -51, -50, -1, 50, 60], a.indices.shape)
    a.indices = jnp.where(rng.random(wild.shape) < 0.3, wild.astype(np.int32), a.indices)
    with cpu.runs("cpu_sparse"):
        got = np.asarray(product(transposed)(a, x))
    dense = wide(a.todense())
    np.testing.assert_allclose(got, x @ dense if transposed else dense @ x, atol=1e-4)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("indptr", "wrong"), [([1, 2, 3], 0), ([0, 3, 2], 2), ([0, -1, 3], 1)])
def test_a_wrong_indptr_is_named(cpu, transposed, indptr, wrong):
    a = BCSR((np.float32([1, 2, 3]), np.int32([0, 1, 0]), np.int32(indptr)), shape=(2, 2))
    with pytest.raises(
        Exception, match=rf"never decrease, but indptr\[{wrong}\] is {indptr[wrong]}"
    ):
        product(transposed)(a, np.float32([1, 1])).block_until_ready()


@WAYS
@pytest.mark.parametrize("band", [None, 40])
def test_the_bits_dont_follow_the_threads(cpu, rng, monkeypatch, kind, transposed, band):
    matrix, x = Random(rng, kind, (20000, 20000), 300000, band=band), normal(rng, 20000)
    found, own = [], native.cpu()
    for threads in (1, 2, 64):
        monkeypatch.setattr(native, "cpu", lambda n=threads: dataclasses.replace(own, threads=n))
        jax.clear_caches()
        fn = jax.jit(lambda a, x: product(transposed)(a, x))
        assert f"threads = {threads} " in fn.lower(matrix.a, x).as_text()
        found.append(np.asarray(fn(matrix.a, x)))
    jax.clear_caches()
    assert len({each.tobytes() for each in found}) == 1
    assert_product(found[0], matrix, x, transposed)


@WAYS
@pytest.mark.parametrize(
    "types", [(np.float64,) * 2, (np.complex128,) * 2, (np.float64, np.complex128)]
)
def test_derivatives_in_the_values_and_the_vector(cpu, rng, kind, transposed, types):
    with jax.enable_x64():
        matrix = Random(rng, kind, (6, 9), 20, types[0])
        x = normal(rng, (2, 6 if transposed else 9), types[1])
        fn = jax.jit(lambda values, x: product(transposed)(matrix.with_values(values), x))
        with cpu.runs("cpu_sparse"):
            check_grads(fn, (matrix.a.data, x), order=2)


@pytest.mark.parametrize("kind", KINDS)
def test_the_transpose_is_one_product_on_the_kernel(cpu, rng, kind):
    matrix, y = Random(rng, kind, (40, 70), 500, c64), normal(rng, 40, c64)

    def transpose(a, y):
        return jax.linear_transpose(lambda x: matvec(a, x), np.zeros(70, c64))(y)[0]

    (plan,) = explain(transpose, matrix.a, y)
    assert (plan.kernel, plan.copied_bytes) == ("cpu_sparse", 0)
    assert_product(transpose(matrix.a, y), matrix, y.conj(), True)


@WAYS
def test_vmap_over_vectors_is_one_pass_and_over_values_is_jaxs(cpu, rng, kind, transposed):
    matrix, x = Random(rng, kind, (30, 30), 200), normal(rng, (30, 5))
    over_x = jax.vmap(product(transposed), (None, 1))
    assert [plan.kernel for plan in explain(over_x, matrix.a, x)] == ["cpu_sparse"]
    assert_product(over_x(matrix.a, x), matrix, x.T, transposed)

    def over_both(values, x):
        return jax.vmap(lambda values: over_x(matrix.with_values(values), x))(values)

    values = np.stack([matrix.a.data, 2 * matrix.a.data])
    (plan,) = explain(over_both, values, x)
    assert plan.kernel == "xla" and "batch or dense dimensions" in plan.reason
    assert_product(over_both(values, x)[1] / 2, matrix, x.T, transposed)
    gradient = jax.grad(lambda values: over_both(values, x)[1].sum())(values)
    alone = jax.grad(lambda values: over_x(matrix.with_values(values), x).sum())(values[1])
    np.testing.assert_allclose(gradient, [0 * alone, alone], atol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_shard_map_over_blocks_of_rows(cpu, rng, kind):
    blocks = [Random(rng, kind, (8, 32), 50) for _ in range(4)]
    leaves = [np.stack(each) for each in zip(*(jax.tree.leaves(b.a) for b in blocks), strict=True)]
    mesh, x = jax.make_mesh((4,), ("rows",), (jax.sharding.AxisType.Auto,)), normal(rng, 32)

    @jax.jit
    @jax.shard_map(
        mesh=mesh, in_specs=(jax.P("rows"), jax.P(), jax.P("rows")), out_specs=jax.P("rows")
    )
    def fn(values, x, indices):
        return matvec(kind((values[0], *(each[0] for each in indices)), shape=(8, 32)), x)

    dense = np.vstack([block.exact.toarray() for block in blocks])
    with cpu.runs("cpu_sparse"):
        got, back = jax.vjp(lambda values, x: fn(values, x, leaves[1:]), leaves[0], x)
        of_values, of_x = map(np.asarray, back(y := normal(rng, 32)))
    np.testing.assert_allclose(got, dense @ x, atol=1e-5)
    np.testing.assert_allclose(of_x, y @ dense, atol=1e-5)
    for block, own, part in zip(blocks, of_values, y.reshape(4, 8), strict=True):
        np.testing.assert_allclose(own[:50], part[block.rows] * x[block.columns], rtol=1e-6)
        assert not own[50:].any()


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("kind", "shape", "layout", "batch"),
    [
        (BCOO, (4, 6), {"n_batch": 1}, (3,)),
        (BCOO, (4, 6), {"n_dense": 1}, ()),
        (BCOO, (2, 4, 6), {}, (3, 1)),
        (BCOO, (1, 2, 4, 6), {"n_batch": 2}, (5, 2)),
        (BCSR, (2, 4, 6), {"n_batch": 1}, ()),
    ],
)
def test_other_layouts_go_to_jax_and_explain_says_so(
    cpu, rng, kind, shape, layout, batch, transposed
):
    dense = normal(rng, shape) * (rng.random(shape) < 0.5)
    a, x = kind.fromdense(dense, **layout), normal(rng, (*batch, shape[-1 - transposed]))
    (plan,) = explain(product(transposed), a, x)
    assert plan.kernel == "xla" and "batch or dense dimensions" in plan.reason
    expected = np.einsum("...km,...k->...m" if transposed else "...mk,...k->...m", wide(dense), x)
    np.testing.assert_allclose(product(transposed)(a, x), expected, atol=1e-5)


@WAYS
def test_gpus_meshes_and_exports_get_jaxs_product(cpu, rng, kind, transposed):
    matrix, x, fn = Random(rng, kind, (8, 8), 30, bf16), normal(rng, (4, 8)), product(transposed)
    (plan,) = explain(fn, matrix.a, x, device="h100")
    assert plan.kernel == "xla" and "takes a sparse matrix" in plan.reason
    mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,))
    split = jax.device_put(x, jax.NamedSharding(mesh, jax.P("x")))
    assert "split over devices" in explain(fn, matrix.a, split)[0].reason
    exported = jax.export.export(jax.jit(lambda x: fn(matrix.a, x)))(x)
    with cpu.runs():
        assert_product(fn(matrix.a, split), matrix, x, transposed)
        assert_product(exported.call(x), matrix, x, transposed)


def test_integers_are_exact(cpu):
    a = BCSR.fromdense(np.int32([[2**24 + 1, 0], [1, 1]]))
    assert matvec(a, np.int32([1, 2])).tolist() == [2**24 + 1, 3]


def test_a_symmetric_matrix_is_read_along_its_rows(cpu):
    a, x = BCSR.fromdense(np.complex64([[1, 2j], [2j, 0]])), np.complex64([1j, 1])
    assert vecmat(x, a, assume_a="symmetric").tolist() == [1j, 2]


A, X = BCSR.fromdense(np.eye(3, dtype=f32)), np.ones(3, f32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: matvec(scipy.sparse.eye_array(3), X), TypeError, r"BCSR.from_scipy_sparse\(a\)"),
        (lambda: matvec(sparse.CSR.fromdense(jnp.eye(3)), X), TypeError, "as a BCSR or a BCOO"),
        (lambda: matvec(np.eye(3), A), TypeError, "x must be an array, not BCSR"),
        (lambda: jax_gemv.gram_matvec(A, X), TypeError, "Only the matrix of matvec"),
        (lambda: matvec(A, X[:2]), ValueError, r"they have \(3, 3\) and \(2,\)"),
        (lambda: matvec(A, X, rows=2), ValueError, "index and rows need a dense"),
        (lambda: matvec(A, X, kernel="cpu_dot"), ValueError, "cpu_sparse, xla"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_symmetry_is_no_promise_about_the_values_derivatives(cpu):
    a, x = BCSR.fromdense(np.float32([[1, 2], [2, 3]])), np.float32([1, 10])

    def first(values):
        return vecmat(x, BCSR((values, a.indices, a.indptr), shape=(2, 2)), assume_a="symmetric")[0]

    assert jax.grad(first)(a.data).tolist() == jax.jacfwd(first)(a.data).tolist() == [1, 0, 10, 0]


@WAYS
def test_vectors_that_are_split_over_an_explicit_mesh(cpu, rng, kind, transposed):
    matrix, x = Random(rng, kind, (8, 8), 30), normal(rng, (4, 8))

    def total(values, x):
        return product(transposed)(matrix.with_values(values), x).sum()

    expected = jax.grad(total, (0, 1))(matrix.a.data, x)
    with jax.set_mesh(jax.make_mesh((4,), ("x",))):
        split = jax.device_put(x, jax.P("x"))
        got = product(transposed)(matrix.a, split)
        gradients = jax.jit(jax.grad(total, (0, 1)))(matrix.a.data, split)
    assert got.sharding.spec[0] == "x"
    assert_product(got, matrix, x, transposed)
    for found, alone in zip(gradients, expected, strict=True):
        np.testing.assert_allclose(found, alone, atol=1e-5)


@pytest.mark.parametrize("kernel", ["cpu_sparse", "xla"])
def test_narrow_indices_and_nan_in_the_padding(cpu, kernel):
    indptr = np.uint8([0] * 300 + [1])
    a = BCSR((np.float32([2, np.nan]), np.uint8([0, 0]), indptr), shape=(300, 1))
    assert vecmat(np.arange(300, dtype=f32), a, kernel=kernel).tolist() == [598]


@WAYS
@pytest.mark.parametrize("kernel", ["cpu_sparse", "xla"])
@pytest.mark.parametrize("index", [np.int16, np.uint16, np.uint32, np.uint64])
def test_indices_of_any_type(cpu, rng, kind, transposed, kernel, index):
    with jax.enable_x64(index is np.uint64), cpu.runs(kernel):
        matrix, x = Random(rng, kind, (30, 30), 200, index=index), normal(rng, 30)
        got = np.asarray(product(transposed)(matrix.a, x, kernel=kernel))
    assert_product(got, matrix, x, transposed)


@pytest.mark.parametrize("kernel", ["cpu_sparse", "xla"])
def test_the_largest_unsigned_index_is_padding_and_not_the_last(cpu, kernel):
    a = BCOO((np.float32([1, 2]), np.uint32([[0, 0], [1, 2**32 - 1]])), shape=(2, 2))
    assert matvec(a, np.float32([3, 5]), kernel=kernel).tolist() == [3, 0]
    assert jax_gemv.accelerate(lambda a, x: a @ x)(a, np.float32([3, 5])).tolist() == [3, 0]


def test_a_batched_matrix_sums_in_the_preferred_type(cpu):
    a, x = BCOO.fromdense(np.int8([[[100, 100]]]), n_batch=1), np.int8([100, 100])
    for dtype in (np.int32, f32):
        assert matvec(a, x, preferred_element_type=dtype).tolist() == [[20000]]


@pytest.mark.parametrize(
    ("values", "indices", "shape", "expected"),
    [
        ([[1, np.nan]], [[[0, -1], [0, 2]]], (1, 2, 2), [[5, 0]]),
        ([1, np.nan, np.nan], [[-1, 0, -1], [0, 0, 2], [1, 0, 0]], (1, 2, 2), [[5, 0]]),
        ([[1, np.nan], [2, np.nan]], [[[-1], [2]], [[0], [-3]]], (2, 2), [5, 6]),
        ([[0, 1], [np.nan, np.nan]], [[-2], [2]], (2, 2), [5, 0]),
    ],
)
def test_padding_and_negative_indices_in_other_layouts(cpu, values, indices, shape, expected):
    a, x = BCOO((np.float32(values), np.int32(indices)), shape=shape), np.float32([3, 5])
    assert matvec(a, x).tolist() == (np.asarray(a.todense()) @ x).tolist() == expected


def test_paddings_gradient_is_zero_beside_infinity(cpu):
    def total(values):
        a = BCOO((values, np.int32([[0, 0], [2, 1]])), shape=(2, 2))
        return matvec(a, np.float32([1, np.inf])).sum()

    assert jax.grad(total)(np.float32([1, 1])).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("values", "indices", "shape"),
    [
        (np.ones((1, 2)), [[[0], [2]]], (300, 3)),  # Its rows share their entries.
        (np.arange(300)[None], [[1]], (2, 300)),  # Its rows are dense.
    ],
)
def test_narrow_indices_beside_a_long_batch_or_dense_dimension(cpu, values, indices, shape):
    a, x = BCOO((np.float32(values), np.int8(indices)), shape=shape), np.arange(shape[1], dtype=f32)
    assert matvec(a, x).tolist() == (wide(a.todense()) @ x).tolist()
