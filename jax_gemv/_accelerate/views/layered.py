"""Attention on keys and values that are views of one layer of their stacks."""

import math

import jax

from jax_gemv._accelerate.views.products import flat_stack
from jax_gemv._accelerate.views.view import View
from jax_gemv._composites.attention.inputs import Inputs
from jax_gemv._composites.attention.operation import Attention, attend
from jax_gemv._weights.formats import FLOATS


def is_layer(view: View | None) -> bool:
    """Whether it is a scalar pick of floats, whose axes are at most rearranged or widened."""
    if view is None or not view.picks or view.is_quantized or view.is_scaled:
        return False
    is_plain = view.has_whole_matrices and view.source.aval.dtype.name in FLOATS
    return is_plain and len(view.axes) == 4 and all(piece.axis >= 0 for piece in view.pieces)


def _stack(view: View) -> tuple[jax.Array, jax.Array]:
    """All the layers, each as the view has it; and the index. The lowering folds these steps."""
    stack, index = flat_stack(view.source, view.source_shape, view.picks)
    pieces, layers = view.pieces, math.prod(view.source_shape[: len(view.picks)])
    order = [1 + pieces.index(piece) for own in view.axes for piece in own]
    stack = stack.reshape(layers, *(piece.size for piece in pieces)).transpose(0, *order)
    return stack.reshape(layers, *view.shape), index.reshape(())


def attend_to_layers(op: Attention, key: View, value: View, others: Inputs) -> jax.Array:
    (keys, index), (values, value_index) = _stack(key), _stack(value)
    if keys.dtype != values.dtype:
        keys, values = keys.astype(key.dtype), values.astype(value.dtype)
    inputs = others._replace(key=keys, value=values, index=index, value_index=value_index)
    return attend(inputs, op.window, op.precision)
