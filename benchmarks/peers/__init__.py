"""Other libraries' products, on the same weights and as many threads. Each is optional."""

import importlib.metadata
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from jax_gemv._measure import timing
from jax_gemv._measure.cases import OURS, READ, Case
from jax_gemv._measure.timing import Contender, Timing, eager
from jax_gemv._runtime import native
from jax_gemv._weights.formats import FORMATS

THREADS = native.cpu().threads
PACKAGES = {"PyTorch": "torch", "ggml": "llama-cpp-python"}
INSTALLED = {
    name
    for name, package in PACKAGES.items()
    if any(importlib.metadata.distributions(name=package))
}


def fastest(timings: dict[str, Timing], library: str | tuple[str, ...]) -> Timing:
    """Among the forms whose names start so."""
    forms = (found for name, found in timings.items() if name.startswith(library))
    return min(forms, key=lambda found: found.seconds)


def lead_over(timings: dict[str, Timing], library: str | tuple[str, ...]) -> float:
    return timings[OURS].speedup_over(fastest(timings, library))


def race(contenders: dict[str, Contender], rounds: int, nbytes: float) -> dict[str, Timing]:
    """Beside a read of `nbytes`. Idle threads get time to stop: OpenBLAS's spin 2**28 cycles."""
    pause = 0.15 if any(name.startswith(("NumPy", "SciPy")) for name in contenders) else 0.02
    return timing.race({READ: timing.streaming_read(nbytes), **contenders}, rounds, pause)


def _forms(case: Case, x: Any) -> dict[str, Callable[[Any], Any]]:
    if case.transposed:
        return {"": lambda a: x @ a}
    if case.vectors == 1:
        return {"": lambda a: a @ x}
    return {" x @ a.T": lambda a: x @ a.T, " a @ x.T": lambda a: (a @ x.T).T}


def _numpy(case: Case, copies: list[Any], x: Any) -> dict[str, Contender]:
    if case.format not in ("float32", "float64"):
        return {}  # It has no BLAS for the others.
    matrices = [np.asarray(copy) for copy in copies]
    return {f"NumPy{n}": eager(form, matrices) for n, form in _forms(case, np.asarray(x)).items()}


def _torch(case: Case, copies: list[Any], x: Any) -> dict[str, Contender]:
    if "PyTorch" not in INSTALLED or FORMATS[case.format].quantized:
        return {}
    import torch

    torch.set_num_threads(THREADS)
    matrices = [torch.from_dlpack(copy) for copy in copies]
    found = {
        f"PyTorch{n}": eager(f, matrices) for n, f in _forms(case, torch.from_dlpack(x)).items()
    }
    return {name: replace(c, result=c.result.double().numpy()) for name, c in found.items()}


def _ggml(case: Case, copies: list[Any], x: Any) -> dict[str, Contender]:
    if "ggml" not in INSTALLED or case.transposed:
        return {}
    from peers import ggml

    if ggml.has_avx512() and native.cpu().isa == "avx2":
        return {}
    return ggml.contenders(case.format, copies[0], len(copies), x, THREADS)


def contenders(case: Case, copies: list[Any], x: Any) -> dict[str, Contender]:
    """Every form of every installed peer that serves the case, named by its library first."""
    return _numpy(case, copies, x) | _torch(case, copies, x) | _ggml(case, copies, x)
