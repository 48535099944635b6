"""A composite operation gets all its rules from its expansion."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from oracle import normal, wide

from jax_gemv import accelerate, explain, gram_matvec, matvec
from jax_gemv._product.composite import Composite


@dataclasses.dataclass(frozen=True)
class Twice(Composite):
    """`a @ tanh(a @ x)`, with no kernel of its own."""

    PARTS = "two layers"

    def rank(self, position):
        return 2 if position == 0 else 1

    def expand(self, a, x):
        return matvec(a, jnp.tanh(matvec(a, x)))


def plain(a, x):
    return jnp.matvec(a, jnp.tanh(jnp.matvec(a, x)))


def summed(fn):
    return lambda a, x: fn(a, x).sum()


TRANSFORMS = {
    "jit": jax.jit,
    "vmap": lambda fn: lambda a, x: jax.vmap(fn, (0, None))(jnp.stack([a, -2 * a]), x),
    "jvp": lambda fn: lambda a, x: jax.jvp(fn, (a, x), (a.T, x[::-1]))[1],
    "grad in x": lambda fn: jax.grad(summed(fn), 1),
    "grad in a": lambda fn: jax.grad(summed(fn), 0),
    "export": lambda fn: lambda *args: jax.export.export(jax.jit(fn))(*args).call(*args),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_it_transforms_as_its_expansion(cpu, rng, x64, name):
    a, x = jnp.asarray(normal(rng, (8, 8), np.float64)), jnp.asarray(normal(rng, 8, np.float64))
    got, expected = (TRANSFORMS[name](fn)(a, x) for fn in (Twice(None, None), plain))
    np.testing.assert_allclose(got, expected, atol=1e-12)


def test_explain_lists_its_parts_and_why_they_are_apart(cpu):
    plans = explain(Twice(None, None), np.ones((512, 512), "f4"), np.ones(512, "f4"))
    assert [plan.kernel for plan in plans] == ["cpu_dot"] * 2
    assert all("one of two layers: no kernel fuses them" in plan.reason for plan in plans)


def test_under_accelerate_a_gram_product_reads_a_view_in_place(cpu, rng):
    a, x = normal(rng, (1024, 1024)), normal(rng, 1024)
    fn = accelerate(lambda a, x: gram_matvec(2 * a, x))
    assert [(plan.kernel, plan.copied_bytes) for plan in explain(fn, a, x)] == [("cpu_gram", 0)]
    exact, sizes = (
        4 * m.T @ (m @ v) for m, v in [(wide(a), wide(x)), (abs(wide(a)), abs(wide(x)))]
    )
    with cpu.runs("cpu_gram"):
        oracle.assert_within_bound(np.asarray(fn(a, x)), exact, 2 * sizes)
