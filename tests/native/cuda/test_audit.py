"""The machine code is what the source and the cost model intend, and the audit sees when not."""

import collections
import dataclasses
import importlib.util
from pathlib import Path

import pytest
import sass
import sass_audit
import toolchain
from direct import INSTANCES

pytestmark = pytest.mark.thorough

FAULTS = [
    [],
    ["uses local memory"],
    ["has more registers than the plan's 64"],
    ["has no loop with 4 of the intended loads"],
    ["waits before its 4 loads are issued"],
    ["doesn't use the tensor cores"],
    ["is over the budget of 7 instructions per byte"],
]


@pytest.fixture(autouse=True)
def disassembler():
    for name in ("cuobjdump", "nvdisasm"):
        toolchain.need(sass.find_tool(name), name)


def machine_code(source, folder, architectures):
    includes = [f"-I{toolchain.SOURCES}", f"-I{toolchain.SOURCES / 'cuda/hardware'}"]
    targets = f"--generate-code=arch=compute_80,code=[{','.join(architectures)}]"
    nvcc, output = toolchain.nvidia_tool("nvcc"), folder / "code.fatbin"
    toolchain.run(nvcc, "-std=c++20", "-fatbin", targets, *includes, source, "-o", output)
    return output


@pytest.mark.parametrize("architecture", sass_audit.ARCHITECTURES)
def test_no_instance_has_a_fault(architecture):
    toolchain.need(importlib.util.find_spec("jax_gemv._cuda"), "the CUDA module")
    reports = sass_audit.audit(sass_audit.find_module(), architecture)
    assert [report.row() for report in reports if list(report.faults())] == []
    assert collections.Counter(report.intent.kernel for report in reports) == INSTANCES
    plain = [report for report in reports if "layered" not in report.intent.label]
    quantized = [r for r in plain if "int" in r.intent.label or "float8" in r.intent.label]
    assert len(quantized) == 20 and all(max(report.per_byte) <= 10 for report in quantized)


def test_each_planted_fault_is_found_and_no_other(tmp_path):
    source = Path(__file__).with_name("planted_faults.cu")
    code = machine_code(source, tmp_path, sass_audit.ARCHITECTURES)
    intent = sass_audit.Intent("planted", 64, sass_audit.WIDE_LOAD, 4, 64, 7, tensor_cores=True)
    for architecture in sass_audit.ARCHITECTURES:
        functions = sorted(sass.disassemble(code, architecture), key=lambda f: f.arguments)
        assert [list(sass_audit.Report(intent, each).faults()) for each in functions] == FAULTS

        copying = dataclasses.replace(intent, load=sass_audit.WIDE_COPY)
        assert list(sass_audit.Report(copying, functions[0]).faults()) == FAULTS[3]


def test_the_command_fails_on_a_real_kernel_that_spills(tmp_path, capsys):
    source = (toolchain.SOURCES / "cuda/kernels/combine.cu").read_text()
    cramped = source.replace("__maxnreg__(64)", "__maxnreg__(24)").replace("= 8;", "= 32;")
    (tmp_path / "cramped.cu").write_text(cramped)
    code = machine_code(tmp_path / "cramped.cu", tmp_path, ["sm_90"])
    assert sass_audit.main([str(code), "--arch", "sm_90"]) == 1
    table = capsys.readouterr().out
    assert "instr/byte" in table and "combine float64" in table and "uses local memory" in table

    assert sass_audit.main([str(code), "--arch", "sm_80"]) == 1
    assert "no machine code" in capsys.readouterr().out
