"""What attention is computed from."""

from typing import Any, NamedTuple

import numpy as np

FAR = int(np.iinfo(np.int32).max)
"""A window of this size hides nothing."""


class Inputs(NamedTuple):
    """The operands, or None. `vmap` may put further axes in front, which broadcast."""

    key: Any
    """`(B, S, K, H)`, or with an index `(L, B, S, K, H)`"""
    query: Any
    """`(B, T, N, H)`, already scaled, in the type of the sums"""
    value: Any
    index: Any = None
    value_index: Any = None
    """That of the values' layer, where it isn't known to be the keys'."""
    bias: Any = None
    """This and the mask broadcast to `(B, N, T, S)`."""
    mask: Any = None
    token_counts: Any = None
    """This and the next are `(B,)`."""
    slot_counts: Any = None

    @property
    def index_of_values(self) -> Any:
        return self.index if self.value_index is None else self.value_index

    def named(self) -> dict[str, Any]:
        return {name: array for name, array in self._asdict().items() if array is not None}


class Window(NamedTuple):
    """Token `t` sees no slot before `t - before`, or after `t + after`."""

    before: int = FAR
    after: int = FAR


def rank_of(name: str, has_index: bool) -> int:
    """Without the axes that `vmap` has added."""
    if name in ("key", "value"):
        return 4 + has_index
    return {"index": 0, "value_index": 0, "token_counts": 1, "slot_counts": 1}.get(name, 4)
