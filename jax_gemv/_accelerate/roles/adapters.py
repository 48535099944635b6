"""Finds thin adapters: two products through a few features, added to what goes around them."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from jax_gemv._accelerate.roles import kinds
from jax_gemv._accelerate.roles.dataflow import Step, Value, before, makers_before, uses_after
from jax_gemv._accelerate.roles.origins import Origins, depends_on_a_product, products_in

# These are chosen, not measured: to take in the usual adapters, and leave out narrow experts.
_LARGEST_RANK = 256
_LORA_THINNESS = 2
"""How many times narrower than its ends a linear pair beside another product has to be."""
_BOTTLENECK_THINNESS = 8
"""Likewise for any other pair, which is a small MLP but for its width."""


class _Layer(NamedTuple):
    """A product of a weight and vectors."""

    step: Step
    weight: Value
    vectors: Value
    sides: kinds.Sides


def is_half_of_an_adapter(step: Step, operand: int, origins: Origins) -> bool:
    if (own := _layer(step, operand)) is None:
        return False

    def is_its_alone(user: Step, operand: int) -> bool:
        """Not where another product joins in, as in a gated MLP or a residual sum."""
        if not kinds.keeps_features(user, operand):
            return False
        return all(other is step for value in user.inputs for other in products_in(value))

    pairs = []
    if own.sides.outputs <= min(_LARGEST_RANK, own.sides.depth // _LORA_THINNESS):
        users = {user for user, _ in uses_after(step.outputs, is_its_alone)}
        pairs += [(own, up) for user in users for up in _layers(user, origins)]
    if own.sides.depth <= min(_LARGEST_RANK, own.sides.outputs // _LORA_THINNESS):
        makers = list(itertools.islice(products_in(own.vectors), 2))
        pairs += [(down, own) for down in _layers(makers[0], origins)] if len(makers) == 1 else []
    return any(_is_adapter(down, up, origins) for down, up in pairs)


def _layer(step: Step, weight: int) -> _Layer | None:
    sides = kinds.sides(step, weight)
    return sides and _Layer(step, step.inputs[weight], step.inputs[1 - weight], sides)


def _layers(step: Step, origins: Origins) -> Iterator[_Layer]:
    layers = (_layer(step, operand) for operand in (0, 1))
    return (layer for layer in layers if layer and origins.is_parameter(layer.weight))


def _is_adapter(down: _Layer, up: _Layer, origins: Origins) -> bool:
    rank = up.sides.depth
    thinness = min(down.sides.depth, up.sides.outputs) / rank
    if rank != down.sides.outputs or thinness < _LORA_THINNESS:
        return False
    added = set(before(_addends(up), _sums))
    if down.step in makers_before([up.vectors], kinds.moves_or_masks):
        inputs = set(before([down.vectors], kinds.moves_or_masks))
        beside = [step for value in added for step in value.makers if kinds.is_product(step)]
        factors = [value for step in beside if step is not up.step for value in step.inputs]
        if not inputs.isdisjoint(before(factors, kinds.moves_or_masks)):
            return True
    picks = makers_before([up.weight], kinds.moves_or_slices)
    is_expert = any(not origins.varying.isdisjoint(pick.inputs[1:]) for pick in picks)
    is_residual = not added.isdisjoint(before([down.vectors], kinds.keeps_features))
    return thinness >= _BOTTLENECK_THINNESS and is_residual and not is_expert


def _sums(step: Step, operand: int) -> bool:
    return step.name == "add" or kinds.moves_or_masks(step, operand)


def _addends(up: _Layer) -> list[Value]:
    """What its result is added to. It may be scaled or masked first, but not by a router."""

    def keeps_term(step: Step, operand: int) -> bool:
        if step.name == "mul":
            return not depends_on_a_product(step.inputs[1 - operand])
        if step.name == "select_n":
            return not depends_on_a_product(step.inputs[0])
        return _sums(step, operand)

    uses = uses_after(up.step.outputs, keeps_term)
    return [step.inputs[1 - i] for step, i in uses if step.name == "add"]
