import hypothesis
import jax
import numpy as np
import pytest

# Before any back end starts: the sharding tests need several devices.
jax.config.update("jax_num_cpu_devices", 4)

import backends  # noqa: E402

_COMMON = {
    "deadline": None,
    "database": None,
    "suppress_health_check": list(hypothesis.HealthCheck),
}
hypothesis.settings.register_profile("quick", max_examples=20, derandomize=True, **_COMMON)
hypothesis.settings.register_profile("random", max_examples=50, print_blob=True, **_COMMON)
hypothesis.settings.load_profile("quick")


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
