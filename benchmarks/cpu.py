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
from parts import generation, sharded, solvers, structured, vectors
from peers import lead_over, limit

import jax_gemv
from jax_gemv._measure import autotuning
from jax_gemv._measure.cases import LIMIT, OURS, Case
from jax_gemv._measure.timing import (
    WARM_COPIES,
    Contender,
    Timing,
    cold_copies,
    compiled,
    race,
)
from jax_gemv._product.explaining.plan import decisions
from jax_gemv._runtime import native
from jax_gemv._util.progress import progress
from jax_gemv._weights.formats import FORMATS, QUANTIZED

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
GOAL_FORMATS = ("q4_k", "q5_k", "q6_k", "q5_0", "iq4_xs", "mxfp4")
# The other IQ and TQ types are widened to the packing of one of these.
FORMAT_CASES = [
    Case(format) for format in QUANTIZED if not format.startswith(("iq1", "iq2", "iq3", "tq1"))
]
AVX2_CASES = [Case(format) for format in ("int8", "int4", *GOAL_FORMATS)]
MORE_VECTORS = [
    Case(format, vectors=4, transposed=transposed)
    for transposed in LAYOUTS
    for format in ("float32", "bfloat16")
]
ODD_SHAPES = [(4096, 4095), (64, 262144), (262144, 64)]
ODD_CASES = [
    Case(format, *shape, transposed=transposed)
    for format in ("float32", "bfloat16")
    for transposed in LAYOUTS
    for shape in ODD_SHAPES
]
PROFILE_CASES = [
    *(case for case in PEER_CASES if case not in FORMAT_CASES),
    *(case for case in MORE_VECTORS if case not in PEER_CASES),
    *(case for case in ODD_CASES if case.columns == 64),
]
SWEEP_CASES = [
    Case(format, *shape, vectors, transposed)
    for format in ("float32", "bfloat16")
    for transposed in LAYOUTS
    for shape in [(3, 3), (16, 16), (64, 64), (256, 256), (1024, 1024), (4096, 8), (8, 4096)]
    for vectors in (1, 4, 32, 1024)
] + [Case("float32", vectors=16, transposed=transposed) for transposed in LAYOUTS]


def _ours(case: Case) -> tuple[Contender, int]:
    """Our product, checked, and its matrix's bytes."""
    a, x = case.operands()
    contender = compiled(case.ours, cold_copies(a), x)
    case.check({OURS: contender}, a, x)
    return contender, a.nbytes


def _peer_goals(case: Case, timings: dict[str, Timing], nbytes: int) -> Iterator[Goal]:
    if FORMATS[case.format].quantized:
        if "ggml" in timings:
            yield Goal("speed against ggml", lead_over(timings, "ggml"), 1)
    elif case.vectors > 1:
        least = 1.2 if case.format == "bfloat16" else 1.5
        yield Goal("speed against jnp.matvec", lead_over(timings, f"{PLAIN} jnp"), least)
    else:
        yield Goal("share of the streaming read", nbytes * lead_over(timings, LIMIT), 0.9)
        others = tuple(name for name in timings if name not in (OURS, LIMIT))
        yield Goal("speed against the fastest peer", lead_over(timings, others), 0.97)
        if FORMATS[case.format].bits == 16:
            yield Goal("speed against plain JAX's best", lead_over(timings, PLAIN), 1.5)


def against_peers(case: Case) -> Result:
    with case.precision():
        a, x = case.operands()
        copies = cold_copies(a)
        contenders = {
            name if name == OURS else f"{PLAIN} {name}": contender
            for name, contender in case.contenders(copies, x).items()
        }
        contenders |= peers.contenders(case, copies, x)
        case.check(contenders, a, x)
        timings = race({LIMIT: limit(), **contenders}, ROUNDS, peers.pause(contenders))
    seconds = {name: timing.seconds for name, timing in timings.items()}
    seconds[LIMIT] *= a.nbytes
    return Result(seconds, list(_peer_goals(case, timings, a.nbytes)))


def against_our_own(case: Case) -> Result:
    """More vectors, fewer bits, an odd shape or a larger one, beside the main case."""
    is_quantized = FORMATS[case.format].quantized
    main = Case("bfloat16" if is_quantized else case.format, transposed=case.transposed)
    (ours, nbytes), (usual, usual_bytes) = _ours(case), _ours(main)
    timings = race({OURS: ours, str(main): usual}, ROUNDS)
    speed = timings[OURS].speedup_over(timings[str(main)])
    if is_quantized:
        goals = [Goal("speed against our bfloat16", speed, {"int8": 1.6, "int4": 2.3}[case.format])]
    elif case.vectors > 1:
        goals = [Goal("time against one vector", 1 / speed, 1.4, at_most=True)]
    elif (case.rows, case.columns) in ODD_SHAPES:
        goals = [Goal("share of the main shape's GB/s", speed * nbytes / usual_bytes, 0.8)]
    else:
        memory: Any = jax.jit(case.ours).lower(*case.operands()).compile().memory_analysis()
        goals = [
            Goal("time against a tenth of the bytes", 1 / speed, 11, at_most=True),
            Goal("XLA's temporaries, in MB", memory.temp_size_in_bytes / 1e6, 0, at_most=True),
        ]
    return Result({name: timing.seconds for name, timing in timings.items()}, goals)


def against_jnp(case: Case) -> Result:
    a, x = case.operands()
    copies = cold_copies(a)[:8]  # Small ones stay in the cache, where fixed costs show most.
    forms = {OURS: case.ours, PLAIN: case.plain_forms()["jnp"]}
    contenders = {name: compiled(form, copies, x) for name, form in forms.items()}
    case.check(contenders, a, x)
    timings = race(contenders)
    kernel = jax_gemv.explain(case.ours, a, x)[0].kernel
    goal = Goal(f"speed of {kernel} against jnp", timings[OURS].speedup_over(timings[PLAIN]), 0.9)
    return Result({name: timing.seconds for name, timing in timings.items()}, [goal])


def against_tuned(case: Case) -> Result:
    with case.precision():
        (decision,) = decisions(jax_gemv.explain(case.ours, *case.operands()))
        measured = autotuning.measure(decision.problem, decision.device)
    chosen = measured[0][1]
    best = min((timing for _, timing in measured), key=lambda timing: timing.seconds)
    goal = Goal("time against the best plan", best.speedup_over(chosen), 1.1, at_most=True)
    return Result({str(candidate): timing.seconds for candidate, timing in measured}, [goal])


def profile(case: Case) -> Result:
    """What bounds a product: its bytes at the limit, or its arithmetic, timed in the cache."""
    is_quantized = FORMATS[case.format].quantized
    with case.precision():
        a, x = case.operands()
        copies = cold_copies(a)
        contenders = {OURS: compiled(case.ours, copies, x)}
        contenders |= peers.contenders(case, copies, x) if is_quantized else {}
        case.check(contenders, a, x)
        part = dataclasses.replace(case, rows=case.rows * CACHED_BYTES // a.nbytes)
        small, x = part.operands()
        cached = compiled(part.ours, [small] * WARM_COPIES, x)
        part.check({OURS: cached}, small, x)
        timings = race(
            {LIMIT: limit(), CACHED: cached, **contenders}, ROUNDS, peers.pause(contenders)
        )
    scales = {LIMIT: a.nbytes, CACHED: case.rows / part.rows}
    seconds = {name: timing.seconds * scales.get(name, 1) for name, timing in timings.items()}
    if not is_quantized:
        return Result(seconds, [])
    has_goal = case.format in GOAL_FORMATS
    share = a.nbytes * timings[OURS].speedup_over(timings[LIMIT])
    goals = [Goal("share of the streaming read", share, 0.75 if has_goal else 0)]
    if "ggml" in timings:
        goals.append(Goal("speed against ggml", lead_over(timings, "ggml"), 1.2 if has_goal else 0))
    return Result(seconds, goals)


def on_avx2(case: Case) -> Result:
    """Our kernels and the streaming read are capped, but ggml is whatever it was built for."""
    best = native.cpu().isa
    native.use_isa("avx2")
    try:
        return profile(case)
    finally:
        native.use_isa(best)


PARTS: dict[str, tuple[Callable[[Any], Result], list[Any]]] = {
    "peers": (against_peers, PEER_CASES),
    "formats": (profile, FORMAT_CASES),
    "avx2": (on_avx2, AVX2_CASES if "avx512" in native.load("_cpu").isas() else []),
    "ratios": (
        against_our_own,
        [
            *MORE_VECTORS,
            Case("int8"),
            Case("int4"),
            *ODD_CASES,
            Case("bfloat16", rows=40960),
        ],
    ),
    "sweep": (against_jnp, SWEEP_CASES),
    "tuning": (against_tuned, PEER_CASES + ODD_CASES),
    "profile": (profile, PROFILE_CASES),
}
for module in (structured, solvers, vectors, generation, sharded):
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
    for part, case in progress(tasks, lambda task: f"{task[0]}: {task[1]}"):
        results[part][str(case)] = PARTS[part][0](case)
        write(arguments.output, part, about, results[part])
    print(tables(results))
    if "peers" in results:
        plot(results, f"{about['processor']}, {about['device']}", arguments.output / "cpu.png")
    print(f"\nThe results are in {arguments.output}.")


if __name__ == "__main__":
    main()
