"""Estimates a launch's time from its bytes, occupancy, waves and instructions.

No number here was measured by this project. `autotune` replaces the estimates with timings.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

from jax_gemv._planning.problem import Problem
from jax_gemv._runtime.devices import Gpu
from jax_gemv._util.integers import ceil_div

WARP = 32
CHUNK_BYTES = 16

# Published: a good kernel takes about 3 µs beyond its bytes' time. Derived: that is this, and one
# trip to memory.
LAUNCH_SECONDS = 2.3e-6
# Published: microbenchmarks put a trip to memory at 0.3 to 0.5 µs when idle. Derived: about twice
# that under load.
MEMORY_SECONDS = 0.7e-6
# Published: a copy reaches 3.0 of an H100's 3.35 TB/s.
COPY_SHARE = 0.9
# Derived: one SM alone can take three quarters of its 64-byte port.
PORT_BYTES_PER_CYCLE = 48
# Published: an SM has four schedulers, each issuing for one warp a cycle.
SCHEDULERS = 4
# Derived: a result takes 4 cycles or more, and a lone warp has a little else to do meanwhile.
LONE_WARP_CYCLES = 3
# Published: the driver keeps this much shared memory for each block.
RESERVED_SHARED = 1024
# Derived: the second launch of a split contraction loads this many parts of an output at once.
PARTS_PER_ROUND = 256
# Derived: bounds overlap, but not perfectly. Added in this norm, they give 64 KiB in flight on an
# H100's SM the full bandwidth, 32 KiB 96% of it, and 16 KiB 80%.
OVERLAP_NORM = 3


@dataclass(frozen=True)
class Rates:
    """What an SM of one compute capability does."""

    tensor_cycles: float
    """Derived from the datasheets' dense bf16 rates: the cycles for 2048 multiplications. TF32 does
    half as many in that time."""
    mma_share: float = 1
    """How much of that rate `mma` reaches. Published: 62% on an H100. Derived: a B200's is as fast,
    since the rest of its rate takes newer instructions."""
    fmas: int = 128
    """Published: f32 multiplications in a cycle, without the tensor cores."""
    l2_bytes: int = 21
    """In a cycle. Derived: an H100's L2 gives about 5.5 TB/s, and a B200's is as far ahead of its
    memory."""


RATES = {
    80: Rates(2, fmas=64),
    86: Rates(4),
    87: Rates(2),
    89: Rates(4),
    90: Rates(1, mma_share=0.62),
    100: Rates(0.5, mma_share=0.31, l2_bytes=43),
    120: Rates(8),
}


@functools.cache
def rates(capability: int) -> Rates:
    """A capability that isn't listed is taken for the one before it."""
    return RATES[max((each for each in RATES if each <= capability), default=min(RATES))]


@dataclass(frozen=True)
class Work:
    """What one launch asks of the device. A round is one batch of loads and their arithmetic."""

    blocks: int
    threads: int
    registers: int
    shared_bytes: int
    rounds: int
    instructions: float
    """All that one thread executes."""
    block_bytes: float
    """What one block reads through L2, the vectors included."""
    mmas: int = 0
    """Tensor core instructions of one warp."""
    stalls: float = 0
    """Trips to memory that a block waits for besides its rounds."""


def resident_threads(registers: int, gpu: Gpu) -> int:
    """How many threads an SM has registers for. Each scheduler has its own, for whole warps."""
    together = SCHEDULERS * WARP
    return gpu.registers_per_sm // (together * registers) * together


def resident_blocks(work: Work, gpu: Gpu) -> int:
    """How many blocks an SM holds at once, which is 0 if one doesn't fit."""
    if work.shared_bytes > gpu.shared_per_block:
        return 0
    return min(
        gpu.blocks_per_sm,
        gpu.threads_per_sm // work.threads,
        resident_threads(work.registers, gpu) // work.threads,
        gpu.shared_per_sm // (work.shared_bytes + RESERVED_SHARED),
    )


def memory_seconds(size: float, gpu: Gpu) -> float:
    return size / (COPY_SHARE * gpu.bandwidth)


def l2_seconds(size: float, gpu: Gpu) -> float:
    return size / (rates(gpu.capability).l2_bytes * gpu.sms * gpu.clock)


def overlap(bounds: Mapping[str, float]) -> tuple[float, str]:
    """The time under all these bounds at once, and the name of the tightest."""
    seconds = sum(bound**OVERLAP_NORM for bound in bounds.values()) ** (1 / OVERLAP_NORM)
    return seconds, max(bounds, key=lambda name: bounds[name])


def estimate(work: Work, problem: Problem, gpu: Gpu) -> tuple[float, str]:
    """The launch's seconds, and what bounds them."""
    busiest = ceil_div(work.blocks, gpu.sms)
    warps = busiest * work.threads // WARP
    waves = ceil_div(busiest, resident_blocks(work, gpu))
    mma_cycles = rates(gpu.capability).tensor_cycles / rates(gpu.capability).mma_share
    one_block = (work.rounds + work.stalls) * MEMORY_SECONDS
    one_block += work.instructions * LONE_WARP_CYCLES / gpu.clock
    seconds, bound = overlap(
        {
            "memory": memory_seconds(problem.matrix_bytes + problem.vector_bytes, gpu),
            "L2": max(
                l2_seconds(work.blocks * work.block_bytes, gpu),
                busiest * work.block_bytes / PORT_BYTES_PER_CYCLE / gpu.clock,
            ),
            "latency": waves * one_block,
            "instructions": warps * work.instructions / SCHEDULERS / gpu.clock,
            "tensor cores": warps * work.mmas * mma_cycles / gpu.clock,
        }
    )
    return LAUNCH_SECONDS + seconds, bound


def combine_seconds(parts: int, scratch_bytes: int, gpu: Gpu) -> float:
    """The second launch, which adds up partial sums. They are written and read once each."""
    traffic = l2_seconds if scratch_bytes < gpu.l2_bytes / 2 else memory_seconds
    waiting = MEMORY_SECONDS * parts / PARTS_PER_ROUND
    return LAUNCH_SECONDS + waiting + traffic(2 * scratch_bytes, gpu)
