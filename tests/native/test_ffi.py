"""The handlers, called directly with plans and buffers that don't match, return errors."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracle import bf16, f16, f32

import jax_gemv
from jax_gemv._planning import heuristic
from jax_gemv._runtime import native


class Call:
    """A valid call of one kernel on 2 x 2 vectors, for a test to break."""

    def __init__(self, backend, kernel, format="float32"):
        a, x = np.ones((2, 64, 64), f32), np.ones((2, 2, 64), f32)
        quantized = format in oracle.FORMATS
        a = jax_gemv.quantize(a, format, group_size=32) if quantized else a.astype(format)
        transposed = kernel in ("column", "cpu_axpy")
        fn = (lambda a, x: jax_gemv.vecmat(x, a)) if transposed else jax_gemv.matvec
        (plan,) = jax_gemv.explain(fn, jax.tree.map(lambda v: v[:, None], a), x)
        structure = {"cpu_symmetric": "symmetric", "cpu_gram": "gram"}.get(kernel, "general")
        problem = dataclasses.replace(plan._decision.problem, structure=structure)
        found = heuristic.candidates(problem, plan._decision.device)
        launch = next(c.launch for c in found if c.kernel == kernel)
        self.target, self.scratch = native.target(kernel), launch.scratch_bytes
        self.operands = dict(zip(["a", "scales", "offsets"], jax.tree.leaves(a), strict=False))
        self.operands = {"a": self.operands.pop("a"), "x": x, **self.operands}
        self.out = (2, 2, 64), f32
        self.attributes = {
            "kernel": kernel,
            "launch": {name: np.int64(value) for name, value in launch.params.items()},
            "format": format,
            "sum_dtype": "float32",
            "transposed": transposed,
            "row_stride": 64,
            "matrix_stride": 64 * 64,
            "stack": 2,
        }
        if structure != "general":
            self.attributes["structure"] = structure
        if structure == "gram":
            self.attributes["outputs"] = 64

    def run(self, out=None, names=None, aliases=None, scratch=None, **changes):
        attributes = self.attributes | {k: v for k, v in changes.items() if k in self.attributes}
        operands = self.operands | {k: v for k, v in changes.items() if k not in self.attributes}
        results = [jax.ShapeDtypeStruct(*(out or self.out))]
        if scratch or self.scratch:
            results.append(jax.ShapeDtypeStruct(scratch or (self.scratch,), np.uint8))
        operands = {name: value for name, value in operands.items() if value is not None}
        aliases = {list(operands).index(name): result for name, result in (aliases or {}).items()}
        call = jax.ffi.ffi_call(self.target, results, input_output_aliases=aliases)
        attributes = {
            k: np.int64(v) if type(v) is int else v for k, v in attributes.items() if v is not None
        }
        return np.asarray(
            call(*operands.values(), operands=names or " ".join(operands), **attributes)[0]
        )


def ones(*shape, dtype=f32):
    return np.ones(shape, dtype)


DENSE = [
    ({"a": ones(2, 64, 63)}, "don't fit in the 8064 weights"),
    ({"a": ones(2, 64, 64, dtype=bf16)}, "a's type is not its format"),
    ({"x": ones(2, 2, 65)}, "can't hold rows of 65"),
    ({"x": ones(2, 3, 64)}, "x has 2 batches of 3 vectors"),
    ({"x": ones(4, 64)}, "3 dimensions"),
    ({"x": ones(2, 2, 0)}, "must not be empty"),
    ({"x": ones(2, 2, 64, dtype=f16)}, "x must be f32"),
    ({"x": ones(2, 2, 64, dtype=np.int32)}, "x must be f32, f64"),
    ({"x": None}, "'x' is missing"),
    ({"out": ((2, 2, 65), f32)}, "don't fit"),
    ({"row_stride": 2**62}, "don't fit"),
    ({"row_stride": -64}, "can't hold rows"),
    ({"matrix_stride": 2**63 - 1}, "don't fit"),
    ({"stack": 1}, "needs as many matrices"),
    ({"stack": None}, "'stack' is missing"),
    ({"stack": "2"}, "has the wrong type"),
    ({"format": "int3"}, "unknown format 'int3'"),
    ({"format": "int8"}, "stored as u8"),
    ({"kernel": "fast"}, "'fast'"),
    ({"launch": np.zeros(1, np.int64)}, "jax_gemv"),
    ({"launch": {"threads": np.int32(1)}}, "'threads' must be an s64"),
    ({"launch": dict.fromkeys("abcdefghi", np.int64(1))}, "at most 8 parameters"),
    ({"sum_dtype": "float64"}, "x and out must be f64 exactly when the sum is"),
    ({"sum_dtype": "int32"}, "not 'int32'"),
    ({"sum_dtype": None}, "'sum_dtype' is missing"),
    ({"names": "a x index"}, "'index' is missing"),
    ({"names": "a a"}, "'x' is missing"),
    ({"names": "a x", "alpha": ones(1)}, "too many operands"),
    ({"names": "a x " * 7}, "too many operands"),
    ({"alpha": ones(1), "y": ones(256)}, "too many operands"),
    ({"index": ones(1, dtype=np.int32)}, "index must be 2 elements"),
    ({"index": ones(1, dtype=np.int32), "places": ones(3, dtype=np.int32)}, "2 pairs of s32"),
    ({"index": ones(3, dtype=np.int32), "places": ones(4, dtype=np.int32)}, "with places fewer"),
    ({"stack": 3, "index": ones(2, dtype=np.int32)}, "don't fit"),
    ({"alpha": ones(3)}, "alpha has 3 elements"),
    ({"alpha": ones(1, dtype=bf16)}, "alpha must have the sum's type"),
    ({"alpha": ones(1), "beta": ones(1)}, "'y' is missing"),
    ({"alpha": ones(4), "beta": ones(1), "y": ones(256)}, "beta must have alpha's"),
    ({"alpha": ones(1), "beta": ones(1), "y": ones(255)}, "y has 255 elements"),
    ({"alpha": ones(1), "beta": ones(1), "y": ones(256), "more": ones(1)}, "too many operands"),
]
QUANTIZED = [
    ({"sum_dtype": "float64"}, "no kernel sums uint4 in float64"),
    ({"a": ones(2, 64, 31, dtype=np.uint8)}, "don't fit"),
    ({"scales": ones(2, 64, 4, dtype=bf16)}, "multiples of 32"),
    ({"scales": ones(2, 63, 2, dtype=bf16)}, "don't match the codes"),
    ({"scales": ones(1, 64, 2, dtype=bf16)}, "don't match the codes"),
    ({"scales": ones(256, dtype=bf16)}, "rows and groups"),
    ({"offsets": ones(2, 64, 1, dtype=bf16)}, "offsets must have"),
    ({"offsets": None}, "'offsets' is missing"),
]


@pytest.mark.parametrize(
    ("format", "cases"), [("float32", DENSE), ("uint4", QUANTIZED)], ids=["dense", "quantized"]
)
def test_buffers_that_do_not_match_give_an_error(platform, format, cases):
    kernel = "mma" if platform.is_cuda and format == "uint4" else platform.row_kernel
    call = Call(platform, kernel, format)
    np.testing.assert_array_equal(call.run(), 64)
    with platform.runs():
        for changes, message in cases:
            with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
                call.run(**changes)


def zeros(*shape):
    return np.zeros(shape, np.uint8)


@pytest.mark.parametrize(
    ("format", "changes", "message"),
    [
        ("q5_0", {}, "'high_bits' is missing"),
        ("q5_0", {"high_bits": zeros(2, 64, 7)}, "high_bits must be 128 rows of 8 u8"),
        ("q5_0", {"high_bits": zeros(2, 128, 4)}, "high_bits must be 128 rows of 8 u8"),
        ("q5_0", {"high_bits": ones(2, 64, 8)}, "high_bits must be 128 rows of 8 u8"),
        ("uint2", {}, "don't match the codes"),
        ("iq4_nl", {"high_bits": zeros(2, 64, 8)}, "too many operands"),
        ("iq4_nl", {"scales": ones(2, 64, 1)}, "a scale for every 32 codes, not 64"),
        ("q4_k", {}, "a scale for every 256 codes, not 32"),
        ("mxfp4", {}, "scales must be u8 exponents"),
        ("nvfp4", {}, "'subscales' is missing"),
        ("nvfp4", {"subscales": zeros(2, 64, 2)}, "subscales must be 128 rows of 4 u8"),
    ],
)
def test_planes_that_do_not_match_the_format_give_an_error(platform, format, changes, message):
    call = Call(platform, "mma" if platform.is_cuda else "cpu_dot", "int4")
    with platform.runs(), pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        call.run(format=format, **changes)


def test_operands_and_launch_parameters_are_found_by_name(platform):
    call = Call(platform, "mma" if platform.is_cuda else "cpu_dot", "uint4")
    call.operands |= {"scales": ones(2, 64, 2), "offsets": 3 * ones(2, 64, 2)}
    call.operands |= {"a": zeros(2, 64, 32) + 0x22, "alpha": 2 * ones(1)}
    call.operands = dict(reversed(call.operands.items()))
    launch = call.attributes["launch"]
    np.testing.assert_array_equal(call.run(launch=dict(reversed(launch.items()))), 2 * 64 * 5)
    misspelt = {name.replace("vectors", "vector"): value for name, value in launch.items()}
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="'vectors' is missing"):
        call.run(launch=misspelt)


def test_a_result_may_share_memory_with_y_alone(platform):
    call = Call(platform, "mma" if platform.is_cuda else "cpu_dot", "int8")
    epilogue = {"alpha": ones(1), "beta": ones(1), "y": ones(2, 2, 64)}
    np.testing.assert_allclose(call.run(aliases={"y": 0}, **epilogue), 65, rtol=0.01)
    cases = [
        ({"aliases": {"x": 0}}, "out overlaps the operand 'x'"),
        ({"aliases": {"x": 0}, **epilogue}, "out overlaps the operand 'x'"),
        ({"aliases": {"a": 1}, "scratch": (2, 64, 64)}, "scratch overlaps the operand 'a'"),
    ]
    with platform.runs():
        for changes, message in cases:
            with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
                call.run(**changes)


@given(data=st.data())
def test_any_launch_gives_an_error_or_the_right_result(platform, data):
    kernel = data.draw(st.sampled_from(native.load(platform.module).kernels()))
    call = Call(platform, kernel, "bfloat16" if kernel == "mma" else "float32")
    launch = call.attributes["launch"].copy()
    values = st.sampled_from(
        [-(2**63), -1, 0, 1, 2, 3, 5, 32, 33, 1024, 2**31, 2**32 + 1, 2**63 - 1]
    )
    launch[data.draw(st.sampled_from(list(launch)))] = np.int64(data.draw(values))
    transposed = call.attributes["transposed"] ^ (data.draw(st.integers(0, 4)) == 4)
    try:
        got = call.run(launch=launch, transposed=transposed)
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        assert "INVALID_ARGUMENT: jax_gemv" in str(error)
    else:
        np.testing.assert_array_equal(
            got, jnp.full((2, 2, 64), 64**2 if kernel == "cpu_gram" else 64)
        )
