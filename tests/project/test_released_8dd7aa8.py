"""What commit 8dd7aa8 stored still opens and applies. Its samples are never regenerated."""

import json
import pickle
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from backends import CPU, EMULATOR
from oracle import bf16, c64, f32, normal
from processes import ROOT

from jax_gemv import Tuning, accelerate, load, matvec, quantize_model, vecmat
from jax_gemv._api.explain import decisions
from jax_gemv._runtime import gpus

SAMPLES = ROOT / "tests/data/8dd7aa8"
ARRAYS = dict(np.load(SAMPLES / "leaves.npz"))
NAMES = [name.removesuffix(".weights") for name in ARRAYS if name.endswith(".weights")]
MATRICES = [name for name in NAMES if not name.startswith("model.")]
SHAPES = {name[6:]: ARRAYS[f"{name}.weights"].shape for name in NAMES if name not in MATRICES}
IDS = np.array([3, 95], np.int32)


def unpickled(name):
    return pickle.loads((SAMPLES / f"{name}.pickle").read_bytes())


def from_leaves(name, like):
    templates, structure = jax.tree.flatten(like)
    stored = (ARRAYS[f"{name}.{i}"] for i in range(len(templates)))
    return structure.unflatten([a.view(bf16) if a.dtype == np.uint16 else a for a in stored])


def test_matrices_open_from_a_pickle_and_from_their_leaves():
    matrices = unpickled("matrices")
    assert sorted(matrices) == sorted(MATRICES)
    restored = {name: from_leaves(name, q) for name, q in matrices.items()}
    for found in (matrices, restored):
        dense = jax.jit(lambda found: {name: q.dequantize() for name, q in found.items()})(found)
        for name, q in found.items():
            weights = ARRAYS[f"{name}.weights"]
            assert q.dtype == f32
            np.testing.assert_allclose(dense[name], weights, atol=2**-22 * np.abs(weights).max())


def test_an_exported_function_takes_matrices(rng):
    exported = jax.export.deserialize(bytearray((SAMPLES / "exported.bin").read_bytes()))
    matrices, x, names = unpickled("matrices"), normal(rng, 256), ("q4_k", "uint2")
    for got, name in zip(exported.call(*map(matrices.get, names), x), names, strict=True):
        oracle.assert_matvec(got, ARRAYS[f"{name}.weights"], x)


def model(params, ids):
    h = params["embed"][ids].astype(f32)
    h = jnp.tanh(jnp.einsum("td,dhk->thk", h, params["in"]))
    h = jnp.einsum("thk,hkd->td", h, params["out"])
    h, _ = jax.lax.scan(lambda h, w: (jnp.tanh(h @ w + params["bias"]), None), h, params["layers"])
    return h @ params["embed"].T


def template():
    """The model's leaf "in" was bf16."""
    params = {name: np.ones(shape, bf16 if name == "in" else f32) for name, shape in SHAPES.items()}
    return jax.eval_shape(lambda p: quantize_model(model, p, IDS, format="q4_k"), params)


WAYS = {
    "pickle": lambda: unpickled("model"),
    "load": lambda: dict(load(SAMPLES / "model.safetensors")),
    "load like": lambda: load(SAMPLES / "model.safetensors", like=template()),
    "leaves": lambda: from_leaves("model", template()),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_quantized_model_opens_and_runs(way):
    small, weights = WAYS[way](), {name: ARRAYS[f"model.{name}.weights"] for name in SHAPES}
    for name in SHAPES.keys() - {"bias"}:
        np.testing.assert_allclose(small[name].dequantize(f32), weights[name], atol=1e-7)
    got = accelerate(model, dequantize=True)(small, IDS)
    np.testing.assert_allclose(got, model(weights, IDS), atol=1e-5)


def test_a_pickled_checkpoint_keeps_its_metadata():
    checkpoint = unpickled("checkpoint")
    assert checkpoint.metadata == {"rope_theta": 1e5}
    np.testing.assert_array_equal(checkpoint["bias"], ARRAYS["model.bias.weights"])


def tuned_products(rng):
    """Those of each tuning file, in order: a function, its arguments, and the dense matrix."""
    matrix = oracle.Quantized(rng, (512, 1024), "q4_k")
    yield matvec, matrix.q, normal(rng, 1024), matrix.weights
    yield matvec, (a := normal(rng, (512, 1024), bf16)), normal(rng, (32, 1024)), a
    yield lambda a, x: vecmat(x, a), a.T.copy(), normal(rng, (2, 1024)), a
    yield matvec, (a := normal(rng, (256, 1024), c64)), normal(rng, 1024, c64), a


@pytest.mark.parametrize(
    ("backend", "file"), [(CPU, "cpu"), (EMULATOR, "h100")], ids=["cpu", "gpu"]
)
def test_tunings_of_version_2_apply(rng, tmp_path, backend, file):
    """No winner in them is the heuristic's own. Their times are the cost model's estimates."""
    document = json.loads((SAMPLES / f"tuning-{file}.json").read_text())
    with backend.active(), warnings.catch_warnings():
        warnings.simplefilter("error")
        for entry in document["entries"]:
            entry["device"] = gpus.default_device().name
        (tmp_path / "tuning.json").write_text(json.dumps(document))
        tuning = Tuning.load(tmp_path / "tuning.json")
        for entry, (fn, a, x, dense) in zip(document["entries"], tuned_products(rng), strict=True):
            winner = entry["choices"][0]
            with tuning, backend.runs(winner["kernel"]):
                (decision,), got = decisions(fn, a, x), np.asarray(fn(a, x))
            assert decision.candidate.launch.params == winner["params"]
            oracle.assert_matvec(got, dense, x)
