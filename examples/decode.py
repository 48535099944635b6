"""Asks a Llama or Qwen model: a GGUF file or a model's name in, and text out as it comes.

pip install ".[examples]"
python examples/decode.py "What is the capital of France?" --weights int8
python examples/decode.py --raw "One, two," "Monday," --model SmolLM2-135M-Instruct-Q4_K_M.gguf

The model itself is in llama.py.
"""

import argparse
import itertools
from collections.abc import Iterable

import llama_checkpoint
import llama_text
import numpy as np
from llama import Llama
from llama_checkpoint import FORMATS, MODEL
from llama_plain import MultiplyAndSum, timed

import jax_gemv


def show(text: llama_text.Text, starts: list[list[int]], columns: Iterable[np.ndarray]) -> None:
    """Prints the first text as it comes, and the others when all have ended."""
    found: list[list[int]] = [[] for _ in starts]
    shown, texts = 0, []
    for tokens in columns:
        found = [own + more for own, more in zip(found, tokens.tolist(), strict=True)]
        kept = (itertools.takewhile(lambda token: token not in text.ends, own) for own in found)
        texts = [
            text.tokenizer.decode([*start, *own]) for start, own in zip(starts, kept, strict=True)
        ]
        # A character may span tokens, and decodes as U+FFFD until its last one has come.
        first = texts[0].rstrip("\ufffd")
        print(first[shown:], end="", flush=True)
        shown = len(first)
        if all(map(text.ends.intersection, found)):
            break
    print(texts[0][shown:], *texts[1:], sep="\n\n")


def main() -> None:
    parser = argparse.ArgumentParser(description="Generates text with jax-gemv.")
    parser.add_argument(
        "prompt", nargs="*", default=["What is the capital of France?"], help="a batch"
    )
    parser.add_argument("--model", default=MODEL, help="a name on the hub, a folder or a GGUF file")
    parser.add_argument(
        "--weights", choices=FORMATS, type=str.lower, help="default: as quantized, or bf16"
    )
    parser.add_argument("--raw", action="store_true", help="continue the prompt, with no template")
    parser.add_argument("--tokens", type=int, default=64, help="the most to generate")
    parser.add_argument("--temperature", type=float, default=0, help="default: the likeliest token")
    parser.add_argument("--seed", type=int, default=0, help="for a temperature")
    parser.add_argument("--text-only", action="store_true", help="skip the timed runs")
    arguments = parser.parse_args()
    if arguments.tokens < 1 or not all(arguments.prompt) or not arguments.temperature >= 0:
        parser.error("give a prompt, at least 1 for --tokens, and at least 0 for --temperature")
    try:
        path = llama_checkpoint.find(arguments.model)
        checkpoint = jax_gemv.load(path)
        config, weights = llama_checkpoint.arrange(checkpoint, arguments.weights)
        text = llama_text.load(path, checkpoint.metadata)
        is_raw = arguments.raw or text.template is None
        prompts = [
            text.tokenizer.encode(p).ids if is_raw else text.question(p) for p in arguments.prompt
        ]
    except ImportError as error:
        parser.error(f'{error}. Install the example\'s needs: pip install ".[examples]"')
    except (OSError, ValueError) as error:
        parser.error(str(error))
    del checkpoint

    def generate(kind: type[Llama]) -> Iterable[np.ndarray]:
        model = kind(config, temperature=arguments.temperature)
        return model.generate(weights, prompts, arguments.tokens, arguments.seed)

    show(text, [prompt if is_raw else [] for prompt in prompts], generate(Llama))
    if arguments.text_only:
        return
    speeds = []
    for kind in (Llama, MultiplyAndSum):
        # Plain JAX gets one call's tokens, since it can take seconds for each quantized one.
        calls = None if kind is Llama else 2
        list(itertools.islice(generate(kind), 2))  # Compiles it.
        speeds.append(timed(itertools.islice(generate(kind), calls)))
    (tokens, ours), (same, plain) = speeds
    tokens = [each[: len(same[0])] for each in tokens]
    print(f"\n{ours:7.1f} tokens/s  jax-gemv, {llama_checkpoint.formats(weights)} weights")
    print(f"{plain:7.1f} tokens/s  plain JAX: {'the same' if same == tokens else 'other'} tokens")


if __name__ == "__main__":
    main()
