"""Calls a handler directly, so that a test can give any launch to any stored layout."""

import dataclasses
import itertools

import jax
import ml_dtypes
import numpy as np
import oracle

from jax_gemv._planning.problem import Problem
from jax_gemv._runtime import native
from jax_gemv._weights.formats import BLOCK, FORMATS, WHOLE_CODES

ORDERS = ("ascending", "descending", "shuffled")
X_TYPES = ("float32", "bfloat16", "float16")
TYPES = [(a.name, x.name) for a, x in oracle.DTYPE_PAIRS]
TYPES += itertools.product(X_TYPES, ["float64"])
TYPES += itertools.product(WHOLE_CODES, X_TYPES)
TYPES += zip(oracle.OTHER_FORMATS, itertools.cycle(X_TYPES))
"""Each format with each type of `x` that kernels take, or with one where many share instances."""
INSTANCES = {"warp": 6, "vectorized": 18, "column": 27, "mma": 49, "tiled_tf32": 12, "combine": 2}
"""The module holds these many instances of each kernel, and the tests run as many."""

PARAMETERS = {
    "warp": ("lanes", "splits"),
    "vectorized": ("vectors", "lanes", "splits"),
    "column": ("vectors", "lanes", "ways", "splits"),
    "mma": ("vectors", "across", "ways", "steps", "splits"),
    "tiled_tf32": ("vectors", "passes", "splits"),
}
"""The names of a launch's values, where a test gives only those."""


def problem_of(format, outputs, depth, x_dtype=None, gap=0, **fields):
    """`gap` NaNs lie between the rows and between the matrices of a float format."""
    stored = FORMATS[format]
    rows, columns = (depth, outputs) if fields.get("transposed") else (outputs, depth)
    row_stride, matrix_stride = columns + gap, rows * (columns + gap) + gap
    if stored.quantized:
        fields = {"group_size": BLOCK, "scale_dtype": "bfloat16", **fields}
        fields["group_size"] = stored.span or fields["group_size"]
        fields["scale_dtype"] = "uint8" if stored.exponent_scales else fields["scale_dtype"]
        row_stride = -(-columns // fields["group_size"]) * fields["group_size"]
        matrix_stride = rows * row_stride
    x_dtype = x_dtype or ("float32" if stored.quantized else format)
    out_dtype = "float64" if x_dtype == "float64" else "float32"
    return Problem(
        stored, outputs, depth, row_stride, matrix_stride, x_dtype, out_dtype, out_dtype, **fields
    )


def _pack(codes, format):
    if format.bits == 8:
        return codes.astype(format.name).view(np.uint8)
    nibbles = (codes - format.code_range[0]).astype(np.uint8)
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4


def _places(p):
    """Where each float weight lies in `a`."""
    at = np.add.outer(np.arange(p.rows) * p.row_stride, np.arange(p.columns))
    return np.add.outer(np.arange(p.batch) * p.matrix_stride, at)


def _spoiled(array, where):
    """With all bits set, which is a NaN in every float type, and in scales that are exponents."""
    bits = np.array(array).view(f"u{array.dtype.itemsize}")
    return np.where(where, ~bits.dtype.type(0), bits).view(array.dtype)


@dataclasses.dataclass
class Product:
    """Operands for a problem, and its weights in float64 as `(batch, rows, columns)`."""

    problem: Problem
    operands: dict
    weights: np.ndarray
    sizes: np.ndarray
    """What stands for |a| in the error bound."""

    @classmethod
    def random(cls, problem, rng, draw=None):
        p, draw = problem, draw or rng.standard_normal
        x = draw((p.batch, p.vectors, p.depth)).astype(p.x_dtype)
        if p.format.name in oracle.OTHER_FORMATS:
            return cls._from_leaves(p, x, rng)
        if p.format.quantized:
            return cls._quantized(p, x, rng, draw)
        at = _places(p)
        a = np.full(p.batch * p.matrix_stride, np.nan, p.format.name)
        a[at] = draw(at.shape)
        return cls(p, {"a": a, "x": x}, oracle.wide(a[at]), np.abs(oracle.wide(a[at])))

    @classmethod
    def _quantized(cls, p, x, rng, draw):
        shape = (p.batch, p.rows, p.row_stride)
        if p.format.name in oracle.CODE_RANGES:
            codes = rng.integers(*oracle.CODE_RANGES[p.format.name], shape, endpoint=True)
        else:
            bits = rng.integers(0, 127, shape) + 128 * rng.integers(0, 2, shape)
            codes = bits.astype(np.uint8).view(ml_dtypes.float8_e4m3fn)
        groups = (*shape[:2], p.row_stride // p.group_size)
        factors = [draw(groups).astype(p.scale_dtype) for _ in range(1 + p.format.has_offsets)]
        terms = [np.repeat(oracle.wide(each), p.group_size, -1) for each in factors]
        terms[0] *= oracle.wide(codes)
        terms = np.array(terms)[..., : p.columns]
        operands = {"a": _pack(codes, p.format), "x": x}
        operands |= zip(("scales", "offsets"), factors, strict=False)
        return cls(p, operands, terms.sum(0), np.abs(terms).sum(0))

    @classmethod
    def _from_leaves(cls, p, x, rng):
        shape, dtype = (p.batch, p.rows, p.row_stride), p.scale_dtype.replace("uint8", "float32")
        matrix = oracle.Quantized(rng, shape, p.format.name, p.group_size, dtype)
        leaves = {k: v for k, v in matrix.q._leaves()._asdict().items() if v is not None}
        operands = {"a": leaves.pop("codes"), "x": x, **leaves}
        return cls(p, operands, matrix.weights[..., : p.columns], matrix.sizes[..., : p.columns])

    def limit(self, rows):
        """Gives each batch a limit, or all of them one. What lies beyond becomes NaN."""
        p, operands = self.problem, self.operands
        operands["rows"] = np.asarray(rows, np.int32).reshape(-1)
        counts_rows = (p.cutoff == "depth") == p.transposed
        length, others = (p.rows, 2) if counts_rows else (p.columns, 1)
        beyond = np.expand_dims(self._beyond(length), others)
        self.weights, self.sizes = (np.where(beyond, 0, w) for w in (self.weights, self.sizes))
        if p.cutoff == "depth":
            operands["x"] = _spoiled(operands["x"], self._beyond(p.depth)[:, None])
        if not p.format.quantized:
            operands["a"][_places(p)[np.broadcast_to(beyond, self.weights.shape)]] = np.nan
            return self
        groups = beyond if counts_rows else self._beyond(p.row_stride)[:, None, :: p.group_size]
        for name in {"scales", "offsets"} & set(operands):
            operands[name] = _spoiled(operands[name], groups)
        if p.format.name == "float8_e4m3fn":
            codes = beyond if counts_rows else self._beyond(p.row_stride)[:, None]
            operands["a"] = _spoiled(operands["a"], codes)
        return self

    def _beyond(self, length):
        return np.arange(length) >= self.operands["rows"][:, None]

    def compiled(self, kernel, launch, scratch_bytes=0):
        """A function of no arguments that runs this launch and returns its result."""
        p = self.problem
        if not isinstance(launch, dict):
            launch = dict(zip(PARAMETERS.get(kernel, ()), launch, strict=False))
        results = [jax.ShapeDtypeStruct((p.batch, p.vectors, p.outputs), p.out_dtype)]
        results += [jax.ShapeDtypeStruct((scratch_bytes,), np.uint8)] * bool(scratch_bytes)
        # Any of a module's targets leads to its one handler, which goes by the attribute.
        target = native.target("cpu_dot" if kernel.startswith("cpu_") else "warp")
        optional = {"cuts_depth": p.cutoff == "depth"} if p.cutoff else {}

        @jax.jit
        def call(*operands):
            return jax.ffi.ffi_call(target, results)(
                *operands,
                kernel=kernel,
                launch={name: np.int64(value) for name, value in launch.items()},
                operands=" ".join(self.operands),
                sum_dtype=p.sum_dtype,
                format=p.format.name,
                transposed=p.transposed,
                row_stride=np.int64(p.row_stride),
                matrix_stride=np.int64(p.matrix_stride),
                stack=np.int64(p.batch),
                **optional,
            )[0]

        def run():
            with jax.enable_x64():
                return np.asarray(call(*self.operands.values()))

        return run

    def check(self, got):
        """Against float64, within the contract; one pass of TF32 rounds each operand to 11 bits."""
        x = oracle.wide(self.operands["x"])
        if self.problem.cutoff == "depth":
            x = np.where(self._beyond(self.problem.depth)[:, None], 0, x)
        axes = (0, 1, 2) if self.problem.transposed else (0, 2, 1)
        exact, magnitude = x @ self.weights.transpose(axes), np.abs(x) @ self.sizes.transpose(axes)
        factor = oracle.ERROR_FACTOR + 2**13 * (self.problem.accuracy == "one_pass")
        oracle.assert_within_bound(got, exact, magnitude, factor=factor)
        if self.problem.format.quantized:
            oracle.assert_small_outputs(got, self.weights.transpose(axes).mT[:, None], x)
