"""Which GPU a program is planned for, and what happens when the kernels can't serve it."""

import dataclasses
import types
import warnings

import jax
import numpy as np
import pytest

import jax_gemv
from jax_gemv._planning.heuristic import candidates, restore
from jax_gemv._runtime import gpus, native, settings
from jax_gemv._runtime.devices import ANY_GPU, GPUS, Other


@dataclasses.dataclass(frozen=True)
class Card:
    device_kind: str
    compute_capability: str
    core_count: int = 50
    local_hardware_id: int = 0


L4, H200, T4 = Card("NVIDIA L4", "8.9"), Card("NVIDIA H200", "9.0"), Card("Tesla T4", "7.5")
DRIVERS = dataclasses.replace(GPUS["l4"], name="NVIDIA L4", clock=1e9)


@pytest.fixture
def attach(monkeypatch):
    """Makes these cards the machine's, with a CUDA module whose driver does as it is told."""

    def attach(*cards, error=None, processes=1):
        def properties(ordinal):
            if error is not None:
                raise error
            return dataclasses.asdict(DRIVERS)

        client = types.SimpleNamespace(devices=lambda: cards)
        monkeypatch.setattr(Card, "client", client, raising=False)
        monkeypatch.setattr(gpus, "attached", lambda: list(cards))
        module = types.SimpleNamespace(device_properties=properties)
        monkeypatch.setattr(native, "load", lambda name: module)
        monkeypatch.setattr(jax, "process_count", lambda: processes)

    yield attach
    gpus._among.cache_clear()
    gpus._left_to_xla.cache_clear()


def not_built():
    error = ImportError("is not built")
    error.__cause__ = ModuleNotFoundError()
    return error


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("card", "error", "processes", "cause"),
    [
        (L4, not_built(), 2, "is not built"),
        (L4, RuntimeError("the driver is old"), 1, "the driver is old"),
        (T4, None, 2, "it is sm_75"),
    ],
    ids=["not built", "old driver", "old card"],
)
def test_a_gpu_that_cannot_be_served_warns_once_and_uses_xla(attach, card, error, processes, cause):
    attach(card, error=error, processes=processes)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for size in (2048, 4096):
            args = jax.ShapeDtypeStruct((size, size), np.float32), np.ones(size, np.float32)
            traced = jax.jit(lambda a, x: jax_gemv.matvec(a, x)).trace(*args)
            assert "dot_general" in traced.lower(lowering_platforms=("cuda",)).as_text()
    (warning,) = caught
    assert card.device_kind in str(warning.message) and cause in str(warning.message)


@pytest.mark.parametrize("error", [RuntimeError("the driver is old"), ImportError("failed")])
def test_one_of_several_processes_does_not_fall_back_alone(attach, error):
    attach(L4, error=error, processes=2)
    with pytest.raises(RuntimeError, match=f"{error}.*JAX_GEMV_GPU_KERNELS=0"):
        gpus.device_of("cuda")
    with settings.gpu_kernels(False):
        assert isinstance(gpus.device_of("cuda"), Other)


def test_an_attached_gpu_is_described_by_its_driver_and_checks_its_launches(attach):
    attach(L4)
    with settings.verifies(True):
        assert gpus.device_of("cuda", [L4]) == dataclasses.replace(DRIVERS, verifies=True)


def test_processes_plan_from_what_they_all_know(attach):
    attach(L4, processes=2)
    assert gpus.device_of("cuda") == dataclasses.replace(GPUS["l4"], name="NVIDIA L4", sms=50)


def test_a_described_gpu_gets_the_plans_and_not_the_attached_one(attach):
    attach(L4)
    with settings.verifies(True):
        found = gpus.device_of("cuda", [H200])
    assert found == dataclasses.replace(GPUS["h200"], name="NVIDIA H200", sms=50)


def test_gpus_of_several_kinds_get_plans_that_fit_any(attach):
    attach(H200, L4)
    assert gpus.device_of("cuda") == ANY_GPU


@pytest.mark.parametrize("format", ["q4_k", "int4", "bfloat16", "float32"])
def test_a_plan_for_an_unknown_gpu_fits_every_known_one(monkeypatch, format):
    monkeypatch.setattr(gpus, "attached", list)
    assert gpus.device_of("cuda") == ANY_GPU
    a = jax.ShapeDtypeStruct((4096, 14336), format if "float" in format else "float32")
    a = a if "float" in format else jax.eval_shape(lambda a: jax_gemv.quantize(a, format), a)
    for vectors in (1, 4, 16, 64):
        x = jax.ShapeDtypeStruct((vectors, 14336), np.float32)
        problem = jax_gemv.explain(jax_gemv.matvec, a, x, device="h100")[0]._decision.problem
        for each in candidates(problem, ANY_GPU):
            assert all(restore(each.kernel, each.launch.params, problem, g) for g in GPUS.values())
