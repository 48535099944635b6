"""The benchmark's part for examples/llama.py against llama.cpp, from the same GGUF file."""

import dataclasses
import functools
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import peers
from cpu_report import Column, Goal, Result, ratio, shown, table
from peers.llama_files import convert_to_gguf, quantize_gguf

import jax_gemv
from jax_gemv._measure.cases import OURS, READ
from jax_gemv._measure.timing import Contender, eager
from jax_gemv._runtime import native

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "examples"))
import llama_checkpoint  # noqa: E402
import llama_text  # noqa: E402
from llama import CALL_TOKENS, Llama  # noqa: E402

FILES = ROOT / "build/models"
PROMPT_TOKENS = 512
TOKENS = 4 * CALL_TOKENS
SLOTS = 2048
MANY_SLOTS = 8192
ROUNDS = 15
PROMPT_ROUNDS = 5
PEER = "llama.cpp"
CASES = [f"{size} {mix}" for size in ("135M", "360M") for mix in ("BF16", "Q8_0", "Q4_0", "Q4_K_M")]
TEXT = "The days of the week are Monday, Tuesday, Wednesday, Thursday, Friday and so on. "
"""Repeated, it leaves no doubt about the next token, however an engine rounds."""

Steps = tuple[Callable[[], int], Callable[[], list[int]]]
"""One function reads the prompt and gives the next token; the other, the tokens after that."""


def file_of(size: str, mix: str) -> Path:
    path = FILES / f"SmolLM2-{size}-{mix}.gguf"
    if path.exists():
        return path
    FILES.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(".part")
    if mix == "BF16":
        convert_to_gguf(llama_checkpoint.find(f"HuggingFaceTB/SmolLM2-{size}-Instruct"), unfinished)
    else:
        quantize_gguf(file_of(size, "BF16"), unfinished, mix)
    return unfinished.rename(path)


def in_jax(model: Llama, weights: Any, prompt: list[int], slots: int) -> Steps:
    cache, first = model.empty_cache(1, slots), np.zeros(1, np.int32)
    given, key = (
        (np.array([prompt], np.int32), np.array([len(prompt)], np.int32)),
        jax.random.key(0),
    )

    def read() -> int:
        nonlocal cache, first
        first, cache = model.read(weights, cache, *given, key)
        return int(first[0])

    def write() -> list[int]:
        nonlocal cache
        tokens, token = [], np.asarray(first)
        for start in range(len(prompt), len(prompt) + TOKENS, CALL_TOKENS):
            found, cache = model.write(weights, cache, token, np.array([start], np.int32), key)
            token = np.asarray(found)[:, -1]
            tokens += np.asarray(found)[0].tolist()
        return tokens

    return read, write


def llama_cpp_step(
    path: Path, flash_attention: bool, has_f32_cache: bool = False
) -> Callable[[list[int], int], np.ndarray]:
    """A function from some tokens and their position to the logits after them."""
    import llama_cpp as lc

    model = lc.llama_model_load_from_file(bytes(path), lc.llama_model_default_params())
    options = lc.llama_context_default_params()
    options.n_threads = options.n_threads_batch = peers.THREADS
    options.n_ctx, options.flash_attn_type = SLOTS, int(flash_attention)
    options.type_k = options.type_v = lc.GGML_TYPE_F32 if has_f32_cache else lc.GGML_TYPE_F16
    context = lc.llama_init_from_model(model, options)
    vocabulary = lc.llama_vocab_n_tokens(lc.llama_model_get_vocab(model))

    def step(tokens: list[int], start: int) -> np.ndarray:
        lc.llama_memory_seq_rm(lc.llama_get_memory(context), 0, start, -1)
        array = (lc.llama_token * len(tokens))(*tokens)
        if lc.llama_decode(context, lc.llama_batch_get_one(array, len(tokens))):
            raise RuntimeError("llama_decode failed")
        logits = lc.llama_get_logits_ith(context, -1)
        return np.ctypeslib.as_array(logits, (vocabulary,))

    weakref.finalize(step, lambda: (lc.llama_free(context), lc.llama_model_free(model)))
    return step


def one_at_a_time(step: Callable[[list[int], int], np.ndarray], prompt: list[int]) -> Steps:
    """`step` gives the logits after some tokens, which start at a position."""
    first = 0

    def read() -> int:
        nonlocal first
        return (first := int(step(prompt, 0).argmax()))

    def write() -> list[int]:
        tokens = [first]
        for position in range(len(prompt), len(prompt) + TOKENS):
            tokens.append(int(step(tokens[-1:], position).argmax()))
        return tokens[1:]

    return read, write


def per_token(step: Callable[[], Any], tokens: int) -> Contender:
    return dataclasses.replace(eager(lambda _: step()), products=tokens)


def generation(case: str) -> Result:
    from peers import ggml

    ggml.silence_llama_cpp()
    path = file_of(*case.split())
    checkpoint = jax_gemv.load(path)
    tokenizer = llama_text.load(path, checkpoint.metadata).tokenizer
    prompt = tokenizer.encode(TEXT * PROMPT_TOKENS).ids[:PROMPT_TOKENS]
    config, weights = llama_checkpoint.arrange(checkpoint)
    ours = functools.partial(in_jax, Llama(config), weights, prompt)
    engines = {OURS: ours(SLOTS), f"{MANY_SLOTS} slots": ours(MANY_SLOTS)}
    for name, is_on in (("with", True), ("without", False)):
        engines[f"{PEER} {name} flash attention"] = one_at_a_time(
            llama_cpp_step(path, is_on), prompt
        )
    # llama.cpp rounds the activations, so its tokens may part from ours later on.
    starts = {name: (read(), write()[0]) for name, (read, write) in engines.items()}
    if len(set(starts.values())) > 1:
        raise ArithmeticError(f"The engines disagree on the first tokens of {case}: {starts}")

    nbytes = sum(leaf.nbytes for leaf in jax.tree.leaves(weights))
    timings = peers.race(
        {n: per_token(write, TOKENS) for n, (_, write) in engines.items()}, ROUNDS, nbytes
    )
    readers = {n: read for n, (read, _) in engines.items() if n.startswith((OURS, PEER))}
    prompts = {f"prompt, {name}": per_token(read, len(prompt)) for name, read in readers.items()}
    timings = peers.race(prompts, PROMPT_ROUNDS, nbytes) | timings
    slowdown = timings[OURS].speedup_over(timings[f"{MANY_SLOTS} slots"])
    reading = timings[f"prompt, {OURS}"].speedup_over(peers.fastest(timings, f"prompt, {PEER}"))
    goals = [
        Goal("decoding against llama.cpp", peers.lead_over(timings, PEER), 1.4),
        Goal(
            "prompt against llama.cpp",
            reading,
            1 if native.load("_cpu").has_amx() or "BF16" in case else 1.25,
        ),
        Goal(f"time with {MANY_SLOTS} slots", slowdown, 1.15, at_most=True),
    ]
    return Result.of(timings, *goals)


def rate(library: str, unit: str = "") -> Column:
    return lambda result: shown(1 / result.best(library), ".0f", unit)


_COLUMNS = {
    "Prompt: ours": rate(f"prompt, {OURS}"),
    f"Prompt: {PEER}": rate(f"prompt, {PEER}"),
    "Prompt: ratio": ratio("prompt"),
    "Decoding: a read": rate(READ),
    "Ours": rate(OURS),
    PEER: rate(PEER),
    "Ratio": ratio("decoding"),
    f"Time with {MANY_SLOTS} slots": ratio("slots"),
}
PARTS = {"generation": (generation, CASES if "ggml" in peers.INSTALLED else [])}
TABLES = {"generation": table("generation", "SmolLM2", _COLUMNS)}
