"""Other people's models, unmodified, through `quantize_model` and `accelerate`.

    make models                                # all of them, in an environment of their own
    python benchmarks/models.py gpt2 solvers   # some, of: gpt2 whisper llama solvers speed

Each must give the logits of plain JAX on the dequantized weights, and its decoding step must
write out no weight. GPT-2 and whisper-tiny are downloaded, 700 MB in all; the Llama has random
weights. The solvers' programs must need no more temporaries than without `accelerate`.
"""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download

import jax_gemv
from jax_gemv._accelerate.showing import dequantized, is_quantized
from jax_gemv._measure.timing import eager, race, temporaries
from jax_gemv._util.table import as_text

FORMAT = "q4_k"
CONTEXT = 64
TIMED_TOKENS = 16
TOLERANCE = 1e-4
"""Of the logits' norm. Both sides sum the same f32 terms, in different orders, in each layer."""


class Model(NamedTuple):
    step: Callable[..., Any]
    """`(params, token, cache) -> (logits, cache)`."""
    params: Any
    token: jax.Array
    cache: Any


def pretrained(kind: Any, name: str, dtype: Any) -> tuple[Any, Any]:
    """The checkpoints are PyTorch's, whose names and layouts transformers maps to Flax's."""
    from safetensors.numpy import load_file
    from transformers.modeling_flax_pytorch_utils import convert_pytorch_state_dict_to_flax

    model = kind(kind.config_class.from_pretrained(name), dtype=dtype)
    tensors = load_file(hf_hub_download(name, "model.safetensors"))
    found = convert_pytorch_state_dict_to_flax(tensors, model)

    def pick(path: Any, like: jax.Array) -> jax.Array:
        return jnp.asarray(functools.reduce(lambda tree, key: tree[key.key], path, found), dtype)

    return model, jax.tree.map_with_path(pick, model.params)


def gpt2(dtype: Any = jnp.float32) -> Model:
    from transformers import FlaxGPT2LMHeadModel

    model, params = pretrained(FlaxGPT2LMHeadModel, "openai-community/gpt2", dtype)

    def step(params: Any, token: jax.Array, cache: Any) -> Any:
        position = cache["transformer"]["h"]["0"]["attn"]["cache_index"].reshape(1, 1)
        mask = jnp.ones((1, CONTEXT), int)
        out = model(
            token, mask, position, params=params, past_key_values=jax.tree.map(lambda a: a, cache)
        )
        return out.logits, out.past_key_values

    return Model(step, params, jnp.array([[464]]), model.init_cache(1, CONTEXT))


def whisper() -> Model:
    from transformers import FlaxWhisperForConditionalGeneration

    kind = FlaxWhisperForConditionalGeneration
    model, params = pretrained(kind, "openai/whisper-tiny", jnp.float32)
    heard = model.encode(jax.random.normal(jax.random.key(0), (1, 80, 3000)) / 4, params=params)

    def step(params: Any, token: jax.Array, cache: Any) -> Any:
        heard, past = cache
        position = past["model"]["decoder"]["layers"]["0"]["self_attn"]["cache_index"]
        out = model.decode(
            token,
            (heard,),
            decoder_attention_mask=jnp.ones((1, CONTEXT), int),
            decoder_position_ids=position.reshape(1, 1),
            past_key_values=jax.tree.map(lambda a: a, past),
            params=params,
        )
        return out.logits, (heard, out.past_key_values)

    cache = heard.last_hidden_state, model.init_cache(1, CONTEXT, heard)
    return Model(step, params, jnp.array([[model.config.decoder_start_token_id]]), cache)


def llama() -> Model:
    os.environ["KERAS_BACKEND"] = "jax"
    import keras
    import keras_hub

    keras.utils.set_random_seed(0)
    layers, width, heads, shared_heads = 4, 1024, 16, 4
    backbone = keras_hub.models.LlamaBackbone(32000, layers, heads, width, 2816, shared_heads)
    model = keras_hub.models.LlamaCausalLM(backbone, preprocessor=None)

    def step(params: Any, token: jax.Array, cache: Any) -> Any:
        past, position = cache
        with keras.StatelessScope(state_mapping=list(zip(model.weights, params, strict=True))):
            logits, _, past = model.call_with_cache(token, past, position)
        return logits, (past, position + 1)

    past = jnp.zeros((1, layers, 2, CONTEXT, shared_heads, width // heads))
    params = [weight.value for weight in model.weights]
    return Model(step, params, jnp.array([[1]]), (past, jnp.array(0)))


def check(name: str, model: Model) -> list[str]:
    step, params, token, cache = model
    small = jax_gemv.quantize_model(step, params, token, cache, format=FORMAT)
    fast, plain = jax_gemv.accelerate(step, dequantize=True), jax.jit(step)
    weights = [leaf for leaf in jax.tree.leaves(small, is_leaf=is_quantized) if is_quantized(leaf)]

    dense, ours, theirs, errors = dequantized(small, np.dtype(np.float32)), cache, cache, []
    for _ in range(8):
        (got, ours), (expected, theirs) = fast(small, token, ours), plain(dense, token, theirs)
        errors.append(float(jnp.linalg.norm(got - expected) / jnp.linalg.norm(expected)))
        token = expected.argmax(-1).astype(token.dtype)
    if not np.max(errors) <= TOLERANCE:
        raise ArithmeticError(f"{name}'s logits are off by {np.max(errors):.1e}.")

    plans = jax_gemv.explain(fast, small, token, cache)
    written = [plan for plan in plans if plan._copied_by == "dequantize"]
    print(plans, end="\n\n")
    if written:
        raise MemoryError(f"{name}'s step writes out {len(written)} matrices.")
    formats = sorted({getattr(leaf, "matrix", leaf).format for leaf in weights})
    sizes = (sum(leaf.nbytes for leaf in jax.tree.leaves(tree)) for tree in (params, small))
    return [
        name,
        f"{len(weights)} in {', '.join(formats)}",
        "{:.0f} to {:.0f} MB".format(*(size / 1e6 for size in sizes)),
        f"{np.max(errors):.1e}",
        f"{temporaries(fast, small, token, cache) / 1e6:.2f} MB",
        f"{temporaries(plain, params, token, cache) / 1e6:.2f} MB",
    ]


def solvers() -> str:
    import diffrax
    import lineax
    from ott.geometry.geometry import Geometry
    from ott.problems.linear.linear_problem import LinearProblem
    from ott.solvers.linear.sinkhorn import Sinkhorn

    def normal_equations(a: jax.Array, x: jax.Array) -> jax.Array:
        solver = lineax.Normal(lineax.CG(rtol=1e-5, atol=1e-5))
        return lineax.linear_solve(lineax.MatrixLinearOperator(a), x, solver).value.sum()

    def ode(a: jax.Array, x: jax.Array) -> jax.Array:
        term = diffrax.ODETerm(lambda t, y, a: -a.T @ y)
        return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 1, 0.5, x, a, max_steps=4).ys.sum()

    def transport(a: jax.Array, x: jax.Array) -> jax.Array:
        problem = LinearProblem(Geometry(kernel_matrix=a, epsilon=1.0), x / x.sum())
        return Sinkhorn(lse_mode=False, max_iterations=20)(problem).f.sum()

    size, rows = 2048, []
    a = jnp.eye(size) + jax.random.uniform(jax.random.key(0), (size, size)) / size
    x = jax.random.uniform(jax.random.key(1), (size,), minval=1, maxval=2)
    for fn in (normal_equations, ode, transport):
        fast = jax_gemv.accelerate(fn)
        pairs = {fn.__name__: (fn, fast)}
        if fn is not transport:
            pairs[f"gradient of {fn.__name__}"] = jax.grad(fn, 1), jax.grad(fast, 1)
        for name, (plain, ours) in pairs.items():
            expected, got = (jax.jit(side)(a, x) for side in (plain, ours))
            if not jnp.linalg.norm(got - expected) <= 1e-3 * jnp.linalg.norm(expected):
                raise ArithmeticError(f"{name} gives {got}, not {expected}.")
            before, after = (temporaries(side, a, x) for side in (plain, ours))
            if after > before + a.nbytes / 20:
                raise MemoryError(f"{name} needs {after} bytes of temporaries, up from {before}.")
            plans = jax_gemv.explain(ours, a, x)
            steps = {plan._copied_by for plan in plans if (plan.copied_bytes or 0) >= a.nbytes}
            taken = sum(plan.kernel != "xla" for plan in plans)
            sizes = (f"{size / a.nbytes:.1%}" for size in (before, after))
            rows.append([name, str(taken), *sizes, ", ".join(steps)])
    return as_text(["program", "kernels", "plain temporaries", "accelerated", "copied by"], rows)


def speed() -> str:
    """Greedy decoding, a call for each token, with the bf16 model's own types on both sides."""
    step, params, first, empty = gpt2(jnp.bfloat16)
    small = jax_gemv.quantize_model(step, params, first, empty, format=FORMAT)

    def greedy(params: Any, token: jax.Array, cache: Any) -> Any:
        logits, cache = step(params, token, cache)
        return logits.argmax(-1).astype(token.dtype), cache

    fast = jax.jit(jax_gemv.accelerate(greedy, dequantize=jnp.bfloat16))

    def decode(params: Any) -> jax.Array:
        token, cache = first, empty
        for _ in range(TIMED_TOKENS):
            token, cache = fast(params, token, cache)
        return token

    timings = race({"bf16": eager(decode, [params]), FORMAT: eager(decode, [small])})
    rows = [
        [
            name,
            f"{timing.seconds / TIMED_TOKENS * 1e3:.1f} ms",
            f"{timing.speedup_over(timings['bf16']):.2f}x",
        ]
        for name, timing in timings.items()
    ]
    return as_text(["GPT-2 under accelerate", "a token", "speed-up"], rows)


MODELS = {"gpt2": gpt2, "whisper": whisper, "llama": llama}
TABLES = {"solvers": solvers, "speed": speed}


def main(names: list[str]) -> None:
    if unknown := set(names) - {*MODELS, *TABLES}:
        sys.exit(f"{', '.join(unknown)} is unknown. Choose from: {' '.join([*MODELS, *TABLES])}.")
    if rows := [check(name, MODELS[name]()) for name in names if name in MODELS]:
        header = ["model", "quantized leaves", "size", "logits' error", "temporaries", "plain"]
        print(as_text(header, rows))
    for name in names:
        if name in TABLES:
            print(f"\n{TABLES[name]()}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or [*MODELS, *TABLES])
