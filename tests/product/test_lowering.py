"""The compiled program reads the matrix where it lies."""

import in_place_programs
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from oracle import bf16, f32, normal
from programs import PROGRAMS, SIZE, arguments

import jax_gemv
from jax_gemv import matvec, vecmat


def assert_no_copy(fn, args, matrix_bytes):
    compiled = jax.jit(fn).lower(*args).compile()
    assert 'custom_call_target="jax_gemv_' in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < 0.05 * matrix_bytes


@pytest.mark.parametrize("format", ["float32", "bfloat16", "int4"])
@pytest.mark.parametrize("program", PROGRAMS)
def test_no_temporary_has_the_matrixs_size(cpu, program, format):
    stack, fn = PROGRAMS[program]
    assert_no_copy(fn, *arguments(stack, format))


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_vmap_over_any_axis_of_the_matrix_copies_nothing(cpu, axis):
    a = jax.ShapeDtypeStruct(np.insert([1024, 1024], axis, 64), bf16)
    assert_no_copy(jax.vmap(matvec, (axis, None)), (a, np.ones(1024, f32)), 2 * 1024 * 1024 * 64)


@pytest.mark.parametrize("name", in_place_programs.programs(6))
def test_loops_that_update_in_place_match_numpy(platform, name):
    program, args = in_place_programs.programs()[name], in_place_programs.arguments()
    assert program.is_right(platform.on_kernels(lambda *args: program(*args), *args), *args)


def test_a_widened_matrix_is_read_narrow(cpu):
    assert_no_copy(lambda a, x: matvec(a.astype(f32).T, x), *arguments((), "bfloat16"))


def test_a_narrowing_cast_is_not_skipped(platform, rng):
    a, x = normal(rng, (8, 64)), normal(rng, 64)
    got = platform.on_kernels(lambda a, x: matvec(a.astype(bf16), x), a, x)
    oracle.assert_matvec(got, a.astype(bf16), x)


def test_a_folded_transpose_gives_the_right_product(platform, rng):
    a, x = normal(rng, (3, 5, 7), bf16), normal(rng, (5, 3))
    got = platform.on_kernels(lambda a, x: matvec(jnp.transpose(a, (1, 2, 0)).astype(f32), x), a, x)
    oracle.assert_matvec(got, a.transpose(1, 2, 0), x)
    oracle.assert_matvec(
        platform.on_kernels(lambda a, x: vecmat(x, a.T), a[0].T.copy(), a[0, :, 0]),
        a[0].T,
        a[0, :, 0],
    )


def test_no_transpose_is_folded_into_a_forced_product(cpu):
    (a, x), _ = arguments((), "float32")
    kernels = [
        [plan.kernel for plan in jax_gemv.explain(fn, a, x)]
        for fn in (
            lambda a, x: matvec(a.T, x),
            lambda a, x: matvec(a.T, x, kernel="cpu_dot"),
            lambda a, x: jax.grad(lambda x: jnp.sin(matvec(a, x, kernel="cpu_dot")).sum())(x),
        )
    ]
    assert kernels == [["cpu_axpy"], ["cpu_dot"], ["cpu_dot", "cpu_axpy"]]


@pytest.mark.parametrize(
    ("platform_name", "target"), [("cuda", "jax_gemv_vectorized"), ("tpu", "dot_general")]
)
def test_lowering_for_a_device_that_is_absent(platform_name, target):
    a, x = jax.ShapeDtypeStruct((SIZE, SIZE), bf16), jax.ShapeDtypeStruct((SIZE,), bf16)
    assert (
        target in jax.jit(matvec).trace(a, x).lower(lowering_platforms=(platform_name,)).as_text()
    )


SHAPE = (3, 4, 2048, 64)
NEW_AXES = {
    "None": lambda cache: cache[:, None],
    "expand_dims": lambda cache: jnp.expand_dims(cache, 1),
    "broadcast_to": lambda cache: jnp.broadcast_to(cache[:, None], SHAPE),
    "broadcast_in_dim": lambda cache: jax.lax.broadcast_in_dim(cache, SHAPE, (0, 2, 3)),
    "there and back": lambda cache: cache[None, :, :, None].squeeze((0, 3))[:, None],
    "a moved unit axis": lambda cache: cache[None].swapaxes(0, 1),
    "before a cast": lambda cache: cache[:, None].astype(f32),
    "before a transpose": lambda cache: jnp.broadcast_to(cache[:, None], SHAPE).mT.mT,
}


@pytest.mark.parametrize("name", NEW_AXES)
def test_new_axes_on_a_cache_that_was_just_updated_copy_nothing(cpu, rng, name):
    def step(cache, key, slot, q):
        cache = jax.lax.dynamic_update_slice(cache, key, (0, slot, 0))
        return matvec(NEW_AXES[name](cache), q), cache

    cache, key = normal(rng, (3, 2048, 64), "float16"), normal(rng, (3, 1, 64), "float16")
    args = jnp.asarray(cache), key, 7, normal(rng, (3, 4, 64))
    compiled = jax.jit(step, donate_argnums=0).lower(*args).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < cache.nbytes / 4
    cache[:, 7:8] = key
    with cpu.runs("cpu_dot"):
        oracle.assert_matvec(np.asarray(compiled(*args)[0]), cache[:, None], args[-1])


@pytest.mark.parametrize("axes", [(0, 2), (0, 1), (1, 2)])
def test_a_broadcast_along_any_axis_gives_the_right_product(platform, rng, axes):
    a, shape = normal(rng, (40, 40), bf16), (40, 40, 40)
    whole = np.broadcast_to(np.expand_dims(a, 3 - sum(axes)), shape)
    for x in (normal(rng, (40, 40)), normal(rng, 40)):
        got = platform.on_kernels(
            lambda a, x: matvec(jax.lax.broadcast_in_dim(a, shape, axes), x), a, x
        )
        oracle.assert_matvec(got, whole, x)
