"""Turns a kernel's launch shapes into its entry in the table: drops the impossible, and ranks."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from jax_gemv._planning.kernels.base import Kernel, Launch
from jax_gemv._planning.kernels.cuda.cost import Work, combine_seconds, estimate, resident_blocks
from jax_gemv._planning.kernels.cuda.tiling import Tiling
from jax_gemv._planning.problem import Problem
from jax_gemv._runtime.devices import Gpu
from jax_gemv._weights.formats import BLOCK

# Published: `cp.async` and the `mma` shapes that we use came with sm_80, and the module holds no
# older code.
OLDEST_CAPABILITY = 80
# Derived: kernels count tiles, results in parts, blocks of a quantized row, and places along a
# share in 32 bits. That also keeps a grid within CUDA's limit.
MOST_COUNTED = 2**30
MOST_SPLITS = 2**16
SPLITS = sorted(factor << power for factor in (2, 3) for power in range(10))
# Derived: with n additions in each of c chains, random data of one sign leaves an error of about
# 0.125 · sqrt(n / c) eps. At this ratio that is 1.4, far inside the contract's 16, which holds up
# to this depth.
MOST_ADDITIONS_PER_CHAIN = 128
CONTRACT_DEPTH = 65536
# Published: with many more than 64 vectors a product is a GEMM, and libraries tuned on the hardware
# win. Derived: there our estimate must win by this factor.
GEMM_VECTORS = 128
GEMM_MARGIN = 2
KEPT = 4
"""How many launches of a kernel are worth timing."""


@dataclass(frozen=True)
class Shape:
    """One choice of a kernel's launch parameters."""

    params: dict[str, int]
    tiling: Tiling
    work: Work
    note: str
    chains: int
    """How many running sums of one output a tile keeps."""
    per_addition: int = 1
    """How many products are summed apart before they join a running sum."""
    margin: float = 1
    """The factor by which its estimate must beat the others."""

    @property
    def countable(self) -> bool:
        p, tiling = self.tiling.problem, self.tiling
        results = p.batch * p.vectors * p.outputs * (tiling.parts > 1)
        blocks = p.row_stride // BLOCK * p.format.quantized
        return max(tiling.tiles, tiling.share, results, blocks) <= MOST_COUNTED

    @property
    def accurate(self) -> bool:
        additions = min(self.tiling.problem.depth, CONTRACT_DEPTH) / self.per_addition
        return additions <= MOST_ADDITIONS_PER_CHAIN * (self.chains * self.tiling.parts) ** 2

    def fits(self, gpu: Gpu) -> bool:
        return resident_blocks(self.work, gpu) > 0 and self.accurate and self.countable


Family = Callable[[int], Shape]
"""Shapes that differ only in their number of splits."""


def launch_of(shape: Shape, gpu: Gpu) -> Launch:
    tiling = shape.tiling
    seconds, bound = estimate(shape.work, tiling.problem, gpu)
    if tiling.parts > 1:
        seconds += combine_seconds(tiling.parts, tiling.scratch_bytes, gpu)
    seconds *= GEMM_MARGIN if tiling.problem.vectors > GEMM_VECTORS else shape.margin
    parts = f" in {tiling.parts} parts" if tiling.parts > 1 else ""
    note = f"{shape.note}{parts}, bound by {bound}"
    params, tile = {**shape.params, "splits": tiling.splits}, (tiling.outputs, tiling.vectors)
    return Launch(params, note, seconds, tiling.scratch_bytes, tile)


def fitting(family: Family, gpu: Gpu) -> Iterator[Shape]:
    """The shapes that are possible and accurate, until more splits can't help."""
    for splits in (1, *SPLITS):
        shape = family(splits)
        if shape.fits(gpu):
            yield shape
            resident = resident_blocks(shape.work, gpu)
            if shape.work.rounds <= 1 or shape.work.blocks >= 2 * resident * gpu.sms:
                return


def kernel(
    name: str,
    refusal: Callable[[Problem], str | None],
    families: Callable[[Problem, Gpu], Iterable[Family]],
    family_of: Callable[[Problem, Gpu, Mapping[str, int]], Family | None],
) -> Kernel[Gpu]:
    """`family_of` takes any positive parameters, and gives None for those that C++ would refuse."""

    def seconds(launch: Launch) -> float:
        return launch.seconds

    @functools.lru_cache(maxsize=256)
    def launches(problem: Problem, gpu: Gpu) -> list[Launch]:
        found = (
            [launch_of(shape, gpu) for shape in fitting(family, gpu)]
            for family in families(problem, gpu)
        )
        return sorted((min(each, key=seconds) for each in found if each), key=seconds)[:KEPT]

    def any_refusal(problem: Problem, gpu: Gpu) -> str | None:
        if gpu.capability < OLDEST_CAPABILITY:
            return f"needs sm_{OLDEST_CAPABILITY}, but {gpu.name} is sm_{gpu.capability}"
        if reason := refusal(problem):
            return reason
        return None if launches(problem, gpu) else f"has no launch within the limits of {gpu.name}"

    def restore(problem: Problem, gpu: Gpu, params: Mapping[str, int]) -> Launch | None:
        if not all(type(value) is int and value > 0 for value in params.values()):
            return None
        if any_refusal(problem, gpu) or not 1 <= params.get("splits", 0) <= MOST_SPLITS:
            return None
        family = family_of(problem, gpu, params)
        if family is None or not (shape := family(params["splits"])).fits(gpu):
            return None
        launch = launch_of(shape, gpu)
        return launch if params.keys() <= launch.params.keys() else None

    return Kernel(name, any_refusal, launches, restore)


def needs_floats(problem: Problem) -> str | None:
    format = problem.format
    return f"needs float weights, but a is {format.name}" if format.quantized else None


def widens_nothing(problem: Problem) -> str | None:
    if problem.is_widened:
        return f"doesn't sum {problem.format.name} weights in float64"
    return None


def vectors_per_pass(problem: Problem) -> tuple[int, ...]:
    """Those that `vectorized` and `column` have instances for."""
    format = problem.format
    if problem.is_widened:
        return (1, 2) if format.bits == 32 else (1,)
    return (1,) if format.quantized else (1, 4) if format.bits == 16 else (1, 4, 8)


def vector_tiles(problem: Problem) -> list[int]:
    """The vectors per pass, up to the first that is enough."""
    tiles = vectors_per_pass(problem)
    return [
        tile for before, tile in zip((0, *tiles), tiles, strict=False) if before < problem.vectors
    ]
