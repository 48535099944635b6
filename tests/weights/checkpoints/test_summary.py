"""How a checkpoint and a quantized matrix print."""

import jax
import numpy as np
import pytest
from checkpoint_files import write_safetensors

from jax_gemv import accelerate, load, quantize, save


def cells(checkpoint):
    return [line.split() for line in repr(checkpoint).splitlines()]


def test_like_layers_count_once(tmp_path):
    q = quantize(np.ones((64, 256), np.float32), "int8")
    tree = {
        "layers": [{"w1": jax.tree.map(np.array, q)} for _ in range(30)],
        "norm": np.ones(8, "f2"),
    }
    save(tmp_path / "saved", tree)
    assert cells(load(tmp_path / "saved")) == [
        ["name", "count", "shape", "format", "size"],
        ["layers.*.w1", "30", "64", "×", "256", "int8", "495", "kB"],
        ["norm", "1", "8", "float16", "16", "B"],
        ["31", "entries,", "495", "kB", "in", "all."],
    ]
    assert repr(q) == "QuantizedMatrix(int8[64,256], group_size=None, axis=-1, 16.5 kB)"


def test_many_unlike_entries_stay_a_short_table(tmp_path):
    path = write_safetensors(tmp_path / "w", {f"w{i}": np.ones(1, "f4") for i in range(500)})
    found = cells(load(path))
    assert len(found) == 43 and found[-2] == ["others", "460", "1.84", "kB"]


def test_names_from_a_file_stay_text(tmp_path):
    names = "<script>alert(1)</script>", "\x1b[2J\nfake"
    checkpoint = load(write_safetensors(tmp_path / "w", dict.fromkeys(names, np.ones(1, "f4"))))
    assert (
        "&lt;script&gt;" in checkpoint._repr_html_() and "<script" not in checkpoint._repr_html_()
    )
    assert "\x1b" not in repr(checkpoint) and len(cells(checkpoint)) == 4


@pytest.mark.parametrize("change", [lambda _: None, np.shape, lambda _: "text", jax.typeof])
def test_it_prints_whatever_its_leaves_are(tmp_path, change):
    save(
        tmp_path / "saved",
        {"q": quantize(np.ones((2, 256), np.float32), "q4_k"), "b": np.ones(2, "f4")},
    )
    assert "2 entries" in repr(jax.tree.map(change, load(tmp_path / "saved")))


@pytest.mark.parametrize(
    "fn",
    [lambda w, x: jax.numpy.dot(w, x), lambda w, x: w.astype(x.dtype) @ x, lambda w, x: 2 * w @ x],
)
def test_a_forgotten_dequantize_is_named(fn):
    q, x = quantize(np.ones((2, 256), np.float32), "q4_k"), np.ones(256, np.float32)
    with pytest.raises(TypeError, match=r"Use accelerate\(fn, dequantize=True\)") as caught:
        accelerate(fn)(q, x)
    assert "ExtendedMatrix" not in str(caught.value)
