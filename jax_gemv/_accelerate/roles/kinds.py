"""The kinds of step in a model's dataflow. Most tests here tell a walk where to pass."""

import math
from typing import NamedTuple

from jax_gemv._accelerate.roles.dataflow import Step, Value
from jax_gemv._product.composite import composite_p
from jax_gemv._product.primitive import product_p

_PRODUCTS = {"dot_general", "ragged_dot_general", "conv_general_dilated"}
_PRODUCTS |= {product_p.name, composite_p.name}
_MOVES = {"transpose", "reshape", "squeeze", "broadcast_in_dim", "convert_element_type", "neg"}
_MOVES |= {"copy", "name", "stop_gradient", "jax_gemv_untaken"}
_PLACEMENTS = {"reshard", "sharding_constraint", "device_put", "shard_map", "pvary"}
_SLICES = {"slice", "dynamic_slice", "gather", "split", "unstack"}
_REDUCTIONS = {"reduce", "reduce_sum", "reduce_max", "reduce_min", "argmax", "argmin"}


def size(value: Value) -> int:
    return math.prod(value.shape)


def width(value: Value) -> int:
    """The length of its last axis, along which a model keeps its features."""
    return value.shape[-1] if value.shape else 1


def has_features(value: Value) -> bool:
    """A norm's statistics and a token's mask have none: they are one number for each token."""
    return width(value) != 1


def anything(step: Step, operand: int) -> bool:
    return True


def is_product(step: Step) -> bool:
    return step.name in _PRODUCTS


def is_factor(step: Step, operand: int) -> bool:
    """Of a product. Its other operands, such as `index`, say which weights it reads."""
    return is_product(step) and operand < 2


def is_no_product(step: Step, operand: int) -> bool:
    return not is_product(step)


def moves(step: Step, operand: int) -> bool:
    """Whether the result is this operand, rearranged, cast, or times a scalar."""
    if step.name == "mul" or (step.name == "div" and operand == 0):
        return size(step.inputs[1 - operand]) == 1
    return step.name in _MOVES or places(step)


def places(step: Step) -> bool:
    """Whether it only says on which devices its operand lies."""
    return step.name in _PLACEMENTS


def slices(step: Step, operand: int) -> bool:
    return step.name in _SLICES and operand == 0


def indexes(step: Step, operand: int) -> bool:
    return step.name in _SLICES and operand > 0


def is_stack(value: Value) -> bool:
    return sum(length != 1 for length in value.shape) > 2


def is_lookup(step: Step) -> bool:
    """Whether it takes rows out of a matrix, and not matrices out of a stack."""
    return step.name in _SLICES and not is_stack(step.inputs[0])


def keeps_matrices(step: Step, operand: int) -> bool:
    return moves(step, operand) or (slices(step, operand) and not is_lookup(step))


def moves_or_slices(step: Step, operand: int) -> bool:
    return moves(step, operand) or slices(step, operand)


def moves_or_masks(step: Step, operand: int) -> bool:
    """A mask may be dropout's."""
    return moves(step, operand) or (step.name == "select_n" and operand > 0)


def keeps_features(step: Step, operand: int) -> bool:
    """Whether each of this operand's features goes by itself to the result, as in `tanh`."""
    is_summed = is_product(step) or step.name in _REDUCTIONS
    return has_features(step.inputs[operand]) and not is_summed and not indexes(step, operand)


class Sides(NamedTuple):
    """For each entry of a product's batch, one factor's two sides, and the other's vectors."""

    depth: int
    outputs: int
    vectors: int


def sides(step: Step, operand: int) -> Sides | None:
    """None for a product that isn't a plain contraction."""
    if step.name == "dot_general":
        summed, batch = step.params["dimension_numbers"]
    elif step.name == product_p.name and step.params["form"].format is None:
        form = step.params["form"]
        pairs = (form.axes.a, form.axes.x), (form.axes.x, form.axes.a)
        shared = [[i for i, axis in enumerate(own) if axis in other] for own, other in pairs]
        summed = [[i for i, a in enumerate(own) if a not in form.out_axes] for own, _ in pairs]
        batch = [set(both) - set(own) for both, own in zip(shared, summed, strict=True)]
    else:
        return None

    def free(side: int) -> int:
        axes = enumerate(step.inputs[side].shape)
        return math.prod(n for i, n in axes if i not in summed[side] and i not in batch[side])

    depth = math.prod(step.inputs[operand].shape[i] for i in summed[operand])
    return Sides(depth, free(operand), free(1 - operand))
