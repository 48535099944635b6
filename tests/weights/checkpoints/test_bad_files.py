"""A damaged or unknown file gets a `ValueError` that names it, its tensor, and the cause."""

import io
import json
import os
import pickle
import struct
import zipfile

import checkpoint_files as files
import jax
import numpy as np
import oracle
import pytest
from checkpoint_files import write_folder, write_gguf, write_layer, write_safetensors
from hypothesis import given, settings
from hypothesis import strategies as st

from jax_gemv import QuantizedMatrix, load, save
from jax_gemv._weights.checkpoints import safetensors_file
from jax_gemv._weights.reshaped_matrix import ReshapedMatrix

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 269060552\n"
INDEX = "model.safetensors.index.json"
TENSORS = {name: np.arange(8, dtype=np.float32) + i for i, name in enumerate("abc")}
LAYERS = {
    "gptq": lambda rng: files.gptq(rng, act_order=True),
    "awq": files.awq,
    "compressed": lambda rng: files.compressed(rng, symmetric=False, act_order=True),
    "fp8": files.fp8,
    "mxfp4": files.mxfp4,
    "mlx": files.mlx,
    "modelopt": files.modelopt,
    "bitsandbytes": files.bitsandbytes,
    "autoround": files.autoround,
}


def refused(path, message):
    with pytest.raises(ValueError, match=f"^Can't load {path}: .*{message}"):
        load(path)


def small_gguf(path):
    rng = np.random.default_rng(0)
    tensors = {"norm": (np.ones(8, "f4"), "F32")}
    tensors["weight"] = files.gguf_blocks(rng, "Q4_K", (2, 256)), "Q4_K"
    metadata = {"tokens": ["a", "bc"], "numbers": [1, 2], "lists": [[1], [2]]}
    return write_gguf(path, tensors, metadata | {"general.alignment": np.uint32(32)})


def small_saved(path):
    path.unlink(missing_ok=True)  # `save` would keep a file that an earlier example damaged.
    rng = np.random.default_rng(0)
    q = oracle.Quantized(rng, (2, 64), "uint3", 32).permute(rng).q
    tree = {"weight": q, "heads": ReshapedMatrix(q, (2, 2, 32), (1, 0, 2))}
    save(path, tree | {"key": jax.random.key(0), "z": np.ones(2, complex), "a": TENSORS["a"]})
    return path


def with_header(path, edit):
    """Rewrites a safetensors file's header, in which `save`'s description is opened too."""
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    metadata = header.get("__metadata__", {})
    metadata |= {key: json.loads(text) for key, text in metadata.items()}
    edit(header)
    metadata |= {key: json.dumps(document) for key, document in metadata.items()}
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data[end:])
    return path


def test_what_a_failed_download_leaves(tmp_path):
    path, archive = tmp_path / "model.gguf", io.BytesIO()
    with zipfile.ZipFile(archive, "w") as file:
        file.writestr("data.pkl", "")
    refused(path, "No such file")
    for content, message in [
        (b"", "the file is empty"),
        (POINTER, "Git LFS pointer"),
        (b"<!DOCTYPE html><html>", "neither GGUF nor safetensors: it starts with b'<!DOCTYPE"),
        (archive.getvalue(), "a zip or a pickle"),
        (pickle.dumps(TENSORS, 2), "a zip or a pickle"),
        (b"GGUF\x09\0\0\0", "version 9"),
        (struct.pack("<Q", 2**62) + b"{}", "the header ends at byte 4611686018427387912"),
        (struct.pack("<Q", 2) + b"{[", "the header: it is not valid JSON"),
    ]:
        path.write_bytes(content)
        refused(path, message)
    os.mkfifo(tmp_path / "pipe")
    refused(tmp_path / "pipe", "not a regular file")
    refused(tmp_path, r"no \.safetensors file\. Pass a GGUF file itself, such as model\.gguf")
    with pytest.raises(TypeError):
        load(None)


@pytest.mark.parametrize("write", [small_gguf, small_saved])
def test_a_file_that_is_cut_anywhere(tmp_path, write):
    path = write(tmp_path / "model")
    data = path.read_bytes()
    for size in range(1, len(data), 3):
        path.write_bytes(data[:size])
        refused(path, f"but the file has only {size}. It is cut short")
    refused(path, "tensor '.*': it ends at byte")


@pytest.mark.parametrize(
    ("after", "skip", "layout", "value", "message"),
    [
        (b"GGUF", 4, "Q", 2**60, "header ends at byte"),
        (b"GGUF", 12, "Q", 2**60, ""),
        (b"tokens", 8, "Q", 2**60, "header ends at byte"),
        (b"tokens", 16, "Q", 2**64 - 1, "header ends at byte"),
        (b"numbers", 8, "Q", 2**60, "header ends at byte"),
        (b"numbers", 4, "I", 77, "its type of value, number 77, is unknown"),
        (b"weight", 0, "I", 2**31, "claims 2147483648 dimensions, but the limit is 8"),
        (b"weight", 4, "Q", 100, "tensor 'weight': its rows of 100 aren't whole Q4_K blocks"),
        (b"weight", 12, "Q", 2**30, "tensor 'weight': it ends at byte"),
        (b"weight", 12, "Q", 2**63, "tensor 'weight': its shape.* is too large"),
        (b"weight", 12, "Q", 0, "tensor 'weight': .* needs rows and columns"),
        (b"weight", 20, "I", 99, "tensor 'weight': its GGUF type, number 99, is unknown"),
        (b"weight", 20, "I", 41, "tensor 'weight': it has 288 bytes, but llama.cpp's Q1_0 takes"),
        (b"weight", 24, "Q", 2**64 - 32, "tensor 'weight': it ends at byte"),
        (b"weight", 24, "Q", 0, "tensor 'weight': its offset, 0, is unaligned or in another"),
    ],
)
def test_a_wrong_number_in_a_gguf_header(tmp_path, after, skip, layout, value, message):
    path = small_gguf(tmp_path / "model.gguf")
    data = bytearray(path.read_bytes())
    struct.pack_into(f"<{layout}", data, data.index(after) + len(after) + skip, value)
    path.write_bytes(data)
    refused(path, message)


@pytest.mark.parametrize(
    ("kind", "start", "part"),
    [
        ("Q4_1", [0, 0x7C], "scales"),
        ("Q4_K", [0, 0, 1, 0xFE], "offsets"),
        ("MXFP4", [255], "scales"),
        ("NVFP4", [255], "subscales"),
    ],
)
def test_gguf_factors_that_arent_finite(tmp_path, rng, kind, start, part):
    data = files.gguf_blocks(rng, kind, (2, 256))
    data[1, : len(start)] = start
    refused(
        write_gguf(tmp_path / "m", {"w": (data, kind)}), f"'w': its {part} hold NaN or infinity"
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dtype": "F3"}, "tensor 'b': its type, F3, isn't supported"),
        ({"shape": [2**40, 2**40]}, "tensor 'b': F32 of shape .* doesn't take the 32 bytes"),
        ({"shape": [-8]}, r"tensor 'b': 'shape' is \[-8\]"),
        ({"data_offsets": [32, 2**50]}, "tensor 'b': it ends at byte"),
        ({"data_offsets": [0, 32]}, "offset"),
    ],
)
def test_a_wrong_record_in_a_safetensors_header(tmp_path, change, message):
    path = write_safetensors(tmp_path / "model.safetensors", TENSORS)
    refused(with_header(path, lambda header: header["b"].update(change)), message)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (None, {"version": 3}, "version 3, and this jax_gemv reads up to 2"),
        ("weight", {"format": "q9_k"}, "its format, 'q9_k', is unknown"),
        ("weight", {"format": "int4"}, "its parts don't fit its description"),
        ("weight", {"kind": "sparse"}, "its kind, 'sparse', is unknown"),
        ("weight", {"shape": [3, 64]}, "don't make a matrix of"),
        ("weight", {"parts": ["codes", "zeros"]}, "its part 'zeros' is missing"),
        ("heads", {"order": [0, 0, 1]}, "can't be reshaped"),
        ("z", {"dtype": "object"}, "don't make an array of object"),
    ],
)
def test_a_wrong_description_in_a_saved_file(tmp_path, name, change, message):
    def edit(header):
        document = header["__metadata__"]["jax_gemv"]
        (document["entries"][name] if name else document).update(change)

    refused(with_header(small_saved(tmp_path / "saved"), edit), message)


def test_a_saved_permutation_must_be_one(tmp_path):
    tensors, metadata = safetensors_file.read(small_saved(tmp_path / "saved"))
    tensors["weight.permutation"] = tensors["weight.permutation"] + 1
    refused(write_safetensors(tmp_path / "other", tensors, metadata), "name each column once")


def test_a_folder_of_links_as_in_the_hubs_cache(tmp_path):
    blobs, snapshot = write_folder(tmp_path / "blobs", TENSORS, {"a": 1}, 2), tmp_path / "snapshot"
    snapshot.mkdir()
    for i, file in enumerate(list(blobs.iterdir())):
        file.rename(blobs / str(i))
        (snapshot / file.name).symlink_to(f"../blobs/{i}")
    loaded = load(snapshot)
    np.testing.assert_equal(jax.device_get(dict(loaded)), TENSORS)
    assert loaded.metadata == {"a": 1}
    (snapshot / "config.json").resolve().unlink()
    refused(snapshot, r"config\.json: No such file")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_that_an_editor_saved(tmp_path, encoding):
    write_folder(tmp_path, TENSORS, {})
    (tmp_path / "config.json").write_text('{\r\n"name": "größer"\r\n}', encoding)
    assert load(tmp_path).metadata == {"name": "größer"}


def test_a_folder_with_a_missing_or_bad_file(tmp_path):
    write_folder(tmp_path, TENSORS, {}, shards=2)
    first, second = sorted(tmp_path.glob("*.safetensors"))
    second.write_bytes(first.read_bytes())
    refused(tmp_path, f"shard {second.name} lacks tensor 'b'")
    second.write_bytes(POINTER)
    refused(tmp_path, f"shard {second.name}: it is a Git LFS pointer")
    second.unlink()
    refused(tmp_path, f"shard {second.name}: No such file")
    (tmp_path / INDEX).unlink()
    refused(tmp_path, f"it is a shard, but {INDEX} is missing")
    for text, message in (
        ('{"a": ', "not valid JSON"),
        ("[]", "not a JSON object"),
        ("[" * 10**6, "nested too deeply"),
    ):
        (tmp_path / "config.json").write_text(text)
        refused(tmp_path, rf"config\.json: .*{message}")


@pytest.mark.parametrize(
    "name", ["../outside", "{}/outside", "in/../../outside", "..\\outside", ".."]
)
def test_an_index_cant_name_a_file_outside_its_folder(tmp_path, name):
    write_safetensors(tmp_path / "outside", TENSORS)
    folder = write_folder(tmp_path / "model", TENSORS, {}, shards=2)
    (folder / INDEX).write_text(json.dumps({"weight_map": {"a": name.format(tmp_path)}}))
    refused(folder, f"{INDEX}: tensor 'a' is said to be in .* outside the folder")


@pytest.mark.parametrize(
    ("method", "change", "message"),
    [
        ("gptq", {"quant_method": "hqq"}, "the method 'hqq' is unknown"),
        ("bitsandbytes", {"load_in_8bit": True}, "8-bit weights aren't supported"),
        ("modelopt", {"quant_algo": "W4A16_AWQ"}, "ModelOpt's 'W4A16_AWQ' isn't supported"),
        ("autoround", {"packing_format": "mlx"}, "AutoRound's packing 'mlx' isn't supported"),
        ("gptq", {"checkpoint_format": "marlin"}, "layout 'marlin' is unknown"),
        ("gptq", {"bits": "4"}, "'bits' is '4', but must be of type int"),
        ("gptq", {"quant_method": "awq"}, r"tensor 'layer\.weight': its part 'layer\.scales' is"),
        ("awq", {"quant_method": "gptq"}, r"tensor 'layer\.weight': its part 'layer\.\w+' is"),
        ("awq", {"version": "gemv"}, "layout 'gemv' isn't supported"),
        ("compressed", {"format": "marlin-24"}, "the format 'marlin-24' is unknown"),
        ("compressed", {"sparsity_config": {"format": "sparse-bitmask"}}, "'sparse-bitmask'"),
        ("fp8", {"weight_block_size": [128, 128]}, r"'layer\.weight_scale_inv' is float32\[3, 3\]"),
    ],
)
def test_settings_that_are_unknown_or_dont_fit(tmp_path, rng, method, change, message):
    parts, config, _ = LAYERS[method](rng)
    config["quantization_config"] |= change
    refused(write_layer(tmp_path, parts, config), message)


def test_packed_layers_need_a_config_and_sound_values(tmp_path, rng):
    parts, config, _ = files.gptq(rng)
    refused(write_layer(tmp_path, parts, {}), r"'layer\.qweight' is packed, but no config")
    parts[".g_idx"][5] = -1
    refused(write_layer(tmp_path, parts, config), "g_idx runs from -1 to 3, but it has 4 groups")
    parts[".g_idx"][:] = 0
    refused(write_layer(tmp_path, parts, config), "g_idx runs from 0 to 0")
    parts, config, _ = files.fp8(rng)
    parts[".weight"][3, 3] = np.nan
    refused(write_layer(tmp_path, parts, config), "its codes hold NaN")
    parts, config, _ = files.modelopt(rng)
    parts[".weight_scale_2"] = np.float32(np.inf)
    refused(write_layer(tmp_path, parts, config), "is inf, but must be one finite number")
    parts, config, _ = files.bitsandbytes(rng)
    parts[".weight.nested_absmax"][1] = np.nan
    refused(write_layer(tmp_path, parts, config), "its scales hold NaN")
    parts[".weight.quant_map"] = files.BITSANDBYTES["fp4"]
    refused(write_layer(tmp_path, parts, config), "isn't nf4's table")


@pytest.mark.parametrize("method", LAYERS)
def test_a_layer_that_lacks_a_part(tmp_path, rng, method):
    parts, config, _ = LAYERS[method](rng)
    for ending in [ending for ending in parts if "g_idx" not in ending]:
        write_layer(tmp_path, {key: parts[key] for key in parts if key != ending}, config)
        refused(tmp_path, r"tensor 'layer\.weight': its part 'layer.*' is missing")


def survives(path):
    """Either a `ValueError` with the file's name, or entries whose leaves make sense."""
    try:
        entries = load(path).values()
    except ValueError as error:
        assert str(error).startswith(f"Can't load {path}: ")
        return
    for entry in entries:
        if isinstance(entry, QuantizedMatrix | ReshapedMatrix):
            assert jax.eval_shape(type(entry).dequantize, entry).shape == entry.shape


def replace_somewhere(document, draw):
    """Replaces or removes one value, at any depth."""

    def places(node):
        keys = (
            node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
        )
        return [place for key in keys for place in [(node, key), *places(node[key])]]

    node, key = draw(st.sampled_from(places(document)))
    node[key] = draw(VALUES)
    if draw(st.integers(0, 9)) == 0:
        del node[key]


NUMBERS = st.integers(-2, 9) | st.sampled_from([16, 31, 32, 64, 128, 255, 2**31, 2**63, 2**64 - 1])
VALUES = (
    NUMBERS
    | st.lists(NUMBERS, max_size=3)
    | st.sampled_from(
        [None, True, 0.5, "", "I32", "U8", "float", "int8", "q4_k", "mxfp4", "key", "raw", {}, [[]]]
    )
)
MANY = settings(max_examples=10 * settings().max_examples)


@MANY
@given(
    edits=st.lists(
        st.tuples(st.integers(4, 340), NUMBERS, st.sampled_from([1, 4, 8])), min_size=1, max_size=3
    )
)
def test_fuzzed_gguf_headers(tmp_path, edits):
    path = small_gguf(tmp_path / "model.gguf")
    data = bytearray(path.read_bytes())
    for start, value, size in edits:
        data[start : start + size] = (value % 256**size).to_bytes(size, "little")
    path.write_bytes(data)
    survives(path)


@MANY
@given(data=st.data())
def test_fuzzed_saved_headers(tmp_path, data):
    path = small_saved(tmp_path / "saved")
    survives(with_header(path, lambda header: replace_somewhere(header, data.draw)))


@pytest.mark.filterwarnings("ignore:jax_gemv.load")
@MANY
@given(method=st.sampled_from(list(LAYERS)), data=st.data())
def test_fuzzed_folders(tmp_path, method, data):
    parts, config, _ = LAYERS[method](np.random.default_rng(0))
    target = data.draw(st.sampled_from(["config", "config", "index", *parts]))
    if target == "config":
        replace_somewhere(config, data.draw)
    elif "quant_state" in target and data.draw(st.booleans()):
        replace_somewhere(state := json.loads(parts[target].tobytes()), data.draw)
        parts[target] = np.frombuffer(json.dumps(state).encode(), np.uint8)
    elif target in parts:
        part = np.atleast_1d(parts[target])
        others = [part.T, part[1:], part[..., :1], part[:0], part[None], part.ravel()[0]]
        others += [np.ones(part.shape, dtype) for dtype in ("i1", "u1", "i4", "f4")]
        parts[target] = data.draw(st.sampled_from([*others, np.zeros_like(part), part[::-1]]))
    write_layer(tmp_path, parts, config, shards=2)
    if target == "index":
        index = json.loads((tmp_path / INDEX).read_text())
        replace_somewhere(index, data.draw)
        (tmp_path / INDEX).write_text(json.dumps(index))
    survives(tmp_path)
