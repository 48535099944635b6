"""What `load` costs beside its result: memory, imports, and output on the terminal."""

import importlib
import io
import sys
import tracemalloc

import checkpoint_files as files
import jax
import numpy as np
import pytest
from processes import python

from jax_gemv import load, save
from jax_gemv._weights.checkpoints import assembly, host

REPEATS = 512


def tall_gguf(folder, rng):
    blocks = np.tile(files.gguf_blocks(rng, "Q6_K", (32, 1024)), (REPEATS, 1))
    return files.write_gguf(folder / "model.gguf", {"layer.weight": (blocks, "Q6_K")})


def tall_gptq(folder, rng):
    parts, config, _ = files.gptq(rng, (32, 1024), 3, 128, act_order=True)
    tiled = {key: np.tile(part, REPEATS) if part.ndim == 2 else part for key, part in parts.items()}
    return files.write_layer(folder, tiled, config)


@pytest.mark.parametrize("write", [tall_gguf, tall_gptq])
def test_temporaries_are_those_of_one_piece(cpu, tmp_path, rng, monkeypatch, write):
    monkeypatch.setattr(assembly, "PIECE_WEIGHTS", 1 << 16)
    path = write(tmp_path, rng)
    load(path)  # Imports.
    tracemalloc.start()
    try:
        q = load(path)["layer.weight"]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert q.nbytes < peak < q.nbytes + 2e6 and q.nbytes > 7e6


def test_jax_takes_over_a_host_array_without_a_copy(cpu):
    owned = host.copy(np.arange(1001, dtype=np.float16)[1:])
    assert host.to_jax(owned).unsafe_buffer_pointer() == owned.ctypes.data


def test_arrays_go_to_the_default_device(tmp_path, rng):
    path, device = tall_gptq(tmp_path, rng), jax.devices("cpu")[1]
    with jax.default_device(device):
        assert {leaf.device for leaf in jax.tree.leaves(load(path))} == {device}


def test_the_readers_are_imported_on_first_use():
    modules = python("-c", "import sys, jax_gemv; print(*sys.modules)").stdout.split()
    assert "jax_gemv" in modules and not {"gguf", "safetensors", "tqdm"} & set(modules)


@pytest.mark.parametrize(("is_terminal", "is_slow"), [(True, True), (True, False), (False, True)])
def test_only_a_slow_load_on_a_terminal_shows_progress(tmp_path, monkeypatch, is_terminal, is_slow):
    class Stream(io.StringIO):
        def isatty(self):
            return is_terminal

    save(tmp_path / "saved", {"w": np.ones(2)})
    module = importlib.import_module(load.__module__)
    monkeypatch.setattr(module, "_QUIET_SECONDS", 0 if is_slow else 600)
    monkeypatch.setattr(sys, "stderr", Stream())
    load(tmp_path / "saved")
    assert ("0%|" in sys.stderr.getvalue()) == (is_terminal and is_slow)
