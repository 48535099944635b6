"""Programs that the first release of `accelerate` got wrong, refused, or made slow."""

import dataclasses
import functools
import threading
import types

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from jax import lax
from jax.experimental import checkify, sparse
from oracle import bf16, f32, f64, normal

from jax_gemv import accelerate, matvec

A, X = np.ones((512, 512), bf16), np.ones(512, f32)
BAD = np.concatenate([[np.inf, -np.inf], X[2:]], dtype=f32)


def temporaries(fn, *args):
    return jax.jit(fn).lower(*args).compile().memory_analysis().temp_size_in_bytes


def layers(stack, x):
    return lax.scan(lambda h, w: (jnp.tanh(w @ h), None), x, stack)[0]


@dataclasses.dataclass
class Unhashable:
    t: object


class HashedByIdentity:
    def __init__(self, t):
        self.t = t
        self.lock, self.itself = threading.Lock(), self

    def get(self):
        return self.t


class Slotted:
    __slots__ = ("t",)

    def __init__(self, t):
        self.t = t


@dataclasses.dataclass(frozen=True)
class Frozen:
    t: object


def namespace(t):
    return types.SimpleNamespace(t=t)


@pytest.mark.parametrize("make", [Unhashable, HashedByIdentity, Slotted, namespace])
def test_a_static_argument_that_is_mutated_is_traced_again(make):
    traces = []

    @accelerate
    def fn(a, x, settings):
        traces.append(settings.t)
        return a @ x / settings.t

    settings = make(1)
    for t in (1, 1, 2, 2, 1):
        settings.t = t
        assert fn(A, X, settings)[0] == 512 / t
    assert traces == [1, 2]


@pytest.mark.parametrize("make", [list, np.array, bytearray, lambda items: dict(enumerate(items))])
def test_a_mutation_is_seen_at_any_depth(make):
    holder = HashedByIdentity(Unhashable(make([1, 1])))
    fn = accelerate(lambda a, x, get: a @ x / int(get().t[1]))
    assert fn(A, X, holder.get)[0] == 512
    holder.t.t[1] = 2
    assert fn(A, X, holder.get)[0] == 256


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [(float, float), (complex, np.real), (Frozen, lambda frozen: frozen.t)],
)
def test_the_two_zeros_are_different_arguments(wrap, unwrap):
    fn = accelerate(lambda a, x, zero: a @ x / unwrap(zero))
    assert [fn(A, X, wrap(zero))[0] for zero in (0.0, -0.0)] == [np.inf, -np.inf]


def test_equal_static_arguments_are_traced_once():
    traces = []
    fn = accelerate(lambda x, *settings: traces.append(settings) or x)
    for _ in range(2):
        fn(X, float("nan"), Frozen((1, "a")), jnp.bfloat16, np.dtype(f32), jax.nn.relu)
    assert len(traces) == 1


def test_a_scan_of_symbolic_length_exports(rng):
    shape = jax.export.symbolic_shape("n, 16, 16")
    fn = jax.jit(accelerate(layers))
    exported = jax.export.export(fn)(jax.ShapeDtypeStruct(shape, f32), X[:16])
    for length in (1, 3):
        stack, expected = normal(rng, (length, 16, 16)), oracle.wide(X[:16])
        for w in stack:
            expected = np.tanh(w @ expected)
        np.testing.assert_allclose(exported.call(stack, X[:16]), expected, atol=1e-5)


@pytest.mark.parametrize(
    "fn",
    [
        lambda a, x: a @ x,
        lambda a, x: x @ (2 * a).T / 2,
        lambda a, x: jax.jit(lambda at: x @ at)(a.T),
        lambda a, x: lax.fori_loop(0, 1, lambda _, x: a @ x, x),
        lambda a, x: a[None][0] @ x,
    ],
)
def test_sparsify_takes_an_accelerated_function(rng, fn):
    a, x = normal(rng, (16, 16)) * (rng.random((16, 16)) < 0.3), normal(rng, 16)
    got = sparse.sparsify(accelerate(fn))(sparse.BCOO.fromdense(a), x)
    oracle.assert_matvec(np.asarray(got), a, x)


def test_an_inner_jit_stays_one_function():
    layer = jax.jit(lambda w, x: jnp.tanh(x @ w))

    def model(weights, x):
        return functools.reduce(lambda x, w: layer(w.T, x), weights, x)

    text = jax.jit(accelerate(model)).lower([A] * 100, X).as_text()
    assert text.count("func.func") == 2 and text.count("custom_call @jax_gemv") == 1


def test_a_reference_is_traced_as_an_array_is(cpu):
    traces = []

    @accelerate
    def step(a, state):
        traces.append(a)
        state[...] = a[...] @ state[...]

    for start in (1, 2, 3):
        state = jax.new_ref(start * jnp.asarray(X))
        with cpu.runs("cpu_dot"):
            step(jax.new_ref(jnp.asarray(A)), state)
            assert state[...][0] == 512 * start
    assert len(traces) == 1


def test_a_scan_that_writes_to_a_reference_copies_no_matrix(cpu):
    @accelerate
    def fn(stack, x):
        log = jax.new_ref(jnp.zeros(len(stack)))

        def layer(h, inputs):
            i, w = inputs
            log[i] = h[0]
            return w @ h / 256, None

        return lax.scan(layer, x, (jnp.arange(len(stack)), stack))[0], log[...]

    stack = np.stack([A] * 3)
    out, log = fn(stack, X)
    assert out[0] == 8 and log.tolist() == [1, 2, 4]
    assert temporaries(fn, stack, X) < A.nbytes / 20


def with_a_rule(a, x):
    fn = jax.custom_jvp(jnp.matmul)
    fn.defjvp(lambda primals, tangents: (fn(*primals), primals[0] @ tangents[1]))
    return fn(a, x)


PRODUCTS = {
    "plain": jnp.matmul,
    "scaled transpose": lambda a, x: (a / 2).T @ x * 2,
    "scan": lambda a, x: lax.map(lambda w: w @ x, jnp.stack([a, a]))[1],
    "custom_jvp": with_a_rule,
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_checkify_finds_a_product_that_makes_nan(cpu, name):
    fn = checkify.checkify(accelerate(PRODUCTS[name]), checkify.float_checks)
    assert fn(A, X)[0].get() is None
    assert "nan" in fn(A, BAD)[0].get()


@pytest.mark.parametrize("name", PRODUCTS)
def test_64_bits_may_be_enabled_inside_a_jitted_function(cpu, name):
    @jax.jit
    def fn(a, x):
        with jax.enable_x64():
            a, x = a.astype(f64), x.astype(f64)
            return (accelerate(PRODUCTS[name])(a, x + 2.0**-40) - 512).astype(f32)

    assert fn(A, X)[0] == 2.0**-31


@pytest.mark.parametrize("name", PRODUCTS)
def test_64_bits_may_be_enabled_inside_an_accelerated_function(cpu, name):
    @accelerate
    def fn(a, x):
        with jax.enable_x64():
            a, x = a.astype(f64), x.astype(f64)
            return (PRODUCTS[name](a, x + 2.0**-40) - 512).astype(f32)

    assert fn(A, X)[0] == 2.0**-31


def test_the_weight_gradient_of_a_scan_touches_one_layer_at_a_step(cpu, rng):
    """Its speed is the benchmark's `depth` part. A loop that makes stacks is what ruins it."""

    def gradient(fn):
        return jax.grad(lambda stack, x: fn(stack, x).sum())

    stack, x = normal(rng, (5, 512, 512), bf16) / 32, normal(rng, 512)
    stack = stack.astype(bf16)
    got, expected = (oracle.wide(gradient(fn)(stack, x)) for fn in (accelerate(layers), layers))
    np.testing.assert_allclose(got, expected, rtol=2**-7, atol=1e-6)
    text = jax.jit(gradient(accelerate(layers))).lower(stack, x).as_text()
    whole = [line for line in text.splitlines() if line.endswith("tensor<5x512x512xbf16>")]
    assert whole and not any("add" in line or "scatter" in line for line in whole)
    assert text.count("custom_call @jax_gemv") == 2


def test_a_view_with_no_free_axis_of_its_source_is_computed_as_written(cpu, rng):
    keys, query = rng.standard_normal((100, 4, 64), f32), rng.standard_normal((4, 64), f32)
    picks = np.arange(0, 96, 6)
    got = accelerate(lambda k, i, q: jnp.einsum("nhd,hd->nh", k[i], q))(keys, picks, query)
    oracle.assert_matvec(got.T, keys[picks].swapaxes(0, 1), query)
    got = accelerate(lambda w, x: matvec(w[:, None, :], x))(keys[0], query)
    oracle.assert_matvec(got, keys[0][:, None], query)
