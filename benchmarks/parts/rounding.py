"""The benchmark's part for what rounding the activations does to a model's predictions."""

import jax
import numpy as np
import peers
from cpu_report import Column, Goal, Result, shown, table
from scipy.special import log_softmax

from parts.generation import PEER, file_of, llama_cpp_step

# isort: split
import llama_checkpoint
from llama import Llama

TOKENS = 512
START = [504]
"""The token of "The"."""


def divergence(case: str) -> Result:
    """From the predictions with whole activations, on a text that the model sampled."""
    from peers import ggml

    ggml.silence_llama_cpp()
    config, weights = llama_checkpoint.load(path := file_of(*case.split()))
    columns = Llama(config, temperature=1).generate(weights, [START], TOKENS - len(START))
    text = np.hstack([[START], *columns]).astype(np.int32)

    def ours(precision: str | None) -> np.ndarray:
        """Both caches are f32, since f16's own rounding would hide that of the products."""
        model = Llama(config, precision)
        cache = jax.tree.map(lambda part: part.astype(np.float32), model.empty_cache(1, TOKENS))
        start, after_each = np.zeros(1, np.int32), np.arange(TOKENS)
        return np.asarray(jax.jit(model.logits)(weights, cache, text, start, after_each)[0], float)

    step = llama_cpp_step(path, flash_attention=False, has_f32_cache=True)
    theirs = np.array([step([token], i).astype(float) for i, token in enumerate(text[0].tolist())])
    exact = log_softmax(ours(None), -1)
    own, peer = (
        float(np.sum(np.exp(exact) * (exact - log_softmax(found, -1)), -1).mean())
        for found in (ours("default"), theirs)
    )
    goals = [Goal("KL with 16 bits", own, 1e-5, at_most=True), Goal(f"KL of {PEER}", peer, 0)]
    return Result({}, goals)


def _figure(name: str) -> Column:
    return lambda result: shown(result.figure(name), ".1e")


CASES = [f"135M {mix}" for mix in ("Q8_0", "Q4_0", "Q4_K_M")]
PARTS = {"rounding": (divergence, CASES if "ggml" in peers.INSTALLED else [])}
_COLUMNS = {"Our 16 bits": _figure("16 bits"), f"{PEER}'s 8 bits": _figure(PEER)}
TABLES = {"rounding": table("rounding", "SmolLM2", _COLUMNS)}
