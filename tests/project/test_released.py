"""What the first release stored still loads and applies. Its samples are never regenerated."""

import json
import pickle
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from backends import CPU, EMULATOR
from oracle import bf16, f16, f32, normal
from processes import ROOT

from jax_gemv import QuantizedMatrix, Tuning, matvec, quantize, vecmat
from jax_gemv._api.explain import decisions
from jax_gemv._runtime import gpus

SAMPLES = ROOT / "tests/data/0.1.0"
LEAVES = dict(np.load(SAMPLES / "leaves.npz"))
NAMES = [name.removesuffix(".weights") for name in LEAVES if name.endswith(".weights")]
"""Each is a format, a group size or 0, an axis, and the type of the scales."""


def assert_whole(cpu, q, name):
    format, group_size, axis, _ = name.split(",")
    weights = LEAVES[f"{name}.weights"]
    assert type(q) is QuantizedMatrix and q.shape == weights.shape
    assert (q.format, q.group_size or 0, q.axis) == (format, int(group_size), int(axis))
    np.testing.assert_array_equal(q.dequantize(), weights)
    product = cpu.on_kernels(matvec, q, np.eye(q.shape[-1], dtype=f32)[:, None])
    np.testing.assert_allclose(product, weights.transpose(2, 0, 1), atol=1e-5)


@pytest.mark.parametrize("name", NAMES)
def test_leaves_restore_into_a_template(cpu, name):
    format, group_size, axis, scale_dtype = name.split(",")
    options = {"group_size": int(group_size) or None, "axis": int(axis)}
    like = jax.eval_shape(lambda w: quantize(w, format, **options), LEAVES[f"{name}.weights"])

    def restore(path, leaf):
        stored = LEAVES[name + jax.tree_util.keystr(path)]
        assert stored.shape == leaf.shape
        return stored if leaf.dtype == np.uint8 else stored.view(jnp.dtype(scale_dtype))

    assert_whole(cpu, jax.tree.map_with_path(restore, like), name)


@pytest.mark.parametrize("file", ["matrices.pickle", "host-matrices.pickle"])
def test_pickles_load_and_new_ones_name_the_same_class(cpu, file):
    matrices = pickle.loads((SAMPLES / file).read_bytes())
    assert sorted(matrices) == sorted(NAMES)
    for name, q in matrices.items():
        assert_whole(cpu, q, name)
    assert b"jax_gemv._quantized\nQuantizedMatrix" in pickle.dumps(q, protocol=0)


@pytest.mark.parametrize("shapes", ["fixed", "symbolic"])
def test_exported_functions_run(rng, shapes):
    exported = jax.export.deserialize(bytearray((SAMPLES / f"exported-{shapes}.bin").read_bytes()))
    a, x = normal(rng, (5, 128)), normal(rng, (3, 128))
    got, a, x = exported.call(a, x), oracle.wide(a), oracle.wide(x)
    q = LEAVES["uint4,64,-1,float16.weights"][0]
    expected = x @ a.T, x @ a.T @ a, 2 * a @ x[0] + 3 * a[:, 0], q @ x[0], a @ x[0]
    for found, exact in zip(got, expected, strict=True):
        np.testing.assert_allclose(found, exact, atol=1e-3 * np.abs(exact).max())


def tuned_products(rng):
    """The products in each tuning file, in order: a function, its arguments, and the result."""

    def dense(fn, shape, dtype, x_shape, pick=lambda a: a):
        a, x = normal(rng, shape, dtype), normal(rng, x_shape)
        return fn, a, x, oracle.matvec(pick(a), x)

    def quantized(format, group_size, x):
        matrix = oracle.Quantized(rng, (512, 1024), format, group_size)
        return matvec, matrix.q, x, oracle.matvec(matrix.weights, x)

    yield dense(matvec, (512, 1024), bf16, 1024)
    yield dense(lambda a, x: vecmat(x, a), (1024, 512), f32, (8, 1024), np.transpose)
    yield quantized("int4", 32, normal(rng, 1024))
    yield quantized("int8", None, normal(rng, (4, 1024), bf16))
    yield dense(lambda a, x: matvec(a, x, index=1), (2, 512, 1024), f16, 1024, lambda a: a[1])
    yield dense(lambda a, x: matvec(a, x, precision="default"), (512, 512), f32, (32, 512))
    yield dense(matvec, (256, 1024), f32, 1024)


@pytest.mark.parametrize(
    ("backend", "file"), [(CPU, "cpu"), (EMULATOR, "h100")], ids=["cpu", "gpu"]
)
def test_tunings_apply(rng, tmp_path, backend, file):
    """No launch in them is the heuristic's own. Their times are the cost model's estimates."""
    document = json.loads((SAMPLES / f"tuning-{file}.json").read_text())
    with backend.active(), warnings.catch_warnings():
        warnings.simplefilter("error")
        for entry in document["entries"]:
            entry["device"] = gpus.default_device().name
        (tmp_path / "tuning.json").write_text(json.dumps(document))
        tuning = Tuning.load(tmp_path / "tuning.json")
        for entry, (fn, a, x, exact) in zip(document["entries"], tuned_products(rng), strict=True):
            with tuning, backend.runs(entry["kernel"]):
                (decision,), got = decisions(fn, a, x), oracle.wide(fn(a, x))
            assert decision.candidate.kernel == entry["kernel"]
            assert entry["params"].items() <= decision.candidate.launch.params.items()
            np.testing.assert_allclose(got, exact, atol=2**-8 * np.abs(exact).max())
