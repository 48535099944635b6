"""Whichever way a product reaches XLA, it is summed in f32, runs, and writes out only pieces.

Only JAX 0.11 sums some dots in bf16, so CI runs this file there too.
"""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from jax import P, lax
from oracle import bf16, f16, f32, f64, wide

import jax_gemv
from jax_gemv import accelerate, dot_general, gemv, matvec, vecmat
from jax_gemv._measure.timing import temporaries
from jax_gemv._planning.kernels import base
from jax_gemv._runtime import gpus
from jax_gemv._runtime.devices import Other

SEEDS = range(*map(int, os.environ.get("RANDOM_LAYOUTS", "0:60").split(":")))
on_xla = functools.partial(matvec, kernel="xla")


def positive(rng, shape, dtype=bf16):
    """Nothing cancels, so a sum in bf16 is far beyond the bound."""
    return (1 + rng.random(shape)).astype(dtype)


def assert_sum(got, exact):
    oracle.assert_within_bound(np.asarray(got), exact, exact)


def exported(fn):
    return lambda *args: jax.export.export(jax.jit(fn))(*args).call(*args)


def over_columns(fn, out_axes=0):
    return jax.vmap(fn, (None, 1), out_axes)


def einsum(a, x, **options):
    return jnp.einsum("mk,kn->nm", a, x, **options)


# Each takes (M, K) and (K, N), and gives (N, M).
TRANSPOSED = {
    "accelerate": accelerate(einsum),
    "accelerate, scaled": accelerate(lambda a, x: einsum(2 * a, x) / 2),
    "accelerate, into f32": accelerate(lambda a, x: jnp.dot(a, x, preferred_element_type=f32).T),
    "accelerate, left alone": accelerate(lambda a, x: (abs(a) @ x).T),
    "accelerate, an algorithm": accelerate(
        lambda a, x: jnp.dot(a, x, precision="BF16_BF16_F32", preferred_element_type=f32).T
    ),
    "dot_general": lambda a, x: dot_general(a, x, (((1,), (0,)), ((), ()))).T,
    "vmap": over_columns(matvec),
    "vmap, forced": over_columns(on_xla),
    "vmap, into f32": over_columns(functools.partial(on_xla, preferred_element_type=f32)),
    "vmap of gemv": over_columns(lambda a, x: gemv(1, a, x, kernel="xla")),
    "exported": exported(over_columns(matvec)),
}


@pytest.mark.parametrize("sizes", [(32, 32, 200), (2, 128, 16), (1024, 8, 4)], ids=str)
@pytest.mark.parametrize("way", TRANSPOSED)
def test_a_transposed_bf16_product_is_summed_in_f32(cpu, rng, way, sizes):
    a, x = positive(rng, sizes[:2]), positive(rng, sizes[1:])
    assert_sum(jax.jit(TRANSPOSED[way])(a, x), (wide(a) @ wide(x)).T)


def test_our_transpose_of_the_vectors_leaves_the_dot_that_made_them_alone(cpu, rng):
    p, q, a = positive(rng, (32, 128)), positive(rng, (128, 16)), np.eye(32, dtype=bf16)
    fn = over_columns(functools.partial(matvec, kernel="cpu_dot"))
    assert_sum(jax.jit(lambda a, p, q: fn(a, p @ q))(a, p, q), (wide(p) @ wide(q)).T)


class Layout:
    """A random einsum of a matrix and its vectors, with their axes in any order."""

    def __init__(self, rng):
        def some(letters, least):
            return letters[: rng.integers(least, len(letters) + 1)]

        def shuffled(letters):
            return "".join(rng.permutation(list(letters)))

        self.batch, self.summed, vectors = some("b", 0), some("kl", 1), some("nq", 0)
        outputs = some("mp", 1)
        self.a = shuffled(self.batch + outputs + self.summed)
        self.x = shuffled(self.batch + self.summed + vectors)
        self.out = shuffled(self.batch + outputs + vectors)
        choices = {"k": [32, 128], "m": [2, 32, 100], "n": [1, 3, 16, 80]}
        self.sizes = {c: int(rng.choice(choices.get(c, [1, 2, 3]))) for c in "bklmpnq"}

    def operands(self, rng, *dtypes):
        shapes = ([self.sizes[c] for c in axes] for axes in (self.a, self.x))
        return [positive(rng, *pair) for pair in zip(shapes, dtypes, strict=True)]

    def einsum(self, a, x, library=jnp, **options):
        return library.einsum(f"{self.a},{self.x}->{self.out}", a, x, **options)

    def dot(self, fn, a, x, **options):
        groups = self.summed, self.batch
        numbers = [[[axes.index(c) for c in g] for axes in (self.a, self.x)] for g in groups]
        free = [c for c in self.a + self.x if c not in self.summed + self.batch]
        order = [[*self.batch, *free].index(c) for c in self.out]
        return fn(a, x, numbers, **options).transpose(order)

    def mapped(self, a, x, **options):
        """`matvec` under one `vmap` for each further axis."""

        def nest(*axes):
            extra = axes[2].replace("m", "")[:1]
            if not extra:
                return lambda a, x: on_xla(a if axes[0] == "mk" else a.T, x, **options)
            *ins, out = (each.index(extra) if extra in each else None for each in axes)
            return jax.vmap(nest(*(each.replace(extra, "") for each in axes)), tuple(ins), out)

        return nest(self.a, self.x, self.out)(a, x)


TYPES = [(bf16, bf16, None)] * 3 + [(bf16, bf16, f32)] * 3
TYPES += [(f16, f16, None), (bf16, f32, None), (f32, bf16, None), (f32, f32, None)]


@pytest.mark.parametrize("seed", SEEDS)
def test_any_order_of_axes_is_held_to_float64(cpu, seed):
    rng = np.random.default_rng(seed)
    layout, (*dtypes, result) = Layout(rng), TYPES[seed % len(TYPES)]
    options = {"preferred_element_type": result}
    ways = [
        accelerate(functools.partial(layout.einsum, **options)),
        accelerate(lambda a, x: layout.dot(lax.dot_general, abs(a), x, **options)),
        functools.partial(layout.dot, dot_general, **options),
    ]
    ways.append(exported(ways[0]))
    if layout.summed == "k":
        ways.append(functools.partial(layout.mapped, **options))
    a, x = layout.operands(rng, *dtypes)
    print(vars(layout), dtypes, result)
    for got in jax.jit(lambda a, x: [way(a, x) for way in ways])(a, x):
        assert_sum(got, layout.einsum(wide(a), wide(x), np))


SHAPE, LIMIT = (16384, 4096), 4 * base.PIECE_BYTES
X = jax.ShapeDtypeStruct((2, SHAPE[1]), f32)
ALGORITHM = lax.DotAlgorithmPreset.F32_F32_F32


def large(format, stack=()):
    if format in ("bfloat16", "float16"):
        return jax.ShapeDtypeStruct((*stack, *SHAPE), format)
    return jax.eval_shape(lambda: jax_gemv.quantize(jnp.zeros((*stack, *SHAPE)), format))


def narrow(a, x):
    return x if hasattr(a, "format") else x.astype(a.dtype)


WAYS = {
    "forced": on_xla,
    "forced, with narrow vectors": lambda a, x: on_xla(a, narrow(a, x)),
    "forced, down the columns": lambda a, x: vecmat(jnp.tile(x, 4), a, kernel="xla"),
    "an algorithm": functools.partial(matvec, precision=ALGORITHM),
    "exported": exported(lambda a, x: matvec(a, narrow(a, x))),
}


@pytest.mark.parametrize("format", ["bfloat16", "float16", "q4_k"])
@pytest.mark.parametrize("way", WAYS)
def test_a_large_matrix_is_written_out_only_in_pieces(cpu, way, format):
    assert temporaries(WAYS[way], large(format), X) < LIMIT


QUANTIZED_WAYS = {
    "float64": lambda q, x: matvec(q, x.astype(f64)),
    "dot_general": lambda q, x: dot_general(x, q, (((1,), (1,)), ((), ())), ALGORITHM),
    "accelerate": accelerate(lambda w, x: jnp.dot(x, w.T, precision=ALGORITHM), dequantize=True),
}


@pytest.mark.parametrize("way", QUANTIZED_WAYS)
def test_a_quantized_product_that_no_kernel_takes_goes_in_pieces(cpu, rng, x64, monkeypatch, way):
    assert temporaries(QUANTIZED_WAYS[way], large("q4_k"), X) < LIMIT
    monkeypatch.setattr(base, "PIECE_BYTES", 20000)
    matrix, x = oracle.Quantized(rng, (77, 512), "q4_k"), oracle.normal(rng, (2, 512))
    matrix.assert_matvec(np.asarray(QUANTIZED_WAYS[way](matrix.q, x), f32), x)


@pytest.mark.parametrize("format", ["bfloat16", "int4"])
def test_a_picked_matrix_goes_in_pieces(cpu, format):
    assert temporaries(functools.partial(on_xla, index=2), large(format, (8,)), X) < LIMIT


def test_a_device_without_kernels_gets_pieces(cpu, monkeypatch):
    monkeypatch.setattr(gpus, "device_of", lambda *_: Other("a T4", "it is too old"))
    assert temporaries(lambda a, x: matvec(a, x), large("q4_k"), X) < LIMIT


def test_an_export_for_any_number_of_vectors_goes_in_pieces(cpu, rng, monkeypatch):
    monkeypatch.setattr(base, "PIECE_BYTES", 20000)
    matrix, x = oracle.Quantized(rng, (77, 512), "q4_k"), oracle.normal(rng, (3, 512))
    fn = jax.jit(accelerate(lambda w, x: x @ w.T, dequantize=True))
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 512"), f32)
    function = jax.export.export(fn)(matrix.q, shape)
    assert "tensor<77x512xf32>" not in function.mlir_module()
    matrix.assert_matvec(function.call(matrix.q, x), x)


@pytest.mark.parametrize("spec", [P("d"), P(None, "d")], ids=["rows", "columns"])
@pytest.mark.parametrize("way", ["forced", "an algorithm"])
def test_each_shard_of_an_ordinary_mesh_goes_in_pieces(cpu, rng, monkeypatch, way, spec):
    monkeypatch.setattr(base, "PIECE_BYTES", 20000)
    matrix, x = oracle.Quantized(rng, (256, 1024), "int4", 32), oracle.normal(rng, (2, 1024))
    mesh = jax.sharding.Mesh(jax.devices("cpu"), "d")
    q = jax.device_put(matrix.q, jax.NamedSharding(mesh, spec))
    compiled = jax.jit(WAYS[way]).lower(q, x).compile()
    assert "all-gather" not in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < 256 * 1024 * 4 / mesh.size / 2
    matrix.assert_matvec(compiled(q, x), x)


def test_every_form_is_right_on_vectors_that_are_a_broadcast(cpu, rng):
    a, x = positive(rng, (512, 512), f32), positive(rng, 512, f32)
    for got in cpu.every_plan(
        lambda a, x: matvec(a, jnp.broadcast_to(x, (5, 512))), a, x, xla=True
    ):
        assert_sum(got, np.broadcast_to(wide(a) @ wide(x), (5, 512)))


def test_one_vector_on_a_long_row_is_not_added_in_one_chain(cpu, rng):
    a, x = positive(rng, (64, 65536), f32), positive(rng, 65536, f32)
    assert_sum(on_xla(a, x), wide(a) @ wide(x))
