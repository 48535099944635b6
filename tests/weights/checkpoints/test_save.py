"""`save`, `load` of what it wrote, `like=`, and the mapping that `load` returns."""

import json
import os
import pickle
import stat

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import safetensors.numpy
from checkpoint_files import assert_same_bits, write_safetensors
from libraries import library
from processes import ROOT

from jax_gemv import QuantizedMatrix, load, save
from jax_gemv._weights import formats
from jax_gemv._weights.checkpoints import safetensors_file
from jax_gemv._weights.reshaped_matrix import ReshapedMatrix

SAMPLES = ROOT / "tests" / "data" / "saved-v1"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.safetensors"


def assert_same_tree(got, expected):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    jax.tree.map(assert_same_bits, got, expected)


def test_every_format_comes_back_without_a_template(path, rng):
    tree = {name: oracle.Quantized(rng, (2, 3, 256), name, 64).q for name in formats.QUANTIZED}
    tree["transposed"] = tree["q4_k"].T
    tree["padded"] = oracle.Quantized(rng, (3, 37), "uint4").q
    tree["act-order"] = oracle.Quantized(rng, (2, 3, 160), "uint3", 64).permute(rng).q
    tree["reshaped"] = ReshapedMatrix(tree["q6_k"], (3, 4, 64), (2, 0, 1))
    save(path, tree)
    assert_same_tree(dict(load(path)), tree)
    assert_same_tree(load(path, like=jax.eval_shape(lambda: tree)), tree)


def test_version_1_keeps_loading():
    """The expected weights are the oracle's, from when the sample was written."""
    loaded, expected = load(SAMPLES / "saved.safetensors"), np.load(SAMPLES / "weights.npz")
    assert loaded.metadata == {"name": "sample", "sizes": [1, 2.5]}
    assert set(loaded) == {*expected, "key"}
    assert jax.random.key_data(loaded.pop("key")).tolist() == [0, 7]
    for name, entry in loaded.items():
        got = jax.jit(type(entry).dequantize)(entry) if hasattr(entry, "dequantize") else entry
        np.testing.assert_array_equal(got, expected[name].astype(got.dtype), name, strict=True)


def test_version_2_keeps_loading():
    """The expected weights are the oracle's, from when the sample was written."""
    samples = SAMPLES.with_name("saved-v2")
    expected = np.load(samples / "weights.npz")
    dtypes = {"int8": "float32", "embed": "bfloat16", "head": "bfloat16", "heads": "float16"}
    for loaded in (
        load(samples / "saved.safetensors"),
        pickle.loads((samples / "matrices.pickle").read_bytes()),
    ):
        assert {name: q.dtype.name for name, q in loaded.items()} == dtypes
        assert loaded["head"] is loaded["embed"]
        for name, q in loaded.items():
            np.testing.assert_array_equal(q.dequantize(), expected[name].astype("f4"), strict=True)
        exported = jax.export.deserialize(bytearray((samples / "exported.bin").read_bytes()))
        assert_same_tree(exported.call(dict(loaded)), dict(loaded))


def rewritten(path, version=2, scale=None, **description):
    """The file of one matrix `w`, with another version, first scale or description."""
    tensors, metadata = safetensors_file.read(path)
    tensors, document = jax.tree.map(np.array, tensors), json.loads(metadata["jax_gemv"])
    document["entries"]["w"].update(description)
    if scale is not None:
        tensors["w.scales"][0, 0] = scale
    header = {"jax_gemv": json.dumps(document | {"version": version})}
    return write_safetensors(path.with_name("other"), tensors, header)


@pytest.mark.parametrize(
    ("format", "leaf", "bad"),
    [
        ("int4", "scales", np.nan),
        ("uint4", "offsets", -np.inf),
        ("mxfp4", "scales", 255),
        ("nvfp4", "_subscales", 0x7F),
        ("float8_e4m3fn", "codes", 0xFF),
    ],
)
def test_a_matrix_that_is_not_finite_is_not_saved(path, rng, format, leaf, bad):
    q = jax.tree.map(np.array, oracle.Quantized(rng, (2, 64), format, 32).q)
    getattr(q, leaf)[1, 1] = bad
    with pytest.raises(ValueError, match=f"the {leaf.strip('_')} of 'w' hold NaN or infinity"):
        save(path, {"w": q})
    assert not list(path.parent.iterdir())


def test_a_nan_scale_is_damage_except_in_version_1_which_could_save_it(path, rng):
    save(path, {"w": oracle.Quantized(rng, (2, 64), "int4", 32).q})
    with pytest.raises(ValueError, match="tensor 'w': its scales hold NaN"):
        load(rewritten(path, scale=np.nan))
    assert np.isnan(load(rewritten(path, 1, np.nan))["w"].dequantize()).sum() == 32


@pytest.mark.parametrize(("true", "stated"), [(64, 32), (64, 128), (64, None), (None, 64)])
def test_a_group_size_must_fit_the_scales_except_in_version_1(path, rng, true, stated):
    """That was also written for leaves that were restored under another group size."""
    matrix = oracle.Quantized(rng, (2, 256), "int8", true)
    save(path, {"w": matrix.q})
    with pytest.raises(ValueError, match=f"tensor 'w': .* contradicts group_size={stated}"):
        load(rewritten(path, group_size=stated))
    assert_same_tree(load(rewritten(path, 1, group_size=stated))["w"], matrix.q)


@pytest.mark.parametrize(
    ("description", "message"),
    [
        ({"group_size": 64}, "its group size is 64, but q4_k has 32"),
        ({"dtype": "int8"}, "its dtype is 'int8'"),
        ({"kind": "tied", "to": "w"}, "'w' is tied to no matrix"),
    ],
)
def test_a_description_that_no_matrix_has_is_refused(path, rng, description, message):
    save(path, {"w": oracle.Quantized(rng, (2, 256), "q4_k").q})
    with pytest.raises(ValueError, match=message):
        load(rewritten(path, **description))


def test_a_matrix_in_several_places_is_saved_once_and_comes_back_as_one(path, rng):
    q = oracle.Quantized(rng, (64, 256), "int8").q
    tree = {"z": [q, jax.tree.map(lambda leaf: leaf, q)], "a": q, "transposed": q.T}
    save(path, tree)
    assert path.stat().st_size < 2.1 * q.nbytes
    loaded = load(path, like=jax.eval_shape(lambda: tree))
    assert loaded["a"] is loaded["z"][0] is loaded["z"][1]
    assert_same_tree(loaded, tree)


def test_a_tie_and_the_same_places_in_two_formats_restore_into_each_other(path, rng):
    coarse, fine, other = (oracle.Quantized(rng, (2, 64), f).q for f in ("int4", "int8", "uint4"))
    for saved, like in ([coarse, fine], [fine, fine]), ([fine, fine], [coarse, fine]):
        save(path, saved)
        assert_same_tree(load(path, like=like), saved)
    with pytest.raises(ValueError, match=r"`like` has QuantizedMatrix\(uint4"):
        load(path, like=[other, other])


def test_every_format_has_a_stored_sample():
    samples = [load(path) for path in SAMPLES.parent.glob("*/*.safetensors")]
    entries = [entry for sample in samples for entry in sample.values()]
    assert {q.format for q in entries if isinstance(q, QuantizedMatrix)} == set(formats.QUANTIZED)


def test_arrays_of_every_type_and_layout_come_back(path, rng):
    values = 7 * rng.random((3, 4))
    dtypes = [*safetensors_file.DTYPES.values(), "complex128", "int4", "float4_e2m1fn"]
    tree = {str(dtype): values.astype(dtype) for dtype in dtypes}
    tree |= {"strided": values.T[::-1], "empty": np.ones((0, 3), "f4"), "scalar": jnp.float32(2)}
    tree["complex scalar"] = np.complex128(1j)
    save(path, tree | {"big-endian": values.astype(">f4")})
    assert_same_tree(dict(load(path)), tree | {"big-endian": values.astype("f4")})


def test_wide_types_are_jax_arrays_only_where_jax_keeps_them(path):
    save(path, {"a": np.array([2**40])})
    assert isinstance(load(path)["a"], np.ndarray)
    with jax.enable_x64():
        assert isinstance(wide := load(path)["a"], jax.Array) and wide.tolist() == [2**40]


def test_plain_safetensors_go_both_ways(path, rng):
    tree = {"w": oracle.normal(rng, (3, 4)), "n": np.arange(3, dtype=np.int32)}
    save(path, tree)
    assert_same_tree(safetensors.numpy.load_file(path), tree)
    tree["fp8"] = tree["w"].astype(jnp.float8_e4m3fn)
    loaded = load(write_safetensors(path, tree, {"format": "pt"}))
    assert_same_tree(dict(loaded), tree)
    assert loaded.metadata == {"format": "pt"}


def test_what_was_loaded_outlives_its_file(path):
    save(path, {"w": np.ones(4096, "f4")})
    loaded = load(path)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert (loaded["w"] == 1).all()


def test_a_sharded_array_and_a_lone_matrix_are_saved_whole(path, rng):
    sharding = jax.NamedSharding(jax.make_mesh((4,), ("d",)), jax.P("d"))
    q = oracle.Quantized(rng, (8, 64), "int4", 32).q
    save(path, jax.device_put(q, sharding))
    assert_same_tree(load(path, like=q), q)


def test_a_model_comes_back_with_its_functions_numbers_and_keys(path, rng):
    eqx = library("equinox")

    def build(seed):
        key = jax.random.key(seed, impl="rbg")
        return {"mlp": eqx.nn.MLP(32, 4, 32, 1, key=key), "step": seed, "key": key}

    q = oracle.Quantized(rng, (4, 32), "q5_0").q
    state = eqx.tree_at(lambda state: state["mlp"].layers[1].weight, build(5), q)
    with pytest.raises(TypeError, match=r"'mlp\.activation' is of type"):
        save(path, state)
    save(path, eqx.filter(state, eqx.is_array_like))
    assert {"mlp.layers.0.bias", "mlp.layers.1.weight"} < set(load(path))
    restored = load(path, like=build(6))
    assert type(restored["step"]) is int and restored["step"] == 5
    assert restored["key"] == state["key"] and restored["mlp"].activation is jax.nn.relu
    assert_same_tree(*(eqx.filter(tree["mlp"], eqx.is_array) for tree in (restored, state)))


def test_a_wrong_like_raises(path, rng):
    def matrix(format="int4", size=64):
        return oracle.Quantized(rng, (128, 128), format, size).q

    tree = {"w": matrix().T, "b": np.ones((128, 128), "f4")}
    save(path, tree)
    assert load(path, like=tree | {"b": np.ones((128, 128), "f2")})["b"].dtype == np.float32
    for like, message in [
        (tree | {"w": matrix(size=32).T}, r"'w' is .*group_size=64.* `like` has .*group_size=32"),
        (tree | {"w": matrix()}, r"'w' is .*axis=-2.* `like` has .*axis=-1"),
        (tree | {"w": matrix("uint4").T}, r"`like` has QuantizedMatrix\(uint4"),
        (tree | {"w": np.ones((128, 64))}, r"`like` has float64\[128, 64\]"),
        (tree | {"b": matrix()}, r"'b' is float32\[128, 128\], but `like` has Quantized"),
        (tree | {"b": np.ones((128, 128), "i4")}, "`like` has int32"),
        (tree | {"b": 0.0}, r"`like` has 0\.0"),
        (tree | {"c": np.ones(1)}, "`like` has 'c', which the file lacks"),
        ({"w": tree["w"]}, "the file has 'b', which `like` lacks"),
    ]:
        with pytest.raises(ValueError, match=f"{path.name}: .*{message}"):
            load(path, like=like)


def test_names_that_collide_raise(path, rng):
    one, q = np.ones(1), oracle.Quantized(rng, (1, 32), "int8").q
    for tree, name in [
        ({"a.b": one, "a": {"b": one}}, "a.b"),
        ({"a.codes": one, "a": q}, "a.codes"),
        ({"__metadata__": one}, "__metadata__"),
    ]:
        with pytest.raises(ValueError, match=f"both .* the name '{name}'"):
            save(path, tree)
    assert not list(path.parent.iterdir())


def test_save_refuses_tracers_and_what_isnt_a_file(tmp_path, path):
    with pytest.raises(TypeError, match="'w' is traced"):
        jax.jit(lambda w: save(path, {"w": w}))(1.0)
    os.mkfifo(path)
    for target, cause in (
        (path, "not a regular"),
        (tmp_path, "not a regular"),
        (tmp_path / "a" / "b", "No such"),
    ):
        with pytest.raises(ValueError, match=f"Can't save {target}: .*{cause}"):
            save(target, {})


def test_a_failed_save_leaves_the_earlier_file_and_nothing_else(path, monkeypatch):
    def fill_the_disk(tensors, file, metadata):
        file.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    save(path, {"w": np.ones(2, "f4")})
    monkeypatch.setattr(safetensors.numpy, "save_file", fill_the_disk)
    with pytest.raises(ValueError, match="No space left"):
        save(path, {"w": np.zeros(2, "f4")})
    assert list(path.parent.iterdir()) == [path] and load(path)["w"].tolist() == [1, 1]


def test_a_saved_file_has_ordinary_permissions_or_keeps_its_own(path):
    (plain := path.with_name("plain")).touch()
    save(path, {})
    assert path.stat().st_mode == plain.stat().st_mode and load(path) == {}
    path.chmod(0o640)
    save(path, {})
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


def test_metadata_follows_the_mapping_also_through_jit_and_is_no_leaf(path):
    first, second = (
        load(write_safetensors(path, {"w": np.ones(2, "f4")}, {"name": name})) for name in "ab"
    )
    double = jax.jit(lambda tree: jax.tree.map(lambda w: 2 * w, tree))
    assert len(jax.tree.leaves(first)) == 1
    assert double(first)["w"].tolist() == [2, 2]
    assert double(second).metadata == {"name": "b"}  # Never the other one's.

    save(path, jax.device_put(jax.tree.map(lambda w: 2 * w, second)))
    for again in load(path), load(path, like=first), load(path.parent):
        assert pickle.loads(pickle.dumps(again)).metadata == {"name": "b"}
    exported = jax.export.export(double)(first).serialize()
    assert jax.export.deserialize(exported).call(second)["w"].tolist() == [2, 2]


def test_the_sample_of_nf4_and_the_newest_gguf_types_still_opens():
    folder = SAMPLES.parent / "nf4"
    weights = np.load(folder / "weights.npz")
    for found in (
        load(folder / "saved.safetensors"),
        pickle.loads((folder / "matrices.pickle").read_bytes()),
    ):
        assert {q.format for q in found.values()} == set(found) == set(weights)
        for name, q in found.items():
            np.testing.assert_array_equal(q.dequantize(), weights[name])
