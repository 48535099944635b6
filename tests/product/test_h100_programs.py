"""Whole programs, compiled by XLA for an H100, hold our calls and no copy of a matrix."""

import importlib.util
import json
import os
from pathlib import Path

import in_place_programs
import jax
import jax.numpy as jnp
import pytest
import sharded_programs
from processes import ROOT, python
from programs import PROGRAMS, SIZE

import jax_gemv

pytestmark = pytest.mark.thorough

# `make test-all` keeps JAX's CUDA plugin here, where it doesn't disturb a machine with no GPU.
PLUGIN = Path(os.environ.get("CUDA_PLUGIN_DIR", "missing"))
FUSES_SLICES = jax.__version_info__ >= (0, 11)


@pytest.fixture(scope="module")
def compiled():
    has_plugin = PLUGIN.is_dir() or importlib.util.find_spec("jax_cuda13_plugin")
    if not (has_plugin and importlib.util.find_spec("jax_gemv._cuda")) and not os.environ.get("CI"):
        pytest.skip("needs the CUDA module and JAX's CUDA plugin: run `make test-all`")
    path = [PLUGIN.resolve(), ROOT / "examples", os.environ.get("PYTHONPATH", "")]
    script = ROOT / "tests/support/compile_for_h100.py"
    return json.loads(python(script, PYTHONPATH=os.pathsep.join(map(str, path))).stdout)


@pytest.mark.parametrize("format", ["bfloat16", "int4"])
@pytest.mark.parametrize("program", PROGRAMS)
def test_each_product_is_one_call_with_no_copy(compiled, program, format):
    found = compiled[f"{program}, {format}"]
    assert len(found["calls"]) == (2 if program in ("gradient", "gradient of a transpose") else 1)
    assert found["copies"] == []


def test_the_calls_are_the_expected_kernels(compiled):
    expected = {
        "matvec": ["vectorized"],
        "vecmat": ["column"],
        "matvec of a transpose": ["column"],
        "gradient": ["vectorized", "column"],
    }
    assert {name: compiled[f"{name}, bfloat16"]["calls"] for name in expected} == expected
    assert compiled["matvec, int4"]["calls"] == ["mma"]


@pytest.mark.parametrize("format", ["bfloat16", "int4"])
def test_the_decoders_step(compiled, format):
    found = compiled[f"decoder, {format}"]
    assert len(found["calls"]) == 3 * (4 + 2) + 1, "three layers with attention, and the head"
    assert set(found["copies"]) <= {"dynamic-update-slice", "fusion"}, "which update the cache"
    assert found["temporaries"] < 576 * 576 * 2


def test_a_decoded_layer_has_few_kernels_beside_ours(compiled):
    three, four = (compiled[f"decoder, {n}"]["small kernels"] for n in ("int4", "one more layer"))
    assert 0 < four - three <= 11


def test_many_vectors_go_through_a_quantized_matrix_in_pieces(compiled):
    assert compiled["many vectors"]["temporaries"] < 65536 * SIZE * 4 / 8


@pytest.mark.parametrize("format", ["bfloat16", "int4"])
@pytest.mark.parametrize("split", sharded_programs.SPLITS)
@pytest.mark.parametrize("program", sharded_programs.PROGRAMS)
def test_each_split_over_four_gpus_has_our_calls(compiled, program, split, format):
    found = compiled["mesh"][f"{program}, {split}, {format}"]
    sharded_programs.assert_in_place(found, program, split)


@pytest.mark.parametrize("program", in_place_programs.programs())
def test_no_call_reads_a_buffer_that_it_writes(compiled, program):
    found = compiled["in place"][program]
    assert found["calls"] > 0 and found["overlaps"] == []


def test_the_check_finds_a_planted_overlap(compiled):
    assert len(compiled["planted overlap"]["overlaps"]) == 1


def test_the_check_fails_without_the_barriers(compiled):
    failing = set(compiled["uncured"])
    assert failing >= {"row of the matrix", "row of the stack"}
    if FUSES_SLICES:
        assert "rows in place" in failing and any(name.startswith("random") for name in failing)


@pytest.mark.skipif(not FUSES_SLICES, reason="this XLA doesn't fuse slices into our calls")
def test_the_barriers_leave_a_sliced_matrix_in_place(compiled):
    assert compiled["residual layers"]["calls"] == ["vectorized"]
    assert compiled["residual layers"]["temporaries"] < SIZE**2 / 10


def test_planted_faults_are_found(compiled):
    for fault in ("transpose", "conversion", "slice"):
        assert compiled[f"planted {fault}"]["copies"], fault
    assert compiled["planted plain dot"]["calls"] == []


def test_a_prompt_that_allows_rounding_has_only_16_bit_dots(compiled):
    assert compiled["prompt"]["dots"] == ["f16"]


def test_a_gpu_without_kernels_gets_303_mb_of_q4_k_in_pieces(compiled):
    assert compiled["T4"]["dots"] == ["f32"] and compiled["T4"]["temporaries"] < 100e6


def test_a_program_is_planned_for_the_gpu_that_it_is_compiled_for(compiled):
    q = jax.eval_shape(lambda: jax_gemv.quantize(jnp.zeros((SIZE, 14336)), "q4_k"))
    plans = (
        jax_gemv.explain(jax_gemv.matvec, q, jnp.zeros((4, 14336)), device=g)
        for g in ("l4", "h100")
    )
    l4, h100 = (plan._decision.candidate.launch.params for (plan,) in plans)
    assert compiled["L4"]["launch"] == l4 != h100


def test_an_index_costs_no_kernel(compiled):
    assert set(compiled["indices"].values()) == {0}, compiled["indices"]
