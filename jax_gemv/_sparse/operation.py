"""A sparse matrix's product as a composite operation.

Its operands are the values (..., entries), `x` (..., K) in the type of the sums, and the indices:
a `BCOO`'s (..., entries, 2), or a `BCSR`'s (..., entries) and its `indptr` (..., rows + 1).
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir

from jax_gemv._product.composite import Composite
from jax_gemv._product.explaining.plan import Plan, record, tagged
from jax_gemv._product.explaining.untaken import listed
from jax_gemv._product.form import sum_dtype
from jax_gemv._product.primitive import varying_alike
from jax_gemv._product.sharding.explicit import in_auto_mode
from jax_gemv._product.xla.fallback import NoKernel
from jax_gemv._runtime.devices import Cpu, Device
from jax_gemv._runtime.native import target

KERNEL = "cpu_sparse"
OTHER_LAYOUT = "the matrix has batch or dense dimensions"
ENTRIES_PER_SCRATCH = 8
"""Measured: clearing and adding up a partial sum costs a fifth of an entry. Beyond twice the
outputs, the threads get room for one for so many entries."""
_SUM_TYPES = ("float32", "float64", "complex64", "complex128")
_VALUE_TYPES = ("bfloat16", "float16", *_SUM_TYPES)


@dataclass(frozen=True)
class Sparse(Composite):
    shape: tuple[int, int]
    is_compressed: bool
    """Whether it is a `BCSR`."""
    transposed: bool
    is_sorted: bool = False
    """Only JAX's own product has a use for this."""
    is_symmetric: bool = False
    PARTS = "JAX's own sparse products"
    IS_DENSE = False

    def rank(self, position: int) -> int:
        return 2 if position == 2 and not self.is_compressed else 1

    def _is_stack(self, arrays: Sequence[Any]) -> bool:
        return any(a.ndim > self.rank(i) for i, a in enumerate(arrays) if i != 1)

    def _for_each_matrix(self, fn: Any, arrays: Sequence[Any]) -> jax.Array:
        """`fn(*arrays)`, mapped over the batch dimensions if the matrix has any."""
        if not self._is_stack(arrays):
            return fn(*arrays)
        batch = arrays[1].shape[:-1]
        for _ in batch:
            fn = jax.vmap(fn)
        own = (a.shape[a.ndim - self.rank(i) :] for i, a in enumerate(arrays))
        return fn(*(jnp.broadcast_to(a, batch + s) for a, s in zip(arrays, own, strict=True)))

    def expand(self, *arrays: Any) -> jax.Array:
        values, x = arrays[:2]
        own = jax.typeof(x).sharding
        if any(size == 0 for size in (*self.shape, values.size, x.size)):
            out = jnp.zeros_like(x, shape=(*x.shape[:-1], self.shape[self.transposed]))
        else:
            product = functools.partial(self._for_each_matrix, self._in_jax)
            out = in_auto_mode(product, own.update(spec=jax.P(*own.spec[:-1], None)), arrays)
        out = listed(out, self._plan("xla", "a gather and a scatter", arrays))
        return varying_alike([out, x])[0]  # JAX's sparse products forget that they vary.

    def _in_jax(self, values: jax.Array, x: jax.Array, *indices: jax.Array) -> jax.Array:
        from jax.experimental.sparse import BCOO, BCSR, bcoo_dot_general

        options: Any = {"shape": self.shape, "indices_sorted": self.is_sorted}
        pairs = indices[0]
        # A BCSR's own product goes only one way, and on a CPU trusts the indices.
        if self.is_compressed:
            pairs = BCSR((values, indices[0], indices[1]), **options).to_bcoo().indices
        # JAX multiplies padding by 0, which lets NaN through.
        values = jnp.where(self._is_inside(*pairs.T), values.astype(x.dtype), 0)
        numbers = ((0 if self.transposed else 1,), (x.ndim - 1,)), ((), ())
        out: Any = bcoo_dot_general(BCOO((values, pairs), **options), x, dimension_numbers=numbers)
        return jnp.moveaxis(out, 0, -1)

    def _is_inside(self, rows: jax.Array, columns: jax.Array) -> jax.Array:
        """Whether each entry isn't padding."""
        height, width = self.shape
        return (rows >= -height) & (rows < height) & (columns >= -width) & (columns < width)

    def tangent(self, arrays: Sequence[Any], position: int, change: jax.Array) -> jax.Array:
        op = self if position == 1 else replace(self, is_symmetric=False)
        return op(*arrays[:position], change, *arrays[position + 1 :])

    def cotangent(self, arrays: Sequence[Any], position: int, given: jax.Array) -> jax.Array:
        if position == 1:
            return replace(self, transposed=not self.transposed)(arrays[0], given, *arrays[2:])
        aval = arrays[0].aval

        def of_values(given: jax.Array, *others: jax.Array) -> jax.Array:
            def linear(values: jax.Array) -> jax.Array:
                return self._for_each_matrix(self._term_by_term, [values, *others])

            like = jnp.zeros_like(others[0], aval.dtype, aval.shape)
            return jax.linear_transpose(linear, like)(given)[0]

        return in_auto_mode(of_values, aval.sharding, given, *map(jnp.asarray, arrays[1:]))

    def _term_by_term(self, values: jax.Array, x: jax.Array, *indices: jax.Array) -> jax.Array:
        """The product again, in operations whose transposes are right under `shard_map`."""
        out = jnp.zeros_like(x, shape=(*x.shape[:-1], self.shape[self.transposed]))
        if 0 in self.shape:
            return out
        if self.is_compressed:
            rows = jnp.zeros_like(indices[0]).at[indices[1]].add(1, mode="drop").cumsum() - 1
            places = rows, indices[0]
        else:
            places = indices[0][:, 0], indices[0][:, 1]
        outputs, inputs = places[::-1] if self.transposed else places
        terms = jnp.where(self._is_inside(*places), values.astype(x.dtype), 0)
        terms *= x.at[..., inputs].get(mode="fill", fill_value=0)
        return out.at[..., outputs].add(terms, mode="drop")

    def _plan(self, kernel: str, reason: str, arrays: Sequence[Any]) -> Plan:
        values, x = arrays[:2]
        kind, shape = "BCSR" if self.is_compressed else "BCOO", "x".join(map(str, self.shape))
        matrix = f"{kind} {values.dtype}[{shape}]{'.T' if self.transposed else ''}"
        vectors, entries = math.prod(x.shape[:-1]), values.shape[-1]
        product = f"{matrix} of {entries} entries @ {vectors} {x.dtype}"
        return Plan(kernel, reason, product, _weights=entries if isinstance(entries, int) else 1)

    def lower_fused(self, ctx: mlir.LoweringRuleContext, device: Device, *operands: Any) -> Any:
        avals: Sequence[Any] = ctx.avals_in
        types = [aval.dtype.name for aval in avals]
        if not isinstance(device, Cpu):
            raise NoKernel(f"no kernel for {device.name} takes a sparse matrix")
        if self._is_stack(avals):
            raise NoKernel(OTHER_LAYOUT)
        if 0 in self.shape:
            raise NoKernel("the product is empty")
        if types[0] not in _VALUE_TYPES or types[1] not in _SUM_TYPES:
            raise NoKernel(f"{KERNEL} doesn't multiply {types[0]} by {types[1]}")
        if set(types[2:]) not in ({"int32"}, {"int64"}):
            raise NoKernel(f"{KERNEL} needs all indices to be int32 or all int64")
        record(plan := self._plan(KERNEL, "reads each entry once", avals))

        def call(values: jax.Array, x: jax.Array, *indices: jax.Array) -> jax.Array:
            columns = x.reshape(-1, x.shape[-1]).T
            outputs = self.shape[self.transposed]
            # Along compressed rows is the faster way, and needs no scratch.
            is_along_rows = self.is_compressed and (self.is_symmetric or not self.transposed)
            scratch = 2 * outputs + len(values) // ENTRIES_PER_SCRATCH
            lengths = outputs, 1 if is_along_rows else scratch
            like = [jax.ShapeDtypeStruct((n, columns.shape[1]), x.dtype) for n in lengths]
            options = {
                "transposed": self.transposed and not is_along_rows,
                "threads": np.int64(device.threads),
            }
            with tagged(plan):
                kernel = jax.ffi.ffi_call(target(KERNEL), like)
                out, _ = kernel(values, columns, *indices, **options)
            return out.T.reshape(*x.shape[:-1], -1)

        return mlir.lower_fun(call, multiple_results=False)(ctx, *operands)


def as_signed(indices: jax.Array, sizes: Sequence[int]) -> jax.Array:
    """As int32 or int64. An unsigned index that is too large for that stays padding."""
    is_unsigned = jnp.issubdtype(indices.dtype, np.unsignedinteger)
    is_wide = indices.dtype.itemsize == 8 or (is_unsigned and max(sizes) >= 2**31)
    dtype = np.int64 if is_wide else np.int32
    signed = indices.astype(dtype)
    return jnp.where(signed < 0, np.iinfo(dtype).max, signed) if is_unsigned else signed


def multiply(op: Sparse, values: Any, x: jax.Array, indices: Sequence[Any], dtype: Any) -> Any:
    """The sums are rounded once, to `dtype`."""
    sums = sum_dtype(dtype, values.dtype, x.dtype)
    indices = [as_signed(each, (*op.shape, values.shape[-1])) for each in indices]
    values = values if values.dtype.name in _VALUE_TYPES else values.astype(sums)
    return op(values, x.astype(sums), *indices).astype(dtype)
