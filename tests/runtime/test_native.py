"""Loading the extension modules, and what happens when one can't serve."""

import shutil
import sys
import sysconfig
from pathlib import Path

import jax
import pytest
from processes import python

import jax_gemv
from jax_gemv._runtime import native


def test_importing_starts_no_back_end_and_prints_nothing():
    # JAX refuses this setting once a back end has started.
    done = python("-c", "import jax_gemv, jax; jax.config.update('jax_num_cpu_devices', 3)")
    assert (done.stdout, done.stderr) == ("", "")


def test_an_unbuilt_checkout_says_how_to_build_it(tmp_path):
    source = Path(jax_gemv.__file__).parent
    shutil.copytree(source, tmp_path / "jax_gemv", ignore=shutil.ignore_patterns("*.so"))
    # With the search for installed binaries off, as on a machine that has none.
    code = "import pkgutil; pkgutil.extend_path = lambda path, name: path; import jax_gemv"
    packages = {sysconfig.get_path("purelib"), str(Path(jax.__file__).parents[1])}
    done = python("-S", "-c", code, cwd=tmp_path, check=False, PYTHONPATH=":".join(packages))
    assert "_cpu module is not built. In the checkout, run `pip install .`" in done.stderr


RUN = """
import jax.numpy as jnp, jax_gemv
args = jnp.ones((512, 1024), jnp.bfloat16), jnp.ones(1024)
(plan,) = jax_gemv.explain(jax_gemv.matvec, *args)
print(plan.kernel, jax_gemv.matvec(*args)[0], jax_gemv._cpu.isa())
"""


@pytest.mark.thorough
def test_the_environment_picks_the_emulator_and_the_instruction_set():
    pytest.importorskip("jax_gemv._emulator")
    done = python("-c", RUN, JAX_GEMV_EMULATE="a100", JAX_GEMV_CPU_ISA="portable")
    assert done.stdout == "vectorized 1024.0 portable\n"


@pytest.mark.parametrize("name", ["JAX_GEMV_EMULATE", "JAX_GEMV_CPU_ISA", "JAX_GEMV_VERIFY"])
def test_a_bad_setting_is_named(name):
    assert (
        f"{name} is 'fast'. Use one of" in python("-c", RUN, check=False, **{name: "fast"}).stderr
    )


# XLA's pool has at least a thread for each device, however few cores there are.
THREADS = """
import os, sys
threads = int(sys.argv[1])
if threads == 1:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
os.sched_getaffinity = lambda pid: range(threads)
import hashlib, jax, numpy as np, jax_gemv
jax_gemv._runtime.cores.quota = lambda: None
from jax_gemv._planning.heuristic import candidates
jax.config.update("jax_num_cpu_devices", threads)
a = np.random.default_rng(0).standard_normal((1500, 3000), np.float32)
def fn(a):
    along = jax_gemv.matvec(a, a[0], kernel="cpu_dot")
    return along, jax_gemv.vecmat(a[:, 0], a, kernel="cpu_axpy")
decisions = [plan._decision for plan in jax_gemv.explain(fn, a)]
found = [candidates(decision.problem, decision.device) for decision in decisions]
print(*(next(c.launch.params["threads"] for c in each if c.kernel != "xla") for each in found))
print(hashlib.sha256(np.concatenate(jax.jit(fn)(a))).hexdigest())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="pins a process to a core")
@pytest.mark.thorough
def test_a_process_pinned_to_one_core_gives_the_bits_of_five_threads():
    one, five = (python("-c", THREADS, threads).stdout.splitlines() for threads in (1, 5))
    assert (one[0], five[0]) == ("1 1", "5 5")
    assert one[1] == five[1]


def test_a_build_that_lacks_the_allowed_instruction_sets_says_so(monkeypatch):
    monkeypatch.setattr(native.load("_cpu"), "isas", lambda: ["avx2"])
    with pytest.raises(ImportError, match="JAX_GEMV_CPU_ISA=portable rules out"):
        native.use_isa("portable")


REPEATED = """
import resource, jax, jax.numpy as jnp, jax_gemv
a = jax_gemv.quantize(jnp.ones((256, 1024)), "int4", group_size=32)
@jax.jit
def fn(a, x):
    return jax_gemv.vecmat(jax_gemv.matvec(a, x, kernel="cpu_dot"), a, kernel="cpu_axpy")
x = jnp.ones(1024)
for calls in (5_000, 50_000):
    for _ in range(calls):
        fn(a, x).block_until_ready()
    launches = sum(jax_gemv._cpu.launch_counts().values())
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, launches)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads ru_maxrss in kB")
@pytest.mark.thorough
def test_100_000_calls_do_not_grow_the_process():
    (before, first), (after, calls) = (
        map(int, row.split()) for row in python("-c", REPEATED).stdout.splitlines()
    )
    assert calls - first == 100_000
    assert (after - before) * 1024 < 16 * 100_000  # Under malloc's smallest block for each call.
