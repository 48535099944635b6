"""`QuantizedMatrix`: codes, scales and offsets that stand in for an array."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_gemv._util.table import as_size
from jax_gemv._weights.checks import (
    check_whole_codes,
    checked_codes,
    checked_scales,
    matrix_axis,
    nan_where_unfit,
    quantized_format,
)
from jax_gemv._weights.codes import (
    Leaves,
    dequantize,
    dequantize_columns,
    pack,
    stored_columns,
    unpack,
)
from jax_gemv._weights.dequantization import dequantize_in_one_call
from jax_gemv._weights.formats import BLOCK, FORMATS, Format
from jax_gemv._weights.leaf_checks import check_leaves
from jax_gemv._weights.padding import Padding
from jax_gemv._weights.pieces import map_pieces

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QuantizedMatrix:
    """A matrix, or a stack of them, stored as small codes with a scale for each group of weights.

    It is a pytree, and every product takes it in place of an array. Make one with `quantize`,
    `load`, `from_codes` or `from_gguf`; the constructor is private. Its leaves are a stored
    format, which docs/stored-formats.md describes.

    Attributes:
        format: Its name, such as "int8" or "q4_k". docs/quantization.md lists them.
        group_size: Weights per scale along `axis`, or None for one scale per output.
        axis: -1 or -2: the axis that the groups run along, and that the fast product contracts.

    Example:
        >>> q = jax_gemv.quantize(jnp.ones((8, 64)), "uint4", group_size=32)
        >>> q
        QuantizedMatrix(uint4[8,64], group_size=32, axis=-1, 320 B)
        >>> (q @ jnp.ones(64))[0]
        Array(64., dtype=float32)
    """

    codes: jax.Array
    scales: jax.Array
    offsets: jax.Array | None
    format: str = dataclasses.field(metadata=_STATIC)
    group_size: int | None = dataclasses.field(metadata=_STATIC)
    axis: int = dataclasses.field(metadata=_STATIC)
    # The shape is derived from the leaves, so that it follows `vmap`, `scan` and `shard_map`.
    _padding: int = dataclasses.field(metadata=_STATIC)

    __array_ufunc__ = None  # Makes `numpy_array @ q` call `__rmatmul__`.

    def __post_init__(self) -> None:
        """Notes the length of a row that can't be cut. `jax.tree.map` may have left no arrays."""
        is_scattered = getattr(self, "_permutation", None) is not None
        if type(self._padding) is not int or not (self._padding or is_scattered):
            return
        shape: tuple[Any, ...] = getattr(self.codes, "shape", ())
        if len(shape) >= 2 and isinstance(shape[-1], int):
            stored = FORMATS[self.format].weights_in(shape[-1])
            object.__setattr__(self, "_padding", Padding(self._padding, stored))

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields)
        self.__post_init__()

    @staticmethod
    def _from_leaves(
        leaves: Leaves, format: Format, group_size: int | None, length: int, axis: int = -1
    ) -> "QuantizedMatrix":
        """`length` is that of `axis`, without the padding."""
        padding = format.weights_in(leaves.codes.shape[-1]) - length
        check_leaves(leaves, format, group_size, padding)
        fields = (*leaves[:3], format.name, format.group_size or group_size, axis, padding)
        if all(leaf is None for leaf in leaves[3:]):
            return QuantizedMatrix(*fields)
        return ExtendedMatrix(*fields, *leaves[3:])

    def _standing_for(self, dtype: DTypeLike) -> "QuantizedMatrix":
        """The same weights, with this `dtype`."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        fields.pop("_dtype", None)
        is_extended = isinstance(self, ExtendedMatrix)
        if np.dtype(dtype) == np.float32:
            return (ExtendedMatrix if is_extended else QuantizedMatrix)(**fields)
        kind = TypedExtendedMatrix if is_extended else TypedMatrix
        return kind(**fields, _dtype=np.dtype(dtype).name)

    def _more_leaves(self) -> tuple[Any, ...]:
        return ()

    def _leaves(self) -> Leaves:
        """Checked against the format. Whatever reads the weights starts here."""
        leaves = Leaves(self.codes, self.scales, self.offsets, *self._more_leaves())
        check_leaves(leaves, FORMATS[self.format], self.group_size, self._padding)
        return leaves

    @classmethod
    def from_codes(
        cls,
        codes: ArrayLike,
        scales: ArrayLike,
        offsets: ArrayLike | None = None,
        *,
        format: DTypeLike,
        group_size: int | None = None,
        axis: int = -1,
    ) -> "QuantizedMatrix":
        """Stores weights `scales * codes (+ offsets)` that were quantized elsewhere, unchanged.

        Args:
            codes: One code per weight. One outside the format's range raises, or makes its row
                NaN if it is traced.
            scales: Shaped like `codes`, with `axis` divided by the group size. They keep their
                type: f16, bf16 or f32.
            offsets: Like `scales`, for "uint8" and "uint4".
            format: The codes' type: "int8", "uint8", "int4", "uint4" or "float8_e4m3fn".
            group_size: The weights per scale, a multiple of 32. The last group may then be short.
                By default the groups are equal, and the scales' shape tells their size. Where that
                is no power of two, and a power of two fits too, it has to be stated.
            axis: The axis that the groups run along: one of the last two.

        Example:
            >>> codes, scales = jnp.array([[1, -2, 3]]), jnp.array([[0.5]])
            >>> jax_gemv.QuantizedMatrix.from_codes(codes, scales, format="int4").dequantize()
            Array([[ 0.5, -1. ,  1.5]], dtype=float32)
        """
        kind = quantized_format(format)
        check_whole_codes(kind, "from_codes", "quantize or load")
        codes = checked_codes(codes, kind)
        shape = np.shape(codes)
        axis = matrix_axis(axis, shape, "codes")
        scales, offsets, group_size = checked_scales(scales, offsets, shape, axis, kind, group_size)
        scales = nan_where_unfit(codes, scales, offsets, kind, axis)
        packer = functools.partial(_pack, format=kind, multiple=group_size or BLOCK, axis=axis)
        packed = map_pieces(lambda piece: packer(jnp.asarray(piece)), codes, axis)
        leaves = Leaves(packed, *_along_last((scales, offsets), axis))
        return cls._from_leaves(leaves, kind, group_size, shape[axis], axis)

    @classmethod
    def from_gguf(cls, tensor: Any) -> "QuantizedMatrix":
        """The weights of a quantized `gguf.ReaderTensor`, unchanged, as `(..., out, in)`.

        It raises if the file has a factor for this weight, or rotates its input. `load` applies
        such a factor.

        Example:
            >>> tensors = gguf.GGUFReader("model.gguf").tensors
            >>> jax_gemv.QuantizedMatrix.from_gguf(tensors[0])
            QuantizedMatrix(int4[8,64], group_size=32, axis=-1, 288 B)
        """
        from jax_gemv._weights.checkpoints.gguf.tensor import matrix  # It imports this class.

        return matrix(tensor)

    def to_codes(self) -> tuple[jax.Array, jax.Array, jax.Array | None]:
        """The codes (in the format's dtype), scales and offsets, as `from_codes` takes them.

        Give that this matrix's `group_size` and `axis` too: shapes don't show a short last group.
        """
        kind, leaves = FORMATS[self.format], self._leaves()
        check_whole_codes(kind, "to_codes", "dequantize, or jax_gemv.save")
        if leaves.permutation is not None:
            raise ValueError(
                f"to_codes can't serve {self}, whose groups are scattered by act-order. "
                "Use dequantize, or jax_gemv.save."
            )
        return _to_codes(self)

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """The weights as a dense array."""
        if not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(f"dtype must be a floating-point type, not {jnp.dtype(dtype)}.")
        return dequantize_in_one_call(_dense, self, dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        *stack, rows, packed = self.codes.shape
        columns = FORMATS[self.format].weights_in(packed) - self._padding
        return (*stack, rows, columns) if self.axis == -1 else (*stack, columns, rows)

    @property
    def ndim(self) -> int:
        return self.codes.ndim

    @property
    def dtype(self) -> np.dtype:
        """The type of the leaf that `quantize_model` made it from; otherwise float32."""
        return jnp.dtype(getattr(self, "_dtype", np.float32))

    @property
    def nbytes(self) -> int:
        """The size of all its leaves."""
        return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))

    @property
    def T(self) -> "QuantizedMatrix":
        """The last two axes swapped, in a stack too. No data moves."""
        return dataclasses.replace(self, axis=-3 - self.axis)

    def __repr__(self) -> str:
        # `jax.tree.map` can put anything in the leaves.
        shape = ",".join(map(str, self.shape)) if getattr(self.codes, "ndim", 0) >= 2 else "?"
        grouping = f"group_size={self.group_size}, axis={self.axis}"
        dtype = "" if self.dtype == np.float32 else f", dtype={self.dtype}"
        nbytes = getattr(self, "nbytes", None)
        size = f", {as_size(nbytes)}" if isinstance(nbytes, int) else ""
        return f"QuantizedMatrix({self.format}[{shape}], {grouping}{dtype}{size})"

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            f"{self} is not an array. Multiply it with `@`, call .dequantize(), or run the code "
            "under accelerate(fn, dequantize=True)."
        )

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        """Matrices out of a stack, or dequantized rows out of a matrix."""
        parts = list(key) if isinstance(key, tuple) else [key]
        while parts and (parts[-1] is ... or _is_whole(parts[-1])):
            parts.pop()
        stack = self.ndim - 2
        if not parts:
            return self
        if not any(part is ... for part in parts):
            if sum(part is not None for part in parts) <= stack:
                return jax.tree.map(lambda leaf: jnp.asarray(leaf)[tuple(parts)], self)
            if (
                len(parts) == stack + 1
                and all(map(_is_scalar, parts[:-1]))
                and parts[-1] is not None
            ):
                return self._rows(tuple(parts[:-1]), parts[-1])
        raise TypeError(
            f"{self} takes indices of its stack, or of one matrix's rows, not {key!r}. "
            "Index q.dequantize() instead."
        )

    def _rows(self, matrix: tuple[Any, ...], key: Any) -> jax.Array:
        kind, leaves = FORMATS[self.format], jax.tree.map(jnp.asarray, self._leaves())
        if self.axis == -2:
            columns = jnp.arange(self.shape[-2], dtype=np.int32)[(key,)]
            one = jax.tree.map(lambda leaf: leaf[matrix], leaves)
            return jnp.moveaxis(dequantize_columns(one, kind, columns), 0, -1)
        rows = jax.tree.map(lambda leaf: leaf[(*matrix, key)], leaves._replace(permutation=None))
        weights = dequantize(rows, kind, np.float32)[..., : self.shape[-1]]
        if leaves.permutation is None:
            return weights
        return weights[..., stored_columns(leaves.permutation[matrix][0])]

    def __matmul__(self, x: ArrayLike) -> jax.Array:
        from jax_gemv._api.matvec import (
            matmul,  # Imported here, since the products import this class.
        )

        return matmul(self, x)

    def __rmatmul__(self, x: ArrayLike) -> jax.Array:
        from jax_gemv._api.matvec import matmul

        return matmul(x, self)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ExtendedMatrix(QuantizedMatrix):
    """One with more leaves. It is a class apart, so the others keep their released structure."""

    _high_bits: jax.Array | None
    _subscales: jax.Array | None
    _permutation: jax.Array | None

    def _more_leaves(self) -> tuple[Any, ...]:
        return self._high_bits, self._subscales, self._permutation


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TypedMatrix(QuantizedMatrix):
    """One that stands for an array of another type than f32. It is a class apart, likewise."""

    _dtype: str = dataclasses.field(metadata=_STATIC)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TypedExtendedMatrix(ExtendedMatrix):
    """One with both more leaves and another type."""

    _dtype: str = dataclasses.field(metadata=_STATIC)


@functools.partial(jax.jit, static_argnames=("format", "multiple", "axis"))
def _pack(codes: jax.Array, format: Format, multiple: int, axis: int) -> jax.Array:
    if codes.dtype != format.name:
        codes = codes.astype(np.int32)
    return pack(_along_last(codes, axis), format, multiple)[0]


@jax.jit
def _to_codes(q: QuantizedMatrix) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    codes = unpack(q._leaves(), FORMATS[q.format])[..., : q.shape[q.axis]]
    return _along_last((codes.astype(q.format), q.scales, q.offsets), q.axis)


def _dense(q: QuantizedMatrix, dtype: DTypeLike) -> jax.Array:
    exact = jnp.float64 if jax.dtypes.canonicalize_dtype(dtype) == np.float64 else jnp.float32
    stored = dequantize(q._leaves(), FORMATS[q.format], exact)
    return _along_last(stored[..., : q.shape[q.axis]], q.axis).astype(dtype)


def _along_last(arrays: Any, axis: int) -> Any:
    return jax.tree.map(lambda array: jnp.swapaxes(array, axis, -1), arrays)


def _is_whole(key: Any) -> bool:
    return isinstance(key, slice) and key == slice(None)


def _is_scalar(key: Any) -> bool:
    return isinstance(key, int) or getattr(key, "shape", None) == ()
