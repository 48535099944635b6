"""Shows a function its quantized matrices as arrays, for `dequantize=`."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_gemv._weights.quantized_matrix import QuantizedMatrix
from jax_gemv._weights.reshaped_matrix import ReshapedMatrix

_CLASSES = re.compile(r"(jax_gemv\.[\w.]*)?(Quantized|Reshaped|Typed|(Typed)?Extended)Matrix")


def float_dtype(dequantize: Any) -> np.dtype:
    try:
        is_float = dequantize is not None and jnp.issubdtype(jnp.dtype(dequantize), jnp.floating)
    except TypeError:
        is_float = False
    if not is_float:
        raise TypeError(
            "dequantize must be True, False or a floating-point type such as jnp.bfloat16, "
            f"not {dequantize!r}."
        )
    return jnp.dtype(dequantize)


def is_quantized(leaf: Any) -> bool:
    return isinstance(leaf, QuantizedMatrix | ReshapedMatrix)


def dequantized(tree: Any, dtype: np.dtype | None) -> Any:
    """With arrays for its quantized matrices. Without a `dtype`, each has its own."""

    def shown(leaf: Any) -> Any:
        if not is_quantized(leaf):
            return leaf
        return leaf.dequantize(leaf.dtype if dtype is None else dtype)

    return jax.tree.map(shown, tree, is_leaf=is_quantized)


@contextlib.contextmanager
def naming_the_forgotten(shown: Any) -> Iterator[None]:
    """JAX's errors about a quantized matrix name its private class, and not the fix."""
    try:
        yield
    except (TypeError, AttributeError, ValueError) as error:
        cause, count = _CLASSES.subn("QuantizedMatrix", str(error))
        if not count or not any(map(is_quantized, jax.tree.leaves(shown, is_leaf=is_quantized))):
            raise
        raise TypeError(
            "fn uses a quantized matrix as an array, but accelerate wasn't given dequantize=True. "
            f"Use accelerate(fn, dequantize=True). The error was: {cause}"
        ) from error


def undoing(shown: Any, given: Any) -> Callable[[Any], Any]:
    """A function that puts the quantized matrices of `given` back, where a tree has their arrays.

    A model's state would otherwise turn dense on its way through a function that returns it.
    """
    leaves = (jax.tree.leaves(tree, is_leaf=is_quantized) for tree in (shown, given))
    pairs = zip(*leaves, strict=True)
    # Each array is kept beside its matrix, so that its `id` stays its own.
    found = {id(array): (array, q) for array, q in pairs if is_quantized(q) and array is not q}
    if not found:
        return lambda tree: tree
    return functools.partial(jax.tree.map, lambda leaf: found.get(id(leaf), (leaf, leaf))[1])
