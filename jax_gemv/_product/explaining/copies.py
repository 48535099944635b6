"""Reads from a compiled program what is copied to make each product's matrix.

A product's instructions carry its plan's tag. From the one that reads the matrix, the memory is
followed back through calls, loops and updates in place, to an argument or to what writes it.
"""

import collections
import dataclasses
import math
import re
from collections.abc import Iterator

from jax_gemv._product.explaining.plan import Plan

_COMPUTATION = re.compile(r"^(?:ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)^\}", re.M | re.S)
_INSTRUCTION = re.compile(r"^ +(ROOT )?%([\w.-]+) = (.*?) ([\w-]+)\((.*?)\)(.*)", re.M)
_NAME = re.compile(r"%([\w.-]+)")
_SAME_MEMORY = ("bitcast", "opt-barrier", "dynamic-update-slice", "scatter")
"""The result lies where the first operand did. If that is still needed, XLA has added a copy."""
_CALLS = ("call", "fusion", "while", "conditional")
_SUMS = ("dot", "ragged-dot", "convolution", "reduce", "reduce-window", "custom-call")
_LEAST_PIECE = 1 << 20
"""Derived: XLA gets a matrix whole, or in pieces of more weights than this."""


@dataclasses.dataclass(eq=False)
class _Instruction:
    computation: str
    shape: str
    opcode: str
    operands: list["_Instruction"]
    inside: str
    """What stands between its parentheses, such as a parameter's number."""
    attributes: str

    @property
    def size(self) -> int:
        return math.prod(map(int, re.findall(r"\d+", re.split(r"[\[\]]", self.shape + "[")[1])))

    @property
    def bytes(self) -> int:
        """A type is named by its bits, as in `bf16`, `f8e4m3fn` and `c64`, but for `pred`."""
        bits = re.match(r"[a-z]+(\d+)", self.shape)
        return -(-self.size * (int(bits[1]) if bits else 8) // 8)


def _step(value: _Instruction) -> str:
    """JAX's name for it, or XLA's for a step that XLA added. A CPU widens bf16 around each step."""
    if value.opcode == "copy":  # Its name is borrowed, and its shape includes its layout.
        return "copy" if value.shape == value.operands[0].shape else "transpose"
    found = re.search(r'op_name="([^"]*)/(\w+)"', value.attributes)
    if found and "dequantize" in found[1]:
        return "dequantize"
    if found and found[2] != "dot_general":
        return found[2]
    is_narrowing = value.opcode == "convert" and value.bytes < value.operands[0].bytes
    return _step(value.operands[0]) if is_narrowing else value.opcode


class Program:
    def __init__(self, text: str, temporary_bytes: int) -> None:
        self._temporary_bytes = temporary_bytes
        self._roots: dict[str, _Instruction] = {}
        self._callers = collections.defaultdict(list)
        self._tagged = collections.defaultdict(list)
        for computation, body in _COMPUTATION.findall(text):
            known: dict[str, _Instruction] = {}
            for is_root, name, shape, opcode, inside, rest in _INSTRUCTION.findall(body):
                operands = [known[operand] for operand in _NAME.findall(inside)]
                known[name] = new = _Instruction(computation, shape, opcode, operands, inside, rest)
                if is_root:
                    self._roots[computation] = new
                for callee in _NAME.findall(rest) if opcode in _CALLS else ():
                    self._callers[callee].append(new)
                for tag in re.findall(r"jax_gemv_plan_\d+_", rest):
                    self._tagged[tag].append(new)

    def _in_memory(self, value: _Instruction) -> set[_Instruction]:
        """The arrays from which a reader gets `value`. What is fused into it isn't written out."""
        fusions = [each for each in self._callers[value.computation] if each.opcode == "fusion"]
        if not fusions:
            return {value}
        operands = value.operands
        if value.opcode == "parameter":
            operands = [fusion.operands[int(value.inside)] for fusion in fusions]
        return set().union(*map(self._in_memory, set(operands)))

    def _results(self, call: _Instruction) -> list[_Instruction]:
        names = _NAME.findall(call.attributes)
        if call.opcode == "while":
            names = re.findall(r"body=%([\w.-]+)", call.attributes)
        return [self._roots[name] for name in names if name in self._roots]

    def _passed(self, parameter: _Instruction) -> Iterator[_Instruction]:
        for call in self._callers[parameter.computation]:
            if call.opcode == "while":
                yield call
            elif call.opcode == "conditional":
                yield call.operands[1 + _NAME.findall(call.attributes).index(parameter.computation)]
            else:
                yield call.operands[int(parameter.inside)]

    def _writer(self, array: _Instruction) -> str:
        """The step that fills its memory, or "" for an argument or a constant."""
        # Each value goes with the place of the array within it, if it is a tuple.
        waiting: list[tuple[_Instruction, tuple[int, ...]]] = [(array, ())]
        seen = set()
        while waiting:
            value, place = last = waiting.pop()
            if last in seen or value.opcode == "constant":
                continue
            seen.add(last)
            if value.opcode == "get-tuple-element":
                index = int(re.findall(r"index=(\d+)", value.attributes)[0])
                waiting.append((value.operands[0], (index, *place)))
            elif value.opcode == "tuple":
                waiting.append((value.operands[place[0]], place[1:]))
            elif value.opcode in _SAME_MEMORY:
                waiting.append((value.operands[0], place))
            elif value.opcode == "parameter":
                waiting += [(passed, place) for passed in self._passed(value)]
            elif value.opcode in _CALLS:
                start = value.operands if value.opcode == "while" else []
                waiting += [(each, place) for each in (*start, *self._results(value))]
            else:
                return _step(value)
        return ""

    def _matrix(self, reader: _Instruction, plan: Plan) -> list[_Instruction]:
        """The arrays that hold the plan's weights for this instruction."""
        if plan.kernel == "xla":
            arrays = set().union(*map(self._in_memory, reader.operands))
            large = [each for each in arrays if each.size >= min(plan._weights, _LEAST_PIECE)]
            # Where the vectors are as large as the matrix, either may be called the matrix.
            large.sort(key=lambda each: (not self._writer(each), -each.bytes))
            return sorted(large, key=lambda each: abs(each.size - plan._weights))[:1]
        if reader.opcode != "custom-call":
            return []
        leaves = reader.operands[0], *reader.operands[2 : 1 + plan._leaves]
        return [array for leaf in leaves for array in self._in_memory(leaf)]

    def _readers(self, value: _Instruction) -> set[_Instruction]:
        """The sums that a tagged instruction stands for. XLA may move a dot's tag to a bitcast."""
        if value.opcode in _SUMS:
            return {value}
        if value.opcode == "fusion":
            return self._readers(self._results(value)[0])
        if value.opcode == "bitcast":
            return self._readers(value.operands[0])
        outer = self._in_memory(value) - {value} if value.opcode == "parameter" else ()
        return set().union(*map(self._readers, outer))

    def _is_sliced_by_a_loop(self, value: _Instruction) -> bool:
        if value.opcode == "fusion":
            return self._is_sliced_by_a_loop(self._results(value)[0])
        if value.opcode in ("bitcast", "convert", "copy"):
            return self._is_sliced_by_a_loop(value.operands[0])
        return value.opcode == "dynamic-slice" and "while/body" in value.attributes

    def slices_in_a_loop(self, plan: Plan) -> bool:
        """Whether the kernel's matrix is cut from a stack at each step of a loop, as by `scan`."""
        calls = (each for each in self._tagged[plan._tag] if each.opcode == "custom-call")
        return plan.kernel != "xla" and any(self._is_sliced_by_a_loop(c.operands[0]) for c in calls)

    def with_copy(self, plan: Plan) -> Plan:
        """With the largest copy of any of its instructions, or None if those can't be found."""
        tagged = self._tagged[plan._tag] if plan._weights else []
        found = set().union(*map(self._readers, tagged))
        # A sum with another name made the vectors.
        readers = [r for r in found if plan._tag in r.attributes or "op_name" not in r.attributes]
        if not readers and self._temporary_bytes >= plan._weights > 0:
            return plan
        largest = 0, ""
        for reader in readers:
            writers = [(each.bytes, self._writer(each)) for each in self._matrix(reader, plan)]
            if copies := [(size, step) for size, step in writers if step]:
                largest = max(largest, (sum(size for size, _ in copies), max(copies)[1]))
        return dataclasses.replace(plan, copied_bytes=largest[0], _copied_by=largest[1])
