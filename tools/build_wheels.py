"""Builds manylinux wheels into dist/: x86-64 with CUDA, and aarch64 for the CPU alone.

It runs on x86-64 Linux with Python 3.12 or newer, and needs aarch64-linux-gnu-g++. The wheels ask
for the oldest glibc that auditwheel finds them to work with, which follows this machine's.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOR_ARM = "-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64"
VARIABLES = {
    "x86_64": {"JAX_GEMV_CUDA": "ON"},
    "aarch64": {
        "JAX_GEMV_CUDA": "OFF",
        "CXX": "aarch64-linux-gnu-g++",
        "CMAKE_ARGS": FOR_ARM,
        "_PYTHON_HOST_PLATFORM": "linux-aarch64",
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=VARIABLES)
    only = parser.parse_args().only
    tools = ROOT / "build/wheel-tools"
    path = os.pathsep.join([str(tools / "bin"), *os.get_exec_path()])

    def run(*command: object, **variables: str) -> None:
        environment = os.environ | {"PATH": path} | variables
        subprocess.run(list(map(str, command)), env=environment, check=True)

    run(sys.executable, "-m", "venv", tools)
    run("pip", "install", "--quiet", "-r", ROOT / "locks/build.txt", "auditwheel>=6.4", "patchelf")
    for machine in [only] if only else VARIABLES:
        with tempfile.TemporaryDirectory() as plain:
            options = "--quiet", "--no-deps", "--no-build-isolation", "--wheel-dir", plain
            folder = f"-Cbuild-dir={ROOT}/build/wheel-{machine}"
            run("pip", "wheel", *options, folder, ROOT, **VARIABLES[machine])
            run("auditwheel", "repair", "--wheel-dir", ROOT / "dist", *Path(plain).iterdir())


if __name__ == "__main__":
    main()
