"""Plans along which letters a product is split, from where its arrays lie, on any kind of mesh."""

import collections
import math
from collections.abc import Sequence

import numpy as np

from jax_gemv._product.form import Form, Operands
from jax_gemv._product.sharding.shards import cuts_groups

Places = tuple[int, ...]
"""For each device, which part of an axis it has."""
Tiling = tuple[Places, ...]
"""The places of each of an array's axes."""
Split = dict[str, Places]
"""The places of each letter that is split."""


def count(places: Places) -> int:
    return max(places) + 1


def _are_independent(splits: Sequence[Places]) -> bool:
    """Whether every combination of parts is on equally many devices."""
    found = collections.Counter(zip(*splits, strict=True))
    return len(found) == math.prod(map(count, splits)) and len(set(found.values())) == 1


def plan_split(operands: Operands, form: Form, a: Tiling, x: Tiling, result: Tiling) -> Split:
    """The matrix's letters are split as it is. The others follow the result, or else `x`."""
    sizes = form.sizes(operands)
    split = {axis: places for axis, places in zip(form.axes.a, a, strict=True) if any(places)}
    if cuts_groups(operands, form, {axis: count(places) for axis, places in split.items()}):
        # Nothing can read half a group, so the devices exchange their columns for rows.
        columns = split.pop(form.axes.a[-1])
        rows = np.array(split.get(form.axes.a[-2], 0))
        split[form.axes.a[-2]] = tuple((rows * count(columns) + columns).tolist())
    for axis, places in zip(form.out_axes + form.axes.x, result + x, strict=True):
        is_free = axis not in form.axes.a and axis not in split and any(places)
        is_even = sizes[axis] % count(places) == 0
        if is_free and is_even and _are_independent([*split.values(), places]):
            split[axis] = places
    return split
