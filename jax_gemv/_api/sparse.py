"""What `matvec` and `vecmat` do with a `BCSR` or a `BCOO`."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_gemv._api import arguments
from jax_gemv._api.arguments import Options, compiled_when_eager
from jax_gemv._planning.selection import refused
from jax_gemv._sparse.operation import KERNEL, Sparse, as_signed, multiply


def options(precision: Any, out_dtype: Any, out_sharding: Any, kernel: str | None) -> Options:
    is_own = isinstance(kernel, str) and kernel == KERNEL
    checked = arguments.options(precision, out_dtype, out_sharding, None if is_own else kernel)
    if not is_own and kernel not in (None, "xla"):
        raise refused(str(kernel), "needs a dense or quantized matrix", [KERNEL, "xla"])
    return checked._replace(kernel=kernel)


@compiled_when_eager
def product(static: tuple[bool, str, Options], a: Any, x: Any) -> jax.Array:
    """Of `a` and `x`, or with `transposed`, of `conj(x)` and `a`."""
    transposed, structure, options = static
    promoted = jnp.result_type(a.data, x)
    dtype = arguments.result_dtype(promoted, options.out_dtype)
    x = jnp.asarray(x).astype(promoted)
    x = x.conj() if transposed else x
    is_plain = a.ndim == 2 and not a.n_batch and not a.n_dense
    a, x = (a, x) if is_plain else _as_stack(a, x)
    values, *indices = jax.tree.leaves(a)
    traits = len(indices) == 2, transposed, a.indices_sorted, structure == "symmetric"
    op = Sparse(None, options.kernel, a.shape[-2:], *traits)
    out = multiply(op, jnp.asarray(values), x, indices, dtype)
    out = out if is_plain else out[0]
    return out if options.out_sharding is None else jax.sharding.reshard(out, options.out_sharding)


def _as_stack(a: Any, x: jax.Array) -> tuple[Any, jax.Array]:
    """A `BCOO` that is sparse in its last two dimensions alone. Both get a new one in front."""
    from jax.experimental.sparse import BCOO, BCSR

    # JAX's conversions overflow narrow indices, and drop a batch dimension that is broadcast.
    n = a.n_batch
    whole = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, a.shape[:n] + leaf.shape[n:]), a)
    values, *indices = jax.tree.leaves(whole)
    indices = [as_signed(each, (*a.shape, a.nse)) for each in indices]
    a = jax.tree.unflatten(jax.tree.structure(a), [values, *indices])
    a = a.to_bcoo() if isinstance(a, BCSR) else a
    a = a.update_layout(n_batch=a.ndim - 2, n_dense=0, on_inefficient=None)
    batch = jnp.broadcast_shapes(a.shape[:-2], x.shape[:-1])
    stack = BCOO((a.data[None], a.indices[None]), shape=(1, *a.shape))
    return stack, jnp.broadcast_to(x, (1, *batch, x.shape[-1]))
