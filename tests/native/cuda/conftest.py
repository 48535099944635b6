import sys

import backends
import pytest


@pytest.fixture(autouse=True, scope="module")
def linux():
    if sys.platform != "linux":
        pytest.skip("the CUDA module and its emulator need Linux")


@pytest.fixture(params=[backends.EMULATOR, *backends.GPU], ids=lambda backend: backend.name)
def cuda(request):
    """The CUDA kernels: in the emulator, and on a GPU if JAX has one."""
    with request.param.active() as active:
        yield active
