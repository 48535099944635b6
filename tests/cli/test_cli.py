"""`python -m jax_gemv`."""

import os
import re

import jax
import numpy as np
import pytest
from processes import python

import jax_gemv
from jax_gemv._cli import main
from jax_gemv._measure import timing
from jax_gemv._product.lowering import ffi
from jax_gemv._runtime import native


def test_info_names_versions_devices_and_modules():
    text = python("-m", "jax_gemv", "info").stdout
    for expected in (jax.__version__, "cpu_dot", "cuda module", native.cpu().name):
        assert expected in text


def test_check_runs_every_kernel_of_the_device(platform, capsys):
    with platform.runs(*native.load(platform.module).handlers()):
        assert main(["check", "--format", "float32", "uint4"]) == 0
    assert " ok, 0 mismatched" in capsys.readouterr().out


@pytest.mark.parametrize("fault", [1 + 1e-3, np.nan])
@pytest.mark.thorough
def test_check_fails_on_a_mismatch(cpu, monkeypatch, capsys, fault):
    launch = ffi.launch
    monkeypatch.setattr(ffi, "launch", lambda *a, **k: launch(*a, **k).at[0, 0, 9].multiply(fault))
    assert main(["check", "--format", "bfloat16"]) == 1
    assert "MISMATCH" in capsys.readouterr().out


@pytest.mark.thorough
def test_tune_writes_a_file_that_applies(cpu, tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "SAMPLE_SECONDS", 1e-4)
    path = tmp_path / "tuning.json"
    assert (
        main(
            ["tune", "64x96", "--format", "int4", "--group-size", "32", "--vecmat", "-o", str(path)]
        )
        == 0
    )
    q = jax_gemv.quantize(np.ones((64, 96)), "int4", group_size=32, axis=0)
    with jax_gemv.Tuning.load(path):
        assert jax_gemv.explain(jax_gemv.vecmat, np.ones(64, "f4"), q)[0].reason.startswith("tuned")


@pytest.mark.parametrize("format", ["bfloat16", "Q4_K"])
@pytest.mark.thorough
def test_a_tuned_file_applies_however_the_product_is_spelled(cpu, tmp_path, monkeypatch, format):
    monkeypatch.setattr(timing, "SAMPLE_SECONDS", 1e-4)
    assert main(["tune", "64x256", "--format", format, "-o", str(tmp_path / "tuning.json")]) == 0
    stack = np.ones((3, 64, 256), "bfloat16")
    stack = stack if format == "bfloat16" else jax_gemv.quantize(stack, format)
    spellings = [
        jax_gemv.accelerate(lambda a, x: a[0] @ x),
        lambda a, x: jax_gemv.matvec(a, x, index=1),
        lambda a, x: jax_gemv.matvec(a[0], x, precision="highest"),
    ]
    with jax_gemv.Tuning.load(tmp_path / "tuning.json"):
        for fn in spellings:
            assert jax_gemv.explain(fn, stack, np.ones(256, "f4"))[0].reason.startswith("tuned")


@pytest.mark.parametrize(
    ("make", "message"), [(os.mkdir, "a folder"), (os.mkfifo, "not a regular")]
)
def test_tune_refuses_at_once_to_replace_what_is_no_file(tmp_path, capsys, make, message):
    make(path := tmp_path / "out")
    with pytest.raises(SystemExit, match="2"):
        main(["tune", "8x8", "-o", str(path)])
    error = capsys.readouterr().err
    assert message in error and "1/1" not in error and not path.is_file()


def test_bench_prints_a_row_for_each_product(cpu, monkeypatch, capsys):
    monkeypatch.setattr(timing, "SAMPLE_SECONDS", 1e-4)
    monkeypatch.setattr(timing, "MAX_TOTAL_BYTES", 1 << 20)
    with cpu.runs("cpu_dot"):
        assert main(["bench", "--shape", "512", "512", "--formats", "q6_k", "--vectors", "1"]) == 0
    assert "q6_k matvec 512x512  cpu_dot" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "row"),
    [
        ("--formats complex64 --vecmat", "complex64 vecmat 1024x1024 +cpu_axpy"),
        ("--formats complex64 --x-dtype float32", "with float32 matvec 1024x1024 +cpu_dot"),
        ("--formats bfloat16 --x-dtype float64", "with float64 matvec 1024x1024 +cpu_dot"),
        ("--formats float32 --structure symmetric", "symmetric 1024x1024 +cpu_symmetric"),
        ("--formats float32 --structure gram", "gram_matvec 1024x1024 +cpu_gram"),
        ("--formats float32 --rows 100", "rows=100 +cpu_dot"),
    ],
)
def test_bench_times_the_solvers_products(cpu, monkeypatch, capsys, options, row):
    monkeypatch.setattr(timing, "SAMPLE_SECONDS", 1e-4)
    monkeypatch.setattr(timing, "MAX_TOTAL_BYTES", 1 << 20)
    assert main(["bench", "--shape", "1024", "1024", "--vectors", "1", *options.split()]) == 0
    assert re.search(row, capsys.readouterr().out)


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ([], "COMMAND"),
        (["tune", "4096"], "'4096' is not ROWSxCOLUMNS"),
        (["tune", "8x8", "--vectors", "0"], "'0' is not a positive integer"),
        (["tune", "8x96", "--format", "int8", "--group-size", "64"], "Use 32, or 96"),
        (["tune", "1000000x1000000"], "need 4000 GB, but this machine has"),
        (["bench", "--shape", "1000000", "1000000"], "but this machine has"),
        (["tune", "8x96", "--format", "q4_k"], "q4_k needs rows of a multiple of 256"),
        (["bench", "--shape", "8", "9", "--structure", "hermitian"], "is square, not 8 by 9"),
        (["bench", "--formats", "int8", "--rows", "3"], "dense matrices, not int8"),
        (["tune", "8x64", "--format", "int4", "--x-dtype", "float64"], "nothing to tune"),
        (["check", "--format", "af4"], "invalid choice: 'af4'"),
        (["tune", "8x8", "-o", "absent/tuning.json"], "its folder doesn't exist"),
    ],
)
def test_bad_arguments_exit_with_a_message(capsys, argv, message):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    assert message in capsys.readouterr().err


def test_check_passes_the_exact_zeros_of_64_bit_products(cpu, capsys):
    assert main(["check", "--format", "float64", "complex128"]) == 0
    assert " ok, 0 mismatched" in capsys.readouterr().out
