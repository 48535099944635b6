"""`accelerate` on the products of `BCSR` and `BCOO` matrices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
from jax.experimental.sparse import BCOO, BCSR
from libraries import library
from oracle import bf16, c64, f32, normal
from sparse_matrices import KINDS, Random

from jax_gemv import accelerate, explain, matvec

SPELLINGS = {
    "a @ x": (KINDS, lambda a, x: a @ x[:, 0, 0]),
    "a @ matrix": (KINDS, lambda a, x: a @ x[..., 0]),
    "vmap": (KINDS, lambda a, x: jax.vmap(lambda x: a @ x, 1)(x)),
    "two vmaps": (KINDS, lambda a, x: jax.vmap(jax.vmap(lambda x: a @ x, 1), 2)(x)),
    "scan": (KINDS, lambda a, x: jax.lax.scan(lambda _, x: (_, a @ x), 0, x[..., 0].T)[1]),
    "transpose": (
        KINDS,
        lambda a, x: jax.linear_transpose(lambda v: a @ v, x[:, 0, 0])(x[:30, 0, 0])[0],
    ),
    "x @ a": ([BCOO], lambda a, x: x[:30, :, 0].T @ a),
    "a.T @ x": ([BCOO], lambda a, x: a.T @ x[:30, 0, 0]),
    "x @ a.T": ([BCOO], lambda a, x: x[:, 0, 0] @ a.T),
}


@pytest.mark.parametrize("dtype", [f32, c64])
@pytest.mark.parametrize(
    ("spelling", "kind"), [(name, kind) for name, (kinds, _) in SPELLINGS.items() for kind in kinds]
)
def test_each_spelling_runs_on_the_kernel_in_place(cpu, rng, spelling, kind, dtype):
    fn, matrix, x = (
        SPELLINGS[spelling][1],
        Random(rng, kind, (30, 40), 500, dtype),
        normal(rng, (40, 3, 2), dtype),
    )
    (plan,) = explain(accelerate(fn), matrix.a, x)
    assert (
        plan.kernel == "cpu_sparse" and f"{kind.__name__} {np.dtype(dtype)}[30x40]" in plan._product
    )
    with cpu.runs("cpu_sparse"):
        got = np.asarray(accelerate(fn)(matrix.a, x))
    with jax.enable_x64():
        expected = fn(jnp.asarray(matrix.exact.toarray()), jnp.asarray(x, matrix.exact.dtype))
    np.testing.assert_allclose(got, expected, atol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "order", [lambda f: jax.grad(accelerate(f), (0, 1)), lambda f: accelerate(jax.grad(f, (0, 1)))]
)
def test_gradients_inside_and_outside(cpu, rng, kind, order):
    matrix, x, y = Random(rng, kind, (30, 40), 500), normal(rng, 40), normal(rng, 30)
    with cpu.runs("cpu_sparse"):
        of_values, of_x = map(
            np.asarray, order(lambda v, x: y @ (matrix.with_values(v) @ x))(matrix.a.data, x)
        )
    np.testing.assert_allclose(of_x, y @ matrix.exact, atol=1e-4)
    np.testing.assert_allclose(of_values[:500], y[matrix.rows] * x[matrix.columns], rtol=1e-6)


def lineax_solve(a, b, solver):
    lineax = library("lineax")
    tag = lineax.positive_semidefinite_tag
    operator = lineax.FunctionLinearOperator(lambda x: a @ x, jax.eval_shape(lambda: b), tag)
    return lineax.linear_solve(operator, b, getattr(lineax, solver)(1e-6, 1e-6)).value


SOLVERS = {
    "cg": lambda a, b: jax.scipy.sparse.linalg.cg(lambda x: a @ x, b, tol=1e-6)[0],
    "cg, the matrix itself": lambda a, b: jax.scipy.sparse.linalg.cg(a, b, tol=1e-6)[0],
    "gmres": lambda a, b: jax.scipy.sparse.linalg.gmres(lambda x: a @ x, b, tol=1e-6)[0],
    "Lineax's CG": lambda a, b: lineax_solve(a, b, "CG"),
    "Lineax's BiCGStab": lambda a, b: lineax_solve(a, b, "BiCGStab"),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("solver", SOLVERS)
def test_unmodified_solvers(cpu, rng, kind, solver):
    theirs = scipy.sparse.diags_array(
        [-1.0, 4.0, -1.0], offsets=[-1, 0, 1], shape=(200, 200)
    ).tocsr()
    a, b, fn = (
        kind.from_scipy_sparse(theirs.astype(f32)),
        normal(rng, 200),
        accelerate(SOLVERS[solver]),
    )
    kernels = [
        plan.kernel for plan in explain(fn, a, b) if "200x200" in plan._product.replace(",", "x")
    ]
    assert set(kernels) == {"cpu_sparse"}
    np.testing.assert_allclose(fn(a, b), scipy.sparse.linalg.spsolve(theirs, b), atol=1e-5)


def test_narrow_values_are_summed_in_f32(cpu):
    a = BCSR.fromdense(jnp.ones((1, 1000), bf16))
    assert accelerate(lambda a, x: a @ x)(a, jnp.ones(1000, bf16)).tolist() == [1000]


def test_our_own_product_stays_as_it_is(cpu, rng):
    matrix, x = Random(rng, BCSR, (30, 40), 500, bf16), normal(rng, 40)
    fn = accelerate(lambda values, x: matvec(matrix.with_values(values.astype(f32)), x))
    with cpu.runs("cpu_sparse"):
        np.testing.assert_allclose(fn(matrix.a.data, x), matrix.exact @ x, atol=1e-4)


def test_a_batched_matrix_is_left_to_jax(cpu, rng):
    dense, x = normal(rng, (2, 4, 6)), normal(rng, (2, 6, 1))
    fn, a = accelerate(lambda a, x: a @ x), BCOO.fromdense(dense, n_batch=1)
    (plan,) = explain(fn, a, x)
    assert plan.kernel == "xla" and "batch or dense dimensions" in plan.reason
    np.testing.assert_allclose(fn(a, x), dense @ x, atol=1e-5)
