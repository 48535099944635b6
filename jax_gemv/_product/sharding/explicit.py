"""Products over explicit mesh axes: their result's sharding, and running them shard by shard."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jax_gemv._product.form import STACK, Form, Operands
from jax_gemv._product.sharding.shards import Run, Shards, cuts_groups
from jax_gemv._product.sharding.split import Places, plan_split

MeshAxes = dict[str, tuple[str, ...]]
"""The mesh axes over which each letter is split."""


def _split(axes: str, sharding: NamedSharding) -> MeshAxes:
    parts = zip(axes, sharding.spec.partitions, strict=False)
    return {axis: part if isinstance(part, tuple) else (part,) for axis, part in parts if part}


def _spec(axes: Iterable[str | None], split: MeshAxes) -> PartitionSpec:
    return PartitionSpec(*(axis and split.get(axis) for axis in axes))


def _mesh_of(avals: Iterable[Any]) -> jax.sharding.AbstractMesh:
    """The mesh in the operands' types, which is empty on one device."""
    meshes = (aval.sharding.mesh for aval in avals)
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())


def explicit_axes(mesh: jax.sharding.AbstractMesh) -> tuple[str, ...]:
    kinds = zip(mesh.axis_names, mesh.axis_types or (), strict=True)
    return tuple(name for name, kind in kinds if kind == AxisType.Explicit)


def shards(mesh: Any, names: Iterable[str]) -> int:
    return math.prod(mesh.shape[name] for name in names)


def canonical_sharding(sharding: Any, ndim: int, *operands: Any) -> NamedSharding | None:
    """`out_sharding` on an abstract mesh, with an entry for each of the result's axes."""
    if sharding is None:
        return None
    if isinstance(sharding, NamedSharding):
        mesh, spec = sharding.mesh.abstract_mesh, sharding.spec
    else:
        mesh, spec = _mesh_of(map(jax.typeof, operands)), sharding
    parts = tuple(spec.partitions)
    unknown = set(jax.tree.leaves(parts)) - set(explicit_axes(mesh))
    if unknown or len(parts) > ndim:
        raise ValueError(
            f"out_sharding {spec} doesn't fit a result with {ndim} dimensions on the explicit mesh "
            f"axes {explicit_axes(mesh)}. Set a mesh with explicit axes by jax.set_mesh."
        )
    return NamedSharding(mesh, spec.update(partitions=parts + (None,) * (ndim - len(parts))))


def result_sharding(avals: Operands, form: Form) -> NamedSharding:
    """As for `jnp.matmul`: an axis keeps its operands' split, and a split sum must be asked for."""
    split: MeshAxes = {}
    for name, aval in avals.named().items():
        for axis, names in _split(getattr(form.axes, name), aval.sharding).items():
            is_summed = axis not in form.out_axes and axis != STACK
            is_ambiguous = axis in split and (split[axis] != names or (is_summed and name == "x"))
            if is_ambiguous and form.out_sharding is None:
                raise _ambiguous(avals, "contracting" if is_summed else "batch")
            split[axis] = names
    if form.out_sharding is not None:
        return form.out_sharding
    used = [name for axis in form.out_axes for name in split.get(axis, ())]
    if len(used) != len(set(used)):
        raise _ambiguous(avals, "result's")
    return NamedSharding(_mesh_of(avals.present()), _spec(form.out_axes, split))


def _ambiguous(avals: Operands, which: str) -> ValueError:
    shown = ", ".join(f"{name}: {aval.str_short(True)}" for name, aval in avals.named().items())
    return ValueError(
        f"The {which} dimensions are sharded so that the result's sharding is ambiguous ({shown}). "
        "Pass out_sharding, such as out_sharding=jax.P()."
    )


def in_auto_mode(fn: Callable[..., Any], out_sharding: Any, *args: Any) -> Any:
    """Runs plain JAX code on explicitly sharded arrays, leaving their partitioning to XLA."""
    mesh = _mesh_of(map(jax.typeof, jax.tree.leaves(args)))
    if not explicit_axes(mesh):
        return fn(*args)
    # An array that was made before the mesh was set has none in its type.
    out_sharding = jax.tree.map(
        lambda own: NamedSharding(mesh, own.spec) if own.mesh.empty else own, out_sharding
    )
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(fn, axes=explicit_axes(mesh), out_sharding=out_sharding)(
            *args
        )


def _planned(operands: Operands, form: Form, out_sharding: NamedSharding) -> MeshAxes:
    """`plan_split`, in the names of the mesh's axes."""
    mesh, names_of = out_sharding.mesh, {}
    grid = dict(zip(mesh.axis_names, np.indices(mesh.axis_sizes), strict=True))

    def places(names: tuple[str, ...]) -> Places:
        parts = np.zeros(mesh.axis_sizes, int)
        for name in names:
            parts = parts * mesh.shape[name] + grid[name]
        names_of[found := tuple(parts.ravel().tolist())] = names
        return found

    shardings = jax.typeof(operands.a).sharding, jax.typeof(operands.x).sharding, out_sharding
    tilings = (
        tuple(places(_split(axes, sharding).get(axis, ())) for axis in axes)
        for axes, sharding in zip((*form.axes[:2], form.out_axes), shardings, strict=True)
    )
    return {axis: names_of[found] for axis, found in plan_split(operands, form, *tilings).items()}


def _counts(split: MeshAxes, mesh: Any) -> dict[str, int]:
    return {axis: shards(mesh, names) for axis, names in split.items()}


def has_readable_shards(operands: Operands, form: Form) -> bool:
    """Not if they cut through the matrix's groups, or through columns that act-order scatters."""
    sharding = jax.typeof(operands.a).sharding
    counts = _counts(_split(form.axes.a, sharding), sharding.mesh)
    is_scattered = operands.permutation is not None and form.axes.a[-1] in counts
    return not is_scattered and not cuts_groups(operands, form, counts)


def per_shard(run: Run, operands: Operands, form: Form, out_sharding: NamedSharding) -> jax.Array:
    """Runs the product on each shard of the explicit axes."""
    mesh, split = out_sharding.mesh.abstract_mesh, _planned(operands, form, out_sharding)
    parts = Shards(operands, form, _counts(split, mesh))
    summed = tuple(name for axis in parts.summed for name in split[axis])
    specs = operands.fill(_spec(parts.split_axes(name), split) for name in operands.named())

    def shard(local: Operands) -> jax.Array:
        return parts.product(
            run,
            local,
            lambda axis: lax.axis_index(split[axis]),
            lambda total: lax.psum(total, summed),
        )

    with jax.sharding.use_abstract_mesh(mesh):
        out = jax.shard_map(
            shard,
            in_specs=(specs,),
            out_specs=_spec(parts.split_axes(), split),
            axis_names=set(explicit_axes(mesh)),
            check_vma=False,
        )(jax.reshard(operands, specs))
        return jax.reshard(out, out_sharding)
