"""What is to be computed, as the lowering sees it: after `vmap`, on one device's shard."""

from dataclasses import dataclass
from typing import Literal

from jax_gemv._weights.formats import FORMATS, SCALE_BYTES, Format

Accuracy = Literal["one_pass", "float32", "highest"]
"""What TF32 may do to an f32 product: one pass, three that keep f32's accuracy, or none. The first
also lets a quantized product round to 16 bits."""
Structure = Literal["general", "symmetric", "hermitian", "gram"]


@dataclass(frozen=True)
class Problem:
    """A non-empty product in types that kernels read; `src/common/problem.h` is its twin."""

    format: Format
    outputs: int
    depth: int
    row_stride: int
    """Weights from one stored row to the next."""
    matrix_stride: int
    """Weights from one matrix to the next."""
    x_dtype: str
    out_dtype: str
    sum_dtype: str = "float32"
    """The type in which the products are added up."""
    transposed: bool = False
    """Whether the contraction runs down the stored columns."""
    vectors: int = 1
    """How many vectors share each matrix."""
    batch: int = 1
    """How many matrices are read."""
    group_size: int = 0
    """Weights per float scale along a stored row, or 0 for a float format."""
    scale_dtype: str = ""
    accuracy: Accuracy = "float32"
    in_place: bool = False
    """Whether `xla` would copy the matrix: to pick it out, to cut it out, or to make it complex."""
    cutoff: Literal["", "outputs", "depth"] = ""
    """The dimension of which only a first part counts, whose length is known on the device."""
    structure: Structure = "general"
    """As `Structure` in C++. Any kernel may take a symmetric matrix for a general one."""

    @property
    def rows(self) -> int:
        return self.depth if self.transposed else self.outputs

    @property
    def columns(self) -> int:
        return self.outputs if self.transposed else self.depth

    @property
    def weights(self) -> int:
        return self.batch * self.outputs * self.depth

    @property
    def is_widened(self) -> bool:
        """Whether narrow floats are summed in f64, which takes instances of their own."""
        return self.sum_dtype == "float64" and self.format.name != "float64"

    @property
    def may_round_x(self) -> bool:
        """Whether a CPU's integer methods may keep only 16 bits of `x`."""
        return (
            self.format.has_integer_values and self.accuracy == "one_pass" and not self.transposed
        )

    @property
    def matrix_bytes(self) -> int:
        """The bytes of weights, scales and offsets that the product must read."""
        bits = self.weights * self.format.bits
        if self.format.quantized:
            factors = 2 if self.format.has_offsets else 1
            groups = self.batch * self.rows * -(-self.columns // self.group_size)
            bits += groups * 8 * SCALE_BYTES[self.scale_dtype] * factors
            if self.format.subscales:
                bits += self.weights * 8 * factors // (self.format.group_size or 1)
        return -(-bits // 8)

    @property
    def vector_bytes(self) -> int:
        """The bytes of `x` and the result."""
        x = self.depth * FORMATS[self.x_dtype].bits
        out = self.outputs * FORMATS[self.out_dtype].bits
        return self.batch * self.vectors * (x + out) // 8

    def __str__(self) -> str:
        matrix = f"{self.format.name}[{self.rows}x{self.columns}]" + (
            ".T" if self.transposed else ""
        )
        if self.structure != "general":
            matrix = f"{self.structure} {matrix}"
        batch = f"{self.batch} x " if self.batch > 1 else ""
        return f"{batch}{matrix} @ {self.vectors} {self.x_dtype}"
