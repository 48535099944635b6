"""Reads NVIDIA machine code with `cuobjdump`: its instructions, loops and waits."""

import importlib.util
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

LINE = r"/\*(\w{4,5})\*/\s+(?:@\S+ )?([\w.]+)([^;]*);.*\n\s+/\* (\w+)"
USAGE = r"Function (\w+):\s+REG:(\d+) STACK:(\d+) SHARED:\d+ LOCAL:(\d+)"
MANGLED_KERNEL = r"\d([A-Z][A-Za-z0-9]*Kernel)I(\w+?)Ev"
MANGLED_NUMBER = r"L(?:NS_\d+[A-Za-z]+E|S\w?_|[bi])(\d+)E"


@dataclass(frozen=True)
class Instruction:
    address: int
    opcode: str
    operands: str
    control: int
    """The upper half of its encoding, which says how it is scheduled."""

    @property
    def signals(self) -> int:
        """The scoreboard, of six, that it holds until its result arrives, as a mask."""
        return 1 << (self.control >> 46 & 7) & 0x3F

    @property
    def awaits(self) -> int:
        """The scoreboards that it waits for."""
        return self.control >> 52 & 0x3F


@dataclass(frozen=True)
class Function:
    name: str
    arguments: tuple[int, ...]
    """Its template arguments, with enumerators as numbers."""
    registers: int
    local_bytes: int
    code: list[Instruction]


def find_tool(name: str) -> str | None:
    """One of NVIDIA's programs, from its wheel or on PATH."""
    spec = importlib.util.find_spec("nvidia")
    wheels = (spec and spec.submodule_search_locations) or []
    folders = [*(f"{folder}/cu13/bin" for folder in wheels), *os.get_exec_path()]
    return shutil.which(name, path=os.pathsep.join(folders))


def _tool(name: str) -> Path:
    if found := find_tool(name):
        return Path(found)
    raise FileNotFoundError(f"{name} was not found: pip install nvidia-cuda-{name}")


def disassemble(module: Path, architecture: str) -> list[Function]:
    """Every instance of a function template whose name ends in `Kernel`; there may be no others."""
    command = [_tool("cuobjdump"), "-arch", architecture, "-res-usage", "-sass", module]
    environment = {**os.environ, "NVDISASM_PATH": str(_tool("nvdisasm").parent)}
    done = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True)
    if done.returncode:
        raise ValueError(done.stderr.strip())
    listings = dict(part.split("\n", 1) for part in done.stdout.split("Function : ")[1:])
    functions = []
    for symbol, registers, stack, local in re.findall(USAGE, done.stdout):
        if not (kernel := re.search(MANGLED_KERNEL, symbol)):
            raise ValueError(f"{symbol} must be a template, with a name that ends in Kernel.")
        numbers = tuple(map(int, re.findall(MANGLED_NUMBER, kernel[2])))
        lines = re.findall(LINE, listings[symbol])
        code = [Instruction(int(at, 16), op, rest, int(high, 16)) for at, op, rest, high in lines]
        functions.append(
            Function(kernel[1], numbers, int(registers), int(stack) + int(local), code)
        )
    return functions


def count(code: Sequence[Instruction], opcode: str) -> int:
    return sum(re.match(opcode, each.opcode) is not None for each in code)


def inner_loops(code: list[Instruction], opcode: str, least: int) -> list[list[Instruction]]:
    """The innermost loops with at least so many of these instructions."""
    position = {each.address: i for i, each in enumerate(code)}
    spans = [
        (position[int(branch.operands.split()[-1], 16)], i + 1)
        for i, branch in enumerate(code)
        if branch.opcode.startswith("BRA")
    ]
    spans = [(start, end) for start, end in spans if count(code[start:end], opcode) >= least]
    return [
        code[start:end]
        for start, end in spans
        if not any(start <= s and e <= end and (s, e) != (start, end) for s, e in spans)
    ]


def loads_in_flight(loop: Sequence[Instruction], opcode: str) -> int:
    """The most of these loads that are issued before an instruction waits for any load."""
    pending = issued = most = 0
    for each in (*loop, *loop):  # A round's loads may be the last thing that the round before does.
        if each.awaits & pending or each.opcode.startswith("BAR"):
            pending = issued = 0
        if each.opcode.startswith("LDG"):
            pending |= each.signals
            issued += bool(re.match(opcode, each.opcode))
            most = max(most, issued)
    return most
