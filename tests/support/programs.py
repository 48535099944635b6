"""Programs in which XLA could quietly copy the matrix, and how to compile them without data."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.compute_on import compute_on

import jax_gemv
from jax_gemv import gemv, matvec, vecmat

SIZE = 4096


def computed_on(target):
    """`compute_on` as a decorator. Its arguments changed in JAX 0.11."""
    if jax.__version_info__ < (0, 11):
        return compute_on(target)
    return compute_on(compute_type=target, out_memory_spaces=jax.memory.Space.Device)


def _under_scan(a, x):
    return lax.scan(lambda x, i: (matvec(a, x, index=i), None), x, jnp.arange(3))[0]


def _accelerated_scan(a, x):
    return jax_gemv.accelerate(lambda a, x: lax.scan(lambda x, w: (w @ x, None), x, a)[0])(a, x)


# Each takes a matrix with this many stacked before it, and a vector.
PROGRAMS = {
    "matvec": ((), matvec),
    "vecmat": ((), lambda a, x: vecmat(x, a)),
    "vmap over vectors": ((), lambda a, x: jax.vmap(matvec, (None, 0))(a, jnp.stack([x, -x]))),
    "vmap over matrices": ((3,), jax.vmap(matvec, (0, None))),
    "matvec of a transpose": ((), lambda a, x: matvec(a.T, x)),
    "vecmat of a transpose": ((), lambda a, x: vecmat(x, a.T)),
    "block": ((), lambda a, x: gemv(2.0, a, x, 3.0, x, m=4000, n=3001)),
    "transposed block": ((), lambda a, x: gemv(2.0, a, x, trans="T", m=4000, n=3001)),
    "gradient": ((), lambda a, x: jax.grad(lambda x: jnp.sin(matvec(a, x)).sum())(x)),
    "gradient of a transpose": (
        (),
        lambda a, x: jax.grad(lambda x: jnp.sin(matvec(a.T, x)).sum())(x),
    ),
    "index under scan": ((3,), _under_scan),
    "gradient of index under scan": (
        (3,),
        lambda a, x: jax.grad(lambda x: _under_scan(a, x).sum())(x),
    ),
    "experts": ((3,), lambda a, x: matvec(a, x, index=lax.top_k(x[:3], 2)[1])),
    "accelerated scan": ((3,), _accelerated_scan),
    "rows": ((), lambda a, x: matvec(a, x, rows=x.argmax())),
    "rows of a vecmat": ((3,), lambda a, x: vecmat(x, a, index=1, rows=x.argmax())),
    "a complex vector": ((), lambda a, x: matvec(a, x * 1j)),
}


def arguments(stack, format, sharding=None):
    """Shapes of a matrix in `format` and an f32 vector, and the bytes of one matrix."""

    def matrix(stack):
        if format in ("float32", "bfloat16"):
            return jnp.zeros((*stack, SIZE, SIZE), format)
        return jax_gemv.quantize(jnp.zeros((*stack, SIZE, SIZE)), format, group_size=32)

    shapes = jax.eval_shape(lambda: (matrix(stack), jnp.zeros(SIZE)))
    one = sum(
        v.size * v.dtype.itemsize for v in jax.tree.leaves(jax.eval_shape(lambda: matrix(())))
    )
    return jax.tree.map(
        lambda v: jax.ShapeDtypeStruct(v.shape, v.dtype, sharding=sharding), shapes
    ), one
