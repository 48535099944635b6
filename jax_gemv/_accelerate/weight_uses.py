"""Finds a model's weight matrices, and the axes that they sum over, from how it uses them."""

import collections
import dataclasses
import math
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jax_gemv._accelerate.rewriting.body import Stage
from jax_gemv._accelerate.rewriting.equations import argument, new_rewriter
from jax_gemv._accelerate.roles.dataflow import graph_of
from jax_gemv._accelerate.roles.verdicts import Verdicts, is_updated, why_needed_whole
from jax_gemv._accelerate.views.lookups import Lookup
from jax_gemv._accelerate.views.view import View, Views, size_of
from jax_gemv._product.primitive import product_p
from jax_gemv._util.jax_internals import evaluate, live_equations, opened, trace
from jax_gemv._weights.dequantization import dequantized_structure
from jax_gemv._weights.formats import FLOATS
from jax_gemv._weights.quantize import quantize
from jax_gemv._weights.reshaped_matrix import ReshapedMatrix

_LEAST_LOOKUP_RATIO = 2
"""A slice of more than half of a leaf isn't a lookup: it cuts one weight out of a fused one."""


@dataclasses.dataclass(frozen=True)
class Weight:
    """How a leaf is a matrix, or a stack of them."""

    shape: tuple[int, ...]
    stack: int
    """How many leading axes tell matrices apart."""
    summed: tuple[int, ...]
    is_embedding: bool = False
    is_output: bool = False

    @property
    def depth(self) -> int:
        return math.prod(self.shape[axis] for axis in self.summed)

    @property
    def outputs(self) -> int:
        return math.prod(self.shape[self.stack :]) // self.depth

    def quantized(self, leaf: Any, format: str, group_size: int | None) -> Any:
        rank = len(self.shape)
        if self.summed in ((rank - 1,), (rank - 2,)):
            return quantize(leaf, format, group_size=group_size, axis=self.summed[0] - rank)
        order = [axis for axis in range(rank) if axis not in self.summed] + list(self.summed)
        matrix = leaf.transpose(order).reshape(*self.shape[: self.stack], self.outputs, self.depth)
        own = order[self.stack :]
        return ReshapedMatrix(
            quantize(matrix, format, group_size=group_size),
            sizes=tuple(self.shape[axis] for axis in own),
            order=tuple(own.index(axis) for axis in sorted(own)),
        )


def _as_multiplied(view: View, eqn: JaxprEqn, operand: int) -> Weight | None:
    if eqn.primitive is product_p:
        form = eqn.params["form"]
        summed = [i for i, axis in enumerate(form.axes.a) if axis not in form.out_axes]
        batch = [i for i, axis in enumerate(form.axes.a) if axis in form.axes.x and i not in summed]
    else:
        summed, batch = (pair[operand] for pair in eqn.params["dimension_numbers"])
    shape = view.source_shape
    pieces = [piece for axis in summed for piece in view.axes[axis] if piece.axis >= 0]
    axes = tuple(sorted({piece.axis for piece in pieces}))
    stack = max([len(view.picks), *(p.axis + 1 for axis in batch for p in view.axes[axis])])
    if not axes or axes[0] < stack or len(axes) == len(shape) - stack:
        return None
    weight = Weight(shape, stack, axes)
    return weight if weight.depth == size_of(pieces) else None


def _as_looked_up(view: View, eqn: JaxprEqn) -> Weight | None:
    lookup, shape, stack = Lookup.of(eqn), view.source_shape, len(view.picks)
    if lookup is None or (along := view.source_axis(lookup.axis)) is None:
        return None
    if len(shape) - stack != 2 or (lookup.length > 1 and along != stack):
        return None
    if lookup.length * _LEAST_LOOKUP_RATIO > shape[along]:
        return None
    return Weight(shape, stack, (2 * stack + 1 - along,), is_embedding=True)


def _survey(closed: Any, count: int) -> dict[int, Weight]:
    """The first `count` inputs that products and lookups use, by position."""
    uses: dict[int, list[Weight | None]] = collections.defaultdict(list)
    multiplied: list[View] = []

    def note(view: View, eqn: JaxprEqn, operand: int) -> None:
        assert view.label is not None
        if eqn.primitive in (lax.dot_general_p, product_p):
            multiplied.append(view)
            uses[view.label].append(_as_multiplied(view, eqn, operand))
        else:
            uses[view.label].append(_as_looked_up(view, eqn))

    inputs = opened(closed).invars
    views = [
        argument(var, label=i) if _is_matrix(var) else None for i, var in enumerate(inputs[:count])
    ]
    new_rewriter(Stage.FINAL, note).body(closed, Views.detach(views, inputs)[0], [])

    weights = {}
    for label, found in uses.items():
        known = [weight for weight in found if weight is not None]
        if len(known) < len(found):
            continue
        products = [weight for weight in known if not weight.is_embedding]
        ((commonest, _),) = collections.Counter(products or known).most_common(1)
        weights[label] = dataclasses.replace(
            commonest,
            is_embedding=len(products) < len(known),
            is_output=bool(products) and multiplied[-1].label == label and not commonest.stack,
        )
    return weights


def _is_float(var: Any) -> bool:
    return isinstance(var.aval, jax.core.ShapedArray) and var.aval.dtype.name in FLOATS


def _is_matrix(var: Any) -> bool:
    return _is_float(var) and var.aval.ndim > 1


def find_weights(closed: Any, count: int) -> tuple[dict[int, Weight], dict[int, str]]:
    """The weights among a jaxpr's first `count` inputs, and why each other matrix is left.

    A cache is in neither, since nobody expects it to be quantized.
    """
    inputs, values = opened(closed).invars, graph_of(closed)
    own = {i: values[i] for i in range(count) if _is_float(inputs[i])}
    verdicts = Verdicts(list(own.values()), [v for i, v in enumerate(values) if i not in own])
    weights = _survey(closed, count)
    left = {i: why for i in weights if (why := verdicts.why_no_weight(own[i]))}
    weights = {i: weight for i, weight in weights.items() if i not in left}
    weights = {i: weights[i] for i in _never_written(closed, weights)}
    for i, value in own.items():
        if _is_matrix(inputs[i]) and i not in weights and not is_updated(value):
            left.setdefault(i, why_needed_whole(value))
    return weights, left


def _never_written(closed: Any, weights: dict[int, Weight]) -> list[int]:
    """Those that the program would read in place if they were quantized."""
    avals: list[Any] = [var.aval for var in opened(closed).invars]

    # Only the rewrite itself can tell, so it is tried, on shapes alone.
    def stand_in(weight: Weight) -> Any:
        leaf = jax.ShapeDtypeStruct(weight.shape, np.float32)
        return jax.eval_shape(lambda leaf: weight.quantized(leaf, "int8", None), leaf)

    stand_ins = {weight: stand_in(weight) for weight in set(weights.values())}
    leaves, structure = jax.tree.flatten({i: stand_ins[weight] for i, weight in weights.items()})

    def model(*arrays: Any) -> Any:
        quantized = jax.tree.unflatten(structure, arrays[len(avals) :])
        shown = (
            quantized[i].dequantize(avals[i].dtype) if i in quantized else arrays[i]
            for i in range(len(avals))
        )
        return evaluate(closed, *shown)

    traced = trace(model, *avals, *leaves)
    rewritten = opened(new_rewriter(Stage.FINAL).body(traced, Views.detach([], [])[0], []).jaxpr)
    codes = jax.tree.unflatten(structure, rewritten.invars[len(avals) :])
    written = {id(eqn.invars[0]) for eqn in live_equations(rewritten) if dequantized_structure(eqn)}
    return [i for i in weights if id(jax.tree.leaves(codes[i])[0]) not in written]
