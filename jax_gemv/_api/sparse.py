"""What `matvec` and `vecmat` do with a `BCSR` or a `BCOO`."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_gemv._api import arguments
from jax_gemv._api.arguments import Options, compiled_when_eager, shape_of
from jax_gemv._planning.selection import refused
from jax_gemv._product.explaining.plan import Plan
from jax_gemv._product.explaining.untaken import listed
from jax_gemv._product.form import sum_dtype
from jax_gemv._sparse.operation import KERNEL, OTHER_LAYOUT, Sparse, jax_product, multiply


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
    if a.ndim == 2 and not a.n_batch and not a.n_dense:
        values, *indices = jax.tree.leaves(a)
        traits = len(indices) == 2, transposed, a.indices_sorted, structure == "symmetric"
        op = Sparse(None, options.kernel, a.shape, *traits)
        out = multiply(op, jnp.asarray(values), x, indices, dtype)
    elif options.kernel == KERNEL:
        raise refused(KERNEL, f"can't run here: {OTHER_LAYOUT}", ["xla"])
    else:
        reason = f"JAX's own product: {OTHER_LAYOUT}"
        plan = Plan("xla", reason, f"{a} @ {x.dtype}{list(shape_of(x))}", _weights=a.data.size)
        out = listed(_in_any_layout(a, x, transposed).astype(dtype), plan)
    return out if options.out_sharding is None else jax.sharding.reshard(out, options.out_sharding)


def _in_any_layout(a: Any, x: jax.Array, transposed: bool) -> jax.Array:
    """JAX contracts no dense dimension, and batches over no sparse one."""
    from jax.experimental import sparse

    a = a.to_bcoo() if isinstance(a, sparse.BCSR) else a
    if a.n_dense or a.n_batch < a.ndim - 2:
        a = a.update_layout(n_batch=max(a.n_batch, a.ndim - 2), n_dense=0, on_inefficient=None)
    a = a.astype(sum_dtype(x.dtype))

    def one(a: Any, x: jax.Array) -> jax.Array:
        """Maps over the batch dimensions that both have."""
        if a.ndim == 2:
            return jax_product(a, x, transposed)
        axis = x.ndim - a.ndim + 1
        if a.shape[0] == 1:
            return one(sparse.bcoo_squeeze(a, dimensions=(0,)), x)
        return jax.vmap(one, (0, axis), axis)(a, x)

    batch = jnp.broadcast_shapes(a.shape[:-2], x.shape[:-1])
    return one(a, jnp.broadcast_to(x, (*batch, x.shape[-1])).astype(a.dtype))
