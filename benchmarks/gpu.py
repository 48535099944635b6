"""The CUDA kernels beside XLA, cuBLAS and a copy, and against their goals. It writes gpu.json.

    python benchmarks/gpu.py [goals] [sweep]

`goals` times the products that the goals name. `sweep` times all, and every candidate plan of each.
"""

import argparse
import contextlib
import dataclasses
import importlib.util
import json
import math
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
from gpu_cases import EIGHT_VECTORS, GOAL_CASES, QUANTIZED_GOALS, GpuCase, sweep
from gpu_summary import BASELINE, COPY, OURS, PEERS, Result, tables

from jax_gemv._api.explain import decisions
from jax_gemv._measure import timing
from jax_gemv._measure.timing import Contender, cold_copies, compiled, graph_order, race
from jax_gemv._planning.heuristic import candidates
from jax_gemv._planning.tuning import pinned
from jax_gemv._runtime import gpus, settings
from jax_gemv._runtime.devices import Gpu

ROUNDS = 5
HAS_TORCH = importlib.util.find_spec("torch") is not None


def _rehearsing() -> bool:
    return settings.emulated.value is not None


def _matrices(a: Any) -> list[Any]:
    return [a] if _rehearsing() else cold_copies(a)


def _replayed(product: Callable[[Any], Any], matrices: Sequence[Any]) -> Contender:
    """PyTorch's products as one CUDA graph, replayed with no wait in between, as ours are."""
    import torch

    def one_pass() -> None:
        for matrix in matrices:
            product(matrix)

    result = product(matrices[0]).double().cpu().numpy()
    replay = one_pass
    if not _rehearsing():
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # XLA has threads too.
            one_pass()
        replay = graph.replay

    def run(passes: int) -> None:
        for _ in range(passes):
            replay()
        if not _rehearsing():
            torch.cuda.synchronize()

    return Contender(run, len(matrices), result)


def cublas(case: GpuCase, copies: list[Any], x: jax.Array) -> dict[str, Contender]:
    if not HAS_TORCH or case.stored.quantized or case.is_for_solvers:
        return {}
    import torch

    matrices = [torch.from_dlpack(copy) for copy in jax.block_until_ready(copies)]
    matrices = [matrices[i] if case.transposed else matrices[i].T for i in graph_order(copies)]
    vectors = torch.from_dlpack(x)
    forms = {"cuBLAS x @ a": lambda a: vectors @ a}
    if case.vectors == 1:
        forms["cuBLAS mv"] = lambda a: torch.mv(a.T, vectors)
    return {name: _replayed(form, matrices) for name, form in forms.items()}


def _baseline(case: GpuCase) -> Contender:
    plain = dataclasses.replace(case, format="bfloat16", vectors=1)
    a, x = plain.operands()
    return compiled(plain.ours, _matrices(a), x)


def measure(nominal: GpuCase, device: Gpu, every_plan: bool, failures: list[str]) -> Result:
    """One race. A peer or plan that fails, or gives a wrong result, is noted and left out."""
    case = nominal.shrunk() if _rehearsing() else nominal
    a, x = case.operands()
    copies = _matrices(a)
    problem = decisions(case.ours, a, x)[0].problem
    ranked = candidates(problem, device)
    contenders = {OURS: compiled(case.ours, copies, x)}

    @contextlib.contextmanager
    def optional(name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Whatever it raises, the other timings are worth having.
            failures.append(f"{nominal}: {name} failed: {error!r}")

    for name, form in case.plain_forms().items():
        with optional(name):
            contenders[name] = compiled(form, copies, x)
    with optional("cuBLAS"):
        contenders |= cublas(case, copies, x)
    plans = [each for each in ranked if every_plan and each.kernel != "xla"]
    for plan in plans:
        with optional(str(plan)), pinned(device, {problem: plan}):
            contenders[str(plan)] = compiled(case.ours, copies, x)

    for name in case.wrong(contenders, a, x, {OURS, *map(str, plans)}):
        failures.append(f"{nominal}: the result of {name} is wrong")
        del contenders[name]
    if OURS not in contenders or not any(name.startswith(PEERS) for name in contenders):
        raise ArithmeticError("there is nothing right to compare")
    if nominal in (*EIGHT_VECTORS, *QUANTIZED_GOALS):
        contenders[BASELINE] = _baseline(case)
    timings = race({COPY: timing.streaming_read(a.nbytes), **contenders}, ROUNDS)
    estimates = {str(plan): plan.launch.seconds for plan in plans}
    return Result(nominal, str(ranked[0]), a.nbytes, timings, estimates)


def run(tasks: Sequence[tuple[str, GpuCase]], device: Gpu, seconds: float, output: Path) -> int:
    started = time.monotonic()
    results: list[Result] = []
    failures: list[str] = []
    about = {
        "device": dataclasses.asdict(device),
        "jax": jax.__version__,
        "real": not _rehearsing(),
    }
    output.mkdir(parents=True, exist_ok=True)
    for done, (part, case) in enumerate(tasks):
        if done and time.monotonic() - started > seconds:
            break
        print(f"{time.monotonic() - started:4.0f} s  {part}: {case}", file=sys.stderr, flush=True)
        try:
            with case.precision():
                results.append(measure(case, device, part == "sweep", failures))
        except Exception as error:  # One case's failure must not cost the others.
            traceback.print_exc()
            failures.append(f"{case}: {error!r}")
        document = {**about, "results": results, "failures": failures}
        (output / "gpu.json").write_text(json.dumps(document, default=dataclasses.asdict))

        lines = [
            f"{len(results)} of {len(tasks)} products on {device.name}, JAX {jax.__version__}."
        ]
        if not HAS_TORCH:
            lines.append("PyTorch is not installed, so cuBLAS is left out.")
        if _rehearsing():
            lines.append("A rehearsal in the emulator: no figure says anything of a GPU.")
        summary = "\n\n".join([*lines, tables(results), *(f"FAILED {each}" for each in failures)])
        (output / "gpu.txt").write_text(summary + "\n")
    print(summary)
    return int(bool(failures))


def main(arguments: Sequence[str]) -> int:
    parts = {"goals": GOAL_CASES, "sweep": sweep()}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; both by default")
    parser.add_argument("--match", default="", help="only the cases whose names contain this")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no case after this")
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks"))
    parser.add_argument("--rehearse", action="store_true", help="run small cases in the emulator")
    options = parser.parse_args(arguments)
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()!r}; choose from {', '.join(parts)}")
    tasks = [(part, case) for part in options.parts or parts for case in parts[part]]
    tasks = [(part, case) for part, case in tasks if options.match in str(case)]
    if not tasks:
        parser.error(f"no case matches {options.match!r}; one is named {str(GOAL_CASES[0])!r}")

    home = jax.devices("cpu")[0] if options.rehearse else jax.devices()[0]
    with jax.default_device(home), settings.emulated("h100" if options.rehearse else None):
        device = gpus.device_of("cpu") if options.rehearse else gpus.default_device()
        if not isinstance(device, Gpu):
            parser.error(f"no CUDA kernel runs on {device.name}. Without a GPU, pass --rehearse.")
        return run(tasks, device, options.seconds, options.output)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
