"""Matrices whose columns are stored in another order."""

import pickle

import jax
import numpy as np
import pytest
from jax import P
from oracle import Quantized, normal

from jax_gemv import explain, gemv, matvec, vecmat


@pytest.fixture
def stack(rng):
    return Quantized(rng, (3, 8, 128), "uint4", 32).permute(rng)


@pytest.mark.parametrize("index", [None, 1, np.array([2, 0, -1])], ids=str)
def test_both_layouts_run_on_the_kernels(platform, rng, stack, index):
    x, across, key = normal(rng, (2, 1, 128)), normal(rng, (3, 8)), ... if index is None else index

    def both(q, x, across):
        return matvec(q, x, index=index), vecmat(across, q, index=index)

    along, down = platform.on_kernels(both, stack.q, x, across)
    stack.assert_matvec(along, x, key)
    stack.assert_vecmat(down, across, key)


def test_the_epilogue_and_derivatives_follow_the_order(cpu, rng, stack):
    x, y, w = normal(rng, 8), normal(rng, 128), stack.weights[0]
    got = cpu.on_kernels(lambda q: gemv(2, q, x, 3, y, trans="T"), stack.q[0])
    np.testing.assert_allclose(got, 2 * x @ w + 3 * y, atol=1e-4)
    gradient = jax.grad(lambda y, q: jax.vmap(matvec, (0, None))(q, y)[0] @ x)
    np.testing.assert_allclose(gradient(y, stack.q), x @ w, atol=1e-4)


def test_a_block_of_scattered_columns_goes_to_xla(rng, stack):
    def fn(q, x):
        return gemv(1, q, x, n=100)

    x = normal(rng, 100)
    assert "act-order" in explain(fn, stack.q[0], x)[0].reason
    np.testing.assert_allclose(fn(stack.q[0], x), stack.weights[0, :, :100] @ x, atol=1e-4)


def test_rows_are_sharded_with_the_permutation_replicated(cpu, rng, stack):
    x, kinds = normal(rng, 128), (jax.sharding.AxisType.Explicit,)
    with jax.set_mesh(jax.make_mesh((4,), ("d",), kinds, devices=jax.devices("cpu"))):
        q = jax.tree.map(lambda v: jax.device_put(v, P("d") if len(v) > 1 else P()), stack.q[1])
        stack.assert_matvec(cpu.on_kernels(matvec, q, x), x, 1)


def in_shards(fn, in_specs, out_specs, **options):
    mesh = jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    return jax.shard_map(fn, mesh=mesh, in_specs=in_specs, out_specs=out_specs, **options)


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize(
    "use", [matvec, lambda q, x: q.dequantize(), lambda q, x: q[0]], ids=["matvec", "dense", "row"]
)
def test_shard_map_refuses_shards_of_scattered_columns(stack, use, check_vma):
    fn = in_shards(use, (P(None, "d"), P("d")), P("d"), check_vma=check_vma)
    for q in stack.q[0], pickle.loads(pickle.dumps(stack.q[0])):
        with pytest.raises(ValueError, match=r"scattered by act-order.* 32 of their 128"):
            jax.jit(fn)(q, np.ones(128, np.float32))


def test_shard_map_splits_a_stack_or_the_rows(cpu, rng):
    stack, x = Quantized(rng, (4, 8, 128), "uint4", 32).permute(rng), normal(rng, 128)
    by_matrices = in_shards(lambda q, x: matvec(q[0], x)[None], (P("d"), P()), P("d"))
    stack.assert_matvec(cpu.on_kernels(by_matrices, stack.q, x), x)
    specs = jax.tree.map(lambda leaf: P("d") if len(leaf) > 1 else P(), stack.q[1])
    by_rows = in_shards(matvec, (specs, P()), P("d"))
    stack.assert_matvec(cpu.on_kernels(by_rows, stack.q[1], x), x, 1)
