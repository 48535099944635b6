"""The timing code, by what it runs and computes. No test here depends on a clock."""

import json
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toolchain
from processes import ROOT, python

import jax_gemv
from jax_gemv._measure import timing
from jax_gemv._measure.timing import Contender, Timing


def test_a_speedup_compares_round_with_round_so_that_drift_cancels():
    ours, other = Timing((1.0, 10.0, 4.0)), Timing((2.0, 20.0, 100.0))
    assert ours.speedup_over(other) == 2
    assert (ours.seconds, ours.noise) == (4, 0.75)


@pytest.mark.parametrize(
    ("nbytes", "count"), [(100, 8), (1 << 20, 128), (32 << 20, 8), (100 << 20, 3), (5 << 30, 1)]
)
def test_copies_outgrow_the_cache_unless_they_are_too_small_to(monkeypatch, nbytes, count):
    monkeypatch.setattr(timing, "_cache_bytes", lambda: 32 << 20)
    assert timing.copy_count(nbytes) == count


def test_cold_copies_share_no_memory():
    matrix = jax_gemv.quantize(np.ones((8, 32), np.float32), "int8")
    leaves = jax.tree.leaves([matrix, timing.cold_copies(matrix)])
    assert len({leaf.unsafe_buffer_pointer() for leaf in leaves}) == len(leaves) > 4


def test_every_pass_runs_every_product(cpu):
    a, x = np.arange(12.0, dtype=np.float32).reshape(3, 4), np.ones(4, np.float32)
    contender = timing.compiled(
        lambda a, x: jax_gemv.matvec(a, x, kernel="cpu_dot"), timing.cold_copies(a), x
    )
    np.testing.assert_array_equal(contender.result, a @ x)
    before = cpu.launches()["cpu_dot"]
    contender.run(5)
    assert cpu.launches()["cpu_dot"] - before == 5 * contender.products > 0


def test_work_on_the_matrix_stays_inside_the_timed_loop(cpu, monkeypatch):
    programs, compile = [], jax.stages.Lowered.compile

    def note(*args):
        programs.append(compile(*args))
        return programs[-1]

    monkeypatch.setattr(jax.stages.Lowered, "compile", note)
    a = jnp.ones((48, 80), jnp.bfloat16)
    timing.compiled(jnp.matvec, [a], a[0])
    (loop,) = (line for line in programs[-1].as_text().splitlines() if " while(" in line)
    assert "bf16[48,80]" in loop and "f32[48,80]" not in loop


def test_a_sample_on_a_gpu_is_loops_of_known_length_and_one_wait(cpu, monkeypatch):
    programs, compile, waits = [], jax.stages.Lowered.compile, []

    def note(*args):
        programs.append(compile(*args))
        return programs[-1]

    monkeypatch.setattr(jax.stages.Lowered, "compile", note)
    monkeypatch.setattr(timing, "_on_cpu", lambda: False)
    monkeypatch.setattr(timing, "_seconds", lambda run: timing.SAMPLE_SECONDS / 300)
    a, x = np.arange(12.0, dtype=np.float32).reshape(3, 4), np.ones(4, np.float32)
    contender = timing.compiled(lambda a, x: jax_gemv.matvec(a, x, kernel="cpu_dot"), [a] * 8, x)
    assert '"known_trip_count":{"n":"5"}' in programs[-1].as_text()
    assert contender.products == 5 * 64
    np.testing.assert_array_equal(contender.result, a @ x)

    monkeypatch.setattr(jax, "block_until_ready", waits.append)
    contender.run(3)
    assert len(waits) == 1


@pytest.mark.parametrize(("nbytes", "copies", "rounds"), [(100, 8, 8), (1e6, 128, 1), (1e9, 2, 4)])
def test_a_graph_reads_every_copy_in_turn_until_it_is_long_enough(nbytes, copies, rounds):
    matrix = jax.ShapeDtypeStruct((int(nbytes) // 2,), jnp.bfloat16)
    assert timing.graph_order([matrix] * copies) == [*range(copies)] * rounds


@pytest.mark.thorough
def test_on_an_h100_the_timed_loop_replays_one_graph_and_never_asks_the_host(tmp_path):
    path = [toolchain.cuda_plugin(), ROOT / "examples", os.environ.get("PYTHONPATH", "")]
    script = ROOT / "tests/support/timing_for_h100.py"
    found = json.loads(python(script, tmp_path, PYTHONPATH=os.pathsep.join(map(str, path))).stdout)
    for name, loop in found.items():
        (outer, graph), *inside = loop["body"]
        assert loop["trips"] == ["7"] and graph == "kCommandBuffer", name
        # The loop's counter, and three products.
        assert len(inside) == 4 and all(indent > outer for indent, _ in inside), name
    assert [kind for _, kind in found["ours"]["body"]].count("kCustomCall") == 3


def test_a_race_takes_turns_and_gives_the_time_of_one_product(monkeypatch):
    now, turns = [0.0], []
    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])

    def contender(name, seconds_per_pass, products):
        def run(passes):
            now[0] += passes * seconds_per_pass
            turns.append(name)

        return Contender(run, products)

    timings = timing.race({"a": contender("a", 1e-4, 4), "b": contender("b", 0.5, 1)}, rounds=3)
    rounds = {"".join(turns[start:][:4]) for start in (-12, -8, -4)}
    assert rounds == {"aabb", "bbaa"}
    assert timings["a"].samples == pytest.approx([2.5e-5] * 3)
    assert timings["b"].samples == pytest.approx([0.5] * 3)


def test_no_contender_pays_for_the_one_before_it(monkeypatch):
    now, debt = [0.0], [0.0]
    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])

    def tidy(passes):
        now[0] += passes + debt[0]
        debt[0] = 0

    def messy(passes):
        now[0] += passes
        debt[0] = 5

    timings = timing.race({"tidy": Contender(tidy, 1), "messy": Contender(messy, 1)}, rounds=3)
    assert timings["tidy"].samples == (1, 1, 1)
