import os
import re

import hypothesis
import jax
import numpy as np
import pytest
import quick

# Before any back end starts: the sharding tests need several devices.
jax.config.update("jax_num_cpu_devices", 4)
# A launch's own check would stand in for the test's, and hide a wrong kernel behind XLA.
os.environ["JAX_GEMV_VERIFY"] = "0"

import backends  # noqa: E402

from jax_gemv._runtime import native  # noqa: E402

OPTIONAL = ("equinox", "flax", "gguf", "lineax", "nbclient", "nbformat", "safetensors", "scipy")
_COMMON = {
    "deadline": None,
    "database": None,
    "suppress_health_check": list(hypothesis.HealthCheck),
}
hypothesis.settings.register_profile("usual", max_examples=20, derandomize=True, **_COMMON)
hypothesis.settings.register_profile(
    "quick", max_examples=quick.EXAMPLES, derandomize=True, **_COMMON
)
hypothesis.settings.register_profile("random", max_examples=50, print_blob=True, **_COMMON)
hypothesis.settings.load_profile("usual")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run only a few cases of each test")
    parser.addoption("--backend", help="run only the cases on this back end, such as gpu")


def pytest_configure(config):
    if config.getoption("quick"):
        hypothesis.settings.load_profile("quick")


@pytest.hookimpl(trylast=True)  # After `-k` has chosen.
def pytest_collection_modifyitems(config, items):
    if name := config.getoption("backend"):
        items[:] = [item for item in items if name in _backends(item)]
    if config.getoption("quick"):
        items[:] = quick.selection(items)


def _backends(item):
    given = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return [each.name for each in given if isinstance(each, backends.Backend)]


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """A machine that is borrowed for its back end may lack a package, and have no network."""
    report = yield
    missing = re.search(r"No module named '(\w+)'", report.longreprtext)
    if collector.config.getoption("backend") and missing and missing[1] in OPTIONAL:
        report.outcome, report.longrepr = "skipped", (str(collector.path), 0, f"needs {missing[1]}")
    return report


@pytest.fixture(autouse=True, scope="session")
def without_amx():
    """With AMX, many bf16 vectors go to XLA, and the kernels would miss their tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(native, "xla_has_amx", lambda: False)
        yield


def _name(backend):
    return backend.name


@pytest.fixture(params=[*backends.ISAS, backends.EMULATOR, *backends.GPU], ids=_name)
def backend(request):
    """Every body of kernel code: each instruction set, the emulator, and a GPU if JAX has one."""
    with request.param.active() as active:
        yield active


@pytest.fixture(params=[backends.CPU, backends.EMULATOR, *backends.GPU], ids=_name)
def platform(request):
    """As `backend`, with one instruction set: for what Python does around the kernels."""
    with request.param.active() as active:
        yield active


@pytest.fixture
def cpu():
    with backends.CPU.active() as active:
        yield active


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield
