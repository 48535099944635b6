"""The decoder in examples/, on a real model and on a tiny one beside NumPy."""

import gguf
import jax
import llama
import llama_checkpoint
import llama_text
import numpy as np
import pytest
from backends import CPU, EMULATOR
from checkpoint_files import assert_same_bits
from llama import Llama
from llama_checkpoint import MODEL, arrange, find, load
from llama_config import Config, rope_rates
from llama_plain import Plain, timed
from oracle import normal, wide
from peers.llama_files import convert_to_gguf, quantize_gguf
from processes import ROOT, python

import jax_gemv

# Greedy decoding in float32 continues "The capital of France is" with the second list.
PROMPT = [504, 3575, 282, 4649, 314]
EXPECTED = [7042, 30, 7042, 314, 260, 3995, 2240, 281, 4649, 284, 260, 3575]
EXPECTED += [282, 260, 3432, 6151, 282, 260, 414, 11602, 367, 7042, 30, 198]
PRODUCTS = 4 * 30 + 1
"""With the weights of SmolLM2-135M, for each token."""


def tokens(model, weights, count=24):
    return timed(model.generate(weights, [PROMPT], count))[0][0]


def on_kernels(cpu, model, weights, count=24):
    """After the prompt, each of the weights' products must be `cpu_dot`'s."""
    before = cpu.launches()["cpu_dot"]
    found = tokens(model, weights, count)
    assert cpu.launches()["cpu_dot"] - before >= PRODUCTS * (count - 1)
    return found


def first_two_in_the_emulator(config, weights):
    with EMULATOR.active(), CPU.runs():
        before = sum(EMULATOR.launches().values())
        found = tokens(Llama(config), weights, 2)
        assert sum(EMULATOR.launches().values()) - before >= 2 * PRODUCTS
    return found


def in_plain_jax(cpu, config, weights):
    dense = jax.tree.map(
        jax.jit(llama_checkpoint.dense), weights, is_leaf=lambda w: hasattr(w, "dequantize")
    )
    with cpu.runs():
        return tokens(Plain(config), dense)


@pytest.fixture(scope="module")
def folder():
    return find(MODEL)


@pytest.mark.model
def test_the_decoder_gives_the_expected_tokens(cpu, folder):
    config, weights = load(folder)
    assert on_kernels(cpu, Llama(config), weights) == EXPECTED


@pytest.mark.model
@pytest.mark.parametrize("format", ["int8", pytest.param("int4", marks=pytest.mark.slow)])
def test_a_quantized_decoder_agrees_with_plain_jax_on_its_weights(cpu, folder, format):
    config, weights = load(folder, format)
    assert on_kernels(cpu, Llama(config), weights) == in_plain_jax(cpu, config, weights)


@pytest.mark.slow
@pytest.mark.model
def test_the_decoder_runs_on_the_cuda_kernels_in_the_emulator(folder):
    assert first_two_in_the_emulator(*load(folder)) == EXPECTED[:2]


@pytest.mark.slow
@pytest.mark.model
def test_the_decoder_prints_its_text_and_speed():
    text = python(ROOT / "examples/decode.py", "--tokens", 16).stdout
    assert text.startswith("The capital of France is Paris.") and "the same tokens" in text


@pytest.fixture(scope="module")
def gguf_file(folder, tmp_path_factory):
    path = convert_to_gguf(folder, tmp_path_factory.mktemp("gguf") / "bf16.gguf")
    yield path
    path.unlink()


@pytest.mark.model
def test_a_gguf_file_gives_its_folders_tokenizer_and_text(folder, gguf_file):
    metadata = jax_gemv.load(gguf_file).metadata
    ours, theirs = (llama_text.load(path, metadata).tokenizer for path in (gguf_file, folder))
    text = "<|im_start|>user\nIt's 2048 × 17,  größer 🙂!<|im_end|>" + llama.__doc__
    ids = theirs.encode(text).ids
    assert ours.encode(text).ids == ids and ours.decode(ids) == theirs.decode(ids)
    options = "--model", gguf_file, "--text-only", "--raw", "The capital of France is", "One, two,"
    printed = python(ROOT / "examples/decode.py", *options).stdout
    first = theirs.decode(PROMPT + EXPECTED)
    assert printed.startswith(first) and "\n\nOne, two, three" in printed


@pytest.mark.slow
@pytest.mark.model
@pytest.mark.parametrize(
    ("mix", "formats"),
    [
        ("Q4_K_M", "int8, q4_k, q5_0, q6_k"),
        ("Q5_K_M", "int8, q5_1, q5_k, q6_k"),
        ("IQ4_XS", "iq4_nl, iq4_xs, q5_k"),
    ],
)
def test_llama_cpps_files_decode_on_the_kernels_as_in_plain_jax(
    cpu, gguf_file, tmp_path, mix, formats
):
    pytest.importorskip("llama_cpp", reason="`make peers` installs it")
    path = quantize_gguf(gguf_file, tmp_path / f"{mix}.gguf", mix)
    checkpoint = jax_gemv.load(path)
    config, weights = arrange(checkpoint)
    assert llama_checkpoint.formats(weights) == formats
    found = on_kernels(cpu, Llama(config), weights)
    if mix == "Q4_K_M":
        assert first_two_in_the_emulator(config, weights) == found[:2]

    dequantize = jax.jit(llama_checkpoint.dense)
    for tensor in gguf.GGUFReader(path).tensors:
        expected = gguf.quants.dequantize(tensor.data, tensor.tensor_type)
        assert_same_bits(dequantize(checkpoint[tensor.name]), expected)
        checkpoint[tensor.name] = jax.device_put(expected)
    assert found == in_plain_jax(cpu, *arrange(checkpoint))


def test_the_decoder_names_what_a_folder_lacks(tmp_path):
    with pytest.raises(ValueError, match=r"lacks config\.json"):
        find(str(tmp_path))


TINY = Config(layers=2, kv_heads=2, head_size=16, norm_epsilon=1e-5, rope_rates=rope_rates(16, 1e4))


def tiny_weights(rng):
    def layer():
        shapes = {"qkv": (128, 64), "output": (64, 64), "gate_up": (192, 64), "down": (64, 96)}
        gains = {name: 1 + normal(rng, 64) / 8 for name in ("attention_norm", "mlp_norm")}
        return gains | {name: (normal(rng, shape) / 8,) for name, shape in shapes.items()}

    ends = {"embedding": normal(rng, (50, 64)), "head": normal(rng, (50, 64))}
    return ends | {"norm": np.ones(64, "f4"), "layers": [layer(), layer()]}


def logits_in_numpy(weights, text):
    """After each token, in float64 and with no cache."""

    def normalize(x, gain):
        return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + TINY.norm_epsilon) * gain

    def rotate(heads):
        angles = np.arange(len(text))[:, None, None] * 1e4 ** (-np.arange(8) / 8)
        turned = (heads[..., :8] + 1j * heads[..., 8:]) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag], -1)

    x = wide(weights["embedding"])[text]
    for w in weights["layers"]:
        heads = (normalize(x, w["attention_norm"]) @ w["qkv"][0].T).reshape(len(text), 8, 16)
        keys, values = rotate(heads[:, 4:6]).repeat(2, 1), heads[:, 6:].repeat(2, 1)
        scores = np.exp(np.einsum("qhd,khd->hqk", rotate(heads[:, :4]), keys) / 4)
        scores = np.tril(scores) / np.tril(scores).sum(-1, keepdims=True)
        x = x + np.einsum("hqk,khd->qhd", scores, values).reshape(-1, 64) @ w["output"][0].T
        gate, up = np.split(normalize(x, w["mlp_norm"]) @ w["gate_up"][0].T, 2, -1)
        x = x + (gate / (1 + np.exp(-gate)) * up) @ w["down"][0].T
    return normalize(x, weights["norm"]) @ weights["head"].T


def test_a_batch_of_long_and_short_prompts_matches_numpy(cpu, rng):
    weights = tiny_weights(rng)
    prompts = [rng.integers(0, 50, length).tolist() for length in (250, 3, 128)]
    found, _ = timed(Llama(TINY).generate(weights, prompts, 20))
    for prompt, text in zip(prompts, found, strict=True):
        logits = logits_in_numpy(weights, prompt + text)[len(prompt) - 1 : -1]
        # The cache is f16, which moves logits of about 8 by a few of its 2^-11.
        assert np.all(logits[np.arange(20), text] > logits.max(-1) - 0.03)


def test_the_cache_stays_in_place_and_empty_slots_cost_no_memory(cpu, rng):
    model, weights = Llama(TINY), tiny_weights(rng)
    one = np.zeros(1, np.int32)

    def needed(slots):
        cache = jax.eval_shape(lambda: model.empty_cache(1, slots))
        lowered = Llama.write.lower(model, weights, cache, one, one, jax.random.key(0))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert needed(65536) == needed(2048) < 2048 * 2 * 2 * 2 * 16


def test_bad_requests_are_named():
    with pytest.raises(ValueError, match="Can't generate"):
        next(Llama(TINY).generate({}, [[1], []], 10))
