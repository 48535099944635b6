"""Other libraries' products, on the same weights and as many threads. Each is optional."""

import functools
import importlib.metadata
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from jax_gemv._measure.cases import OURS, Case
from jax_gemv._measure.timing import Contender, Timing, memory_limit
from jax_gemv._runtime import native
from jax_gemv._weights.formats import FORMATS

THREADS = native.cpu().threads
PACKAGES = {"PyTorch": "torch", "ggml": "llama-cpp-python"}
INSTALLED = {
    name
    for name, package in PACKAGES.items()
    if any(importlib.metadata.distributions(name=package))
}


limit = functools.cache(memory_limit)


def fastest(timings: dict[str, Timing], library: str | tuple[str, ...]) -> Timing:
    """Among the forms whose names start so."""
    forms = (timing for name, timing in timings.items() if name.startswith(library))
    return min(forms, key=lambda timing: timing.seconds)


def lead_over(timings: dict[str, Timing], library: str | tuple[str, ...]) -> float:
    return timings[OURS].speedup_over(fastest(timings, library))


def pause(contenders: Iterable[str]) -> float:
    """Seconds for idle threads to stop spinning. OpenBLAS's take 2**28 cycles."""
    return 0.15 if any(name.startswith(("NumPy", "SciPy")) for name in contenders) else 0.02


def eager(product: Callable[[Any], Any], matrices: Sequence[Any], result: Any) -> Contender:
    def run(passes: int) -> None:
        for _ in range(passes):
            for matrix in matrices:
                product(matrix)

    return Contender(run, len(matrices), result)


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
    return {
        f"NumPy{name}": eager(form, matrices, form(matrices[0]))
        for name, form in _forms(case, np.asarray(x)).items()
    }


def _torch(case: Case, copies: list[Any], x: Any) -> dict[str, Contender]:
    if "PyTorch" not in INSTALLED or FORMATS[case.format].quantized:
        return {}
    import torch

    torch.set_num_threads(THREADS)
    matrices = [torch.from_dlpack(copy) for copy in copies]
    return {
        f"PyTorch{name}": eager(form, matrices, form(matrices[0]).double().numpy())
        for name, form in _forms(case, torch.from_dlpack(x)).items()
    }


def _ggml(case: Case, copies: list[Any], x: Any) -> dict[str, Contender]:
    if "ggml" not in INSTALLED:
        return {}
    from peers import ggml

    if case.transposed:
        return {}
    return ggml.contenders(case.format, copies[0], len(copies), x, THREADS)


def contenders(case: Case, copies: list[Any], x: Any) -> dict[str, Contender]:
    """Every form of every installed peer that serves the case, named by its library first."""
    return _numpy(case, copies, x) | _torch(case, copies, x) | _ggml(case, copies, x)
