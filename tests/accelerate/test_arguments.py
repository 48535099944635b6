"""`accelerate` loses no update of an argument, donates as `jit` does, and keeps nothing alive."""

import gc
import re
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from libraries import library

from jax_gemv import accelerate, quantize_model


def attention(nnx):
    layer = nnx.MultiHeadAttention(2, 16, decode=True, rngs=nnx.Rngs(0))
    layer.init_cache((1, 4, 16))
    return layer


@pytest.mark.thorough
def test_a_cache_that_would_not_advance_is_refused_with_the_remedy():
    nnx = library("flax.nnx")
    x, ours, plain = jnp.ones((1, 1, 16)), attention(nnx), attention(nnx)
    with pytest.raises(ValueError, match=r"updates args\[0\].cache.*nnx.update"):
        nnx.jit(accelerate(lambda model, x: model(x)))(ours, x)

    step = accelerate(lambda model, x: (model(x), nnx.state(model)))
    for scale in (1, 2):
        y, state = step(ours, scale * x)
        nnx.update(ours, state)
        np.testing.assert_allclose(y, plain(scale * x), atol=1e-5)
    assert ours.cache_index[...] == 2


@pytest.mark.parametrize("pick", [lambda m: m, lambda m: m.__call__], ids=["module", "method"])
def test_a_module_is_called_with_the_weights_that_it_has_now(pick):
    nnx = library("flax.nnx")
    layer = nnx.Linear(16, 4, use_bias=False, rngs=nnx.Rngs(0))
    fn = accelerate(pick(layer))
    for weight in (1, 2):
        layer.kernel[...] = jnp.full((16, 4), weight, float)
        assert (fn(jnp.ones(16)) == 16 * weight).all()
    with pytest.raises(ValueError, match=r"updates fn.*cache"):
        accelerate(pick(attention(nnx)))(jnp.ones((1, 1, 16)))


@pytest.mark.parametrize("name", ["jit", "remat"])
def test_weights_that_are_only_written_back_are_no_update(name):
    nnx = library("flax.nnx")
    fn, x = accelerate(getattr(nnx, name)(lambda model, x: model(x))), jnp.ones((1, 1, 16))
    layer = nnx.Linear(16, 4, rngs=nnx.Rngs(0))
    np.testing.assert_allclose(fn(layer, x), layer(x), atol=1e-5)
    with pytest.raises(ValueError, match=r"updates args\[0\].cache"):
        fn(attention(nnx), x)


@pytest.mark.thorough
def test_a_state_that_is_returned_whole_stays_quantized():
    nnx = library("flax.nnx")
    types = {"dtype": jnp.bfloat16, "param_dtype": jnp.bfloat16}
    layer = nnx.MultiHeadAttention(2, 64, decode=True, rngs=nnx.Rngs(0), **types)
    layer.init_cache((1, 4, 64), jnp.bfloat16)

    def step(model, x):
        return model(x), nnx.state(model)

    def matrices(model):
        leaves = jax.tree.leaves(model, lambda leaf: hasattr(leaf, "dequantize"))
        return sum(hasattr(leaf, "dequantize") for leaf in leaves)

    x = jnp.ones((1, 1, 64), jnp.bfloat16)
    small = quantize_model(step, layer, x, format="int8")
    for position in (1, 2):
        y, state = accelerate(step, dequantize=True)(small, x)
        nnx.update(small, state)
        assert (matrices(small), small.cache_index[...], y.dtype) == (4, position, x.dtype)
        np.testing.assert_allclose(y.astype(float), layer(x).astype(float), atol=0.1)


def test_an_entry_that_is_returned_after_more_steps_is_not_lost():
    def step(state):
        state["h"] = state["h"] + 1
        return jax.tree.map(jnp.negative, state)

    assert accelerate(step)({"h": jnp.ones(())}) == {"h": -2}


def test_a_container_may_compute_its_leaves():
    class Transposed:
        def __init__(self, w):
            self.w = w

    jax.tree_util.register_pytree_node(
        Transposed, lambda t: ([t.w.T], None), lambda _, leaves: Transposed(leaves[0].T)
    )
    assert accelerate(lambda t: t.w.sum(0))(Transposed(jnp.ones((2, 3)))).tolist() == [2] * 3


def test_a_position_that_is_a_python_number_is_state_too():
    nnx = library("flax.nnx")

    class Counting(nnx.Module):
        def __init__(self):
            self.position = 0

        def __call__(self, x):
            self.position += 1
            return x * self.position

    with pytest.raises(ValueError, match=r"a static attribute of args\[0\]"):
        accelerate(lambda model, x: model(x))(Counting(), jnp.ones(()))
    step, model = accelerate(lambda model, x: (model(x), model)), Counting()
    for position in (1, 2):
        y, model = step(model, jnp.ones(()))
        assert y == position


def count(state):
    state["steps"] += 1


def recur(state):
    state["h"] = jnp.tanh(state["h"])
    return state["h"]


def append(state):
    state["log"].append(2 * state["h"])


@pytest.mark.parametrize(
    ("fn", "place"), [(count, "['steps']"), (recur, "['h']"), (append, "['log'][0]")]
)
def test_any_update_that_is_not_returned_is_refused(fn, place):
    def state():
        return {"steps": 1000, "h": jnp.ones(3), "log": []}

    with pytest.raises(ValueError, match=re.escape(f"updates args[0]{place}")):
        accelerate(fn)(state())
    with pytest.raises(ValueError, match=re.escape(f"kwargs['state']{place}")):
        accelerate(fn)(state=state())
    returned = accelerate(lambda state: (fn(state), state)[1])(state())
    fn(expected := state())
    jax.tree.map(np.testing.assert_allclose, returned, expected)


def step(w, cache, x):
    return cache.at[0].set(w.T @ x)


DONATING = {
    "accelerate outside": accelerate(jax.jit(step, donate_argnums=1)),
    "by name": accelerate(jax.jit(step, donate_argnames="cache")),
    "twice": accelerate(accelerate(jax.jit(step, donate_argnums=1))),
    "among other steps": accelerate(lambda w, c, x: jax.jit(step, donate_argnums=1)(w.T, c, x)),
    "jit outside": jax.jit(accelerate(step), donate_argnums=1),
}


@pytest.mark.parametrize("order", DONATING)
def test_donation_works_in_any_order(cpu, order):
    w, x, cache = jnp.ones((64, 64)), jnp.ones(64), jnp.zeros((4, 64))
    for _ in range(2):
        old, address = cache, cache.unsafe_buffer_pointer()
        cache = DONATING[order](w, cache, x)
        assert old.is_deleted() and cache.unsafe_buffer_pointer() == address
    assert not w.is_deleted() and not x.is_deleted() and cache.sum() == 64 * 64


def test_what_is_donated_may_follow_the_shapes(cpu):
    fn = accelerate(lambda x: jax.jit(jnp.negative, donate_argnums=(0,) * (x.size > 2))(x))
    for size in (3, 2, 3):
        x = jnp.ones(size)
        assert fn(x).sum() == -size and x.is_deleted() == (size > 2)


def with_a_rule(a, x):
    fn = jax.custom_vjp(jnp.matmul)
    fn.defvjp(lambda a, x: (a @ x, a), lambda a, ct: (None, ct @ a))
    return fn(a, x)


def solved(a, x):
    lx = library("lineax")
    operator = lx.MatrixLinearOperator(a, lx.positive_semidefinite_tag)
    return lx.linear_solve(operator, x, lx.CG(1e-3, 1e-3)).value


def scanned(a, x):
    return lax.scan(lambda h, w: (w @ h, None), x, a.reshape(1, *a.shape))[0]


@pytest.mark.parametrize("body", [with_a_rule, solved, scanned])
@pytest.mark.parametrize("transform", [lambda fn: fn, jax.grad], ids=["called", "differentiated"])
def test_a_function_that_is_dropped_frees_what_it_closed_over(cpu, body, transform):
    def use_once():
        a = 2 * jnp.eye(128)
        transform(accelerate(lambda x: body(a, x).sum()))(jnp.ones(128)).block_until_ready()
        return weakref.ref(a)

    matrix = use_once()
    while gc.collect():
        pass
    assert matrix() is None
