"""The GPU benchmark and report work before they first meet a GPU."""

import json
import re
import runpy
import sys
import zipfile

import backends
import gpu
import gpu_summary
import pytest
from gpu_cases import EIGHT_VECTORS, GOAL_CASES, MODEL_CASES, QUANTIZED_GOALS, SOLVER_CASES, GpuCase
from gpu_summary import BASELINE, COPY, OURS, Result
from processes import ROOT, python

from jax_gemv._measure import timing
from jax_gemv._measure.timing import Contender, Timing
from jax_gemv._runtime.devices import GPUS

REPORT = ROOT / "tools/gpu-report"


def result(case, **seconds):
    """Ours takes one second, on one byte."""
    names = {"copy": COPY, "baseline": BASELINE, "dot": "XLA dot", "cublas": "cuBLAS mv"}
    timings = {names.get(name, name): Timing((value,)) for name, value in seconds.items()}
    return Result(case, "chosen", 1, {OURS: Timing((1,)), **timings}, {"other": 1})


def verdicts(results):
    return [(figure, verdict) for _, figure, _, verdict in gpu_summary.goals(results)]


def test_each_goal_is_judged_on_its_own_cases_and_against_the_best_peer():
    found = {case: result(case, copy=0.95, dot=1.5, cublas=1.2) for case in GOAL_CASES}
    found |= {case: result(case, copy=0.1, dot=1, baseline=0.8) for case in EIGHT_VECTORS}
    found |= {case: result(case, copy=0.1, dot=1, baseline=2) for case in QUANTIZED_GOALS}
    found[MODEL_CASES[1]] = result(MODEL_CASES[1], copy=0.2, dot=0.6, cublas=2)
    assert verdicts(list(found.values())) == [
        ("0.950", "met"),
        ("0.950", "met"),
        (f"{1.2 * 0.5 ** (1 / 15):.3f}", "met"),
        ("0.600", "MISSED"),
        ("1.250", "MISSED"),
        ("2.000", "met"),
        ("2.000", "MISSED"),
    ]


def test_a_goal_is_not_met_on_cases_that_did_not_run():
    found = verdicts([result(MODEL_CASES[0], copy=1, dot=2)])
    assert {verdict for _, verdict in found} == {"unmeasured", "met so far"}


def test_a_faster_plan_is_listed():
    results = [
        result(case, dot=2, other=t) for case, t in zip(MODEL_CASES, (0.5, 0.99), strict=False)
    ]
    assert list(gpu_summary.misses(results)) == [[str(MODEL_CASES[0]), "chosen", "other", "2.00x"]]


@pytest.mark.parametrize("transposed", [False, True])
def test_a_wrong_result_is_not_timed(transposed):
    case = GpuCase("int4", 96, 128, 2, transposed)
    a, x = case.operands()
    right = case.plain_forms()["XLA dot"](a, x)
    results = {"right": right, "last": right.at[1, -1].add(9), "nan": right * float("nan")}
    contenders = {name: Contender(print, 1, value) for name, value in results.items()}
    assert case.wrong(contenders, a, x) == ["last", "nan"]


@pytest.mark.thorough
def test_the_report_checks_graphs_programs_in_place_and_several_devices():
    found = {}
    for step, selection in runpy.run_path(REPORT)["programs"]("emulator").items():
        listing = python("-m", "pytest", "--collect-only", "-q", *selection).stdout
        found[step] = set(re.findall(r"::(test_\w+)", listing))
    assert list(found) == ["replayed graphs", "in place", "several GPUs"] and all(found.values())
    defined = re.findall(r"def (test_\w+)", selection[0].read_text())
    assert sorted(name for names in found.values() for name in names) == sorted(defined)


def test_a_step_that_skips_all_its_tests_is_not_called_ok(tmp_path):
    (tmp_path / "test_two.py").write_text(
        "import pytest\ndef test_a(): pytest.skip()\ndef test_b(): 1"
    )
    report = runpy.run_path(REPORT)["Report"](tmp_path, tmp_path, 300, True)
    command = [sys.executable, "-m", "pytest", "-q", "-k"]
    verdicts = [report.run("", [*command, tests], 1).verdict for tests in ("test_a", "test")]
    assert verdicts == ["skipped", "ok"]


@pytest.mark.thorough
def test_the_report_goes_on_after_a_failing_step_and_holds_the_timings(tmp_path):
    with backends.EMULATOR.active():
        zipfile.ZipFile(tmp_path / "empty.whl", "w").close()
    options = ["--wheel", tmp_path / "empty.whl", "--output", tmp_path, "--skip", "tests"]
    options += ["--benchmark", "--match 'bfloat16 matvec 192x576'"]
    done = python(REPORT, "--rehearse", *options, check=False)
    report = (tmp_path / "report.md").read_text()
    assert done.returncode == 1 and "| install | FAILED" in report
    assert "| info | ok" in report and "| benchmark | ok" in report and "A rehearsal" in report
    goal, swept = json.loads((tmp_path / "gpu.json").read_text())["results"]
    assert goal["plan"] in report and swept["plan"] in swept["timings"]
    assert {OURS, COPY, "XLA dot", "XLA sum"} <= set(goal["timings"])


@pytest.mark.parametrize("case", [SOLVER_CASES[i] for i in (1, 8, 11, 12, 13)], ids=str)
def test_the_solvers_products_are_raced_with_right_results(case, monkeypatch):
    monkeypatch.setattr(timing, "SAMPLE_SECONDS", 1e-4)
    failures = []
    with backends.EMULATOR.active(), case.precision():
        found = gpu.measure(case, GPUS["h100"], False, failures)
    assert failures == [] and {OURS, "XLA dot", "XLA sum"} <= set(found.timings)
