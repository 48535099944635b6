"""How long `load` takes for a 0.3 GB GGUF embedding, beside a copy of it, and its peak memory.

The file is in the page cache. Each type has a new process, so the peak is its own. Linux only.
"""

import multiprocessing
import re
import tempfile
from pathlib import Path

import gguf
import jax
import numpy as np

import jax_gemv
from jax_gemv._measure.timing import eager, race

TYPES = ["Q4_0", "Q8_0", "Q4_K", "Q6_K"]
FILE_BYTES = 300_000_000
COLUMNS = 4096
ROUNDS = 3


def write(path: Path, name: str) -> None:
    """Random bytes. Each is below 0x7C, so that any two make a finite f16."""
    kind = gguf.GGMLQuantizationType[name]
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    rows = np.random.default_rng(0).integers(0, 0x7C, (64, COLUMNS // weights * size), np.uint8)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tensor("w", np.tile(rows, (FILE_BYTES // rows.nbytes, 1)), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def memory(key: str) -> int:
    """A figure of this process, in bytes."""
    return 1024 * int(re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(path: Path) -> str:
    jax.devices()
    before = memory("VmRSS")
    result = jax_gemv.load(path)["w"].nbytes
    extra = memory("VmHWM") - before - result - path.stat().st_size
    runs = {"load": jax_gemv.load, "copy": lambda path: np.array(np.memmap(path, mode="r"))}
    load, copy = race({name: eager(run, [path]) for name, run in runs.items()}, ROUNDS).values()
    return f"{load.seconds:.2f} s | {copy.speedup_over(load):.1f} | {extra / 1e6:.0f} MB"


def main() -> None:
    print("| Type | Time | In copies | Peak beyond the file and the result |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name in TYPES:
            write(path := Path(folder, "model.gguf"), name)
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(f"| {name} | {pool.apply(measure, [path])} |", flush=True)


if __name__ == "__main__":
    main()
