"""A model's way with text: its tokenizer, its chat template, and the tokens that end a text."""

import json
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

CONTROL_TOKEN, USER_TOKEN = 3, 4
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PATTERNS = {"gpt-2": None, "smollm": None, "llama-bpe": _WORDS % "{1,3}", "qwen2": _WORDS % ""}
"""How a text is cut into words, by a GGUF file's name for it. None is GPT-2's way."""


@dataclass(frozen=True)
class Text:
    tokenizer: Any
    ends: frozenset[int]
    template: str | None
    special_tokens: dict[str, str]
    """Those that a template may name, such as `bos_token`."""

    def question(self, content: str) -> list[int]:
        """As a user's message, or as it is if the model has no template."""
        if self.template is None:
            return self.tokenizer.encode(content).ids
        return self.tokenizer.encode(self._rendered(content), add_special_tokens=False).ids

    def _rendered(self, content: str) -> str:
        """The template is a program from a download, so it runs in a sandbox."""
        import jinja2.sandbox

        def fail(message: str) -> None:
            raise jinja2.TemplateError(message)

        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        try:
            return sandbox.from_string(self.template or "").render(
                messages=[{"role": "user", "content": content}],
                add_generation_prompt=True,
                tools=None,
                raise_exception=fail,
                strftime_now=time.strftime,
                **self.special_tokens,
            )
        except jinja2.TemplateError as error:
            raise ValueError(f"The model's chat template failed: {error}. Pass --raw.") from error


def load(path: Path, metadata: dict[str, Any]) -> Text:
    """From a folder's files, or from a GGUF file's metadata."""
    return _from_folder(path) if path.is_dir() else _from_gguf(metadata)


def _from_folder(folder: Path) -> Text:
    from tokenizers import Tokenizer

    def keys(name: str) -> dict[str, Any]:
        path = folder / f"{name}.json"
        return json.loads(path.read_bytes()) if path.exists() else {}

    tokenizer, own = Tokenizer.from_file(str(folder / "tokenizer.json")), keys("tokenizer_config")
    named = {name: own[name] for name in ("bos_token", "eos_token") if own.get(name)}
    named = {
        name: each if isinstance(each, str) else each["content"] for name, each in named.items()
    }
    ends = [tokenizer.token_to_id(named.get("eos_token", ""))]
    for listed in (keys(name).get("eos_token_id") for name in ("config", "generation_config")):
        ends += listed if isinstance(listed, list) else [listed]
    template, file = own.get("chat_template"), folder / "chat_template.jinja"
    if isinstance(template, list):
        template = {each["name"]: each["template"] for each in template}.get("default")
    template = file.read_text("utf-8") if file.exists() else template
    return Text(tokenizer, frozenset(end for end in ends if end is not None), template, named)


def _from_gguf(metadata: dict[str, Any]) -> Text:
    keys = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    tokenizer = _gguf_tokenizer(keys)
    ids = {
        n: keys[f"{n}_token_id"] for n in ("bos", "eos", "eot", "eom") if f"{n}_token_id" in keys
    }
    named = {f"{name}_token": keys["tokens"][id] for name, id in ids.items()}
    ends = {id for name, id in ids.items() if name != "bos"}
    # A file names only one of the tokens with which Llama 3 and Qwen end a text.
    ends |= set(map(tokenizer.token_to_id, ("<|eot_id|>", "<|end_of_text|>", "<|endoftext|>")))
    return Text(tokenizer, frozenset(ends - {None}), metadata.get("tokenizer.chat_template"), named)


def _gguf_tokenizer(keys: dict[str, Any]) -> Any:
    """A byte-level BPE tokenizer."""
    import tokenizers as library
    from tokenizers import pre_tokenizers as steps

    if keys.get("model") != "gpt2" or (kind := keys.get("pre")) not in PATTERNS:
        raise ValueError(
            f"This example knows the tokenizers {', '.join(PATTERNS)}, not "
            f"{keys.get('model')} with {keys.get('pre')}. Pass the model's folder instead."
        )
    tokens, merges = keys["tokens"], [tuple(merge.split(" ")) for merge in keys["merges"]]
    ids, pattern = {token: i for i, token in enumerate(tokens)}, PATTERNS[kind]
    result = library.Tokenizer(library.models.BPE(ids, merges, ignore_merges=kind == "llama-bpe"))
    cuts: list[Any] = [steps.Digits(individual_digits=True)] if kind == "smollm" else []
    cuts += [steps.Split(library.Regex(pattern), "isolated")] if pattern else []
    as_bytes = steps.ByteLevel(add_prefix_space=False, use_regex=not pattern)
    result.pre_tokenizer, result.decoder = (
        steps.Sequence([*cuts, as_bytes]),
        library.decoders.ByteLevel(),
    )
    if kind == "qwen2":
        result.normalizer = library.normalizers.NFC()
    types = list(zip(tokens, keys["token_type"], strict=True))
    result.add_special_tokens([token for token, type in types if type == CONTROL_TOKEN])
    result.add_tokens(
        [library.AddedToken(t, normalized=False) for t, type in types if type == USER_TOKEN]
    )
    keys = {"add_bos_token": kind == "llama-bpe"} | keys
    ends = {end: keys[f"{end}_token_id"] for end in ("bos", "eos") if keys.get(f"add_{end}_token")}
    template = [part for part in ("bos", "$A", "eos") if part in ("$A", *ends)]
    result.post_processor = library.processors.TemplateProcessing(
        template, special_tokens=[*ends.items()]
    )
    return result
