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
import warnings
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
from jax_gemv._product.sharding.shards import Shards, runs_of_codes, stored_sizes
from jax_gemv._product.sharding.split import Tiling, count, plan_split
from jax_gemv._runtime import settings
from jax_gemv._runtime.devices import Device
from jax_gemv._util import jax_internals

TARGET = "jax_gemv_unpartitioned"
OnOneDevice = Callable[[Operands, Form, Device], jax.Array]


@dataclasses.dataclass(frozen=True)
class _Placeholder:
    """What `_partition` needs of the lowering. It runs later, and maybe on another thread."""

    types: Operands
    tunings: Any
    platform: str
    mesh: jax.sharding.AbstractMesh
    automatic_axes: tuple[str, ...]
    """The mesh's others are those of a `shard_map` around the product."""
    run: OnOneDevice
    form: Form
    device: Device
    recorder: Recorder | None
    """What collects the shards' plans."""

    @property
    def devices(self) -> int:
        return math.prod(self.mesh.shape[name] for name in self.automatic_axes)


_placeholders: dict[str, _Placeholder] = {}


@functools.cache
def _source_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[2].rglob("*.py")):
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
    return _hooks().sharding_rule([*operands, [["devices"]]], result, factors, summed)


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
    split = plan_split(held.types, form, tilings[0], tilings[1], result)
    counts = {axis: count(places) for axis, places in split.items()}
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
        module = _hooks().device_program(program, local, held.mesh, held.platform)
    return module, wanted, tiling(None)


def _part_of(whole: Any, tiling: Tiling) -> jax.ShapeDtypeStruct:
    sizes = zip(whole.shape, map(count, tiling), strict=True)
    return jax.ShapeDtypeStruct([math.ceil(size / parts) for size, parts in sizes], whole.dtype)


def _lower(ctx: mlir.LoweringRuleContext, *values: Any, **params: Any) -> Any:
    avals: Sequence[Any] = ctx.avals_in
    types = params["form"].axes.fill(jax.ShapeDtypeStruct(v.shape, v.dtype) for v in avals)
    platform, (mesh, axes) = jax_internals.platforms(ctx)[0], _hooks().partitioned_mesh(ctx)
    held = _Placeholder(types, settings.tuning.value, platform, mesh, axes, **params)
    key = _key(held)
    _placeholders[key] = held
    # Split over all devices, this tells each one its number in the tilings.
    numbers = mlir.ir_constant(np.arange(held.devices, dtype=np.int32))
    return _hooks().partitioned_call(ctx, TARGET, key, [*values, numbers], _rule(held))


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


@functools.cache
def _hooks() -> Any:
    """None, with a warning, if a newer JAX has moved them."""
    try:
        from jax_gemv._util import jax_partitioner as hooks

        hooks.register_partitioner(TARGET, lambda key: _placeholders[key].devices, _partition)
    except (ImportError, AttributeError, TypeError) as error:
        message = (
            f"jax_gemv can't reach the partitioner of JAX {jax.__version__} ({error}), so XLA gets "
            "automatically sharded products. Upgrade jax-gemv, or use a mesh with explicit axes."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return None
    return hooks


def has_partitioner() -> bool:
    """Only Shardy follows our rule, and JAX lets users switch it off."""
    return getattr(jax.config, "jax_use_shardy_partitioner", True) and _hooks() is not None


def partitioned(
    run: OnOneDevice, operands: Operands, form: Form, device: Device, recorder: Recorder | None
) -> jax.Array:
    """Runs the product on each shard that XLA chooses. It must have no permutation."""
    arrays = operands.present()
    return _placeholder_p.bind(*arrays, run=run, form=form, device=device, recorder=recorder)
