"""The CPU back end against its speed goals. It prints tables, and writes a JSON file for each part.

python benchmarks/cpu.py [PART ...]
"""

import argparse
import dataclasses
import importlib.metadata
import platform
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import peers
from cpu_report import CACHED, PLAIN, Goal, Result, plot, read, tables, write
from parts import (
    decoders,
    generation,
    mlps,
    rounding,
    sharded,
    solvers,
    sparse,
    structured,
    vectors,
)
from peers import lead_over
from tqdm import tqdm

import jax_gemv
from jax_gemv._measure.cases import OURS, READ, Case
from jax_gemv._measure.timing import WARM_COPIES, Timing, cold_copies, compiled, race
from jax_gemv._runtime import native
from jax_gemv._weights.formats import QUANTIZED

ROUNDS = 11
CACHED_BYTES = 1 << 20
"""Two cores' second-level caches hold this much."""

FLOATS = ("float64", "float32", "bfloat16", "float16")
LAYOUTS = (False, True)
PEER_CASES = [
    *(Case(format, transposed=transposed) for transposed in LAYOUTS for format in FLOATS),
    *(Case(format, vectors=4) for format in FLOATS[1:]),
    Case("int8"),
    Case("int4"),
]
GOAL_FORMATS = ("int4", "q4_k", "q5_k", "q6_k", "iq4_xs", "mxfp4")
ROUNDED_CASES = [Case(format, rounds=True) for format in ("int8", *GOAL_FORMATS)]
# The other IQ and TQ types are widened to the packing of one of these, and bnb_fp4 has nf4's.
_ALIKE = ("iq1", "iq2", "iq3", "tq1", "bnb")
FORMAT_CASES = [Case(name) for name in ("bfloat16", *QUANTIZED) if not name.startswith(_ALIKE)]
FORMAT_CASES += ROUNDED_CASES
AGAINST_BF16 = ("nf4", "nvfp4")
AVX2_CASES = [*(Case(format) for format in ("int8", *GOAL_FORMATS, *AGAINST_BF16)), *ROUNDED_CASES]
BF16 = "our bf16"
ODD_SHAPES = [(4096, 4095, 1), (64, 262144, 1), (262144, 64, 1)]
PROFILE_CASES = [
    Case(format, *shape, transposed)
    for format in ("float32", "bfloat16")
    for transposed in LAYOUTS
    for shape in [(4096, 4096, 1), (4096, 4096, 4), *ODD_SHAPES]
] + [Case("bfloat16", rows=40960)]
SWEEP_CASES = [
    Case(format, *shape, vectors, transposed)
    for format in ("float32", "bfloat16")
    for transposed in LAYOUTS
    for shape in [(3, 3), (16, 16), (64, 64), (256, 256), (1024, 1024), (4096, 8), (8, 4096)]
    for vectors in (1, 4, 32, 1024)
] + [Case("float32", vectors=16, transposed=transposed) for transposed in LAYOUTS]


def _goals(case: Case, timings: dict[str, Timing]) -> Iterator[Goal]:
    is_quantized, has_goal = case.stored.quantized, case.format in GOAL_FORMATS
    least = 0 if is_quantized or case.vectors > 1 else 0.9
    if case.format == "int4" and case.rounds:
        least = 0.7 if native.cpu().isa == "avx2" else 0.9
    yield Goal("share of the streaming read", lead_over(timings, READ), least)
    if BF16 in timings:
        yield Goal(f"speed against {BF16}", lead_over(timings, BF16), 1.5)
    if "ggml" in timings:
        least = 1.15 if has_goal and case.rounds else 0.95
        yield Goal("speed against ggml", lead_over(timings, "ggml"), least if is_quantized else 0)
    if case.vectors > 1:
        least = 1.2 if case.format == "bfloat16" else 1.5
        yield Goal("speed against jnp.matvec", lead_over(timings, f"{PLAIN} jnp"), least)
    elif not is_quantized:
        others = tuple(name for name in timings if name not in (OURS, READ, CACHED))
        yield Goal("speed against the fastest peer", lead_over(timings, others), 0.97)
        if case.stored.bits == 16:
            yield Goal("speed against plain JAX's best", lead_over(timings, PLAIN), 1.5)


def profile(case: Case) -> Result:
    """A product beside its peers, a read of its bytes, and its own arithmetic in the cache."""
    with case.precision():
        a, x = case.operands()
        copies, forms = cold_copies(a), case.plain_forms()
        contenders = {OURS: compiled(case.ours, copies, x), **peers.contenders(case, copies, x)}
        contenders |= {f"{PLAIN} {name}": compiled(form, copies, x) for name, form in forms.items()}
        case.check(contenders, a, x)
        if case.format in AGAINST_BF16:
            wide = Case("bfloat16", x_dtype="float32")
            contenders[BF16] = compiled(wide.ours, cold_copies(wide.operands()[0]), x)
        part = dataclasses.replace(case, rows=case.rows * CACHED_BYTES // a.nbytes)
        small, x = part.operands()
        cached = compiled(part.ours, [small] * WARM_COPIES, x)
        part.check({OURS: cached}, small, x)
        cached = dataclasses.replace(cached, products=cached.products * part.rows / case.rows)
        timings = peers.race({CACHED: cached, **contenders}, ROUNDS, a.nbytes)
    return Result.of(timings, *_goals(case, timings))


def against_jnp(case: Case) -> Result:
    a, x = case.operands()
    copies = cold_copies(a)[:8]  # Small ones stay in the cache, where fixed costs show most.
    forms = {OURS: case.ours, PLAIN: case.plain_forms()["jnp"]}
    contenders = {name: compiled(form, copies, x) for name, form in forms.items()}
    case.check(contenders, a, x)
    timings = race(contenders)
    kernel = jax_gemv.explain(case.ours, a, x)[0].kernel
    goal = Goal(f"speed of {kernel} against jnp", timings[OURS].speedup_over(timings[PLAIN]), 0.9)
    return Result.of(timings, goal)


def on_avx2(case: Case) -> Result:
    """Our kernels and the streaming read are capped. ggml takes part if it was built for AVX2."""
    best = native.cpu().isa
    native.use_isa("avx2")
    try:
        return profile(case)
    finally:
        native.use_isa(best)


PARTS: dict[str, tuple[Callable[[Any], Result], list[Any]]] = {
    "peers": (profile, PEER_CASES),
    "formats": (profile, FORMAT_CASES),
    "avx2": (on_avx2, AVX2_CASES if "avx512" in native.load("_cpu").isas() else []),
    "sweep": (against_jnp, SWEEP_CASES),
    "profile": (profile, PROFILE_CASES),
}
MODULES = structured, solvers, sparse, vectors, generation, rounding, decoders, mlps, sharded
for module in MODULES:
    PARTS |= module.PARTS


def machine() -> dict[str, str]:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    packages = ["jax", "numpy", *(peers.PACKAGES[peer] for peer in sorted(peers.INSTALLED))]
    return {
        "processor": name[1] if name else platform.machine(),
        "device": native.cpu().name,
        **{package: importlib.metadata.version(package) for package in packages},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument("--match", default="", help="redo only the cases with this in their names")
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks"))
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}; choose from {', '.join(PARTS)}")
    tasks = [
        (part, case)
        for part in arguments.parts or PARTS
        for case in PARTS[part][1]
        if arguments.match in str(case)
    ]
    if not tasks:
        parser.error(f"no case matches {arguments.match!r}; one is named {str(PEER_CASES[0])!r}")
    jax.config.update("jax_platforms", "cpu")
    arguments.output.mkdir(parents=True, exist_ok=True)

    about = machine()
    print(", ".join(f"{key} {value}" for key, value in about.items()))
    if missing := sorted(set(peers.PACKAGES) - peers.INSTALLED):
        print(f"Running without {' and '.join(missing)}, which `make peers` installs.")
    machines, stored = read(arguments.output)
    kept = {part for part in stored if arguments.match and machines[part] == about}
    results = {part: stored[part] if part in kept else {} for part, _ in tasks}
    for part, case in tqdm(tasks, leave=False):
        results[part][str(case)] = PARTS[part][0](case)
        write(arguments.output, part, about, results[part])
    print(tables(results))
    if "peers" in results:
        plot(results, f"{about['processor']}, {about['device']}", arguments.output / "cpu.png")
    print(f"\nThe results are in {arguments.output}.")


if __name__ == "__main__":
    main()
