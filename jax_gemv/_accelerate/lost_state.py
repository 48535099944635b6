"""Refuses a function that updates an argument in place, since it is only given a copy."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Var, primitives

from jax_gemv._util.jax_internals import opened, with_body


class Update(NamedTuple):
    """A leaf of an argument that is another object after the call, and isn't returned."""

    place: str
    old: Any
    new: Any


def call_noting_updates(
    fn: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> tuple[Any, list[Update]]:
    """`fn(*args, **kwargs)`, and what it stores in them or in itself, and doesn't return by name.

    To return just the value is not enough: a recurrent layer does that with its state. It raises
    for an update that isn't from one traced array to another.
    """
    given = {"fn": fn, "args": args, "kwargs": kwargs}
    before, again = (dict(jax.tree.leaves_with_path(given)) for _ in range(2))
    check_attributes = _watching_attributes(given)
    result = fn(*args, **kwargs)
    check_attributes(result)
    returned = [(path[-1], leaf) for path, leaf in jax.tree.leaves_with_path(result) if path]
    entries = {key for key, _ in returned if isinstance(key, jax.tree_util.DictKey)}
    named = {(_name(key), id(leaf)) for key, leaf in returned}

    updates = []
    for path, new in jax.tree.leaves_with_path(given):
        old, (root, *keys) = before.get(path), path
        # A container may compute its leaves anew each time that it is flattened.
        if new is old or old is not again.get(path):
            continue
        own = keys if root.key == "fn" else keys[1:]
        if keys[-1] in entries or any((_name(key), id(new)) in named for key in own):
            continue
        place = root.key + jax.tree_util.keystr(tuple(keys))
        if not isinstance(old, jax.core.Tracer) or not isinstance(new, jax.core.Tracer):
            raise _lost(place)
        updates.append(Update(place, old, new))
    return result, updates


def _watching_attributes(given: dict[str, Any]) -> Callable[[Any], None]:
    """A check, given the result, that no argument has kept its leaves but changed its structure.

    A Python number in a Flax NNX module, such as a position, is a part of its structure.
    """
    trees = {"fn": given["fn"]} | {f"args[{i}]": arg for i, arg in enumerate(given["args"])}
    trees |= {f"kwargs[{name!r}]": arg for name, arg in given["kwargs"].items()}
    before, again = ({place: jax.tree.structure(t) for place, t in trees.items()} for _ in range(2))

    def check(result: Any) -> None:
        for place, tree in trees.items():
            old: Any = before[place]
            new: Any = jax.tree.structure(tree)
            if old.num_nodes == new.num_nodes and old != new and old == again[place]:
                is_it = functools.partial(operator.is_, tree)
                if not any(map(is_it, jax.tree.leaves(result, is_it))):
                    raise _lost(f"a static attribute of {place}")

    return check


def without_updates(closed: Any, places: Sequence[str]) -> Any:
    """Takes a jaxpr whose last results are each update's old and new array, and drops those.

    It raises unless they are the same value, as when `nnx.jit` writes every weight back.
    """
    jaxpr = opened(closed)
    count, origins = len(jaxpr.outvars) - 2 * len(places), _origins(jaxpr)
    for place, old, new in zip(places, origins[count::2], origins[count + 1 :: 2], strict=True):
        if old is not new:
            raise _lost(place)
    return with_body(closed, outvars=jaxpr.outvars[:count])


def _origins(jaxpr: Any) -> list[Any]:
    """Each result, or what it is if calls only pass it through."""
    passed: dict[Var, Any] = {}

    def origin(atom: Any) -> Any:
        return passed.get(atom, atom) if isinstance(atom, Var) else atom

    for eqn in jaxpr.eqns:
        if eqn.primitive in (primitives.jit_p, primitives.remat_p):
            body = opened(eqn.params["jaxpr"])
            operands = dict(zip(map(id, body.invars), eqn.invars, strict=True))
            for var, inner in zip(eqn.outvars, _origins(body), strict=True):
                if id(inner) in operands:
                    passed[var] = origin(operands[id(inner)])
    return list(map(origin, jaxpr.outvars))


def _name(key: Any) -> str:
    return jax.tree_util.keystr((key,), simple=True)


def _lost(place: str) -> ValueError:
    return ValueError(
        f"The function updates {place} in place, and accelerate would lose that, since it passes "
        "copies as jax.jit does. Return the updated argument too. For Flax NNX, return "
        "nnx.state(model, nnx.Not(nnx.Param)), and give that to nnx.update(model, state). If the "
        "update isn't needed, make it on a copy."
    )
