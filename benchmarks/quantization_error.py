"""`quantize` against llama.cpp's quantizer, on SmolLM2-135M. It writes quantization.json.

Each format gets its size, its error in the weights and in the predictions, and its time, all on
one core. The text is the bf16 model's own, sampled from fixed seeds, so no data set is needed.

python benchmarks/quantization_error.py
"""

import argparse
import ctypes
import functools
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import jax
import jax.numpy as jnp
import llama_cpp
import numpy as np
from doc_tables import quantization_table
from jax import Array, lax
from tqdm import tqdm

import jax_gemv
from jax_gemv._measure.timing import eager, race
from jax_gemv._weights.formats import FORMATS, SUPERBLOCK
from jax_gemv._weights.recipes import RECIPES

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import llama_checkpoint
from llama import Llama
from llama_checkpoint import MODEL, SHORT_ROWS, Config, Weights, dense
from llama_plain import Plain

from cpu import machine

TEXTS = 4
LENGTH = 128
FIRST_TOKEN = 504
"""That of "The"."""
TIMED_ROWS = 8192
ROUNDS = 5

CASES: dict[str, tuple[str, int | None]] = {name: (name, 32) for name in RECIPES}
CASES |= {f"{name} per row": (name, None) for name in ("int8", "int4")}
GGML_NAMES = {"int4": "Q4_0", "uint4": "Q4_1", "int8": "Q8_0"}
GGML_NAMES |= {name: name.upper() for name in RECIPES if FORMATS[name].span}
GGML = ctypes.CDLL(str(next(Path(llama_cpp.__file__).parent.glob("lib/libggml-base.*"))))


def ggml_quantize(w: np.ndarray, format: str) -> np.ndarray:
    """With no importance matrix."""
    kind = gguf.GGMLQuantizationType[GGML_NAMES[format]]
    blocks = np.empty(gguf.quant_shape_to_byte_shape(w.shape, kind), np.uint8)
    sizes = map(ctypes.c_int64, (0, *w.shape))
    GGML.ggml_quantize_chunk(int(kind), w.ctypes, blocks.ctypes, *sizes, None)
    return blocks


def ggml_round(w: np.ndarray, format: str) -> tuple[np.ndarray, int]:
    """The weights after quantizing, and their bytes."""
    blocks, back = ggml_quantize(w, format), np.empty_like(w)
    read = GGML["dequantize_row_" + GGML_NAMES[format].lower().replace("_k", "_K")]
    read(blocks.ctypes, back.ctypes, ctypes.c_int64(w.size))
    return back, blocks.nbytes


def quantize(w: np.ndarray, format: str, group_size: int | None) -> jax_gemv.QuantizedMatrix:
    return jax_gemv.quantize(w, format, group_size=FORMATS[format].group_size or group_size)


def our_round(w: np.ndarray, format: str, group_size: int | None) -> tuple[np.ndarray, int]:
    q = quantize(w, format, group_size)
    return np.asarray(jax.jit(dense)(q)), q.nbytes


@functools.partial(jax.jit, static_argnums=0)
def sample(config: Config, weights: Weights, key: Array) -> Array:
    model = Llama(config)

    def body(carry: Any, position: Array) -> Any:
        cache, token = carry
        starts = jnp.full(TEXTS, position)
        logits, cache = model.logits(weights, cache, token[:, None], starts)
        return (cache, jax.random.categorical(jax.random.fold_in(key, position), logits)), token

    start = model.empty_cache(TEXTS, LENGTH), jnp.full(TEXTS, FIRST_TOKEN)
    return lax.scan(body, start, jnp.arange(LENGTH))[1].T


@functools.partial(jax.jit, static_argnums=0)
def predict(config: Config, weights: Weights, texts: Array) -> Array:
    """The log-probabilities after each token, for the whole texts at once, in plain JAX."""
    model, cache = Plain(config), Llama(config).empty_cache(TEXTS, LENGTH)
    x, positions = weights["embedding"][texts], jnp.broadcast_to(jnp.arange(LENGTH), texts.shape)
    for w, own in zip(weights["layers"], cache, strict=True):
        x, _ = model.layer(w, [each.astype(jnp.float32) for each in own], x, positions)
    return jax.nn.log_softmax(model.normalize(x, weights["norm"]) @ weights["embedding"].T)


@jax.jit
def divergence(expected: Array, found: Array) -> Array:
    return jnp.sum(jnp.exp(expected) * (expected - found), axis=-1).mean()


def squares(array: np.ndarray) -> float:
    return float(np.einsum("ij,ij->i", array, array).sum(dtype=np.float64))


class Model:
    """Its matrices are joined into two: `long` has the rows of 1536, and `short` those of 576."""

    def __init__(self) -> None:
        self.config, self.weights = llama_checkpoint.load(llama_checkpoint.find(MODEL))
        matrices = [w for w in jax.tree.leaves(self.weights) if w.dtype == jnp.bfloat16]
        rows = [np.asarray(w).reshape(-1, w.shape[-1]) for w in matrices]
        self.long, self.short = (
            np.concatenate([w for w in rows if (w.shape[1] % SUPERBLOCK == 0) == fits], dtype="f4")
            for fits in (True, False)
        )

    def predict(self, long: np.ndarray, short: np.ndarray) -> Array:
        left = {joined.shape[1]: joined.ravel() for joined in (long, short)}

        def replace(w: Array) -> Any:
            if w.dtype != jnp.bfloat16:  # The norms' gains are f32.
                return w
            taken, left[w.shape[-1]] = np.split(left[w.shape[-1]], [w.size])
            return taken.reshape(w.shape)

        return predict(self.config, jax.tree.map(replace, self.weights), self.texts)

    @functools.cached_property
    def texts(self) -> Array:
        return sample(self.config, self.weights, jax.random.key(0))

    @functools.cached_property
    def expected(self) -> Array:
        return self.predict(self.long, self.short)

    def errors(self, round: Callable[..., tuple[np.ndarray, int]], format: str) -> dict[str, Any]:
        """`bits` and `rms_error` are of the long rows, which every format fits."""
        long, nbytes = round(self.long, format)
        short, _ = round(self.short, SHORT_ROWS.get(format, format))
        return {
            "bits": 8 * nbytes / long.size,
            "rms_error": (squares(long - self.long) / squares(self.long)) ** 0.5,
            "kl": float(divergence(self.expected, self.predict(long, short))),
        }


def measure(model: Model, name: str) -> dict[str, Any]:
    """In the race, both sides read the same f32 NumPy array, and allocate their results."""
    (format, group_size), w = CASES[name], model.long[:TIMED_ROWS]
    error: dict[str, Any] = {"fallback": SHORT_ROWS.get(format), "llama_cpp": None}
    error["ours"] = model.errors(functools.partial(our_round, group_size=group_size), format)
    if name not in GGML_NAMES:
        return {"error": error, "time": {"ratio": None}}
    error["llama_cpp"] = model.errors(ggml_round, format)
    runs = {
        "ours": eager(lambda w: quantize(w, format, group_size), [w]),
        "peer": eager(lambda w: ggml_quantize(w, format), [w]),
    }
    ours, peer = race(runs, ROUNDS).values()
    return {"error": error, "time": {"ratio": peer.speedup_over(ours)}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--formats", nargs="+", choices=CASES, default=list(CASES), metavar="NAME")
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks"))
    arguments = parser.parse_args()
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # Before XLA starts its threads.
    jax.config.update("jax_platforms", "cpu")
    arguments.output.mkdir(parents=True, exist_ok=True)
    model, about = Model(), machine() | {"device": "one core"}
    results = {name: measure(model, name) for name in tqdm(arguments.formats, leave=False)}
    document = {"machine": about, "model": MODEL, "formats": results}
    (arguments.output / "quantization.json").write_text(json.dumps(document, indent=1) + "\n")
    print(quantization_table(arguments.output))


if __name__ == "__main__":
    main()
