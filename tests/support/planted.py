"""Plants a fault in a CUDA kernel, as the lowering and the check both see it."""

import contextlib
from unittest import mock

import jax

from jax_gemv._product.lowering import ffi
from jax_gemv._product.verifying import proof
from jax_gemv._runtime import settings


@contextlib.contextmanager
def fault(kernel=None, spoil=lambda out, named: out * 1.001):
    """Checks are on meanwhile, and know nothing yet. It yields the launches that they try."""
    launch, attempt, tried = ffi.launch, proof._try, []

    def faulty(named, problem, candidate, *args, **kwargs):
        out = launch(named, problem, candidate, *args, **kwargs)
        return spoil(out, named) if candidate.kernel == kernel else out

    jax.clear_caches()
    with (
        mock.patch.object(ffi, "launch", faulty),
        mock.patch.object(proof, "_try", lambda *args: tried.append(args) or attempt(*args)),
        mock.patch.object(proof, "_faults", {}),
        mock.patch.object(proof, "_reported", set()),
        settings.verifies(True),
    ):
        yield tried
    jax.clear_caches()
