"""Finds the products whose results are scores, by which the model chooses what to compute next.

Those are a router's, and attention's with its keys. The output matrix gives scores too, but what is
chosen from them is a token, which leaves the program or goes back to the embedding.
"""

import collections
from collections.abc import Sequence

from jax_gemv._accelerate.roles import kinds
from jax_gemv._accelerate.roles.dataflow import Step, Value, makers_before, uses_after
from jax_gemv._accelerate.roles.origins import Origins, products_in
from jax_gemv._accelerate.roles.tables import Lookup, is_embedding

_SELECTIONS = {"top_k", "approx_top_k", "argmax", "argmin", "sort"}
_COMPARISONS = {"eq", "ne", "ge", "gt", "le", "lt"}


def choices_by_product(origins: Origins) -> dict[Step, list[Value]]:
    """For each product that gives scores, the results of the choices that are made from them."""
    choices: dict[Step, list[Value]] = collections.defaultdict(list)
    for step in {step for step, _ in uses_after(origins.leaves, kinds.anything)}:
        if _is_choice(step):
            for product in filter(kinds.is_product, makers_before(step.inputs, _keeps_scores)):
                choices[product] += step.outputs
    return dict(choices)


def _is_choice(step: Step) -> bool:
    """A selection, a softmax's exponential, or a comparison of scores with their largest."""
    if step.name == "exp":
        uses = uses_after(step.outputs, kinds.moves_or_masks)
        return any(user.name == "reduce_sum" for user, _ in uses)
    if step.name in _COMPARISONS and any(map(kinds.has_features, step.inputs)):
        return any(maker.name == "reduce_max" for maker in makers_before(step.inputs, kinds.moves))
    return step.name in _SELECTIONS


def _keeps_scores(step: Step, operand: int) -> bool:
    if step.name == "reduce_sum":  # After a multiplication, it is a product written out.
        return all(maker.name != "mul" for maker in step.inputs[0].makers)
    is_discrete = step.name in _SELECTIONS | _COMPARISONS or kinds.indexes(step, operand)
    return not is_discrete and not kinds.is_product(step)


def steers(product: Step, count: int | None, chosen: Sequence[Value], origins: Origins) -> bool:
    """Whether what is chosen among the product's `count` outputs decides on other products."""

    def lookup_by(step: Step, index: int) -> Lookup | None:
        if not kinds.is_factor(step, index) and not kinds.indexes(step, index):
            return None
        table = 1 - index if kinds.is_product(step) else 0
        return Lookup.of(step, table) if origins.is_parameter(step.inputs[table]) else None

    def picks_weights(step: Step, operand: int) -> bool:
        if kinds.is_product(step):
            return not kinds.is_factor(step, operand)
        is_pick = kinds.indexes(step, operand) and not kinds.is_lookup(step)
        return is_pick and origins.is_parameter(step.inputs[0])

    def weighs_results(step: Step, operand: int) -> bool:
        if step.name == "branch":
            return step.params["count"] == count
        if kinds.indexes(step, operand):
            results = step.inputs[:1] if count in step.inputs[0].shape else []
        elif step.name == "mul" or (step.name == "select_n" and operand == 0):
            results = [value for i, value in enumerate(step.inputs) if i != operand]
        else:
            return kinds.is_product(step)
        return any(other is not product for value in results for other in products_in(value))

    uses = []
    for use in uses_after(chosen, kinds.is_no_product):
        if picks_weights(*use):
            return True
        uses.append(use)
    lookups = (lookup_by(*use) for use in uses)
    is_token = any(lookup and is_embedding(lookup, origins) for lookup in lookups)
    return not is_token and any(weighs_results(*use) for use in uses)


def is_softmax(value: Value) -> bool:
    """Or its numerator, as the vectors of attention's product with its values are."""

    def is_normalized(step: Step, operand: int) -> bool:
        return kinds.moves_or_masks(step, operand) or (step.name == "div" and operand == 0)

    return any(step.name == "exp" for step in makers_before([value], is_normalized))
