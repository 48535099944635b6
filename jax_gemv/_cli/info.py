"""Show versions, devices, and which modules loaded."""

import argparse
import importlib.metadata
import os
import platform

import jax

from jax_gemv._planning.kernels import kernels_of
from jax_gemv._runtime import gpus, native
from jax_gemv._runtime.devices import Other
from jax_gemv._util.table import as_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def _module(name: str) -> str:
    try:
        return "loaded: " + ", ".join(native.load(name).handlers())
    except ImportError as error:
        return f"not loaded: {error}"


def _cuda_device() -> str:
    """Asks the driver itself, which shows a GPU that JAX is not set up to use."""
    try:
        found = native.load("_cuda").device_properties(0)
    except (ImportError, RuntimeError) as error:
        return f"none: {error}"
    unused = "" if gpus.attached() else "; JAX doesn't use it: install jax[cuda13]"
    return f"{found['name']}, sm_{found['capability']}, {found['sms']} SMs{unused}"


def _version(package: str) -> str:
    return next((found.version for found in importlib.metadata.distributions(name=package)), "none")


def run(arguments: argparse.Namespace) -> int:
    device = gpus.default_device()
    if isinstance(device, Other):
        kernels = f"xla only: {device.reason}"
    else:
        kernels = ", ".join(kernel.name for kernel in kernels_of(device))
    rows = [
        *((package, _version(package)) for package in ("jax", "jaxlib", "numpy")),
        ("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"),
        ("JAX's devices", ", ".join(f"{d.device_kind} {d.id}" for d in jax.local_devices())),
        *((f"{name[1:]} module", _module(name)) for name in ("_cpu", "_cuda", "_emulator")),
        ("instruction sets", ", ".join(native.load("_cpu").isas())),
        ("CUDA device", _cuda_device()),
        ("products run on", device.name),
        ("with kernels", kernels),
        *sorted(item for item in os.environ.items() if item[0].startswith("JAX_GEMV_")),
    ]
    print(as_text(("jax-gemv", _version("jax-gemv")), rows))
    return 0
