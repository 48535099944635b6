"""A matrix as a kernel sees it, where the array that it is given has another shape or type."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Reinterpreted(NamedTuple):
    """A kernel goes by strides, so it takes the same bytes in any shape."""

    array: jax.Array
    shape: tuple[int, ...]
    dtype: np.dtype

    @classmethod
    def in_parts(cls, a: Any) -> "Reinterpreted":
        """A complex matrix as a real one, with a last axis of 2."""
        return cls(array_of(a), (*a.shape, 2), jnp.finfo(a.dtype).dtype)


def array_of(a: Any) -> jax.Array:
    return a.array if isinstance(a, Reinterpreted) else a
