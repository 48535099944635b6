"""Has each launch prove itself on the GPU at hand, once in a process, while it is lowered.

Nothing is timed here: noise would then choose a result's bits, and processes would plan apart.
"""

import importlib.metadata
import warnings
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor

import jax

from jax_gemv._planning.heuristic import Candidate
from jax_gemv._planning.problem import Problem
from jax_gemv._product.lowering.ffi import Extras
from jax_gemv._product.verifying.sample import Sample, error_shares, shrunk
from jax_gemv._runtime import gpus
from jax_gemv._runtime.devices import Gpu
from jax_gemv._runtime.processes import refuse_if_several
from jax_gemv._util.jax_internals import kept_out_of_the_cache

_faults: dict[Hashable, str | None] = {}
"""What each launch that was tried got wrong, or None."""
_reported: set[tuple[str, str]] = set()


def _try(problem: Problem, extras: Extras, candidate: Candidate, gpu: Gpu) -> str | None:
    """It needs a thread of its own, which is outside of every trace, mesh and `with` block."""
    sample = Sample(problem, extras)
    for home in gpus.homes():
        with (
            jax.set_mesh(None),
            jax.default_device(home),
            jax.disable_jit(False),
            jax.debug_nans(False),
            jax.debug_infs(False),
            jax.enable_x64(problem.sum_dtype == "float64"),
            jax.transfer_guard("allow"),
            kept_out_of_the_cache(),
        ):
            try:
                ((share,),) = error_shares([(sample, [candidate])], gpu)
            except jax.errors.JaxRuntimeError as error:
                return f"fails with {str(error).splitlines()[0]!r}"
        if not share <= 1:
            return f"is off by {share:.3g} times the error bound"
    return None


def _shown(problem: Problem) -> str:
    return repr(problem).replace(repr(problem.format), problem.format.name)


def passes(problem: Problem, extras: Extras, candidate: Candidate, gpu: Gpu, forced: bool) -> bool:
    """Whether the launch may run. If not, this warns; or it raises, where XLA can't step in."""
    small = shrunk(problem, candidate.launch.tile)
    key = gpu.name, small, extras, str(candidate)
    if key not in _faults and gpu.verifies:
        with ThreadPoolExecutor(1) as thread:
            _faults[key] = thread.submit(_try, small, extras, candidate, gpu).result()
    if (fault := _faults.get(key)) is None:
        return True
    versions = (f"{name} {importlib.metadata.version(name)}" for name in ("jax-gemv", "jaxlib"))
    report = (
        f"The launch {candidate} for {problem} {fault} on {gpu.name} (sm_{gpu.capability}; "
        f"{', '.join(versions)}). It was tried on {_shown(small)}, with {extras}. Please "
        "report this, with the output of `python -m jax_gemv info` and of `check`."
    )
    refuse_if_several(report)
    if forced:
        raise RuntimeError(f"Don't force {candidate.kernel} on this GPU. {report}")
    if (gpu.name, candidate.kernel) not in _reported:
        _reported.add((gpu.name, candidate.kernel))
        message = f"jax_gemv uses XLA wherever {candidate.kernel} fails its check."
        warnings.warn(f"{message} {report}", RuntimeWarning, 2)
    return False
