"""Keeps the processes of one program from planning apart.

While XLA compiles for GPUs, the processes exchange results under the program's fingerprint. One
whose program differs, by a single product, waits for the others for a day.
"""

import hashlib

import jax

from jax_gemv._util import jax_internals

_WAY_OUT = "Set JAX_GEMV_GPU_KERNELS=0 in every process, which sends all products to XLA."
_agreed: list[str] = []


def refuse_if_several(fault: str) -> None:
    """In place of a fallback that this process would take alone."""
    if jax.process_count() > 1:
        raise RuntimeError(
            f"jax_gemv can't use its kernels in process {jax.process_index()}: {fault} If only "
            f"this process fell back to XLA, the others would hang. {_WAY_OUT}"
        )


def agree(device: str, tunings: str) -> None:
    """Raises if another process plans from other facts. It never waits for one.

    The first process to get here posts its facts, and each later one compares. Facts that change,
    as under `with tuning:`, must change in the same order everywhere.
    """
    digest = hashlib.sha256(tunings.encode()).hexdigest()[:12]
    facts = f"{device}, with {f'the tunings {digest}' if tunings else 'no tuning'}"
    if facts in _agreed:
        return
    if (first := jax_internals.first_posted(f"jax_gemv/{len(_agreed)}", facts)) != facts:
        raise RuntimeError(
            f"jax_gemv plans for {facts} in process {jax.process_index()}, but for {first} in "
            "another, and XLA hangs on programs that differ. Give every process the same build "
            f"and the same tuning file. Or else: {_WAY_OUT}"
        )
    _agreed.append(facts)
