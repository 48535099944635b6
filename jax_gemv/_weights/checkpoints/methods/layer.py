"""`Layer`: the tensors of one quantized layer, each checked as it is taken."""

from dataclasses import dataclass
from types import EllipsisType
from typing import Any

import numpy as np

FLOATS = ("float16", "bfloat16", "float32")
_TEXT_CONFIGS = ("text_config", "llm_config", "language_config")


@dataclass(frozen=True)
class Layer:
    name: str
    parts: dict[str, np.ndarray]
    """By the endings of their names."""
    tensors: dict[str, np.ndarray]
    """All of the model's."""
    config: dict[str, Any]

    def model_size(self, key: str) -> int | None:
        """One of the language model's sizes, if the config has it."""
        for part in *(self.config.get(name) for name in _TEXT_CONFIGS), self.config:
            if isinstance(part, dict) and type(part.get(key)) is int:
                return part[key]
        return None

    def which(self, *endings: str) -> str:
        """The one of these endings that the layer has, or else the first."""
        found = [ending for ending in endings if ending in self.parts]
        self.refuse(*found[1:])
        return (found or endings)[0]

    def refuse(self, *endings: str) -> None:
        """These parts belong to the method, but the layer's scheme would pass over them."""
        for ending in endings:
            if ending in self.parts:
                raise ValueError(
                    f"its part {self.name + ending!r} isn't supported beside its other parts."
                )

    def take(
        self, ending: str, dtypes: tuple[str, ...], *shape: int | EllipsisType | None
    ) -> np.ndarray:
        """In `shape`, None is any size, and a leading `...` any number of them."""
        if ending not in self.parts:
            raise ValueError(f"its part {self.name + ending!r} is missing.")
        part = self.parts[ending]
        wanted = (None,) * (part.ndim - len(shape) + 1) + shape[1:] if ... in shape else shape
        fits = len(wanted) == part.ndim and all(
            size in (None, found) for size, found in zip(wanted, part.shape, strict=True)
        )
        if part.dtype.name not in dtypes or not fits or part.size == 0:
            sizes = ", ".join({None: "n", ...: "..."}.get(size, str(size)) for size in shape)  # type: ignore[arg-type]
            raise ValueError(
                f"its part {self.name + ending!r} is {part.dtype}{list(part.shape)}, but the "
                f"config and its other parts call for {' or '.join(dtypes)} of shape [{sizes}]."
            )
        return part

    def number(self, ending: str) -> np.float32:
        """A part that holds one finite float, and not 0."""
        part = self.take(ending, FLOATS, ...)
        if part.size != 1 or not np.isfinite(part).all() or not part.all():
            found = part.item() if part.size == 1 else f"of shape {list(part.shape)}"
            raise ValueError(
                f"its part {self.name + ending!r} is {found}, but must be one finite number, not 0."
            )
        return np.float32(part.item())


def before(name: str, *endings: str) -> str | None:
    """The name without its ending, if it has one of these."""
    return next((name.removesuffix(end) for end in endings if name.endswith(end)), None)


def count(length: int, size: int) -> int:
    """How many runs of this size cover that length."""
    return -(-length // size)


def rows_of(stack: np.ndarray) -> np.ndarray:
    return stack.reshape(-1, stack.shape[-1])
