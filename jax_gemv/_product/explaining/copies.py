"""Tells `explain` where each product was written, and what is copied to make its matrix.

While `explain` lowers, each product leaves marks on its values. In the finished module those are
followed back, through calls and loops, to an argument or to the operation that writes them.
"""

import collections
import contextlib
import dataclasses
import math
import os
import re
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.interpreters import mlir

from jax_gemv._planning.problem import Problem
from jax_gemv._product.explaining.plan import Plan
from jax_gemv._runtime import settings
from jax_gemv._util import jax_internals

_MATRIX, _RESULT = "jax_gemv_matrix", "jax_gemv_result"
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_OURS = (os.path.join(_PACKAGE, ""), os.path.join(os.path.dirname(jax.__file__), ""))
_ENTRIES = os.path.join(_PACKAGE, "_accelerate", ""), os.path.join(_PACKAGE, "_api", "explain")
_STANDARD = sysconfig.get_path("stdlib")
_FREE = {"stablehlo.reshape", "stablehlo.optimization_barrier", "sdy.sharding_constraint"}


def _source(frames: Sequence[tuple[str, int]]) -> str:
    """The user's line in the traced function; failing that, a library's; or else the caller's."""
    fallback = ""
    for file, line in frames:
        if fallback and file.startswith(_ENTRIES):
            break
        is_library = "-packages" + os.sep in file
        if file.startswith((*_OURS, "<frozen")) or (file.startswith(_STANDARD) and not is_library):
            continue
        if not is_library:
            return f"{file}:{line}"
        fallback = fallback or f"{file}:{line}"
    return fallback


def _mark(value: Any, kind: str, plan: int) -> None:
    attributes = {
        "call_target_name": mlir.ir.StringAttr.get(kind),
        "backend_config": mlir.ir.StringAttr.get(str(plan)),
        "has_side_effect": mlir.ir.BoolAttr.get(True),
    }
    mlir.ir.Operation.create("stablehlo.custom_call", operands=[value], attributes=attributes)


@contextlib.contextmanager
def watching(ctx: mlir.LoweringRuleContext, weights: Iterable[Any] = ()) -> Iterator[list[Any]]:
    """Around the lowering of a product with these weights. Put its result in the list."""
    recorder, results = settings.explanation.value, list[Any]()
    first = len(recorder.plans) if recorder else 0
    yield results
    if recorder is None or recorder.compiles:  # XLA can't compile the marks.
        return
    for number in range(first, len(recorder.plans)):
        plan = recorder.plans[number]
        recorder.plans[number] = dataclasses.replace(
            plan, source=_source(jax_internals.frames(ctx))
        )
        for value in weights:
            _mark(value, _MATRIX, number)
        if plan.kernel == "xla" and plan._has_matrix:
            _mark(results[0], _RESULT, number)


class _Copy(NamedTuple):
    bytes: int = 0
    step: str = ""


def _operations(op: Any) -> Iterator[Any]:
    for region in op.regions:
        for block in region:
            for inner in block:
                yield inner.operation
                yield from _operations(inner)


def _producer(value: Any) -> Any:
    is_result = isinstance(value.owner, mlir.ir.Operation | mlir.ir.OpView)
    return value.owner.operation if is_result else None


def _size(value: Any) -> int:
    return math.prod(value.type.shape)


def _bytes(value: Any) -> int:
    """MLIR names a type by its bits, as in `bf16`, `ui8`, `f8E4M3FN` and `complex<f32>`."""
    name = str(value.type.element_type)
    bits = int(re.findall(r"\d+", name)[0]) * (2 if name.startswith("complex") else 1)
    return -(-_size(value) * bits // 8)


def _last(region: Any) -> Any:
    operations = region.blocks[0].operations
    return operations[len(operations) - 1]


def _in_every_branch(case: Any, position: int) -> Any:
    first, *others = (_last(branch).operands[position] for branch in case.regions)
    return first if all(other == first for other in others) else None


def _moves_nothing(op: Any) -> bool:
    if op.name == "stablehlo.transpose":
        order = [
            axis for axis in op.attributes["permutation"] if op.operands[0].type.shape[axis] > 1
        ]
        return order == sorted(order)
    if op.name == "stablehlo.broadcast_in_dim":
        return _size(op.operands[0]) == _size(op.results[0])
    if op.name == "stablehlo.convert":
        return op.operands[0].type == op.results[0].type
    return op.name in _FREE


class _Module:
    def __init__(self, module: Any) -> None:
        self.functions, self.callers = {}, collections.defaultdict(list)
        self.marks = []
        for op in _operations(module.operation):
            if op.name == "func.func":
                self.functions[op.attributes["sym_name"].value] = op
            elif op.name == "func.call":
                self.callers[op.attributes["callee"].value].append(op)
            elif op.name == "stablehlo.custom_call":
                kind = op.attributes["call_target_name"].value
                if kind in (_MATRIX, _RESULT):
                    plan = int(op.attributes["backend_config"].value)
                    self.marks.append((plan, kind, op.operands[0]))

    def origins(self, value: Any, calls: tuple[Any, ...]) -> Iterator[tuple[Any, str]]:
        """The values whose memory this is, each with the step that writes it, or with "".

        Args:
            calls: The calls that were entered by their results on the way here.
        """
        if (op := _producer(value)) is None:
            yield from self._passed(value, calls)
            return
        position = mlir.ir.OpResult(value).result_number
        if _moves_nothing(op):
            yield from self.origins(op.operands[position], calls)
        elif op.name == "func.call":
            name = op.attributes["callee"].value
            returned = _last(self.functions[name].regions[0]).operands[position]
            if name.startswith("dequantize_"):
                yield value, "dequantize"
            else:
                yield from self.origins(returned, (*calls, op))
        elif op.name == "stablehlo.case" and (same := _in_every_branch(op, position)) is not None:
            yield from self.origins(same, calls)
        elif op.name == "stablehlo.while":
            yield from self._carried(op, position, value, calls)
        else:
            yield value, "" if op.name == "stablehlo.constant" else jax_internals.primitive_name(op)

    def _passed(self, value: Any, calls: tuple[Any, ...]) -> Iterator[tuple[Any, str]]:
        position, parent = mlir.ir.BlockArgument(value).arg_number, value.owner.owner.operation
        if parent.name == "func.func":
            for call in calls[-1:] or self.callers[parent.attributes["sym_name"].value]:
                yield from self.origins(call.operands[position], calls[:-1])
        elif parent.name == "stablehlo.while":
            yield from self._carried(parent, position, value, calls)
        else:  # The body of a `shard_map`.
            yield from self.origins(parent.operands[position], calls)

    def _carried(
        self, loop: Any, position: int, value: Any, calls: tuple[Any, ...]
    ) -> Iterator[tuple[Any, str]]:
        body = loop.regions[1]
        if _last(body).operands[position] == body.blocks[0].arguments[position]:
            yield from self.origins(loop.operands[position], calls)
        else:
            yield value, "a loop's carry"

    def copy_of(self, value: Any) -> _Copy:
        """The largest, in a function with several callers."""
        found = (_Copy(_bytes(origin), step) for origin, step in self.origins(value, ()) if step)
        return max(found, default=_Copy())

    def copy_before(self, result: Any, problem: Problem | None) -> _Copy:
        """That of the matrix of XLA's own dot, which reads any transpose in place."""
        while (op := _producer(result)) is not None and len(op.operands) == 1:
            result = op.operands[0]
        if op is None or op.name != "stablehlo.dot_general":
            return _Copy()
        matrix = max(op.operands, key=_size)
        if problem is not None:  # The vectors may be the larger side.
            matrix = min(op.operands, key=lambda operand: abs(_size(operand) - problem.weights))
            if problem.format.quantized:
                return _Copy(problem.weights * _bytes(matrix) // _size(matrix), "dequantize")
        while (op := _producer(matrix)) is not None and (
            op.name == "stablehlo.transpose" or (_moves_nothing(op) and len(op.operands) == 1)
        ):
            matrix = op.operands[0]
        return self.copy_of(matrix)


def with_copies(plans: Sequence[Plan], lowered: Any) -> list[Plan]:
    """The plans of a module that was lowered under `watching`, with their copies filled in."""
    module = _Module(lowered)
    leaves, dots = collections.defaultdict(list), {}
    for number, kind, value in module.marks:
        if kind == _MATRIX:
            leaves[number].append(module.copy_of(value))
        else:
            decision = plans[number]._decision
            dots[number] = module.copy_before(value, decision.problem if decision else None)

    def filled(number: int, plan: Plan) -> Plan:
        own = _Copy(
            sum(copy.bytes for copy in leaves[number]), max(leaves[number], default=_Copy()).step
        )
        copy = max(own, dots.get(number, _Copy()))
        return dataclasses.replace(plan, copied_bytes=copy.bytes, _copied_by=copy.step)

    return [filled(number, plan) for number, plan in enumerate(plans)]
