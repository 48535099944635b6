"""`accelerate`: traces a function, and runs its rewritten jaxpr."""

import functools
import types
from collections.abc import Callable
from itertools import zip_longest
from typing import Any, TypeVar

import jax
import numpy as np
from jax.typing import DTypeLike

from jax_gemv._accelerate.lost_state import call_noting_updates, without_updates
from jax_gemv._accelerate.rewriting.deferred_call import deferred_p, unwrapped
from jax_gemv._accelerate.rewriting.equations import argument, new_rewriter
from jax_gemv._accelerate.showing import dequantized, float_dtype, naming_the_forgotten, undoing
from jax_gemv._product.composite import composite_p, expanded
from jax_gemv._product.form import Form
from jax_gemv._product.primitive import product_p
from jax_gemv._product.xla.reference import reference
from jax_gemv._runtime import settings
from jax_gemv._util.jax_internals import donated_inputs, sparsify_as
from jax_gemv._util.static import Static, split

F = TypeVar("F", bound=Callable[..., Any])


def accelerate(fn: F, *, dequantize: bool | DTypeLike = False) -> F:
    """`fn` with its matvec-shaped products, from `@`, `einsum` or any library, on the kernels.

    It reaches inside `jit`, control flow, `checkpoint`, solvers and custom derivatives, and their
    rules. A matrix that is transposed, conjugated, reshaped, widened, scaled, picked from a stack
    or dequantized is read in place, and `aᴴ @ (w * (a @ x))` becomes `gram_matvec`.
    docs/existing-models.md has the details.

    Args:
        fn: It is compiled as by `jax.jit`: arrays are traced, and other leaves are static. If it
            updates an argument in place and doesn't return the update, that is an error.
        dequantize: True shows `fn` each quantized matrix among its arguments as an array of
            type `q.dtype`, and a dtype as `q.dequantize(dtype)`. That array is never written out
            where only products and row lookups use it. If `fn` returns it, the matrix comes back.

    Example:
        >>> @jax_gemv.accelerate
        ... def layer(w, x):
        ...     return jax.nn.relu(x @ w.T)
        >>> layer(jnp.ones((3, 64), jnp.bfloat16), jnp.ones(64))
        Array([64., 64., 64.], dtype=float32)
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, not {type(fn).__name__}.")
    is_flag = isinstance(dequantize, bool | np.bool_)
    dtype = None if is_flag else float_dtype(dequantize)
    model = _as_pytree(fn)

    def run(static: Static, donated: list[Any], kept: list[Any]) -> tuple[Static, list[jax.Array]]:
        """Each array is in one of the two lists, and None is in its place in the other."""
        arrays = [other if own is None else own for own, other in zip_longest(donated, kept)]
        places: list[str] = []

        def call(arrays: list[jax.Array]) -> tuple[tuple[Static, list[jax.Array]], list[Any]]:
            own, *given = static.fill(arrays)
            shown = dequantized(given, dtype) if not is_flag or dequantize else given
            restored = undoing(shown, given)
            with naming_the_forgotten(shown):
                result, updates = call_noting_updates(fn if own is None else own, *shown)
            places.extend(update.place for update in updates)
            return split(restored(result)), [(update.old, update.new) for update in updates]

        jaxpr, ((result, _), _) = jax.make_jaxpr(call, return_shape=True)(arrays)
        jaxpr = without_updates(jaxpr, places) if places else jaxpr
        wanted = donated_inputs(jaxpr)
        if wanted != {i for i, array in enumerate(donated) if array is not None}:
            raise _OtherDonation(wanted)
        return result, new_rewriter().run(jaxpr, arrays, [argument(array) for array in arrays])

    run.__name__ = getattr(fn, "__name__", type(fn).__name__)
    compiled = jax.jit(run, inline=True, donate_argnums=1)
    donations: dict[Static, frozenset[int]] = {}

    @functools.wraps(fn, updated=())
    def accelerated(*args: Any, **kwargs: Any) -> Any:
        sparsify_as(product_p, _plain_product)
        sparsify_as(composite_p, expanded)
        sparsify_as(deferred_p, unwrapped)
        # An inlined `jit` gives all its equations the caller's line, and `explain` wants their own.
        call = compiled if settings.explanation.value is None else run
        static, arrays = split((model, args, kwargs))
        try:
            result, out = call(
                static, *_donated_and_kept(arrays, donations and donations.get(static))
            )
        except _OtherDonation as found:
            donations[static] = found.inputs
            result, out = call(static, *_donated_and_kept(arrays, found.inputs))
        return result.fill(out)

    return accelerated  # type: ignore[return-value]


def _as_pytree(fn: Any) -> Any:
    """A module, or a method of one, or else None. Its arrays may change, so they are traced too."""
    owner = fn.__self__ if isinstance(fn, types.MethodType) else fn
    if jax.tree_util.all_leaves([owner]):
        return None
    return fn if owner is fn else jax.tree_util.Partial(fn.__func__, owner)


class _OtherDonation(Exception):
    """Only the outermost `jit` donates, and it must know what to before `fn` is traced."""

    def __init__(self, inputs: frozenset[int]) -> None:
        self.inputs = inputs


def _donated_and_kept(arrays: list[Any], donated: Any) -> tuple[list[Any], list[Any]]:
    if not donated:
        return [], arrays
    return (
        [array if i in donated else None for i, array in enumerate(arrays)],
        [None if i in donated else array for i, array in enumerate(arrays)],
    )


def _plain_product(*arrays: jax.Array, form: Form) -> jax.Array:
    return reference(form.axes.fill(arrays), form)
