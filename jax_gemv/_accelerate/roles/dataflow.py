"""A jaxpr as one graph of values, with its calls, loops and branches opened up.

A function that is called twice appears twice, so that each value has only its own uses.
"""

import collections
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from jax import lax
from jax.extend.core import JaxprEqn, Var

from jax_gemv._accelerate.rewriting.deferred_call import deferred_p
from jax_gemv._util.jax_internals import opened, regions, scan_operands
from jax_gemv._weights.dequantization import dequantized_structure

_CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "checkpoint": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
"""The primitives that run one body on their operands, and the parameter that holds it."""


@dataclass(eq=False)
class Value:
    shape: tuple[int, ...]
    makers: list["Step"] = field(default_factory=list)
    """An input or a constant has none. A loop's carry or a branch's result has several."""
    uses: list[tuple["Step", int]] = field(default_factory=list)
    """Each step that takes it, and as which operand."""


@dataclass(eq=False)
class Step:
    """A primitive by its name, or one of these.

    "copy" hands a value to a loop's carry or out of a branch. "unstack" takes a scan's slice, and
    "stack" collects its results. "branch" is a `cond`'s choice, and "return" the program's end.
    "shard_map" hands one value in or out. "dequantize" gives a matrix that is quantized already.
    """

    name: str
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    params: dict[str, Any] = field(default_factory=dict)


Follows = Callable[[Step, int], bool]
"""Whether a walk passes between this operand of a step and the step's results."""


def graph_of(closed: Any) -> list[Value]:
    """The values of a jaxpr's inputs."""
    inputs = [_new(var) for var in opened(closed).invars]
    _connect("return", _enter(closed, inputs), [])
    return inputs


def after(starts: Iterable[Value], follows: Follows) -> Iterator[Value]:
    """These values and those that are made from them, the nearest first."""

    def made_from(value: Value) -> Iterator[Value]:
        return (out for step, i in value.uses if follows(step, i) for out in step.outputs)

    return _reached(starts, made_from)


def before(starts: Iterable[Value], follows: Follows) -> Iterator[Value]:
    """These values and those that they are made from, the nearest first."""

    def sources(value: Value) -> Iterator[Value]:
        return (v for step in value.makers for i, v in enumerate(step.inputs) if follows(step, i))

    return _reached(starts, sources)


def uses_after(starts: Iterable[Value], follows: Follows) -> Iterator[tuple[Step, int]]:
    return (use for value in after(starts, follows) for use in value.uses)


def makers_before(starts: Iterable[Value], follows: Follows) -> Iterator[Step]:
    return (step for value in before(starts, follows) for step in value.makers)


def _reached(
    starts: Iterable[Value], neighbours: Callable[[Value], Iterable[Value]]
) -> Iterator[Value]:
    seen, waiting = set(), collections.deque(starts)
    while waiting:
        if (value := waiting.popleft()) not in seen:
            seen.add(value)
            yield value
            waiting.extend(neighbours(value))


def _new(atom: Any) -> Value:
    return Value(getattr(atom.aval, "shape", ()))


def _connect(
    name: str, inputs: Sequence[Value], outputs: Sequence[Value], /, **params: Any
) -> None:
    step = Step(name, inputs, outputs, params)
    for operand, value in enumerate(inputs):
        value.uses.append((step, operand))
    for value in outputs:
        value.makers.append(step)


def _pairwise(name: str, sources: Sequence[Value], targets: Sequence[Value]) -> None:
    for source, target in zip(sources, targets, strict=True):
        _connect(name, [source], [target])


def _enter(body: Any, inputs: Sequence[Value]) -> list[Value]:
    """Adds a body's equations to the graph, and returns its results."""
    jaxpr = opened(body)
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    values |= {var: _new(var) for var in jaxpr.constvars}

    def value_of(atom: Any) -> Value:
        return values[atom] if isinstance(atom, Var) else _new(atom)

    for eqn in jaxpr.eqns:
        own = eqn.params["call"].equation(eqn) if eqn.primitive is deferred_p else eqn
        results = _results(own, [value_of(atom) for atom in own.invars])
        values |= zip(eqn.outvars, results, strict=True)
    return [value_of(atom) for atom in jaxpr.outvars]


def _results(eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
    name, results = eqn.primitive.name, [_new(var) for var in eqn.outvars]
    if dequantized_structure(eqn) is not None:
        _connect("dequantize", [], results)
    elif name in _CALLS:
        return _enter(eqn.params[_CALLS[name]], operands)
    elif name == "shard_map":
        shards = [_new(var) for var in opened(eqn.params["jaxpr"]).invars]
        _pairwise(name, operands, shards)
        _pairwise(name, _enter(eqn.params["jaxpr"], shards), results)
    elif eqn.primitive is lax.cond_p:
        _connect("branch", operands[:1], [], count=len(eqn.params["branches"]))
        for branch in eqn.params["branches"]:
            _pairwise("copy", _enter(branch, operands[1:]), results)
    elif eqn.primitive is lax.while_p:
        test, body = regions(eqn) or []
        first, last = len(test.operands), len(test.operands) + len(body.operands)
        _pairwise("copy", operands[last:], results)
        _enter(test.bodies[0], [*operands[:first], *results])
        _pairwise("copy", _enter(body.bodies[0], [*operands[first:last], *results]), results)
    elif eqn.primitive is lax.scan_p:
        consts, carries, _ = map(len, scan_operands(eqn))
        carried, stacks = results[:carries], operands[consts + carries :]
        slices = [Value(stack.shape[1:]) for stack in stacks]
        _pairwise("copy", operands[consts : consts + carries], carried)
        _pairwise("unstack", stacks, slices)
        outputs = _enter(eqn.params["jaxpr"], [*operands[:consts], *carried, *slices])
        _pairwise("copy", outputs[:carries], carried)
        _pairwise("stack", outputs[carries:], results[carries:])
    else:
        _connect(name, operands, results, **eqn.params)
    return results
