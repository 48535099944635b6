"""Estimates the cycles of the compiled NEON loops with llvm-mca, against their goals.

It models a core's pipelines, and not its memory. `make arm-cycles` builds the program to read.
"""

import argparse
import re
import subprocess
from collections.abc import Iterator
from typing import NamedTuple

CORES = ("neoverse-n1", "neoverse-v2")
ROUNDS = 200
F16_OVER_BF16 = 1.2


class Loop(NamedTuple):
    method: str
    """A part of the name of its function. The numbers are those of `Packing` and `Values`."""
    multiply: str
    multiplies: int
    """How many of those instructions 128 weights take."""
    most_cycles: tuple[float, ...] = (float("inf"),) * len(CORES)


LOOPS = {
    "int4, 24 bits": Loop("IntegerMethod<(Packing)6, (Values)1, 24, 1>", "sdot", 24, (30, 15)),
    "int4, 16 bits": Loop("IntegerMethod<(Packing)6, (Values)1, 16, 1>", "sdot", 16, (24, 12)),
    "bfloat16": Loop("FloatMethod<(Packing)2, 1>", "fmla", 32),
    "float16": Loop("FloatMethod<(Packing)3, 1>", "fmla", 32),
}


def run(*command: str, text: str = "") -> str:
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout


def straight_loops(function: str) -> Iterator[list[str]]:
    """The instructions of each loop that has no branch but its last."""
    code = {int(at, 16): text for at, text in re.findall(r"^ +(\w+):\t(.*)", function, re.M)}
    branches = {at: re.match(r"(b|b\.\w+|[ct]bn?z)\t(?:.*, )?(\w+) <", code[at]) for at in code}
    for end, branch in branches.items():
        body = range(int(branch[2], 16), end, 4) if branch else ()
        if body and not any(branches.get(at, True) for at in body):
            yield [code[at].partition("//")[0] for at in body]


def cycles(listing: str, loop: Loop, mca: str) -> list[float]:
    """For 128 weights, on each core."""
    name = re.escape(f"<Segment<{loop.method} >::AddToSums")
    function = re.findall(rf"{name}[^\n+]*:\n(.*?)\n\n", listing, re.S)[0]

    def count(body: list[str]) -> int:
        return sum(line.startswith(loop.multiply) for line in body)

    body = max(straight_loops(function), key=count)
    options = "-mtriple=aarch64", f"-iterations={ROUNDS}"
    reports = (run(mca, *options, f"-mcpu={core}", text="\n".join(body)) for core in CORES)
    totals = (int(re.findall(r"Total Cycles: +(\d+)", report)[0]) for report in reports)
    return [total / ROUNDS * loop.multiplies / count(body) for total in totals]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="an aarch64 binary with the kernels and their symbols")
    parser.add_argument("--mca", default="llvm-mca-19")
    options = parser.parse_args()
    listing = run("aarch64-linux-gnu-objdump", "-dC", "--no-show-raw-insn", options.program)
    listing = listing.replace("jax_gemv::cpu::neon::", "").replace("jax_gemv::", "")
    found = {name: cycles(listing, loop, options.mca) for name, loop in LOOPS.items()}
    limits = {name: loop.most_cycles for name, loop in LOOPS.items()}
    limits["float16"] = tuple(F16_OVER_BF16 * each for each in found["bfloat16"])
    print(f"{'Cycles for 128 weights':24}", *(f"{core:>12}" for core in CORES))
    slow = [name for name in found if any(map(float.__gt__, found[name], map(float, limits[name])))]
    for name, figures in found.items():
        print(f"{name:24}", *(f"{each:12.1f}" for each in figures), "MISSED" * (name in slow))


if __name__ == "__main__":
    main()
