"""However a program spells its matrix, and wherever it passes it, the matrix is read in place."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from jax import lax
from libraries import library
from oracle import bf16, f32, normal

import jax_gemv
from jax_gemv import accelerate, explain
from jax_gemv._measure.timing import temporaries

SIZE = 1024


def shaped(shape, dtype=f32):
    return jax.ShapeDtypeStruct(shape, dtype)


def quantized_shapes(shape, axis=-1):
    quantize = functools.partial(jax_gemv.quantize, format="int8", group_size=32, axis=axis)
    return jax.eval_shape(quantize, shaped(shape, bf16))


def assert_in_place(fn, *args):
    """`args[0]` holds matrices of `SIZE` by `SIZE`, with at least a byte for each weight."""
    one = SIZE * SIZE * jax.tree.leaves(args[0])[0].dtype.itemsize
    assert temporaries(fn, *args) < one / 20
    plans = [plan for plan in explain(fn, *args) if "neither side is a matrix" not in plan.reason]
    assert plans and all(plan.kernel != "xla" and plan.copied_bytes == 0 for plan in plans)


# Each is a shape with `n` for the matrix's size, and a view that is `n` by `n`, in NumPy or JAX.
VIEWS = {
    "transposed": ("nn", lambda a, s: a.T),
    "widened": ("nn", lambda a, s: a.astype(f32)),
    "conjugated": ("nn", lambda a, s: a.conj().T),
    "negated": ("nn", lambda a, s: -a),
    "scaled": ("nn", lambda a, s: (s * a / 4).T),
    "heads": ("n4q", lambda a, s: a.reshape(len(a), -1).T),
    "transposed heads": ("4nq", lambda a, s: a.transpose(1, 0, 2).reshape(a.shape[1], -1)),
    "picked": ("3nn", lambda a, s: a[1].T),
    "picked by an array": ("3nn", lambda a, s: a.astype(f32)[s.astype(int)]),
    "picked twice": ("23nn", lambda a, s: a[1][s.astype(int)]),
}


def shape_of(code, n):
    return tuple({"n": n, "q": n // 4}.get(letter) or int(letter) for letter in code)


def custom_jvp(w, x):
    fn = jax.custom_jvp(jnp.matmul)
    fn.defjvp(lambda primals, tangents: (fn(*primals), primals[0] @ tangents[1]))
    return fn(w, x)


def custom_vjp(w, x):
    fn = jax.custom_vjp(jnp.matmul)
    fn.defvjp(lambda w, x: (w @ x, w.T), lambda wt, ct: (None, wt @ ct))
    return fn(w, x)


def linear_solve(w, x):
    def product(matrix):
        return lambda _, b: matrix @ b

    return lax.custom_linear_solve(lambda v: v, x, product(w), product(w.T))


# Each computes `w @ x`.
FLOWS = {
    "directly": jnp.matmul,
    "jit": jax.jit(jnp.matmul),
    "returned by jit": lambda w, x: x @ jax.jit(jnp.transpose)(lax.stop_gradient(w)),
    "scan": lambda w, x: lax.map(lambda x: w @ x, jnp.stack([-x, x]))[1],
    "while_loop": lambda w, x: lax.while_loop(
        lambda c: c[0] < x[0] ** 2, lambda c: (2 * c[0] + 1, w @ x), (x[0] * 0 - 0.5, x)
    )[1],
    "cond": lambda w, x: lax.cond(x[0] > 0, lambda: w @ x, lambda: x @ w.T),
    "checkpoint": jax.checkpoint(jnp.matmul),
    "custom_jvp": custom_jvp,
    "custom_vjp": custom_vjp,
    "linear solve": linear_solve,
    "matvec": jax.jit(jax_gemv.matvec),
}
CASES = [(view, "scan") for view in VIEWS] + [
    (view, flow) for view in ("scaled", "picked by an array") for flow in FLOWS if flow != "scan"
]


@pytest.mark.parametrize(("view", "flow"), CASES)
def test_a_view_is_read_in_place(cpu, rng, view, flow):
    code, viewed = VIEWS[view]
    fn = accelerate(lambda a, x, s: FLOWS[flow](viewed(a, s), x))
    a, x, s = normal(rng, shape_of(code, 64), bf16), normal(rng, 64), np.float32(2)
    oracle.assert_matvec(cpu.on_kernels(fn, a, x, s), viewed(oracle.wide(a), s), x)
    assert_in_place(fn, shaped(shape_of(code, SIZE), bf16), shaped((SIZE,)), s)


@pytest.mark.parametrize("flow", FLOWS)
def test_a_dequantized_matrix_is_read_in_place(cpu, rng, flow):
    fn = accelerate(lambda w, x: FLOWS[flow](w[1], x), dequantize=True)
    stack, x = oracle.Quantized(rng, (2, 64, 64), "uint4", 32), normal(rng, 64)
    stack.assert_matvec(cpu.on_kernels(fn, stack.q, x), x, 1)
    assert_in_place(fn, quantized_shapes((2, SIZE, SIZE)), shaped((SIZE,)))


@pytest.mark.parametrize("flow", [flow for flow in FLOWS if flow != "while_loop"])
@pytest.mark.parametrize("is_outside", [False, True])
def test_a_gradient_runs_on_the_kernels_in_either_order(cpu, rng, flow, is_outside):
    def loss(a, x):
        return (FLOWS[flow](-a.astype(f32).T, x) ** 2).sum() / 2

    fn = jax.grad(accelerate(loss), 1) if is_outside else accelerate(jax.grad(loss, 1))
    a, x = normal(rng, (64, 64), bf16), normal(rng, 64)
    expected = oracle.wide(a) @ (oracle.wide(a).T @ x)
    np.testing.assert_allclose(cpu.on_kernels(fn, a, x), expected, atol=1e-3)
    args = shaped((SIZE, SIZE), bf16), shaped((SIZE,))
    if is_outside or flow != "cond":  # There `a` or `a.T` is one result, which is no view.
        assert_in_place(fn, *args)
    assert "dot_general" not in jax.jit(fn).lower(*args).as_text()


def test_a_rule_is_rewritten_though_the_function_has_no_product(cpu):
    fn = jax.custom_vjp(lambda w, x: w[0] * x)
    fn.defvjp(lambda w, x: (w[0] * x, w), lambda w, ct: (None, w.T @ ct))
    gradient = jax.grad(accelerate(lambda w, x: fn(w, x).sum()), 1)
    assert_in_place(gradient, shaped((SIZE, SIZE)), shaped((SIZE,)))


def test_a_rule_still_sees_which_tangents_are_zero(cpu):
    """Equinox raises for a tangent or a batch axis that is only there because it was filled in."""
    eqx = library("equinox")

    @eqx.filter_custom_jvp
    def pair(w, x):
        return w @ x, w[0]

    @pair.def_jvp
    def _(primals, tangents):
        assert tangents[0] is None
        return pair(*primals), (
            primals[0] @ tangents[1],
            jax.custom_derivatives.zero_from_primal(primals[0][0], True),
        )

    @accelerate
    def fn(w, x):
        product, row = pair(w, x)
        return (product * eqx.internal.nonbatchable(row)).sum()

    w = np.ones((8, 8), f32)
    assert (jax.vmap(jax.grad(fn, 1), (None, 0))(w, w) == 8).all()


def test_a_rule_may_branch_on_a_residual(cpu):
    """Equinox's checkpointed loop does, and so all of Diffrax."""
    eqxi = library("equinox.internal")

    def loss(a, x):
        options = {"max_steps": 2, "kind": "checkpointed"}
        return eqxi.while_loop(lambda x: x[0] < 99, lambda x: a.T @ x, x, **options).sum()

    a = np.ones((8, 8), f32)
    assert (cpu.on_kernels(jax.grad(accelerate(loss), 1), a, a[0]) == 64).all()


def layers(step):
    return lambda stack, x: lax.scan(lambda h, w: (jnp.tanh(step(w, h)), None), x, stack)[0]


@pytest.mark.parametrize("flow", ["directly", "jit", "cond", "checkpoint", "custom_vjp"])
def test_a_scan_reads_its_stack_in_place_through_its_body(cpu, flow):
    model = layers(lambda w, h: FLOWS[flow](w.astype(f32).T, h))
    args = shaped((4, SIZE, SIZE), bf16), shaped((SIZE,))
    assert_in_place(accelerate(model), *args)
    if flow != "cond":  # JAX copies what a `cond` keeps for its derivative.
        gradient = functools.partial(jax.grad, argnums=1)
        assert_in_place(gradient(lambda *args: accelerate(model)(*args).sum()), *args)
        assert_in_place(accelerate(gradient(lambda *args: model(*args).sum())), *args)


def test_experts_are_read_in_place(cpu, rng):
    fn = accelerate(lambda w, x, chosen: jnp.einsum("tek,tekm->tm", x, w[chosen]))
    w, x, chosen = (
        normal(rng, (5, 64, 32), bf16),
        normal(rng, (2, 3, 64)),
        rng.integers(-5, 5, (2, 3)),
    )
    matrices = w[chosen].reshape(2, -1, 32).swapaxes(1, 2)
    oracle.assert_matvec(cpu.on_kernels(fn, w, x, chosen), matrices, x.reshape(2, -1))
    assert_in_place(fn, shaped((5, SIZE, SIZE), bf16), shaped((2, 3, SIZE)), chosen)


LOOKUPS = {
    "index": lambda table, ids: table[ids],
    "take": lambda table, ids: jnp.take(table, ids, axis=0, mode="clip"),
    "one row": lambda table, ids: table[ids[0]][None],
    "vmap": jax.vmap(lambda table, i: table[i], (None, 0)),
    "columns": lambda table, ids: table.T[:, ids].T,
}


@pytest.mark.parametrize("lookup", LOOKUPS)
@pytest.mark.parametrize("is_quantized", [False, True])
def test_tied_embeddings_are_read_in_place(cpu, rng, lookup, is_quantized):
    def tied(table, ids):
        table = table.astype(f32)
        rows = LOOKUPS[lookup](table, ids)
        return rows, rows[0] @ table.T

    fn, ids = accelerate(tied, dequantize=True), np.array([5, 0, 39], np.int32)
    matrix = oracle.Quantized(rng, (40, 64), "int8", 32)
    table = matrix.q if is_quantized else matrix.weights.astype(bf16)
    weights = matrix.weights if is_quantized else oracle.wide(table)
    rows, logits = cpu.on_kernels(fn, table, ids)
    np.testing.assert_array_equal(rows, weights[ids[: len(rows)]])
    np.testing.assert_allclose(logits, weights @ weights[5], atol=1e-4)
    large = quantized_shapes((SIZE, SIZE)) if is_quantized else shaped((SIZE, SIZE), bf16)
    assert_in_place(fn, large, ids)


@pytest.mark.parametrize("is_outside", [False, True])
@pytest.mark.thorough
def test_lineax_solves_the_normal_equations_in_place(cpu, rng, is_outside):
    lx = library("lineax")

    def loss(a, b):
        solver = lx.Normal(lx.CG(rtol=1e-6, atol=1e-6))
        return lx.linear_solve(
            lx.MatrixLinearOperator(
                a,
            ),
            b,
            solver,
        ).value.sum()

    gradient = jax.grad(accelerate(loss), 1) if is_outside else accelerate(jax.grad(loss, 1))
    a, b = normal(rng, (32, 32)) / 8 + 3 * np.eye(32, dtype=f32), normal(rng, 32)
    expected = np.linalg.solve(oracle.wide(a).T, np.ones(32))
    np.testing.assert_allclose(cpu.on_kernels(gradient, a, b), expected, atol=1e-5)
    args = shaped((SIZE, SIZE)), shaped((SIZE,))
    assert_in_place(accelerate(loss), *args)
    assert_in_place(gradient, *args)


def twice_in_a_loop(a, x):
    made = jnp.exp(a).T
    return lax.fori_loop(0, 3, lambda _, x: made @ x + (made * x).max(0), x)


def updated_stack(a, x):
    def step(i, carry):
        stack, x = carry
        old, stack = stack[i], stack.at[i, 0].set(x)
        return stack, old @ stack[0, 0]

    return lax.fori_loop(0, 4, step, (jnp.stack([a, -a, a.T, a]), x))[1]


def power_in_loops(a, x):
    """As ott-jax's Sinkhorn iteration is, given a kernel matrix."""

    def step(x, _):
        return (a ** x[0]).T @ ((a ** x[0]) @ x), None

    return lax.scan(lambda x, _: lax.scan(step, x, length=2), x, length=2)[0]


@pytest.mark.parametrize(
    "fn",
    [
        twice_in_a_loop,
        updated_stack,
        power_in_loops,
        lambda a, x: a.astype(bf16) @ x.astype(bf16),
        lambda a, x: a[::2] @ x,
        lambda a, x: (a.T @ a, a.T @ x),
    ],
)
def test_a_matrix_that_must_be_made_costs_no_more_than_in_plain_jax(cpu, fn):
    args = shaped((SIZE, SIZE)), shaped((SIZE,))
    assert temporaries(accelerate(fn), *args) <= temporaries(fn, *args) + 16 * SIZE * 4


@pytest.mark.parametrize(
    ("transform", "vectors"),
    [
        (lambda fn: jax.vmap(fn, (None, 0)), (2,)),
        (lambda fn: jax.grad(lambda w, x: fn(w, x).sum(), 1), ()),
    ],
)
def test_a_stack_is_not_copied_for_each_step_of_a_cond(cpu, transform, vectors):
    model, stack, x = layers(FLOWS["cond"]), shaped((8, SIZE, SIZE)), shaped((*vectors, SIZE))
    plain = temporaries(transform(model), stack, x)
    assert temporaries(transform(accelerate(model)), stack, x) <= plain + 64 * SIZE * 4


def test_views_cross_a_loop_inside_shard_map(cpu, rng):
    def shard(stack, x):
        return layers(lambda w, h: lax.psum(-w.reshape(16, -1) @ h[: w.size // 16], "d"))(stack, x)

    mesh = jax.make_mesh((2,), ("d",))
    fn = jax.shard_map(shard, mesh=mesh, in_specs=(jax.P(None, "d"), jax.P()), out_specs=jax.P())
    stack, x = normal(rng, (3, 32, 16)) / 4, normal(rng, 16)
    expected = oracle.wide(x)
    for w in stack:
        expected = np.tanh(-(w[:16] + oracle.wide(w[16:])) @ expected)
    with jax.set_mesh(mesh):
        stack = jax.device_put(stack, jax.P(None, "d"))
        assert explain(accelerate(fn), stack, x)[0]._decision.problem.in_place
        np.testing.assert_allclose(cpu.on_kernels(accelerate(fn), stack, x), expected, atol=1e-5)
