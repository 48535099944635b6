"""Quantized products keep their small outputs, on inputs where large terms hide or cancel them."""

import backends
import jax
import numpy as np
import oracle
import pytest
from direct import Product, problem_of
from oracle import bf16, f32, wide

import jax_gemv
from jax_gemv._weights.formats import FORMATS

# One for each way of multiplying, and of storing the factors.
KINDS = ["int8", "uint8", "int4", "uint4", "float8_e4m3fn", "q2_k", "uint3", "q4_k", "q5_0"]
KINDS += ["q5_k", "q6_k", "uint6", "iq4_xs", "mxfp4", "nvfp4"]
ROWS, COLUMNS = 96, 512
QUIET = np.s_[5::37]
"""The rows and the columns whose weights are as near to 0 as the format allows."""


def code_values(format):
    """What each stored unit stands for."""
    units = np.arange(2**format.bits, dtype=np.uint8)
    if format.name in ("int8", "float8_e4m3fn"):
        return wide(units.view(format.name))
    return format.unit * wide(format.table or wide(units) + format.code_range[0])


def hard_units(rng, values, zero):
    """Rows that are sparse, dense and of the largest code, in turn."""
    units = rng.choice(np.flatnonzero(np.isfinite(values)), (ROWS, COLUMNS))
    units[0::3] = np.where(rng.random((ROWS // 3, COLUMNS)) < 0.01, units[0::3], zero)
    units[2::6] = np.nanargmax(values)
    units[QUIET], units[:, QUIET] = zero, zero
    return units


def hard_matrix(rng, name, group_size, lift):
    """Leaves and weights. Every fourth row's groups differ by many orders, and so do the rows."""
    format, values = FORMATS[name], code_values(FORMATS[name])
    span = format.span or group_size
    subgroup = format.group_size if format.subscales else span
    zero = len(values) // 2 - 1 if format.has_offsets else np.nanargmin(np.abs(values))
    units = hard_units(rng, values, zero)

    exponents = rng.integers(-20, 20, (ROWS, 1)) + np.zeros((ROWS, COLUMNS // span), int)
    exponents[::4] += rng.integers(-15, 15, exponents[::4].shape)
    scales = wide(rng.uniform(-2, 2, exponents.shape).astype(bf16)) * 2.0 ** (exponents + lift)
    leaves = {"scales": scales.astype(f32)}
    if format.exponent_scales:
        scales = 2.0 ** (exponents + lift)
        leaves["scales"] = (exponents + lift + 127).astype(np.uint8)
    offsets = -zero * scales * format.has_offsets
    if format.has_offsets:
        offsets[1::5] *= 1 + 2**-20  # The zero point's weight is then tiny, and not 0.
        leaves["offsets"] = offsets = offsets.astype(f32)

    subscales = np.ones((ROWS, COLUMNS // subgroup))
    if format.subscales:
        stored = rng.integers(0, 64, subscales.shape, np.uint8)
        subscales = wide(stored.view(format.subscales))
        leaves["subscales"] = np.repeat(stored, 1 + format.has_offsets, -1)
    scale, offset = (
        np.repeat(
            wide((np.repeat(each, span // subgroup, -1) * subscales).astype(f32)), subgroup, -1
        )
        for each in (scales, offsets)
    )
    low, high = format.packing.low_bits, format.packing.high_bits
    leaves["a"] = oracle.plane(units, low)
    if high:
        leaves["high_bits"] = oracle.plane(units >> low, high)
    return leaves, values[units] * scale + offset


def hard_vectors(rng, length):
    x = rng.standard_normal((8, length))
    x[0] = np.exp(10 * x[0]) / np.exp(10 * x[0]).sum()
    x[1, QUIET] *= 1e4
    x[2, QUIET] *= 10 ** rng.uniform(0, 12, x[2, QUIET].shape)
    # Equal elements are all rounded the same way: down to 0, or from 100.49 units to 100.
    x[3], x[4], x[5], x[6] = 0.49 * 2**-22, 100.49 * 2**-22, 0, 0.7
    x[3:5, QUIET], x[5, 5] = 1.3, np.pi
    x[7] = rng.uniform(1, 2, length) * 2.0**-30
    return x


def hard_product(rng, name, transposed, group_size=32, lift=0, x_lift=0):
    """The weights are `2**lift` times larger than usual, and `x` `2**x_lift` times."""
    leaves, weights = hard_matrix(rng, name, group_size, lift)
    outputs, depth = (COLUMNS, ROWS) if transposed else (ROWS, COLUMNS)
    x = (hard_vectors(rng, depth) * 2.0**x_lift).astype(f32)
    x[np.abs(x) < np.finfo(f32).tiny] = 0
    options = {"transposed": transposed, "vectors": len(x), "group_size": group_size}
    problem = problem_of(name, outputs, depth, scale_dtype="float32", **options)
    operands = {key: leaf[None] for key, leaf in {**leaves, "x": x}.items()}
    operands = {"a": operands.pop("a"), "x": operands.pop("x"), **operands}
    return Product(problem, operands, weights[None], np.abs(weights[None]))


def box(depth, outputs=64, threads=1, **rest):
    return {"threads": threads, "vectors": 8, "outputs": outputs, "depth": depth, **rest}


def launches(backend, transposed):
    """Each is a kernel, a launch and its scratch bytes. Some cut the contraction in two."""
    scratch = 2 * 8 * COLUMNS * 4
    if backend.is_cuda and transposed:
        return [("column", (1, 4, 8, 2), scratch)]
    if backend.is_cuda:
        return [("mma", (4, 2, 1, 1, 2), scratch)]
    if transposed:
        return [("cpu_axpy", box(ROWS // 2), 0), ("cpu_panel", box(ROWS), 0)]
    methods = [(COLUMNS, 2), (COLUMNS // 2, 2), (COLUMNS, 1)]
    return [("cpu_dot", box(depth, method=method), 0) for depth, method in methods]


def assert_small_outputs(product, got):
    weights = product.weights[0].T if product.problem.transposed else product.weights[0]
    oracle.assert_small_outputs(got[0], weights, product.operands["x"][0])


@pytest.mark.parametrize("transposed", [False, True], ids=["rows", "columns"])
@pytest.mark.parametrize("format", KINDS)
def test_hard_inputs_from_underflow_to_overflow(backend, rng, format, transposed):
    product = hard_product(rng, format, transposed)
    for kernel, launch, scratch in launches(backend, transposed):
        run = product.compiled(kernel, launch, scratch)
        for lift, x_lift in [(0, 0), (60, -96), (-60, 85)]:
            other = hard_product(rng, format, transposed, lift=lift, x_lift=x_lift)
            product.operands.update(other.operands)
            with backend.runs(kernel):
                assert_small_outputs(other, run())


@pytest.mark.parametrize("format", ["uint4", "uint8"])
def test_hard_inputs_in_long_groups(backend, rng, format):
    product = hard_product(rng, format, False, group_size=128)
    kernel, launch, scratch = launches(backend, False)[0]
    with backend.runs(kernel):
        assert_small_outputs(product, product.compiled(kernel, launch, scratch)())


def test_sparse_codes_times_a_sharp_softmax(platform, rng):
    codes = (rng.random((512, 2048)) < 0.01).astype(np.int8)
    q = jax_gemv.QuantizedMatrix.from_codes(codes, np.ones((512, 1), f32), format="int4")
    x = np.asarray(jax.nn.softmax(10 * oracle.normal(rng, 2048)))
    oracle.assert_small_outputs(platform.on_kernels(jax_gemv.matvec, q, x), codes, x)


def lossy_product(rng, halves):
    """Every run of `x` has a huge element, on a column of zeros. The others lose bits to it."""
    codes = rng.integers(1, 8, (40, 256))
    x = rng.uniform(1, 2, 256)
    codes[:, ::16], x[::16] = 0, 2000
    codes, x = np.tile(codes, halves), np.tile(x, halves).astype(f32)
    q = jax_gemv.QuantizedMatrix.from_codes(codes, np.ones((40, 1), f32), format="int4")
    return q, codes, x


@pytest.mark.parametrize("isa", backends.ISAS, ids=lambda isa: isa.name)
def test_an_output_that_y_cancels(isa, rng):
    q, codes, x = lossy_product(rng, 1)
    x[::16] *= 8
    y = oracle.matvec(codes, x).astype(f32)
    with isa.active():
        for got in isa.every_plan(lambda q, x, y: jax_gemv.gemv(-2, q, x, 2, y), q, x, y):
            with_y = np.column_stack([-2 * codes, 2 * y])
            oracle.assert_small_outputs(got, with_y, np.append(x, 1))


@pytest.mark.parametrize("isa", backends.ISAS, ids=lambda isa: isa.name)
def test_an_output_whose_slices_cancel(isa, rng):
    q, codes, x = lossy_product(rng, 2)
    x[:256:16] *= 8
    x[256:] *= -1
    problem = problem_of("int4", 40, 512, group_size=512, scale_dtype="float32")
    operands = {"a": q.codes, "x": x[None, None], "scales": q.scales}
    run = Product(problem, operands, None, None).compiled("cpu_dot", box(256, method=2))
    with isa.active(), isa.runs("cpu_dot"):
        oracle.assert_small_outputs(run()[0, 0], codes, x)


@pytest.mark.parametrize("depth", [COLUMNS, COLUMNS // 2], ids=["whole", "sliced"])
@pytest.mark.parametrize("format", ["int4", "uint4", "q4_k", "mxfp4"])
def test_the_bits_follow_neither_the_boxes_nor_the_other_vectors(cpu, rng, format, depth):
    product = hard_product(rng, format, False)
    with cpu.runs("cpu_dot"):
        first = product.compiled("cpu_dot", box(depth, ROWS, method=2))()
        run = product.compiled("cpu_dot", box(depth, 5, threads=3, method=2))
        assert run().tobytes() == first.tobytes()
        product.operands["x"][0, ::2] = np.nan
        assert run()[0, 1::2].tobytes() == first[0, 1::2].tobytes()


@pytest.mark.parametrize("transposed", [False, True], ids=["rows", "columns"])
def test_the_exponent_255_is_nan(backend, rng, transposed):
    shape = (256, 40) if transposed else (40, 256)
    product = Product.random(problem_of("mxfp4", *shape, transposed=transposed, vectors=2), rng)
    leaves = product.operands
    leaves["scales"], leaves["a"] = np.array(leaves["scales"]), np.array(leaves["a"])
    leaves["scales"][0, 3, 1], product.weights[0, 3, 32:64] = 255, np.nan
    # Codes and elements of one sign, with which an infinite scale would give infinity.
    leaves["a"][0, 3, 16:32], leaves["x"] = 0x11, np.abs(leaves["x"]) / 64
    plans = launches(backend, transposed)
    if not backend.is_cuda and not transposed:
        plans += [("cpu_panel", box(256), 0)]
    for kernel, launch, scratch in plans:
        with backend.runs(kernel):
            product.check(product.compiled(kernel, launch, scratch)())
