"""Why a leaf is no weight, or can't be quantized, in words for a warning.

Rounding a weight adds a little noise to a sum. A mask's or a cache's values matter one by one, and
rounding a router changes which experts run. So where a use could be either, the leaf is no weight.
"""

from collections.abc import Sequence

from jax_gemv._accelerate.roles import adapters, choices, kinds, tables
from jax_gemv._accelerate.roles.dataflow import Step, Value, uses_after
from jax_gemv._accelerate.roles.origins import Origins
from jax_gemv._accelerate.roles.tables import Lookup
from jax_gemv._weights.formats import BLOCK

_UPDATES = {"dynamic_update_slice", "scatter", "scatter-add"}


class Verdicts:
    """On the leaves of one program. The arguments are those of `Origins`."""

    def __init__(self, leaves: Sequence[Value], given: Sequence[Value]) -> None:
        self._origins = Origins(leaves, given)
        self._choices = choices.choices_by_product(self._origins)

    def why_no_weight(self, leaf: Value) -> str | None:
        """Of a leaf that products or lookups use. None if it is a weight."""
        uses = list(uses_after([leaf], kinds.keeps_matrices))
        products = [use for use in uses if kinds.is_factor(*use) and not Lookup.of(*use)]
        # Rows of a weight, such as a tied embedding's, may go anywhere.
        lookups = [] if products else [lookup for use in uses if (lookup := Lookup.of(*use))]
        for lookup in lookups:
            if not tables.is_embedding(lookup, self._origins):
                if not (parts := tables.products_of_a_part(lookup, self._origins)):
                    return "its rows don't go on to a weight, as an embedding's do"
                products += parts
        if not products and not lookups:
            return why_needed_whole(leaf)
        return next(filter(None, (self._why_no_weight_in(*use) for use in products)), None)

    def _why_no_weight_in(self, product: Step, operand: int) -> str | None:
        other, sides = product.inputs[1 - operand], kinds.sides(product, operand)
        if sides and self._origins.is_leaf(other) and not _are_vectors(sides, 1 - operand):
            return "it is multiplied by another leaf, and may be a state or an adapter"
        if choices.is_softmax(other):
            return "a softmax multiplies it, as it does attention's values"
        if adapters.is_half_of_an_adapter(product, operand, self._origins):
            return "it is half of a thin adapter"
        chosen, count = self._choices.get(product, []), sides.outputs if sides else None
        if choices.steers(product, count, chosen, self._origins):
            return "it gives scores for what to compute next, as a router or attention's keys do"
        return None


def _are_vectors(sides: kinds.Sides, operand: int) -> bool:
    """Of the other factor. By convention, many vectors are on the left, as in `state @ w`."""
    is_smaller = sides.vectors < min(sides.depth, sides.outputs)
    return is_smaller and (operand == 0 or sides.vectors < BLOCK)


def is_updated(leaf: Value) -> bool:
    """Whether the program writes into it, as into a cache."""
    uses = uses_after([leaf], kinds.keeps_matrices)
    return any(step.name in _UPDATES and operand == 0 for step, operand in uses)


def why_needed_whole(leaf: Value) -> str:
    """Names the operation for which a quantized leaf would be written out."""
    uses = list(uses_after([leaf], kinds.keeps_matrices))
    uses = [(step, i) for step, i in uses if kinds.places(step) or not kinds.moves(step, i)]
    if not uses:
        return "fn doesn't use it"

    def may_read_in_place(use: tuple[Step, int]) -> tuple[bool, bool]:
        return kinds.is_factor(*use) or kinds.slices(*use), kinds.is_factor(*use)

    step, _ = min(uses, key=may_read_in_place)
    return "fn returns it" if step.name == "return" else f"{step.name} needs it whole"
