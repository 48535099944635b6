"""Tensors that no reader took, but without which a layer would give wrong numbers."""

import re
from collections.abc import Iterator, Mapping

import numpy as np

_HARMLESS = re.compile(
    r"""(.*[._])?(
        bias | tid2eid  # The model's own parameters. The second is a router's table of experts.
        | (input|output|activation|act|[qkv]|kv|prob)_(global_)?(scale|scale_ub|zero_point)
        | qscale_act  # These two lines say how a runtime may round its activations.
        | wf(_unsqueeze_zero|_unsqueeze_neg_one)?  # GPTQ's constants for unpacking.
        | weight_(input|output)\.\w+  # A transform that is already fused into the weight.
    )""",
    re.VERBOSE,
)
_FACTOR = re.compile(r"scale|zero_point|biases|absmax|quant_state|SCB")
_PACKED = (".qweight", ".weight_packed")


def changes_layers(what: str, how: str) -> ValueError:
    return ValueError(
        f"{what} says that its runtime {how}. The weights alone would give wrong numbers, so use a "
        "checkpoint that was made without this."
    )


def check(name: str, weight: str) -> None:
    """For a tensor that lies beside a quantized weight."""
    if not _HARMLESS.fullmatch(name):
        raise ValueError(
            f"tensor {name!r} lies beside the quantized {weight!r}, and may change what that layer "
            "computes. jax_gemv doesn't know how to apply it, so use a checkpoint without it."
        )


def owners(name: str, separators: str) -> Iterator[str]:
    """Each start of the name that ends before one of the separators."""
    return (name[:end] for end, character in enumerate(name) if character in separators)


def may_be_codes(tensor: np.ndarray) -> bool:
    """Whether it is a matrix of integers or of 8-bit floats."""
    return tensor.ndim >= 2 and (tensor.dtype.kind in "iu" or "float8" in tensor.dtype.name)


def raw_codes(tensors: Mapping[str, np.ndarray]) -> tuple[str, str] | None:
    """The name of codes that would pass for weights, and that of a factor which they need."""
    for name in tensors:
        if _HARMLESS.fullmatch(name):
            continue
        for owner in owners(name, "._"):
            ending = name[len(owner) :]
            # Such as `experts.up_proj` with `experts.up_proj_scale`, or `l.weight` with `l.scales`.
            weights = (owner, f"{owner}.weight") if ending[0] == "." else (owner,)
            for weight in weights if _FACTOR.search(ending) else ():
                if weight in tensors and may_be_codes(tensors[weight]):
                    return weight, name
    return None


def check_no_codes(tensors: Mapping[str, np.ndarray], cause: str) -> None:
    """For tensors that are about to be returned as the arrays that they are."""
    if packed := [name for name in tensors if name.endswith(_PACKED)]:
        raise ValueError(f"tensor {packed[0]!r} is packed, but {cause}")
    if found := raw_codes(tensors):
        raise ValueError(f"tensor {found[0]!r} holds codes, as {found[1]!r} shows, but {cause}")
