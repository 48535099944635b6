"""Products under automatic sharding, where only the compiler finds out where the shards lie.

The lowering leaves a placeholder, with a rule by which XLA propagates shardings through it as
through a dot. XLA's partitioner then calls `_partition`, which returns one device's program.
"""

import collections
import dataclasses
import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_gemv._planning.tuning import entries_in_force
from jax_gemv._product.explaining.plan import Recorder
from jax_gemv._product.form import WEIGHTS, Form, Operands, with_its_types, without
from jax_gemv._product.sharding.shards import Shards, cuts_groups, runs_of_codes, stored_sizes
from jax_gemv._runtime import settings
from jax_gemv._runtime.devices import Device
from jax_gemv._util import jax_internals
from jax_gemv._util.jax_internals import Places, Tiling

TARGET = "jax_gemv_unpartitioned"
OnOneDevice = Callable[[Operands, Form, Device], jax.Array]


@dataclasses.dataclass(frozen=True)
class _Placeholder:
    """What `_partition` needs of the lowering. It runs later, and maybe on another thread."""

    run: OnOneDevice
    types: Operands
    form: Form
    device: Device
    tunings: Any
    platform: str
    mesh: jax.sharding.AbstractMesh
    automatic_axes: tuple[str, ...]
    """The mesh's others are those of a `shard_map` around the product."""
    recorder: Recorder | None
    """What collects the shards' plans."""

    @property
    def devices(self) -> int:
        return math.prod(self.mesh.shape[name] for name in self.automatic_axes)


_placeholders: dict[str, _Placeholder] = {}


@functools.cache
def _source_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _key(held: _Placeholder) -> str:
    """A digest of all that decides the shards' programs, and the same in every process.

    The persistent compilation cache sees only this, since it is asked before those are planned.
    """
    facts = (
        dataclasses.astuple(held.form),
        [(aval.shape, aval.dtype.name) for aval in held.types.present()],
        (held.device, held.platform, held.mesh.shape_tuple, held.automatic_axes),
        entries_in_force(),
        _source_digest(),
        held.recorder and held.recorder.number,
    )
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _rule(held: _Placeholder) -> Any:
    """The einsum, without the ties that would make XLA cut through a group or a block."""
    form, sizes = held.form, held.form.sizes(held.types)
    stored, factors = stored_sizes(held.types, form), dict(sizes)
    packed = form.axes.a[-1] if form.format else None
    if packed:
        factors[packed] = runs_of_codes(held.types, form)

    def dimension(name: str, axis: str, size: int) -> list[str]:
        own = f"{name}'s {axis}"
        if axis != packed:
            is_tied = size == sizes[axis]
        else:
            is_tied = factors[axis] > 1 and (
                name == "a" if name in WEIGHTS else size == stored[axis]
            )
        if is_tied and size == factors[axis]:
            return [axis]
        factors[own] = size // factors[axis] if is_tied else size
        return [axis, own] if is_tied else [own]

    def array(name: str, axes: str, shape: Sequence[int]) -> list[list[str]]:
        return [dimension(name, axis, size) for axis, size in zip(axes, shape, strict=True)]

    operands = [array(n, getattr(form.axes, n), t.shape) for n, t in held.types.named().items()]
    result = array("result", form.out_axes, form.out_shape)
    factors["devices"] = held.devices
    summed = without(form.axes.x, form.out_axes)
    return jax_internals.sharding_rule([*operands, [["devices"]]], result, factors, summed)


def _count(places: Places) -> int:
    return max(places) + 1


def _are_independent(splits: Sequence[Places]) -> bool:
    """Whether every combination of parts is on equally many devices."""
    found = collections.Counter(zip(*splits, strict=True))
    return len(found) == math.prod(map(_count, splits)) and len(set(found.values())) == 1


def _plan_split(held: _Placeholder, given: Operands, result: Tiling) -> dict[str, Places]:
    """The matrix's letters are split as it is. The others follow the result, or else `x`."""
    form, sizes = held.form, held.form.sizes(held.types)
    split = {axis: places for axis, places in zip(form.axes.a, given.a, strict=True) if any(places)}
    if cuts_groups(held.types, form, {axis: _count(places) for axis, places in split.items()}):
        # Nothing can read half a group, so the devices exchange their columns for rows.
        columns = split.pop(form.axes.a[-1])
        rows = np.array(split.get(form.axes.a[-2], 0))
        split[form.axes.a[-2]] = tuple((rows * _count(columns) + columns).tolist())
    for axis, places in zip(form.out_axes + form.axes.x, result + given.x, strict=True):
        is_free = axis not in form.axes.a and axis not in split and any(places)
        is_even = sizes[axis] % _count(places) == 0
        if is_free and is_even and _are_independent([*split.values(), places]):
            split[axis] = places
    return split


def _ranks(keys: Sequence[Any]) -> list[int]:
    """For each key, how many equal ones come before it."""
    seen: dict[Any, itertools.count[int]] = collections.defaultdict(itertools.count)
    return [next(seen[key]) for key in keys]


@functools.lru_cache(maxsize=256)  # Like layers ask for the same.
def _partition(
    key: str, tilings: tuple[Tiling, ...], result: Tiling
) -> tuple[bytes, list[Tiling], Tiling]:
    """One device's program, and how its operands and its result are to be split."""
    held = _placeholders[key]
    form, devices = held.form, range(held.devices)
    split = _plan_split(held, form.axes.fill(tilings[:-1]), result)
    counts = {axis: _count(places) for axis, places in split.items()}
    shards = Shards(held.types, form, counts)
    # Inside a `shard_map`, XLA doesn't tell which device is which, so a sum must take them all.
    sums_all = held.mesh.size > held.devices and bool(shards.summed)
    if sums_all:
        shards = Shards(held.types, form, counts, whole_result=True)

    def parts(axes: str) -> list[tuple[int, ...]]:
        return [tuple(split[axis][device] for axis in axes) for device in devices]

    replicas = _ranks(parts("".join(split)))
    groups = collections.defaultdict(list)
    for device, part in enumerate(parts(without("".join(split), shards.summed))):
        groups[part, replicas[device]].append(device)

    def program(*arrays: jax.Array) -> jax.Array:
        *operands, (device,) = arrays

        def add_up(total: jax.Array) -> jax.Array:
            if not sums_all:
                return lax.psum(total, held.automatic_axes, axis_index_groups=[*groups.values()])
            if any(replicas):
                total = jnp.where(jnp.array(replicas)[device] == 0, total, jnp.zeros_like(total))
            return lax.psum(total, held.automatic_axes)

        return shards.product(
            lambda operands, form: held.run(operands, form, held.device),
            form.axes.fill(operands),
            lambda axis: jnp.array(split[axis], np.int32)[device],
            add_up,
        )

    def tiling(name: str | None) -> Tiling:
        whole = (0,) * held.devices
        return tuple(whole if axis is None else split[axis] for axis in shards.split_axes(name))

    wanted = [*map(tiling, held.types.named()), (tuple(devices),)]
    types = [*held.types.present(), jax.ShapeDtypeStruct((held.devices,), np.int32)]
    local = list(map(_part_of, types, wanted))
    with (
        settings.tuning(held.tunings),
        settings.explanation(held.recorder),
        with_its_types(form, held.types.present()),
    ):
        module = jax_internals.device_program(program, local, held.mesh, held.platform)
    return module, wanted, tiling(None)


def _part_of(whole: Any, tiling: Tiling) -> jax.ShapeDtypeStruct:
    sizes = zip(whole.shape, map(_count, tiling), strict=True)
    return jax.ShapeDtypeStruct([math.ceil(size / count) for size, count in sizes], whole.dtype)


def _lower(
    ctx: mlir.LoweringRuleContext, *values: Any, run: OnOneDevice, form: Form, device: Device
) -> Any:
    avals: Sequence[Any] = ctx.avals_in
    types = form.axes.fill(jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals)
    platform, (mesh, axes) = jax_internals.platforms(ctx)[0], jax_internals.partitioned_mesh(ctx)
    tunings, recorder = settings.tuning.value, settings.explanation.value
    recorder = recorder if recorder and recorder.compiles else None
    held = _Placeholder(run, types, form, device, tunings, platform, mesh, axes, recorder)
    key = _key(held)
    _placeholders[key] = held
    # Split over all devices, this tells each one its number in the tilings.
    numbers = mlir.ir_constant(np.arange(held.devices, dtype=np.int32))
    return jax_internals.partitioned_call(ctx, TARGET, key, [*values, numbers], _rule(held))


_placeholder_p = Primitive(TARGET)
_placeholder_p.def_abstract_eval(
    lambda a, x, *others, form, **_: x.update(
        shape=form.out_shape,
        dtype=form.out_dtype,
        weak_type=form.weak_type,
        sharding=x.sharding.update(spec=jax.P()),
    )
)
mlir.register_lowering(_placeholder_p, _lower)
jax_internals.register_partitioner(TARGET, lambda key: _placeholders[key].devices, _partition)


def partitioned(run: OnOneDevice, operands: Operands, form: Form, device: Device) -> jax.Array:
    """Runs the product on each shard that XLA chooses. It must have no permutation."""
    return _placeholder_p.bind(*operands.present(), run=run, form=form, device=device)
