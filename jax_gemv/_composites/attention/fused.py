"""Lowers attention to one call of `cpu_attention`. `src/cpu/attention_call.cc` is the other end."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir

from jax_gemv._composites.attention.inputs import FAR, Inputs, Window, rank_of
from jax_gemv._product.explaining.plan import Plan, record, tagged
from jax_gemv._product.lowering.folding import Source, source_of
from jax_gemv._product.xla.fallback import NoKernel
from jax_gemv._runtime.devices import Cpu
from jax_gemv._runtime.native import target

KERNEL = "cpu_attention"
MOST_BATCH_AXES = 8
"""As `kMostBatchAxes` in C++."""


def _caches(values: Inputs, avals: Inputs) -> tuple[Source, Source]:
    """Where they lie. A head's elements must follow each other, and both need one type."""

    def sources(*types: str) -> tuple[Source, Source]:
        def allows(source: Source) -> bool:
            is_whole = source.strides[-1] == 1 or avals.key.shape[-1] == 1
            return is_whole and source.aval.dtype.name in types

        dtype = avals.query.dtype
        key = source_of(values.key, avals.key, dtype, allows)
        return key, source_of(values.value, avals.value, dtype, allows)

    key, value = sources("float32", "bfloat16", "float16")
    return (key, value) if key.aval.dtype == value.aval.dtype else sources(avals.key.dtype.name)


def _strides(name: str, source: Source, avals: Inputs) -> np.ndarray:
    """One for each batch axis of the result, and then the operand's own."""
    has_index = avals.index is not None
    added = len(source.strides) - rank_of(name, has_index)
    outer = [0] * (avals.query.ndim - 4 - added) + list(source.strides[:added])
    own = list(source.strides[added:])
    if name in ("key", "value"):
        layer, batch, slot, head, _ = own if has_index else [0, *own]
        own = [batch, layer, slot, head]
    return np.array(outer + (own or [0]), np.int64)


def lower(
    ctx: mlir.LoweringRuleContext, values: Inputs, avals: Inputs, window: Window, cpu: Cpu
) -> Sequence[Any]:
    *batch, tokens, heads, size = avals.query.shape
    slots, keys, _ = avals.key.shape[-3:]
    if avals.query.dtype != np.float32:
        raise NoKernel(f"{KERNEL} sums in float32, not in {avals.query.dtype}")
    if len(batch) > MOST_BATCH_AXES or max(slots, tokens) > FAR:
        raise NoKernel(f"{KERNEL} takes at most {MOST_BATCH_AXES} batch axes and {FAR} slots")

    key, value = _caches(values, avals)
    sources = {"key": key, "query": Source(values.query, avals.query, ()), "value": value}
    for name in [name for name in avals.named() if name not in sources]:
        aval = getattr(avals, name)

        def is_as_typed(source: Source, aval: Any = aval) -> bool:
            return source.aval.dtype == aval.dtype

        sources[name] = source_of(getattr(values, name), aval, aval.dtype, is_as_typed)
    strides = {
        name: _strides(name, each, avals) for name, each in sources.items() if name != "query"
    }
    layers = (1 if avals.index is None else each.shape[-5] for each in (avals.key, avals.value))
    sizes = dict(zip(("layers", "value_layers"), layers, strict=True))
    sizes |= {"slots": slots, "kv_heads": keys, "threads": cpu.threads, **window._asdict()}

    product = f"{key.aval.dtype}[{slots}x{keys}x{size}] for {tokens} x {heads} queries"
    product = f"attention on {f'{math.prod(batch)} x ' if math.prod(batch) > 1 else ''}{product}"
    reason = "reads each visible key and value once, and writes out no scores"
    record(plan := Plan(KERNEL, reason, product, _weights=slots * keys * size, _leaves=2))

    def call(*arrays: jax.Array) -> jax.Array:
        out = jax.ShapeDtypeStruct(avals.query.shape, np.float32)
        integers = {name: np.int64(each) for name, each in sizes.items()}
        with tagged(plan):
            return jax.ffi.ffi_call(target(KERNEL), out)(*arrays, **strides, **integers)

    own = ctx.replace(avals_in=[each.aval for each in sources.values()])
    return mlir.lower_fun(call, multiple_results=False)(own, *(s.value for s in sources.values()))
