"""The back ends that the suite runs on, and proof of which kernel ran."""

import contextlib
import dataclasses
import os
import sys

import jax
import numpy as np
import pytest

from jax_gemv._api.explain import decisions
from jax_gemv._planning import heuristic
from jax_gemv._planning.tuning import pinned
from jax_gemv._runtime import gpus, native, settings


@dataclasses.dataclass(frozen=True)
class Backend:
    name: str
    module: str
    isa: str | None = None
    emulated: str | None = None

    @property
    def is_cuda(self):
        return self.module != "_cpu"

    @property
    def row_kernel(self):
        """A kernel that serves every float `matvec`."""
        return "warp" if self.is_cuda else "cpu_dot"

    @property
    def column_kernel(self):
        return "column" if self.is_cuda else "cpu_axpy"

    @contextlib.contextmanager
    def active(self):
        """Products on NumPy arrays run on this back end."""
        if self.is_cuda and sys.platform != "linux":
            pytest.skip("the CUDA module and its emulator need Linux")
        try:
            native.load(self.module)
        except ImportError as error:
            if os.environ.get("CI") or self.module == "_cuda":
                raise
            pytest.skip(str(error))
        device = jax.devices("cuda" if self.module == "_cuda" else "cpu")[0]
        before = native.cpu().isa
        native.use_isa(self.isa or before)
        try:
            with jax.default_device(device), settings.emulated(self.emulated):
                gpus.device_of("cpu")  # Gives the emulator its limits, for tests that don't plan.
                yield self
        finally:
            native.use_isa(before)

    def launches(self):
        return native.load(self.module).launch_counts()

    @contextlib.contextmanager
    def runs(self, *kernels):
        """Asserts that exactly these of our kernels run inside."""
        jax.effects_barrier()
        before = self.launches()
        yield
        ran = {name for name, count in self.launches().items() if count > before.get(name, 0)}
        assert ran == set(kernels) - {"xla"}

    def every_plan(self, fn, *args, xla=False):
        """Yields `fn(*args)`, as NumPy arrays, once for each launch of each kernel that fits.

        With several products in `fn`, each steps through its own launches.
        """
        found = [each for each in decisions(fn, *args) if each.problem.structure != "gram"]
        assert found, "no product here can run on a kernel"
        device, choices = found[0].device, {}
        for problem in (decision.problem for decision in found):
            ranked = heuristic.candidates(problem, device)
            choices[problem] = [c for c in ranked if xla or c.kernel != "xla"]
            assert choices[problem], f"no kernel serves {problem}"
        for step in range(max(map(len, choices.values()))):
            picked = {problem: each[step % len(each)] for problem, each in choices.items()}
            kernels = {candidate.kernel for candidate in picked.values()}
            with pinned(device, picked), self.runs(*kernels):
                print("running", *picked.values())
                result = jax.tree.map(np.asarray, jax.jit(fn)(*args))
            yield result

    def on_kernels(self, fn, *args):
        """`fn(*args)`, each product on the best of our kernels even where XLA would be chosen."""
        return next(self.every_plan(fn, *args))


CPU = Backend("cpu", "_cpu")
EMULATOR = Backend("emulator", "_emulator", emulated="h100")
GPU = [Backend("gpu", "_cuda")] if gpus.attached() else []
ISAS = [Backend(f"cpu-{isa}", "_cpu", isa=isa) for isa in native.load("_cpu").isas()]
