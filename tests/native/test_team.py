"""The CPU's threads, as a plain program with a large pool."""

import toolchain
from processes import ROOT


def test_64_threads_share_tasks_as_they_should(tmp_path):
    sources = ROOT / "tests/native/check/team.cc", ROOT / "src/cpu/team.cc"
    toolchain.compile_for_host("-pthread", *sources, "-o", tmp_path / "team")
    assert "as it should" in toolchain.run(tmp_path / "team")
