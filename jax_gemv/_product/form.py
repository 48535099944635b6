"""The one form that every product is brought to: an einsum between a matrix and its vectors.

Each axis of each operand has a letter, so `vmap`, transposition and differentiation only rename
axes and never move the matrix.
"""

import contextlib
import dataclasses
import string
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gemv._product.precision import Precision
from jax_gemv._util.jax_internals import wide_enough
from jax_gemv._weights.codes import Leaves
from jax_gemv._weights.formats import FLOATS

KERNEL_TYPES = (*FLOATS, "complex64", "complex128")
BYTES = ("int8", "uint8")
"""The integer types that kernels multiply by float vectors."""
STACK = "#"
"""The axis of `a` that `index` picks from."""
PART = "&"
"""While lowering, the axis that tells a complex weight's real part from its imaginary one."""
PAIR = "$"
"""Likewise, that of the two real vectors which stand for a complex one."""


class Operands(NamedTuple):
    """The arrays of `alpha * a[index] @ x + beta * y`, or something about each; None if absent."""

    a: Any
    x: Any
    scales: Any = None
    offsets: Any = None
    high_bits: Any = None
    subscales: Any = None
    permutation: Any = None
    index: Any = None
    rows: Any = None
    alpha: Any = None
    beta: Any = None
    y: Any = None
    gain0: Any = None
    gain1: Any = None
    gain2: Any = None
    gain3: Any = None

    def present(self) -> list[Any]:
        return [operand for operand in self if operand is not None]

    def named(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value is not None}

    def fill(self, values: Iterable[Any]) -> "Operands":
        """The inverse of `present`."""
        return self._replace(**dict(zip(self.named(), values, strict=True)))

    def group(self, names: Iterable[str]) -> dict[str, Any]:
        """Those of a group that are present."""
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def without(self, names: Iterable[str]) -> "Operands":
        return self._replace(**dict.fromkeys(names))

    @property
    def leaves(self) -> Leaves:
        return Leaves(*(getattr(self, name) for name in WEIGHTS))


# The rules treat the operands by group, so a new operand only has to join one.
WEIGHTS = ("a", *Leaves._fields[1:])
"""The matrix, as a quantized one's leaves. They all have the axes of `a`."""
FACTORS = ("scales", "offsets")
"""The weights' operands that a quantized matrix is linear in, together."""
SELECTION = ("index", "rows")
"""What picks the weights that are read. No derivative is taken in these."""
ADDEND = ("beta", "y")
EPILOGUE = ("alpha", *ADDEND)
"""What is applied to the finished sum."""
GAINS = ("gain0", "gain1", "gain2", "gain3")
"""Scalars that multiply or divide the matrix itself, in a product that has no epilogue."""


class Symmetry(NamedTuple):
    kind: Literal["symmetric", "hermitian"]
    axes: str
    """The two letters of `a` that may be swapped."""


@dataclasses.dataclass(frozen=True)
class Form:
    """All that is static about a product. Axes that the result lacks are summed over.

    An axis of `a` may be longer than its letter's size: the product then reads the start of it.
    The axes of the scalars are among those of `x`; those of `rows`, also the result's.
    """

    axes: Operands
    out_axes: str
    out_shape: tuple[int, ...]
    out_dtype: np.dtype
    weak_type: bool = False
    out_sharding: jax.NamedSharding | None = None
    format: str | None = None
    """The quantized format, whose codes `a` holds packed along its last axis."""
    precision: Precision = None
    kernel: str | None = None
    conjugated: bool = False
    """Whether the product takes `conj(a)`."""
    cutoff: str = ""
    """The letter of `a` along which only the first `rows` count."""
    symmetry: Symmetry | None = None
    """What the user promises of `a`. It may always be ignored."""
    divisors: tuple[str, ...] = ()
    """Those of the gains that divide."""

    def __repr__(self) -> str:
        return ",".join(self.axes.present()) + "->" + self.out_axes

    def replace(self, **changes: Any) -> "Form":
        return dataclasses.replace(self, **changes)

    def with_axes(self, **axes: str | None) -> "Form":
        return self.replace(axes=self.axes._replace(**axes))

    def without(self, names: Iterable[str]) -> "Form":
        return self.replace(axes=self.axes.without(names))

    def transposed(self, permutation: Iterable[int]) -> "Form":
        """The same product, given the array whose transpose by `permutation` was `a`."""
        order = np.argsort(list(permutation))
        return self.with_axes(a="".join(self.axes.a[axis] for axis in order))

    def sizes(self, operands: Operands) -> dict[str, int]:
        sizes: dict[str, int] = {}
        for name in ("a", "index", "x"):
            if (axes := getattr(self.axes, name)) is not None:
                sizes |= dict(zip(axes, getattr(operands, name).shape, strict=True))
        return sizes | dict(zip(self.out_axes, self.out_shape, strict=True))

    def covers(self, operands: Operands) -> bool:
        """Whether the product takes all of a dense `a`, and not just its first rows or columns."""
        sizes = self.sizes(operands)
        return operands.a.shape == tuple(sizes[axis] for axis in self.axes.a)


def with_its_types(form: Form, operands: Iterable[Any]) -> contextlib.AbstractContextManager[Any]:
    """A context in which the product's types exist.

    Rules and lowerings run later than the call did, when its `jax.enable_x64` may have ended.
    """
    return wide_enough([np.empty((), form.out_dtype), *operands])


def letters(taken: str = "") -> Iterator[str]:
    return (letter for letter in string.ascii_letters if letter not in taken)


def only(axes: str, among: str) -> str:
    return "".join(axis for axis in axes if axis in among)


def without(axes: str, others: str) -> str:
    return "".join(axis for axis in axes if axis not in others)


def align(array: jax.Array, axes: str, target: str) -> jax.Array:
    """Reorders `axes` as in `target`, with length 1 for the letters that `array` lacks."""
    array = lax.transpose(array, [axes.index(axis) for axis in only(target, axes)])
    return lax.expand_dims(array, [i for i, axis in enumerate(target) if axis not in axes])


def counting(size: int, axis: str, target: str) -> jax.Array:
    """0, 1, 2, ... along `axis`, aligned with `target`."""
    return align(lax.iota(np.int32, size), axis, target)


def cast(array: jax.Array, dtype: Any) -> jax.Array:
    """As `astype`, where a real type takes the real part without a warning, as a gradient does."""
    return (array if jnp.issubdtype(dtype, jnp.complexfloating) else array.real).astype(dtype)


def sum_dtype(*dtypes: Any) -> np.dtype:
    """The type in which products of these are added up: at least f32, if they are floats."""
    if any(jnp.issubdtype(dtype, jnp.inexact) for dtype in dtypes):
        wide = [dtype for dtype in dtypes if jnp.issubdtype(dtype, np.inexact)]
        return np.result_type(np.float32, *(d for d in wide if np.dtype(d).itemsize >= 4))
    return np.dtype(dtypes[0])


def product_dtype(operands: Operands, form: Form) -> np.dtype:
    """The type of this product's sum."""
    if not jnp.issubdtype(operands.x.dtype, jnp.inexact):
        return form.out_dtype
    return sum_dtype(operands.x.dtype, np.float32 if form.format else operands.a.dtype)
