"""Every JAX transformation, alone and nested, against the same program in plain JAX."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from jax import lax
from jax.test_util import check_grads
from oracle import bf16, f32, f64, normal
from processes import python

import jax_gemv
from jax_gemv import gemv, matvec, vecmat


def strided_gemv(alpha, a, x, beta, y, **options):
    return gemv(alpha, a, x, beta, y, trans="T", m=3, n=4, incx=-2, incy=2, **options)


def plain_strided_gemv(alpha, a, x, beta, y):
    return y.at[:7:2].set(alpha * (a[:3, :4].T @ x[4::-2]) + beta * y[:7:2])


PRODUCTS = {
    "matvec": (matvec, jnp.matvec, [(4, 6), (6,)]),
    "vecmat": (vecmat, jnp.vecmat, [(2, 1, 4), (3, 4, 6)]),
    "gemv": (strided_gemv, plain_strided_gemv, [(), (5, 6), (6,), (), (9,)]),
}


def loss(fn):
    return lambda *args: jnp.sum(jnp.sin(fn(*args)))


def every(args):
    return tuple(range(len(args)))


def batched(fn, *args):
    return jax.vmap(fn)(*(jnp.stack([arg, 2 * arg]) for arg in args))


def looped(fn, *args):
    def body(scale):
        return scale + loss(fn)(*(scale * arg for arg in args)) ** 2

    return lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, body(c[1]) / 99), (0, 1.0))[1]


def scanned(fn, *args):
    return lax.scan(lambda c, _: (jnp.cos(loss(fn)(*(c * a for a in args))), c), 1.0, length=3)[0]


def transposed(fn, *args):
    def one(i):
        linear = jax.linearize(lambda arg: fn(*args[:i], arg, *args[i + 1 :]), args[i])[1]
        return jax.linear_transpose(linear, args[i])(fn(*args))

    return [one(i) for i in every(args)]


TRANSFORMATIONS = {
    "jvp": lambda fn, *args: jax.jvp(fn, args, tuple(map(jnp.cos, args))),
    "grad": lambda fn, *args: jax.grad(loss(fn), every(args))(*args),
    "jacfwd": lambda fn, *args: jax.jacfwd(fn, every(args))(*args),
    "jacrev": lambda fn, *args: jax.jacrev(fn, every(args))(*args),
    "hessian": lambda fn, *args: jax.hessian(loss(fn), every(args))(*args),
    "linear_transpose": transposed,
    "checkpoint": lambda fn, *args: jax.grad(jax.checkpoint(loss(fn)), every(args))(*args),
    "grad of scan": lambda fn, *args: jax.grad(functools.partial(scanned, fn), every(args))(*args),
    "vmap of while_loop": lambda fn, *args: batched(functools.partial(looped, fn), *args),
    "cond": lambda fn, *args: lax.cond(args[0].sum() > 0, fn, lambda *a: -fn(*a), *args),
    "vmap of grad": lambda fn, *args: batched(jax.grad(loss(fn), every(args)), *args),
    "grad of vmap": lambda fn, *args: jax.grad(loss(functools.partial(batched, fn)), every(args))(
        *args
    ),
}


@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
@pytest.mark.parametrize("product", PRODUCTS)
def test_transformations_match_plain_jax(platform, rng, x64, product, transformation):
    ours, plain, shapes = PRODUCTS[product]
    args, transform = [normal(rng, shape, f64) for shape in shapes], TRANSFORMATIONS[transformation]
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        got = platform.on_kernels(functools.partial(transform, ours), *args)
    expected = jax.jit(functools.partial(transform, plain))(*args)
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, atol=1e-10, strict=True), got, expected
    )


@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.thorough
def test_check_grads_to_second_order(cpu, rng, x64, product):
    fn, _, shapes = PRODUCTS[product]
    kernel = "cpu_dot" if product == "matvec" else "cpu_axpy"
    args = [jnp.asarray(normal(rng, shape, f64)) for shape in shapes]
    check_grads(functools.partial(fn, kernel=kernel), args, order=2, modes=("fwd", "rev"))


@pytest.mark.thorough
def test_derivatives_in_alpha_and_beta_are_the_formulas_at_zero(cpu, rng, x64):
    args = [jnp.asarray(normal(rng, shape, f64)) * bool(shape) for shape in PRODUCTS["gemv"][2]]
    for second in (jax.jacfwd, jax.jacrev):
        got, expected = (
            jax.jit(second(jax.grad(loss(fn), every(args)), every(args)))(*args)
            for fn in (strided_gemv, plain_strided_gemv)
        )
        jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-12), got, expected)


def test_gemv_is_transposed_in_x_and_y_together(rng):
    a, x, y = normal(rng, (4, 6)), normal(rng, 6), normal(rng, 4)
    dx, dy = jax.linear_transpose(lambda x, y: gemv(2.0, a, x, 3.0, y), x, y)(y)
    oracle.assert_matvec(dx, a.T, 2 * y)
    np.testing.assert_array_equal(dy, 3 * y)


def test_complex_gradients_follow_jnp(rng):
    a, x = (normal(rng, s) + 1j * normal(rng, s) for s in [(3, 3), 3])
    for args in [(x, a), (x.real, a), (x, a.real)]:
        got, expected = (
            jax.grad(lambda x, a, fn=fn: jnp.abs(fn(x, a)).sum(), (0, 1))(*args)
            for fn in (vecmat, jnp.vecmat)
        )
        jax.tree.map(
            functools.partial(np.testing.assert_allclose, atol=1e-5, strict=True), got, expected
        )


@pytest.mark.parametrize(("x_dtype", "result"), [(f32, None), (bf16, f32), (bf16, oracle.f16)])
def test_gradients_have_their_primals_types(platform, rng, x_dtype, result):
    a, x, ct = normal(rng, (8, 16), bf16), normal(rng, 16, x_dtype), normal(rng, 8, result or f32)
    fn = functools.partial(matvec, preferred_element_type=result)
    da, dx = platform.on_kernels(lambda a, x: jax.vjp(fn, a, x)[1](ct), a, x)
    assert (da.dtype, dx.dtype) == (bf16, x_dtype)
    oracle.assert_matvec(dx, a.T, ct)
    oracle.assert_matvec(da, x[:, None], ct[:, None])


@pytest.mark.parametrize("kernel", [None, "forced"])
@pytest.mark.parametrize(
    "axes", list(itertools.product([None, 0, 1, 2], [None, 0, 1]))[1:], ids=str
)
def test_vmap_on_any_axis_stays_one_product(platform, rng, axes, kernel):
    a, x = normal(rng, (3, 5, 8)), normal(rng, (3, 8))
    args = [
        v[0] if k is None else np.moveaxis(v, 0, k).copy()
        for v, k in zip((a, x), axes, strict=True)
    ]
    fn = jax.vmap(functools.partial(matvec, kernel=kernel and platform.row_kernel), axes)
    (plan,) = jax_gemv.explain(fn, *args)
    if kernel:
        with platform.runs(platform.row_kernel):
            got = np.asarray(fn(*args))
    elif axes[0] == 2 and axes[1] is not None:
        assert plan.kernel == "xla" and "copy" in plan.reason
        got = fn(*args)
    else:
        got = platform.on_kernels(fn, *args)
    oracle.assert_matvec(
        got, *(v[0] if k is None else v for v, k in zip((a, x), axes, strict=True))
    )


def test_nested_vmaps_share_each_pass_over_a_matrix(platform, rng):
    a, x = normal(rng, (2, 5, 3, 8)), normal(rng, (4, 3, 6, 2, 8))
    fn = matvec
    for axes in [(None, 0), (1, 0), (None, 0), (0, 3)]:
        fn = jax.vmap(fn, axes)
    (plan,) = jax_gemv.explain(fn, a, x)
    assert (plan._decision.problem.batch, plan._decision.problem.vectors) == (6, 24)
    got = platform.on_kernels(fn, a, x)
    oracle.assert_matvec(got, a.transpose(0, 2, 1, 3)[:, None, :, None], x.transpose(3, 0, 1, 2, 4))


@pytest.mark.parametrize("solver", ["cg", "gmres", "bicgstab"])
def test_solvers_solve_and_differentiate(platform, solver):
    a, b = np.array([[4, 1], [1 + (solver != "cg"), 3]], f32), np.array([1, 2], f32)

    def solve(a, b):
        return getattr(jax.scipy.sparse.linalg, solver)(functools.partial(matvec, a), b)[0]

    solution = np.linalg.solve(a, b)  # [0.1, 0.6] for the matrix that isn't symmetric.
    np.testing.assert_allclose(platform.on_kernels(solve, a, b), solution, atol=1e-5)
    da, db = jax.jit(jax.grad(lambda a, b: solve(a, b).sum(), (0, 1)))(a, b)
    adjoint = np.linalg.solve(a.T, np.ones(2))
    np.testing.assert_allclose(db, adjoint, atol=1e-5)
    np.testing.assert_allclose(da, -np.outer(adjoint, solution), atol=1e-5)


@pytest.mark.parametrize("product", PRODUCTS)
def test_eval_shape_and_disable_jit(cpu, rng, product):
    ours, plain, shapes = PRODUCTS[product]
    args, kernel = (
        [normal(rng, s) for s in shapes],
        "cpu_dot" if product == "matvec" else "cpu_axpy",
    )
    expected = plain(*map(jnp.asarray, args))
    assert jax.eval_shape(ours, *args).shape == expected.shape
    with jax.disable_jit(), cpu.runs(kernel):
        np.testing.assert_allclose(ours(*args, kernel=kernel), expected, atol=1e-5)


@pytest.mark.parametrize("symbolic", [False, True])
def test_an_exported_function_holds_no_custom_call(rng, symbolic):
    a, x = normal(rng, (256, 256)), normal(rng, (3, 256))
    q = jax_gemv.quantize(a, "int4", group_size=32)

    def fn(a, x):
        return matvec(a, x), vecmat(matvec(a, x), a), gemv(2, a, x[0], 1, a[:, 0]), q @ x[0, :256]

    b, m = jax.export.symbolic_shape("b, m") if symbolic else (3, 256)
    shapes = jax.ShapeDtypeStruct((m, 256), f32), jax.ShapeDtypeStruct((b, 256), f32)
    exported = jax.export.export(jax.jit(fn), platforms=("cpu", "cuda"))(*shapes)
    assert "custom_call @jax_gemv" not in exported.mlir_module()
    got = jax.export.deserialize(exported.serialize()).call(a, x)
    oracle.assert_matvec(got[0], a, x)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-2), got, fn(a, x))


def test_a_forced_kernel_cannot_be_exported():
    with pytest.raises(ValueError, match="exported function"):
        jax.export.export(jax.jit(functools.partial(matvec, kernel="cpu_dot")))(
            np.eye(2), np.ones(2)
        )


CACHED = """
import sys, jax, jax.numpy as jnp, jax_gemv
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_log_compiles", True)
def cached(a, x):
    return jax_gemv.matvec(a, x, kernel="cpu_dot")
print(jax.jit(cached)(jnp.ones((2, 5)), jnp.ones(5)), jax_gemv._cpu.launch_counts()["cpu_dot"])
"""


@pytest.mark.thorough
def test_the_persistent_compilation_cache_serves_a_new_process(tmp_path):
    runs = [python("-c", CACHED, tmp_path) for _ in range(2)]
    assert [run.stdout for run in runs] == ["[5. 5.] 1\n"] * 2
    assert ["cache hit for 'jit_cached'" in run.stderr for run in runs] == [False, True]
