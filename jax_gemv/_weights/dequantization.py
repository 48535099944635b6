"""Dequantizing as one call in a traced program, by which `accelerate` can find the codes again."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn
from jax.extend.core.primitives import jit_p

_CALLS: dict[str, tuple[Any, Any]] = {}
"""The matrix's structure and the jitted function, by the name that the call has in a jaxpr."""


@functools.cache
def _call(
    compute: Callable[[Any, np.dtype], jax.Array], structure: Any, dtype: np.dtype, name: str
) -> Any:
    def call(*leaves: jax.Array) -> jax.Array:
        return compute(structure.unflatten(leaves), dtype)

    call.__name__ = name
    _CALLS[name] = structure, jax.jit(call)
    return _CALLS[name][1]


def dequantize_in_one_call(
    compute: Callable[[Any, np.dtype], jax.Array], matrix: Any, dtype: Any
) -> jax.Array:
    """`compute(matrix, dtype)`."""
    structure: Any
    leaves, structure = jax.tree.flatten(matrix)
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    # The name must not depend on what ran before: it is part of the compilation cache's key.
    static = "_".join(map(str, (*structure.node_data()[1], structure.num_leaves, dtype)))
    return _call(compute, structure, dtype, f"dequantize_{static}")(*leaves)


def dequantized_structure(eqn: JaxprEqn) -> Any:
    """If `eqn` is such a call, the structure of the matrix whose leaves are its operands."""
    if eqn.primitive is not jit_p or eqn.params["name"] not in _CALLS:
        return None
    structure, call = _CALLS[eqn.params["name"]]
    if len(eqn.invars) != structure.num_leaves or len(eqn.outvars) != 1:
        return None
    # A call keeps its name when it is batched or differentiated, so only its body can tell.
    try:
        expected = call.trace(*(var.aval for var in eqn.invars)).jaxpr
    except (TypeError, ValueError):
        return None
    found = eqn.params["jaxpr"]
    return structure if found is expected or str(found) == str(expected) else None
