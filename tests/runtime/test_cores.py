"""How many threads a process gets, and which tunings still apply when that changes."""

import numpy as np
import pytest

from jax_gemv import explain, matvec
from jax_gemv._planning.heuristic import candidates
from jax_gemv._planning.selection import select
from jax_gemv._planning.tuning import pinned
from jax_gemv._runtime import cores, native
from jax_gemv._runtime.devices import Cpu


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/a/b", {"a/cpu.max": "50000 100000", "a/b/cpu.max": "400000 100000"}, 1),
        ("3:cpu,cpuacct:/docker/1", {"cpu,cpuacct/cpu.cfs_quota_us": "300000"}, 3),
        ("3:cpu,cpuacct:/\n2:memory:/", {"cpu,cpuacct/cpu.cfs_quota_us": "-1"}, None),
        (None, {}, None),
    ],
)
def test_a_containers_quota(tmp_path, groups, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    files["sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us"] = "100000"
    for name, text in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cores.quota(tmp_path) == expected


def test_the_quota_limits_the_threads(monkeypatch):
    monkeypatch.setattr(cores, "allowed", lambda: 64)
    monkeypatch.setattr(cores, "quota", lambda: 2)
    assert (native.cpu().threads, native.cpu().cores) == (2, 64)


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("stored", "now"),
    [
        (Cpu("avx2", 64), Cpu("avx2", 2, cores=64)),
        (Cpu("avx2", 8), Cpu("avx512bw", 8)),
        (Cpu("portable", 12), Cpu("neon_i8mm", 8, cores=12)),
    ],
)
def test_a_stored_tuning_applies_though_the_machine_has_a_new_name(cpu, stored, now):
    args = np.ones((512, 512), "bfloat16"), np.ones(512, "float32")
    problem = explain(matvec, *args)[0]._decision.problem
    launch = candidates(problem, stored)[1]
    with pinned(stored, {problem: launch}):
        assert str(select(problem, now, None)[0]) == str(launch)
