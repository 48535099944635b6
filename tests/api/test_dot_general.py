"""`dot_general` stands in for `lax.dot_general`."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from libraries import library
from oracle import bf16, f16, f32, normal

import jax_gemv
from jax_gemv import dot_general
from jax_gemv._util import jax_internals

MATMUL = (((1,), (0,)), ((), ()))


@st.composite
def contractions(draw):
    """Two operands' shapes and their dimension numbers, with every axis anywhere."""
    sizes = st.sampled_from([1, 2, 3, 17, 40])
    counts = {"batch": (0, 2), "summed": (0, 2), "lhs": (0, 2), "rhs": (0, 2)}
    axes = {
        kind: [(kind, i, draw(sizes) if i == 0 else 2) for i in range(draw(st.integers(*count)))]
        for kind, count in counts.items()
    }
    sides = [
        draw(st.permutations(axes["batch"] + axes["summed"] + axes[k])) for k in ("lhs", "rhs")
    ]
    numbers = [[[side.index(a) for a in axes[k]] for side in sides] for k in ("summed", "batch")]
    return [[size for *_, size in side] for side in sides], numbers


@settings(max_examples=settings().max_examples * 5)
@given(
    contractions(),
    st.sampled_from(
        [(f32, f32), (bf16, bf16), (f16, f16), (bf16, f32), (f32, f16), (np.int8, np.int8)]
    ),
    st.booleans(),
    st.integers(0, 2**32),
)
def test_it_matches_lax_on_any_dimension_numbers(cpu, contraction, dtypes, widen, seed):
    (shapes, numbers), rng = contraction, np.random.default_rng(seed)
    args = [normal(rng, shape, dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
    preferred = (np.int32 if dtypes[0] == np.int8 else f32) if widen else None
    options = {"dimension_numbers": numbers, "preferred_element_type": preferred}
    fn = functools.partial(dot_general, **options)
    (plan,) = jax_gemv.explain(fn, *args)
    got = fn(*args) if plan._decision is None else cpu.on_kernels(fn, *args)
    plain = lax.dot_general(*args, **options)
    assert (got.shape, got.dtype) == (plain.shape, plain.dtype)
    if plan.reason.startswith("left alone"):
        if dtypes == (bf16, bf16) and not jax_internals.MULTIPLIES_BF16_IN_PLACE:
            plain = lax.dot_general(*(v.astype(f32) for v in args), numbers).astype(plain.dtype)
        np.testing.assert_array_equal(got, plain)
        return
    with jax.enable_x64():
        wide = [oracle.wide(arg) for arg in args]
        exact, magnitude = (
            np.asarray(lax.dot_general(*v, numbers)) for v in (wide, map(np.abs, wide))
        )
    oracle.assert_within_bound(got, exact, magnitude)


@pytest.mark.parametrize(
    ("lhs", "rhs", "numbers"),
    [
        ((1, 1024), (1024, 4096), MATMUL),
        ((4096, 1024), (1024, 4), MATMUL),
        ((2, 3, 1024), (1024, 32, 128), (((2,), (0,)), ((), ()))),
        ((2, 32, 128), (32, 128, 1024), (((1, 2), (0, 1)), ((), ()))),
        ((1024, 4, 1024), (4, 1024), (((2,), (1,)), ((1,), (0,)))),
    ],
    ids=["vecmat", "matvec", "to heads", "from heads", "batched"],
)
def test_a_matvec_in_any_shape_is_one_kernel_with_no_copy(cpu, lhs, rhs, numbers):
    args = jax.ShapeDtypeStruct(lhs, bf16), jax.ShapeDtypeStruct(rhs, bf16)
    compiled = (
        jax.jit(functools.partial(dot_general, dimension_numbers=numbers)).lower(*args).compile()
    )
    assert compiled.as_text().count('custom_call_target="jax_gemv_') == 1
    assert compiled.memory_analysis().temp_size_in_bytes < 0.05 * 2 * 4096 * 1024


def test_a_matmul_is_untouched():
    a = jax.ShapeDtypeStruct((64, 64), f32)
    ours, plain = (
        jax.make_jaxpr(lambda a, fn=fn: fn(a, a, MATMUL))(a)
        for fn in (dot_general, lax.dot_general)
    )
    assert str(ours) == str(plain)


@pytest.mark.parametrize(("device", "default"), [("cpu", "float32"), ("h100", "one_pass")])
def test_no_precision_allows_what_xla_allows(device, default):
    a, x = jax.ShapeDtypeStruct((512, 512), f32), jax.ShapeDtypeStruct((512, 32), f32)
    for precision, accuracy in [(None, default), ("highest", "highest")]:
        (plan,) = jax_gemv.explain(dot_general, a, x, MATMUL, precision, device=device)
        assert plan._decision.problem.accuracy == accuracy


def test_either_operand_may_be_quantized(platform, rng):
    matrix, x = oracle.Quantized(rng, (3, 8, 64), "int4", 32), normal(rng, (3, 64), bf16)
    on_left = platform.on_kernels(
        lambda q, x: dot_general(q, x, (((2,), (1,)), ((0,), (0,)))), matrix.q, x
    )
    on_right = platform.on_kernels(
        lambda q, x: dot_general(x, q.T, (((1,), (1,)), ((0,), (0,)))), matrix.q, x
    )
    for got in (on_left, on_right):
        assert got.dtype == bf16
        matrix.assert_matvec(got, x)
    both = dot_general(matrix.q, np.ones((8, 64), f32), (((1, 2), (0, 1)), ((), ())))
    np.testing.assert_allclose(both, matrix.weights.sum((1, 2)), atol=1e-3)


@pytest.mark.parametrize("format", ["bfloat16", "int8"])
def test_it_is_a_flax_layers_dot_general(cpu, rng, format):
    nnx = library("flax.nnx")
    layer = nnx.Linear(
        64,
        16,
        use_bias=False,
        dot_general=dot_general,
        promote_dtype=lambda args, **_: args,
        rngs=nnx.Rngs(0),
    )
    matrix, x = oracle.Quantized(rng, (16, 64), "int8", 32), normal(rng, (2, 64))
    dense = normal(rng, (64, 16), bf16)
    layer.kernel = nnx.Param(matrix.q.T if format == "int8" else jnp.asarray(dense))
    graph, state = nnx.split(layer)
    got = cpu.on_kernels(lambda state, x: nnx.merge(graph, state)(x), state, x)
    matrix.assert_matvec(got, x) if format == "int8" else oracle.assert_matvec(got, dense.T, x)


def test_bad_arguments_get_laxs_errors():
    with pytest.raises(TypeError, match=re.escape("(3,) and (4,)")):
        dot_general(np.ones((2, 3)), np.ones(4), MATMUL)
    q = jax_gemv.quantize(np.ones((2, 2)), "int8")
    with pytest.raises(TypeError, match="Only one operand"):
        dot_general(q, q, MATMUL)


def test_a_cache_whose_heads_lie_between_its_rows(platform, rng):
    keys, queries = normal(rng, (2, 9, 3, 16)), normal(rng, (2, 3, 16))

    def scores(keys, queries):
        return dot_general(keys, queries, (((3,), (2,)), ((0, 2), (0, 1))))

    oracle.assert_matvec(platform.on_kernels(scores, keys, queries), keys.swapaxes(1, 2), queries)
