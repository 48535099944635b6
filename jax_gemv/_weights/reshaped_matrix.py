"""`ReshapedMatrix`: a `QuantizedMatrix` that stands in for a weight of another shape."""

import dataclasses
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_gemv._weights.quantized_matrix import QuantizedMatrix


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ReshapedMatrix:
    """What `quantize_model` makes of a leaf that isn't a matrix or a stack as it lies.

    The last two axes of `matrix` are reshaped to `sizes`, which are then transposed by `order`.
    Its stack axes stay in front, so that `scan` and `vmap` can add and remove them. Attention's
    `(d, heads, k)`, summed over `d`, is a matrix of `(heads * k, d)` with `sizes=(heads, k, d)`
    and `order=(2, 0, 1)`.
    """

    matrix: QuantizedMatrix
    sizes: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    order: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.matrix.shape[:-2], *(self.sizes[axis] for axis in self.order))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.matrix.dtype

    @property
    def nbytes(self) -> int:
        return self.matrix.nbytes

    def _standing_for(self, dtype: DTypeLike) -> "ReshapedMatrix":
        return dataclasses.replace(self, matrix=self.matrix._standing_for(dtype))

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """The weights as a dense array."""
        stack = self.matrix.shape[:-2]
        unfolded = self.matrix.dequantize(dtype).reshape(*stack, *self.sizes)
        return unfolded.transpose(*range(len(stack)), *(len(stack) + axis for axis in self.order))

    def __repr__(self) -> str:
        return f"ReshapedMatrix({self.matrix}, sizes={self.sizes}, order={self.order})"

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            f"{self} is not an array. Use accelerate(fn, dequantize=True), or call .dequantize()."
        )
