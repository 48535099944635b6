"""Tells embeddings from the other tables whose rows are looked up.

An embedding's rows become a hidden state: after sums and norms, a weight multiplies them. A mask or
a position bias goes into a softmax first, and RoPE's tables multiply another activation.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jax_gemv._accelerate.roles import kinds
from jax_gemv._accelerate.roles.dataflow import Step, Value, before, makers_before, uses_after
from jax_gemv._accelerate.roles.origins import Origins, depends_on_a_product, products_in

_HIDDEN_STEPS = {"concatenate", "pad", "rev", "stack", "tanh", "max"}
"""What else may come between an embedding and the first weight."""


class Lookup(NamedTuple):
    step: Step
    indices: Sequence[Value]

    @staticmethod
    def of(step: Step, table: int) -> "Lookup | None":
        """If the step takes rows of that operand. A product with one-hot vectors does too."""
        if kinds.slices(step, table) and kinds.is_lookup(step):
            return Lookup(step, step.inputs[1:])
        if not kinds.is_factor(step, table) or kinds.is_stack(step.inputs[table]):
            return None
        vectors = step.inputs[1 - table]
        is_one_hot = any(maker.name == "eq" for maker in makers_before([vectors], kinds.moves))
        return Lookup(step, [vectors]) if is_one_hot else None


def is_embedding(lookup: Lookup, origins: Origins) -> bool:
    may_be_bias = _may_be_bias(lookup, origins)

    def keeps_hidden_state(step: Step, operand: int) -> bool:
        if step.name == "mul" or (step.name == "div" and operand == 0):
            return not _is_activation(step.inputs[1 - operand], lookup.step, origins)
        if step.name in ("add", "sub"):
            return not (may_be_bias and any(products_in(step.inputs[1 - operand])))
        if step.name == "reduce_sum":
            return len(step.inputs[0].shape) - 1 not in step.params["axes"]
        is_moved = kinds.moves_or_masks(step, operand) or kinds.slices(step, operand)
        return is_moved or step.name in _HIDDEN_STEPS

    return any(
        kinds.is_factor(step, i) and origins.is_weight(step.inputs[1 - i])
        for step, i in uses_after(lookup.step.outputs, keeps_hidden_state)
    )


def _may_be_bias(lookup: Lookup, origins: Origins) -> bool:
    """A layer's bias is one row that the caller doesn't pick, and a router picks an expert's."""
    rows = lookup.step.outputs[0]
    if kinds.size(rows) == kinds.width(rows):
        return not origins.is_given(lookup.indices)
    return any(map(depends_on_a_product, lookup.indices))


def _is_activation(value: Value, own: Step, origins: Origins) -> bool:
    """Whether its features come from the input, other than by `own`. A norm's factor has none."""

    def keeps_features(step: Step, operand: int) -> bool:
        return step is not own and kinds.keeps_features(step, operand)

    def makes_features(step: Step) -> bool:
        has_rows = kinds.is_lookup(step) and not origins.varying.isdisjoint(step.inputs[1:])
        return step is not own and (has_rows or kinds.is_product(step))

    return kinds.has_features(value) and any(
        source in origins.given or any(map(makes_features, source.makers))
        for source in before([value], keeps_features)
    )


def products_of_a_part(lookup: Lookup, origins: Origins) -> list[tuple[Step, int]]:
    """If the rows are one of several matrices that share a leaf, the products that take them."""
    if origins.is_given(lookup.indices):
        return []
    uses = [use for use in uses_after(lookup.step.outputs, kinds.moves) if not kinds.moves(*use)]
    return uses if all(kinds.is_factor(*use) for use in uses) else []
