"""Finds the compilers and headers that some of these tests need."""

import importlib.util
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import sass
from processes import ROOT

SOURCES = ROOT / "src"


def need(found, what):
    """Skips the test if nothing was found, or in CI fails it."""
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}: run `make test-all`")
    return found


def nvidia_tool(name):
    """From this environment or PATH, or else from the one that `make` builds in."""
    built_with = sorted(ROOT.glob(f"build/*/env/lib/*/site-packages/nvidia/cu13/bin/{name}"))
    return Path(need(sass.find_tool(name) or next(iter(built_with), None), name))


def cuda_plugin():
    """The folder to put on the path, to compile for a GPU. `make` keeps JAX's plugin there."""
    folder = Path(os.environ.get("CUDA_PLUGIN_DIR", "missing"))
    need(folder.is_dir() or importlib.util.find_spec("jax_cuda13_plugin"), "JAX's CUDA plugin")
    need(importlib.util.find_spec("jax_gemv._cuda"), "the CUDA module")
    return folder.resolve()


def cmake():
    built_with = sorted(ROOT.glob("build/*/env/bin/cmake"))
    return need(next(iter(built_with), None) or shutil.which("cmake"), "CMake")


def cute_headers():
    spec = importlib.util.find_spec("cutlass_library")
    package = need(spec and spec.submodule_search_locations, "nvidia-cutlass")[0]
    return Path(package, "source", "include")


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


def compile_for_host(*arguments):
    compiler = need(shutil.which(os.environ.get("CXX", "c++")), "a C++ compiler")
    run(compiler, "-std=c++20", "-fno-strict-aliasing", f"-I{SOURCES}", *arguments)
