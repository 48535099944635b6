"""`jvp`, `linear_transpose` and `vmap` that make no zeros, and broadcast no results.

JAX's own fill in what is symbolically zero or unbatched. Libraries such as Equinox depend on the
difference, and raise an error for a tangent or a batch axis where they expect none. So the values
are taken while the transformation still holds them, by the rules of an identity.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

Function = Callable[..., list[Any]]

_tap_p = Primitive("jax_gemv_tap")
_tap_p.multiple_results = True
_tap_p.def_abstract_eval(lambda *avals, take: avals)


def _tap_jvp(primals: Any, tangents: Any, *, take: Callable[..., None]) -> tuple[Any, Any]:
    take((primals, tangents))
    return primals, tangents


def _tap_transpose(cotangents: Any, *primals: Any, take: Callable[..., None]) -> Any:
    take(cotangents)
    return cotangents


def _tap_batch(axis: Any, values: Any, dims: Any, *, take: Callable[..., None]) -> tuple[Any, Any]:
    take((values, dims))
    return values, dims


ad.primitive_jvps[_tap_p] = _tap_jvp
ad.primitive_transposes[_tap_p] = _tap_transpose
batching.fancy_primitive_batchers[_tap_p] = _tap_batch


def _nonzero(keys: Any, values: Sequence[Any]) -> dict[int, Any]:
    return {i: value for i, value in zip(keys, values, strict=True) if type(value) is not ad.Zero}


def jvp(fn: Function, args: Sequence[Any], tangents: dict[int, Any]) -> tuple[Any, dict[int, Any]]:
    """The results and their tangents, given some tangents by position."""
    taken: list[Any] = []

    def tapped(moving: dict[int, Any]) -> None:
        results = fn(*(moving.get(i, arg) for i, arg in enumerate(args)))
        # JAX skips the rule unless something moves.
        _tap_p.bind(*results, next(iter(moving.values())), take=taken.append)

    jax.jvp(tapped, ({i: args[i] for i in tangents},), (tangents,))
    ((results, found),) = taken
    return list(results[:-1]), _nonzero(range(len(found) - 1), found[:-1])


def transpose(
    fn: Function, known: dict[int, Any], linear: dict[int, Any], cotangents: dict[int, Any]
) -> dict[int, Any]:
    """The cotangents of the arguments whose types `linear` has, given those of some results."""
    taken: list[Any] = []

    def tapped(*values: Any) -> dict[int, Any]:
        args = known | dict(zip(linear, _tap_p.bind(*values, take=taken.append), strict=True))
        results = fn(*(args[i] for i in range(len(args))))
        return {i: results[i] for i in cotangents}

    if cotangents:
        jax.linear_transpose(tapped, *linear.values())(cotangents)
    return _nonzero(linear, taken[0]) if taken else {}


def vmap(fn: Function, axis: Any, args: Sequence[Any], dims: Sequence[Any]) -> tuple[Any, Any]:
    """The results and their batch axes, under the `vmap` that a batching rule is told of."""
    taken: list[Any] = []
    args, dims, count = list(args), list(dims), len(args)
    if all(dim is None for dim in dims):  # A derivative's rule may still use the axis by name.
        args.append(jax.lax.iota(np.int32, axis.size))
        dims.append(0)
    batched = next(i for i, dim in enumerate(dims) if dim is not None)

    def tapped(*values: Any) -> None:
        _tap_p.bind(*fn(*values[:count]), values[batched], take=taken.append)

    jax.vmap(tapped, tuple(dims), axis_name=axis.name, spmd_axis_name=axis.spmd_name)(*args)
    ((results, found),) = taken
    return list(results[:-1]), found[:-1]
