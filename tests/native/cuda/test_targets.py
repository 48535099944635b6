"""Which machine code the build makes for a list of architectures."""

import subprocess

import direct
import pytest
import sass_audit
import toolchain
from processes import ROOT

from jax_gemv._runtime.devices import GPUS


def select(folder, architectures):
    script = folder / "select.cmake"
    script.write_text(f"""
        cmake_minimum_required(VERSION 3.18)
        include("{ROOT / "cmake/CudaTargets.cmake"}")
        select_cuda_targets(targets "{architectures}")
        message("${{targets}}")
    """)
    done = subprocess.run([toolchain.cmake(), "-P", script], capture_output=True, text=True)
    return done.returncode, done.stderr.strip()


@pytest.mark.parametrize("architectures", ["", "all", "all-major"])
def test_the_default_is_every_audited_target_and_the_ptx(tmp_path, architectures):
    assert select(tmp_path, architectures) == (
        0,
        ";".join(sass_audit.ARCHITECTURES) + ";compute_80",
    )


def test_every_known_device_has_audited_code():
    majors = {f"sm_{gpu.capability // 10}0" for gpu in GPUS.values()}
    assert majors == set(sass_audit.ARCHITECTURES) >= {"sm_100", "sm_120"}


@pytest.mark.parametrize(
    ("architectures", "targets"),
    [
        ("86", "sm_80;compute_80"),
        ("80;89-real;90a", "sm_80;sm_90;compute_80"),
        ("103", "sm_100;compute_80"),
        ("121", "sm_120;compute_80"),
        ("75;110;130", "compute_80"),
        ("90-virtual", "compute_80"),
    ],
)
def test_a_capability_gets_the_code_of_its_major_version_or_the_ptx(
    tmp_path, architectures, targets
):
    assert select(tmp_path, architectures) == (0, targets)


@pytest.mark.parametrize("architecture", ["8.6", "sm_90", "9"])
def test_an_unknown_architecture_is_refused(tmp_path, architecture):
    status, message = select(tmp_path, f"90;{architecture}")
    assert status != 0 and f"'{architecture}' is unknown" in message


@pytest.mark.thorough
def test_the_initialize_stage_knows_every_instance():
    module = pytest.importorskip("jax_gemv._cuda")
    assert set(module.handlers()["mma"]) == {"initialize", "execute"}
    assert module.instance_count() == sum(direct.INSTANCES.values())
