"""JAX's undocumented hook into XLA's partitioner. It is imported only when a program needs it.

It is what lies behind `custom_partitioning`, which itself won't do: that writes an address into
the program, so the persistent cache never hits, and it makes every program with our primitive,
sharded or not, refuse abstract meshes and more than one mesh.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax._src.core import extend_axis_env_nd  # One device's program has its axis names bound.
from jax._src.interpreters.mlir import build_mlir_module_helper, custom_call  # They build it.
from jax._src.lib import xla_client  # It has the partitioners' registry.
from jax._src.xla_bridge import register_plugin_callbacks  # Each plugin has a registry too.
from jax.extend.mlir.dialects import sdy
from jax.interpreters import mlir

Tiling = tuple[tuple[int, ...], ...]
"""For each axis of an array and each device, which part of the axis the device has."""


def partitioned_mesh(
    ctx: mlir.LoweringRuleContext,
) -> tuple[jax.sharding.AbstractMesh, tuple[str, ...]]:
    """A mesh of the program's devices, and those of its axes that the partitioner splits over."""
    context: Any = ctx.module_context.axis_context
    if not isinstance(context, mlir.SPMDAxisContext):
        return jax.sharding.AbstractMesh((context.num_devices,), ("devices",)), ("devices",)
    names = context.mesh.axis_names
    mesh = jax.sharding.AbstractMesh(context.mesh.axis_sizes, names)
    return mesh, tuple(name for name in names if name not in context.manual_axes)


def sharding_rule(
    operands: Sequence[Sequence[Sequence[str]]],
    result: Sequence[Sequence[str]],
    sizes: Mapping[str, int],
    summed: Iterable[str],
) -> Any:
    """Shardy's rule for an einsum. Each array's axes are lists of factors, the major first."""
    used = {factor for array in (*operands, result) for axis in array for factor in axis}
    numbers = {factor: number for number, factor in enumerate(sorted(used))}

    def mapping(array: Sequence[Sequence[str]]) -> Any:
        axes = [sdy.DimMappingAttr.get([numbers[factor] for factor in axis]) for axis in array]
        return sdy.TensorMappingAttr.get(axes)

    return sdy.OpShardingRuleAttr.get(
        factor_sizes=[sizes[factor] for factor in numbers],
        operand_mappings=list(map(mapping, operands)),
        result_mappings=[mapping(result)],
        reduction_factors=sorted(numbers[factor] for factor in summed if factor in used),
        is_custom=True,
    )


def partitioned_call(
    ctx: mlir.LoweringRuleContext, target: str, key: str, operands: Sequence[Any], rule: Any
) -> Sequence[Any]:
    """An operation that the partitioner of this target will replace."""
    out: Any = ctx.avals_out and ctx.avals_out[0]
    types = [mlir.ir.RankedTensorType.get(out.shape, mlir.dtype_to_ir_type(out.dtype))]
    more = {"sdy.sharding_rule": rule}
    return custom_call(
        target, result_types=types, operands=operands, backend_config=key, extra_attributes=more
    ).results


def device_program(
    fn: Callable[..., Any], types: Sequence[Any], mesh: jax.sharding.AbstractMesh, platform: str
) -> bytes:
    """What a partitioner returns: `fn`, lowered for one device. It may `psum` over the mesh."""
    no_mesh = jax.sharding.AbstractMesh((), ())
    with jax.sharding.use_abstract_mesh(no_mesh), jax.disable_jit(False):
        jaxpr = jax.make_jaxpr(fn, axis_env=list(mesh.shape.items()))(*types)
        context = mlir.SPMDAxisContext(mesh, frozenset(mesh.axis_names))  # type: ignore[arg-type]
        with extend_axis_env_nd(mesh.shape.items()):
            module = build_mlir_module_helper(
                jaxpr, name="shard", platforms=[platform], backend=None, axis_context=context
            )
    return mlir.module_to_bytecode(module)


def _tiling(sharding: Any, ndim: int, devices: int) -> Tiling:
    if sharding is None or not sharding.is_tiled():
        return ((0,) * devices,) * ndim
    tiles = np.argsort(sharding.tile_assignment_devices())
    if len(tiles) != devices:
        raise RuntimeError(f"XLA splits over {len(tiles)} devices, where JAX said {devices}.")
    places = np.unravel_index(tiles, sharding.tile_assignment_dimensions())
    return tuple(tuple(axis.tolist()) for axis in places[:ndim])


def _sharding(tiling: Tiling) -> Any:
    counts = [max(places) + 1 for places in tiling]
    if math.prod(counts) == 1:
        return xla_client.HloSharding.replicate()
    proto, replicas = xla_client.OpSharding(), len(tiling[0]) // math.prod(counts)
    proto.type = xla_client.OpSharding.Type.OTHER
    proto.tile_assignment_dimensions = [*counts, replicas] if replicas > 1 else counts
    proto.tile_assignment_devices = np.lexsort(tiling[::-1]).tolist()
    proto.replicate_on_last_tile_dim = replicas > 1
    return xla_client.HloSharding.from_proto(proto)


def register_partitioner(
    target: str,
    count_devices: Callable[[str], int],
    partition: Callable[[str, tuple[Tiling, ...], Tiling], tuple[bytes, Sequence[Tiling], Tiling]],
) -> None:
    """Has XLA replace each `partitioned_call` by a `device_program`, while it compiles.

    Args:
        count_devices: Of the call with this key. Inside a `shard_map` the devices are numbered
            anew for each of its shards, in an order that XLA keeps to itself.
        partition: Takes the key, and the tilings of the operands and the result. It returns the
            program and the tilings that this has, to and from which XLA then moves the arrays.
    """

    def callback(shapes: Any, shardings: Any, out_shape: Any, out: Any, raw_key: bytes) -> Any:
        key, shardings = raw_key.decode(), [*shardings, out]
        given = [
            _tiling(sharding, len(shape.dimensions()), count_devices(key))
            for sharding, shape in zip(shardings, [*shapes, out_shape], strict=True)
        ]
        program, operands, result = partition(key, tuple(given[:-1]), given[-1])
        # XLA's own sharding may list the replicas in another order, and would then move the array.
        *wanted, returned = (
            sharding if new == old and any(map(any, old)) else _sharding(new)
            for sharding, old, new in zip(shardings, given, [*operands, result], strict=True)
        )
        return program, wanted, returned

    register = functools.partial(
        xla_client.register_custom_call_partitioner,
        name=target,
        partition=callback,
        prop_user_sharding=NotImplemented,  # Only GSPMD would call these two.
        infer_sharding_from_operands=NotImplemented,
    )
    register()
    register_plugin_callbacks(register)
