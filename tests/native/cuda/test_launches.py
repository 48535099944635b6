"""Every launch shape that the heuristic can return, against float64, under every order of warps."""

import dataclasses
import itertools
import re

import numpy as np
import pytest
from direct import INSTANCES, ORDERS, TYPES, Product, problem_of

from jax_gemv._planning.kernels.cuda import column, mma, search, tiled_tf32, vectorized, warp
from jax_gemv._planning.kernels.cuda.cost import resident_blocks
from jax_gemv._runtime import gpus, native
from jax_gemv._weights.formats import WHOLE_CODES

MODULES = {module.KERNEL.name: module for module in (warp, vectorized, column, mma, tiled_tf32)}
MOST_WEIGHTS = 40_000


def cuts_nan_codes(problem):
    """A cutoff along a row can cut a chunk of codes. The slow path then leaves out its NaNs."""
    along_rows = problem.cutoff == "depth" and not problem.transposed
    return along_rows and problem.format.name == "float8_e4m3fn"


def verified(cuda, product, kernel, launch, scratch_bytes=0):
    """Checks a launch's result, and returns the emulator's record of it."""
    run = product.compiled(kernel, launch, scratch_bytes)
    gpus.default_device()  # Gives the emulator its limits.
    if not cuda.emulated:
        with cuda.runs(kernel):
            product.check(run())
        return None
    emulator, results = native.load("_emulator"), []
    emulator.take_record()
    try:
        for order in ORDERS:
            emulator.set_warp_order(order, seed=product.problem.depth)
            with cuda.runs(kernel):
                results.append(run())
    finally:
        emulator.set_warp_order(ORDERS[0])
    product.check(results[0])
    assert len({result.tobytes() for result in results}) == 1
    record = emulator.take_record()
    assert record["non_finite_sums"] == 0 or cuts_nan_codes(product.problem), "poison was read"
    return record


def every_family(kernel, gpu):
    """Those of large problems, which leave out none for its size, by the instance that they run."""
    module, found = MODULES[kernel], {}
    for (format, x_dtype), transposed, vectors, accuracy in itertools.product(
        TYPES, (False, True), (1, 2, 5, 8, 11, 24, 64), ("float32", "one_pass")
    ):
        options = {"transposed": transposed, "vectors": vectors, "accuracy": accuracy}
        problem = problem_of(format, 1 << 14, 1 << 14, x_dtype, **options)
        if module.KERNEL.refusal(problem, gpu) or (
            accuracy == "one_pass" and kernel != "tiled_tf32"
        ):
            continue
        for family in module.families(problem, gpu):
            shape = family(1)
            if resident_blocks(shape.work, gpu):
                params = {name: n for name, n in shape.params.items() if name != "steps"}
                count = params.pop("vectors", 1)
                size = mma.width_for(problem, count) if kernel == "mma" else count
                instance = (format, x_dtype, transposed, accuracy, size)
                found.setdefault(instance, {})[tuple(params.values())] = family
    return found


def random_shape(family, rng, cutoff=""):
    """The family's launch on a problem of a few ragged tiles, with a random split."""
    tiling, large = family(1).tiling, family.args[0]

    def up_to(most):
        return int(rng.integers(1, max(most, 1), endpoint=True))

    batch = int(rng.choice([1, 1, 2]))
    outputs = up_to(min(5 * tiling.outputs // 2 + 12, MOST_WEIGHTS // 8))
    round_length = tiling.share // family(1).work.rounds
    depth = up_to(min(3 * round_length + 100, MOST_WEIGHTS // (batch * outputs)))
    if rng.random() < 0.4:  # Aligned rows have a path of their own.
        outputs, depth = -(-outputs // 8) * 8, -(-depth // 8) * 8
    fields = {"transposed": large.transposed, "accuracy": large.accuracy, "batch": batch}
    fields["cutoff"] = cutoff
    fields["vectors"] = max(1, tiling.vectors + int(rng.choice([-1, 0, 0, 1])))
    if large.format.quantized:
        fields["group_size"] = int(rng.choice([32, 64, 96, 128, 256]))
        fields["scale_dtype"] = str(rng.choice(["float32", "bfloat16", "float16"]))
    gap = int(rng.choice([0, 0, 0, 1, 2, 4, 8]))
    problem = problem_of(large.format.name, outputs, depth, large.x_dtype, gap, **fields)
    shape = family.func(problem, *family.args[1:], int(rng.choice([1, 1, *search.SPLITS[:5]])))
    if "steps" in shape.params and rng.random() < 0.5:  # As when the vectors are long.
        return dataclasses.replace(shape, params={**shape.params, "steps": 1}, work=None)
    return shape


def run_all(cuda, kernel, families, rng, cutoff=""):
    instances = set()
    for family in families:
        shape = random_shape(family, rng, cutoff)
        problem, launch = shape.tiling.problem, {**shape.params, "splits": shape.tiling.splits}
        print(kernel, launch, repr(problem))
        product = Product.random(problem, rng)
        if cutoff:
            product.limit(rng.integers(0, getattr(problem, cutoff), problem.batch, endpoint=True))
        if record := verified(cuda, product, kernel, launch, shape.tiling.scratch_bytes):
            instances |= set(record["instances"])
            if work := shape.work:
                blocks, threads, shared_bytes = record["first_grid"]
                assert (threads, shared_bytes) == (work.threads, work.shared_bytes)
                assert blocks == work.blocks or problem.batch > 1
    if cuda.emulated:
        assert sum("Combine" not in name for name in instances) == INSTANCES[kernel]


@pytest.mark.parametrize("kernel", MODULES)
@pytest.mark.thorough
def test_every_instance_and_every_block_shape(cuda, kernel, rng):
    """Each instance takes a few of the block shapes, in turn."""
    found, families, uses = every_family(kernel, gpus.default_device()), [], {}
    for by_block in found.values():
        for block in sorted(by_block, key=lambda block: uses.get(block, 0))[:3]:
            uses[block] = uses.get(block, 0) + 1
            families.append(by_block[block])
    assert set(uses) == {block for by_block in found.values() for block in by_block}
    run_all(cuda, kernel, families, rng)


@pytest.mark.parametrize("cutoff", ["outputs", "depth"])
@pytest.mark.parametrize("kernel", MODULES)
def test_every_instance_leaves_out_what_is_beyond_a_cutoff(cuda, kernel, cutoff, rng):
    found = every_family(kernel, gpus.default_device())
    families = [list(each.values())[rng.integers(len(each))] for each in found.values()]
    run_all(cuda, kernel, families, rng, cutoff)


WITH_CUTOFF = {
    "warp": ("warp", "float32", False, (8,)),
    "warp.T": ("warp", "float32", True, (1,)),
    "vectorized": ("vectorized", "bfloat16", False, (1, 8)),
    "column": ("column", "bfloat16", True, (1, 8, 4)),
    "column int4": ("column", "int4", True, (1, 8, 4)),
    "column q4_k": ("column", "q4_k", True, (1, 8, 4)),
    "mma int8": ("mma", "int8", False, (1, 2, 1, 1)),
    "mma q5_0": ("mma", "q5_0", False, (1, 2, 1, 1)),
    "mma.T": ("mma", "bfloat16", True, (1, 1, 1, 1)),
    "tiled_tf32": ("tiled_tf32", "float32", False, (16, 3)),
    "tiled_tf32.T": ("tiled_tf32", "float32", True, (16, 3)),
}
"""A kernel, its format, whether it runs down the columns, and its launch but for the splits."""


def with_rows(cuda, name, shape, rows, splits, rng, batch=1):
    """The record of a product whose stored rows have a cutoff."""
    kernel, format, transposed, launch = WITH_CUTOFF[name]
    fields = {"transposed": transposed, "cutoff": "depth" if transposed else "outputs"}
    problem = problem_of(format, *shape[:: -1 if transposed else 1], batch=batch, **fields)
    product = Product.random(problem, rng).limit(rows)
    return verified(cuda, product, kernel, (*launch, splits), 4 * splits * batch * problem.outputs)


@pytest.mark.parametrize("name", WITH_CUTOFF)
def test_each_batch_has_its_own_limit_which_is_clamped(cuda, name, rng):
    with_rows(cuda, name, (8, 256), [-(2**31), 0, 1, 7, 8, 2**31 - 1], 1, rng, batch=6)
    with_rows(cuda, name, (8, 256), 3, 2, rng, batch=2)


@pytest.mark.parametrize("name", WITH_CUTOFF)
def test_the_loads_follow_the_limit_and_the_splits_share_them(cuda, name, rng):
    if not cuda.emulated:
        pytest.skip("only the emulator counts loads")
    is_split = WITH_CUTOFF[name][2]
    whole, part = (
        with_rows(cuda, name, (256, 256), rows, 2 if is_split else 1, rng) for rows in (256, 64)
    )
    assert 4 * part["matrix_bytes"] == whole["matrix_bytes"] > 0
    if is_split:
        assert 4 * part["most_block_bytes"] == whole["most_block_bytes"]


@pytest.mark.slow
@pytest.mark.parametrize("cutoff", ["", "outputs", "depth"])
@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize("kernel", MODULES)
def test_every_instance_with_every_block_shape(cuda, kernel, seed, cutoff):
    found = every_family(kernel, gpus.default_device())
    families = [family for by_block in found.values() for family in by_block.values()]
    run_all(cuda, kernel, families, np.random.default_rng(seed), cutoff)


@pytest.mark.parametrize("format", WHOLE_CODES)
def test_same_signed_quantized_sums_stay_in_the_bound(cuda, format, rng):
    """Tensor cores truncate, so here their errors add up."""
    problem = problem_of(format, 16, 16384, scale_dtype="float32")
    product = Product.random(problem, rng, lambda shape: rng.uniform(0.5, 1, shape))
    verified(cuda, product, "mma", (1, 1, 2, 8, 1))


@pytest.mark.parametrize("splits", [1, 7, 300])
def test_the_parts_of_a_split_contraction_add_up(cuda, splits, rng):
    product = Product.random(problem_of("float64", 3, 700), rng)
    verified(cuda, product, "warp", (2, splits), 3 * 8 * splits)


@pytest.mark.parametrize(
    ("kernel", "launch", "problem", "message"),
    [
        ("warp", (32,), {}, "takes 2 launch parameters, not 1"),
        ("warp", (3, 1), {}, "lanes to be a power of two, not 3"),
        ("warp", (64, 1), {}, "lanes from 1 to 32, not 64"),
        ("warp", (4, 0), {}, "splits from 1 to 65536, not 0"),
        ("warp", (4, 2), {}, "need 128 bytes of scratch, not 0"),
        ("warp", (4, 1), {"format": "int8"}, "needs float weights"),
        ("warp", (4, 1), {"x_dtype": "float64"}, "sums only f64 weights in f64"),
        ("vectorized", (2, 32, 1), {"x_dtype": "float64"}, "take 1 vector a pass, or 2 in f32"),
        ("mma", (1, 1, 1, 1, 1), {"x_dtype": "float64"}, "sums in f32 only"),
        ("tiled_tf32", (16, 3, 1), {"format": "float32", "x_dtype": "float64"}, "and sums"),
        ("vectorized", (2, 32, 1), {}, "takes 1 or 4 vectors a pass"),
        ("vectorized", (1, 32, 1), {"transposed": True}, "along the rows only"),
        ("column", (1, 8, 8, 1), {}, "down the columns only"),
        ("column", (1, 2, 2, 1), {"transposed": True}, "needs whole warps, not 2 x 2"),
        ("column", (1, 64, 8, 1), {"transposed": True}, "ways from 1 to 4, not 8"),
        ("mma", (1, 1, 1, 1, 1), {"format": "float32"}, "needs 16-bit or quantized weights"),
        ("mma", (25, 1, 1, 1, 1), {}, "vectors from 1 to 24, not 25"),
        ("mma", (24, 4, 4, 1, 1), {"transposed": True}, "registers for 12 warps here, not 16"),
        ("mma", (1, 1, 1, 1, 1), {"format": "int4", "transposed": True}, "along the rows only"),
        ("mma", (5, 1, 1, 1, 1), {"format": "q5_0"}, "vectors from 1 to 4, not 5"),
        ("mma", (1, 1, 1, 1, 1), {"format": "q4_k", "transposed": True}, "along the rows only"),
        ("column", (4, 8, 8, 1), {"format": "q6_k", "transposed": True}, "takes 1 vector a pass"),
        ("tiled_tf32", (16, 3, 1), {}, "needs f32 weights"),
        ("tiled_tf32", (16, 2, 1), {"format": "float32"}, "makes 1 or 3 passes"),
        ("gemm", (1,), {}, "no CUDA kernel named 'gemm'"),
    ],
)
def test_a_wrong_plan_is_refused(cuda, rng, kernel, launch, problem, message):
    problem = problem_of(**{"format": "bfloat16", "outputs": 16, "depth": 64, **problem})
    with cuda.runs(), pytest.raises(Exception, match=re.escape(message)):
        Product.random(problem, rng).compiled(kernel, launch)()


def test_too_much_shared_memory_is_an_error_that_leaves_the_device_usable(cuda, rng):
    product = Product.random(problem_of("bfloat16", 16, 64), rng)
    with pytest.raises(Exception, match=r"INVALID_ARGUMENT.* \d+ bytes of shared memory"):
        product.compiled("mma", (8, 1, 16, 1024, 1))()
    verified(cuda, product, "mma", (8, 1, 4, 8, 1))  # Over the 48 KiB that need no opt-in.
