"""The factors between a Gram product's two products, and how the fused kernel keeps their range."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


class Factor(NamedTuple):
    """How a factor applies. Its place decides only which values on the way must be in range."""

    place: Literal["first", "between", "second"] = "between"
    """On the first product's matrix, on its result, or on the second one's matrix."""
    divides: bool = False

    def applied(self, array: jax.Array, factor: jax.Array) -> jax.Array:
        factor = lax.broadcast_to_rank(factor.astype(array.dtype), array.ndim)
        return array / factor if self.divides else array * factor

    def mirrored(self) -> "Factor":
        places: dict[str, Any] = {"first": "second", "between": "between", "second": "first"}
        return self._replace(place=places[self.place])


Pairs = Sequence[tuple[Factor, jax.Array]]


def in_range(
    fused: Callable[..., jax.Array], x: Any, pairs: Pairs, as_written: Callable[[], jax.Array]
) -> jax.Array:
    """`fused(x, diagonal)` for any factors, though the kernel takes just one diagonal.

    Scalars that enlarge go first and the others last, so that nothing underflows which wouldn't as
    written. If something overflows, or the diagonal underflows, it is all done again as written.
    """
    scalars = [(how, factor) for how, factor in pairs if factor.shape[-1] == 1]
    enlarges = [(abs(factor) >= 1) != how.divides for how, factor in scalars]
    early = x
    for (how, factor), is_early in zip(scalars, enlarges, strict=True):
        early = how.applied(early, jnp.where(is_early, factor, 1))

    diagonal, is_lost = None, jnp.bool_(False)
    if weights := [(how, factor) for how, factor in pairs if factor.shape[-1] != 1]:
        shape = jnp.broadcast_shapes(*(factor.shape for _, factor in weights))
        diagonal, has_no_zero = jnp.ones(shape, jnp.finfo(x.dtype).dtype), jnp.ones(shape, bool)
        for how, factor in weights:
            diagonal = how.applied(diagonal, factor)
            has_no_zero &= lax.broadcast_to_rank(factor != 0, len(shape))
        is_lost = ((diagonal == 0) & has_no_zero).any()

    out = fused(early, diagonal)
    for (how, factor), is_early in zip(scalars, enlarges, strict=True):
        out = how.applied(out, jnp.where(is_early, 1, factor))
    is_lost |= ~jnp.isfinite(out).all()
    return lax.cond(is_lost, as_written, lambda: out)
