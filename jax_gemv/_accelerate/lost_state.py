"""Refuses a function that updates an argument in place, since it is only given a copy."""

from collections.abc import Callable
from typing import Any

import jax


def _name(key: Any) -> str:
    return jax.tree_util.keystr((key,), simple=True)


def call_keeping_state(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """`fn(*args, **kwargs)`. Whatever it stores in an argument, it must return by the same name.

    To return just the value is not enough: a recurrent layer does that with its state.
    """
    before = dict(jax.tree.leaves_with_path((args, kwargs)))
    result = fn(*args, **kwargs)
    after = jax.tree.leaves_with_path((args, kwargs))
    stored = [(path, leaf) for path, leaf in after if not _is_same(before.get(path), leaf)]
    if not stored:
        return result
    returned = {(_name(p[-1]), id(leaf)) for p, leaf in jax.tree.leaves_with_path(result) if p}
    for path, leaf in stored:
        if not any((_name(key), id(leaf)) in returned for key in path[2:]):
            place = ("args", "kwargs")[path[0].idx] + jax.tree_util.keystr(path[1:])
            raise ValueError(
                f"{getattr(fn, '__name__', type(fn).__name__)} updates {place} in place, and "
                "accelerate would lose that, since it passes copies as jax.jit does. Return the "
                "updated argument too. For Flax NNX, return nnx.state(model), and give that to "
                "nnx.update(model, state). If the update isn't needed, make it on a copy."
            )
    return result


def _is_same(old: Any, new: Any) -> bool:
    """A container may make its numbers and strings anew each time that it is flattened."""
    is_value = type(old) is type(new) and isinstance(new, int | float | complex | str | bytes)
    return old is new or (is_value and repr(old) == repr(new))
