"""Refuses a function that updates an argument in place, since it is only given a copy."""

from collections.abc import Callable
from typing import Any

import jax


def _name(key: Any) -> str:
    return jax.tree_util.keystr((key,), simple=True)


def call_keeping_state(fn: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """`fn(*args, **kwargs)`. What it stores in a pytree, itself too, it must return by that name.

    To return just the value is not enough: a recurrent layer does that with its state.
    """
    given = {"fn": fn, "args": args, "kwargs": kwargs}
    before = dict(jax.tree.leaves_with_path(given))
    result = fn(*args, **kwargs)
    after = jax.tree.leaves_with_path(given)
    stored = [(path, leaf) for path, leaf in after if not _is_same(before.get(path), leaf)]
    if not stored:
        return result
    returned = {(_name(p[-1]), id(leaf)) for p, leaf in jax.tree.leaves_with_path(result) if p}
    for (root, *keys), leaf in stored:
        own = keys if root.key == "fn" else keys[1:]
        if not any((_name(key), id(leaf)) in returned for key in own):
            raise ValueError(
                f"The function updates {root.key}{jax.tree_util.keystr(tuple(keys))} in place, and "
                "accelerate would lose that, since it passes copies as jax.jit does. Return the "
                "updated argument too. For Flax NNX, return nnx.state(model), and give that to "
                "nnx.update(model, state). If the update isn't needed, make it on a copy."
            )
    return result


def _is_same(old: Any, new: Any) -> bool:
    """A container may make its numbers and strings anew each time that it is flattened."""
    is_value = type(old) is type(new) and isinstance(new, int | float | complex | str | bytes)
    return old is new or (is_value and repr(old) == repr(new))
