"""Which way round a stack of experts is stored, where it is a parameter and not a linear layer.

Some models store `(experts, in, out)`, and Transformers has written some of them both ways. So the
shapes decide.
"""

from jax_gemv._weights.checkpoints.methods.layer import Layer

_KNOWN_TRANSPOSED = ("qwen3_vl_moe", "gpt_oss", "llama4", "aria", "ergo", "openai_privacy_filter")
"""The starts of the model types whose experts are `(experts, in, out)` in some or all files."""


def are_transposed(layer: Layer) -> bool:
    """For a layer whose codes are the tensor with its own name."""
    stack, (parent, dot, own) = layer.parts[""], layer.name.rpartition(".")
    if stack.ndim < 3:
        return False
    up, down = (layer.tensors.get(parent + dot + name) for name in ("gate_up_proj", "down_proj"))
    if own in ("gate_up_proj", "down_proj") and up is not None and down is not None:
        match up.shape[-2:], down.shape[-2:]:
            case (rows, columns), (down_rows, down_columns):
                if (rows, columns) == (2 * down_columns, down_rows):
                    return False
                if (rows, columns) == (down_columns, 2 * down_rows):
                    return True
    rows, columns = stack.shape[-2:]
    width = layer.model_size("hidden_size")
    if rows != columns and width in (rows, columns) and ("up" in own or "down" in own):
        return width == (rows if "up" in own else columns)
    model = str(layer.config.get("model_type"))
    # Only Transformers 5 writes Qwen3-VL's the other way round, and it always gives its version.
    version = str(layer.config.get("transformers_version", "4"))
    if model.startswith("qwen3_vl_moe") and version.partition(".")[0] == "4":
        return True
    if model.startswith(_KNOWN_TRANSPOSED):
        raise ValueError(
            f"the experts of a {model} model may be stored as (in, out) or as (out, in), and "
            "neither the other projection nor the config's 'hidden_size' tells which. Pass the "
            "whole model's folder."
        )
    return False
