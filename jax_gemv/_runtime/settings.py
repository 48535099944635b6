"""Settings that change how products are lowered.

Each is part of `jit`'s cache key, so functions compiled under another value are compiled anew.
"""

import os

import jax


def _is_on(name: str) -> bool:
    if (value := os.environ.get(name) or "1") not in ("0", "1"):
        raise ValueError(f"{name} is {value!r}. Use one of: 0, 1.")
    return value == "1"


tuning = jax.make_user_context(None)
"""The `Tuning` whose plans are in force."""

emulated = jax.make_user_context(os.environ.get("JAX_GEMV_EMULATE") or None)
"""The name of the GPU that the emulator stands in for, running the CPU's products."""

verifies = jax.make_user_context(_is_on("JAX_GEMV_VERIFY"))
"""Whether a launch proves itself on a GPU before its first use."""

gpu_kernels = jax.make_user_context(_is_on("JAX_GEMV_GPU_KERNELS"))
"""Whether a GPU's products may run on anything but XLA."""

explanation = jax.make_user_context(None)
"""The `Recorder` that `explain` is filling."""
