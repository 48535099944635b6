"""Tunings: measuring, applying, saving and loading."""

import json
import re
import threading
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from oracle import bf16, f32, normal
from processes import ROOT, python

from jax_gemv import Tuning, accelerate, autotune, explain, gemv, gram_matvec, matvec, quantize
from jax_gemv._api.explain import decisions
from jax_gemv._measure import autotuning, timing
from jax_gemv._planning import heuristic
from jax_gemv._planning.tuning import pinned
from jax_gemv._product.lowering import ffi
from jax_gemv._runtime import native

ARGS = np.ones((512, 1024), bf16), np.ones(1024, f32)
SAMPLE = ROOT / "tests/data" / "tuning-v1.json"


@pytest.fixture
def document():
    """The first release's sample, which sends `ARGS` to XLA, moved to this machine's CPU."""
    saved = json.loads(SAMPLE.read_text())
    saved["entries"][0]["device"] = native.cpu().name
    return saved


@pytest.fixture
def path(tmp_path, document):
    (tmp_path / "tuning.json").write_text(json.dumps(document))
    return tmp_path / "tuning.json"


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(timing, "SAMPLE_SECONDS", 1e-4)
    monkeypatch.setattr(timing, "MAX_TOTAL_BYTES", 1 << 20)


def test_a_tuning_applies_to_functions_compiled_before(cpu, path):
    fn = jax.jit(matvec)
    with cpu.runs("cpu_dot"):
        fn(*ARGS).block_until_ready()
    with Tuning.load(path), cpu.runs():
        assert fn(*ARGS)[0] == matvec(*ARGS)[0] == 1024
        (plan,) = explain(fn, *ARGS)
        assert plan.kernel == "xla" and plan.reason.startswith("tuned")
    with cpu.runs("cpu_dot"):
        fn(*ARGS).block_until_ready()


def test_tunings_nest_yield_to_a_forced_kernel_and_stay_in_their_thread(cpu, path):
    kernels = []

    def note(fn=matvec):
        kernels.append(explain(fn, *ARGS, device="cpu")[0].kernel)

    with Tuning.load(path) as tuning, tuning, Tuning():
        note()
        note(lambda a, x: matvec(a, x, kernel="cpu_dot"))
        (thread := threading.Thread(target=note)).start()
        thread.join()
    note()
    assert kernels == ["xla", "cpu_dot", "cpu_dot", "cpu_dot"]


COMPILE = """
import jax, jax.numpy as jnp, jax_gemv
a, x = jnp.ones((512, 1024), jnp.bfloat16), jnp.ones(1024)
compiled = jax.jit(jax_gemv.matvec).lower(a, x).compile()
print("jax_gemv_cpu_dot" in compiled.as_text())
"""


@pytest.mark.thorough
def test_a_saved_tuning_changes_the_compiled_plan_in_a_new_process(path):
    Tuning.load(path).save(copy := path.with_name("copy.json"))
    assert Tuning.load(copy)._entries == Tuning.load(path)._entries
    assert json.loads(copy.read_text())["version"] == 3
    assert python("-c", COMPILE).stdout == "True\n"
    assert python("-c", COMPILE, JAX_GEMV_TUNING=copy).stdout == "False\n"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_by_a_windows_editor_reads_the_same(cpu, path, document, encoding):
    path.write_text(json.dumps(document, indent=2), encoding=encoding, newline="\r\n")
    with Tuning.load(path):
        assert explain(matvec, *ARGS)[0].kernel == "xla"


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        ({"device": "Some GPU"}, "skipping the entries for Some GPU"),
        ({"kernel": "warp"}, "no longer a valid plan"),
        (
            {"kernel": "cpu_dot", "params": {"threads": -1, "depth": 2**40}},
            "no longer a valid plan",
        ),
    ],
)
def test_an_entry_that_does_not_fit_is_skipped_with_a_warning(cpu, path, document, change, warning):
    document["entries"][0] |= change
    path.write_text(json.dumps(document))
    with pytest.warns(UserWarning, match=f"tuning.json: .*{warning}"):
        tuning = Tuning.load(path)
    with tuning, cpu.runs("cpu_dot"):
        assert matvec(*ARGS)[0] == 1024


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 1', '"version": 4', "format version 4, which is newer"),
        ('"version": 1', '"version": "1"', "'version' must be of type int"),
        ("jax-gemv tuning", "other", "its 'kind' is 'other'"),
        ('"entries"', '"items"', "'entries' is missing"),
        ('"depth": 1024', '"depth": 0', "'depth' is out of range: 0"),
        ('"depth": 1024', '"depth": 1e999', "'depth' must be of type int"),
        ('"bfloat16"', '"bfloat15"', "'format' has the unknown value 'bfloat15'"),
        ("}]}", "}", "Expecting"),
    ],
)
def test_a_damaged_file_is_named_with_the_cause(path, old, new, cause):
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(ValueError, match=f"{re.escape(str(path))}.*{re.escape(cause)}"):
        Tuning.load(path)


def test_a_missing_or_binary_file_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"absent\.json: No such file"):
        Tuning.load(tmp_path / "absent.json")
    (tmp_path / "binary").write_bytes(bytes(range(128, 256)))
    with pytest.raises(ValueError, match="binary as a tuning file"):
        Tuning.load(tmp_path / "binary")


def test_a_failed_save_leaves_the_old_file(monkeypatch, path):
    def fail_halfway(self, text, **options):
        self.write_bytes(text[:20].encode())
        raise OSError(28, "No space left on device")

    before, tuning = path.read_text(), Tuning.load(path)
    monkeypatch.setattr(Path, "write_text", fail_halfway)
    with pytest.raises(ValueError, match="No space left"):
        tuning.save(path)
    assert path.read_text() == before and list(path.parent.iterdir()) == [path]


@pytest.mark.thorough
def test_autotune_measures_each_distinct_product(platform, rng, quick, capsys):
    a, x = normal(rng, (3, 64, 64), bf16), normal(rng, 64)
    q = quantize(a[0], "float8_e4m3fn", group_size=32)

    def fn(a, q, x):
        twice = matvec(a, matvec(a, x, index=1), index=2)
        return twice, gemv(2, q, x, 1, x), matvec(a[0, :3], x, kernel="xla")

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        tuning = autotune(fn, a, q, x)
    assert "0/2" in capsys.readouterr().err
    header, *rows = str(tuning).splitlines()
    assert "heuristic" in header and "best" in header and len(rows) == 2
    with tuning:
        reasons = [plan.reason.split()[0] for plan in explain(fn, a, q, x)]
        oracle.assert_matvec(matvec(a, x, index=1), a[1], x)
    assert reasons == ["tuned"] * 3 + ["forced;"]


@pytest.mark.parametrize(
    ("rival", "is_replaced"),
    [((0.5,) * 5, True), ((0.99,) * 5, False), ((0.5, 0.7, 0.9, 1.1, 1.3), False)],
    ids=["clearly faster", "barely faster", "noisy"],
)
def test_a_plan_must_win_by_more_than_the_noise(cpu, quick, monkeypatch, rival, is_replaced):
    def race(contenders):
        return {i: timing.Timing(rival if "xla" in i else (1.0,) * 5) for i in contenders}

    monkeypatch.setattr(timing, "race", race)
    with autotune(matvec, *ARGS):
        assert explain(matvec, *ARGS)[0].kernel == ("xla" if is_replaced else "cpu_dot")


@pytest.mark.thorough
def test_a_plan_with_a_wrong_result_is_dropped_or_raises_if_it_is_the_usual_one(
    cpu, quick, monkeypatch
):
    (decision,) = decisions(matvec, *ARGS)
    call, right = ffi.call, [str(decision.candidate)]

    def spoiled(*args):
        return call(*args).at[7].multiply(1 if str(args[-1]) in right else 1.01)

    monkeypatch.setattr(ffi, "call", spoiled)
    with pytest.warns(RuntimeWarning, match="dropped cpu_dot.*its result is wrong"):
        measured = autotuning.measure(decision.problem, decision.device)
    assert [str(each) for each, _ in measured if each.kernel != "xla"] == right
    right.clear()
    with pytest.warns(RuntimeWarning), pytest.raises(ArithmeticError, match="Pass kernel='xla'"):
        autotuning.measure(decision.problem, decision.device)


def test_autotune_reaches_launches_that_the_heuristic_does_not_list(cpu, quick, monkeypatch):
    def race(contenders):
        depths = {name: re.search(r"depth=(\d+)|$", name)[1] or 9999 for name in contenders}
        return {name: timing.Timing((float(depth),) * 5) for name, depth in depths.items()}

    monkeypatch.setattr(timing, "race", race)
    monkeypatch.setattr(autotuning, "MOST_STEPS", 2)
    with autotune(matvec, *ARGS), cpu.runs("cpu_dot"):
        (decision,) = decisions(matvec, *ARGS)
        assert matvec(*ARGS)[0] == 1024
    assert decision.candidate.launch.params["depth"] == 256
    listed = heuristic.candidates(decision.problem, decision.device)
    assert all(candidate.launch.params.get("depth") != 256 for candidate in listed)


def test_a_saved_launch_applies_whatever_the_heuristic_lists(platform, rng, monkeypatch):
    a, x = normal(rng, (512, 1024), bf16), normal(rng, 1024)
    (usual,) = decisions(matvec, a, x)
    changes = {"lanes": 8} if platform.is_cuda else {"outputs": 7, "depth": 96}
    params = usual.candidate.launch.params | changes
    odd = heuristic.restore(usual.candidate.kernel, params, usual.problem, usual.device)
    assert str(odd) not in map(str, heuristic.candidates(usual.problem, usual.device))
    monkeypatch.setattr(heuristic, "candidates", None)
    with pinned(usual.device, {usual.problem: odd}), platform.runs(odd.kernel):
        assert decisions(matvec, a, x)[0].candidate.launch.params == params
        oracle.assert_matvec(matvec(a, x), a, x)


def test_a_choice_that_does_not_fit_yields_to_the_next(cpu, quick, monkeypatch):
    def race(contenders):
        return {name: timing.Timing((1.0 if "xla" in name else 2.0,) * 5) for name in contenders}

    monkeypatch.setattr(timing, "race", race)
    with autotune(matvec, *ARGS):
        (whole,) = explain(accelerate(jnp.matmul), *ARGS)
        (picked,) = explain(lambda a, x: matvec(a, x, index=0), ARGS[0][None], ARGS[1])
    assert (whole.kernel, picked.kernel) == ("xla", "cpu_dot")
    assert whole.reason.startswith("tuned") and picked.reason.startswith("tuned")


PEAK = """
import resource, jax, jax.numpy as jnp, jax_gemv
def peak(size):
    q = jax.eval_shape(lambda: jax_gemv.quantize(jnp.zeros((size, size)), "int4", group_size=32))
    jax_gemv.autotune(jax_gemv.matvec, q, jnp.ones(size))
    print(1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - q.nbytes)
peak(32), peak(16384)
"""


@pytest.mark.slow
def test_autotune_takes_little_more_memory_than_the_matrix():
    small, large = map(int, python("-c", PEAK).stdout.split())
    assert large - small < 300e6


@pytest.mark.thorough
def test_autotune_tunes_the_shards_of_a_sharded_product(cpu, quick):
    mesh = jax.make_mesh(
        (4,), ("d",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")
    )
    with jax.set_mesh(mesh):
        args = jnp.ones((64, 32), out_sharding=jax.P("d")), jnp.ones(32)
        assert "16x32" in str(autotune(matvec, *args))


@pytest.mark.parametrize(
    ("shape", "dtype", "winner", "kernels"),
    [
        ((1024, 1024), f32, "two_products", ["cpu_dot", "cpu_axpy"]),
        ((256, 256), bf16, "cpu_gram", ["cpu_gram"]),
        ((2, 256, 128), np.complex64, "cpu_gram", ["cpu_gram"]),
    ],
)
@pytest.mark.thorough
def test_a_gram_product_is_tuned_either_way(
    cpu, quick, monkeypatch, rng, tmp_path, shape, dtype, winner, kernels
):
    def race(contenders):
        times = {
            name: 1.0 if winner in name else 3.0 if "xla" in name else 2.0 for name in contenders
        }
        return {name: timing.Timing((seconds,) * 5) for name, seconds in times.items()}

    monkeypatch.setattr(timing, "race", race)
    a, x = normal(rng, shape, dtype), normal(rng, shape[-1], np.result_type(dtype, f32))
    assert [plan.kernel for plan in explain(gram_matvec, a, x)] != kernels
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        autotune(gram_matvec, a, x).save(tmp_path / "tuning.json")
    with Tuning.load(tmp_path / "tuning.json"), cpu.runs(*kernels):
        assert all("tuned" in plan.reason for plan in explain(gram_matvec, a, x))
        got = np.asarray(gram_matvec(a, x))
    wide = oracle.wide(a)
    expected = np.vecmat(np.matvec(wide, oracle.wide(x)), wide).conj()
    bound = 2 * 16 * np.finfo(f32).eps * np.vecmat(np.matvec(abs(wide), abs(x)), abs(wide))
    assert (abs(got - expected) <= bound).all()


def test_a_tuning_of_version_3_applies(cpu, tmp_path):
    """Its made-up times send a large Gram product to two products, and a small one to one."""
    text = (ROOT / "tests/data/tuning-v3.json").read_text()
    (tmp_path / "tuning.json").write_text(text.replace("cpu (avx2, 2 threads)", native.cpu().name))
    with Tuning.load(tmp_path / "tuning.json"):
        for side, kernels in ((1024, ["cpu_dot", "cpu_axpy"]), (256, ["cpu_gram"])):
            with cpu.runs(*kernels):
                assert gram_matvec(np.ones((side, side), f32), np.ones(side, f32))[0] == side**2


def test_autotune_says_when_there_is_nothing_to_tune():
    with pytest.warns(UserWarning, match="accelerate"):
        autotune(jnp.matmul, *ARGS)


def test_autotune_takes_a_picked_matrix_with_64_bit_sums(cpu, quick, x64):
    tuning = autotune(lambda a, x: matvec(a, x, index=1), np.ones((2, 64, 64)), np.ones(64))
    assert "float64[64x64]" in str(tuning)
