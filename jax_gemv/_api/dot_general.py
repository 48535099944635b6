"""`dot_general`: `lax.dot_general`, with the products that are shaped like a matvec taken over."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jax_gemv._api import arguments
from jax_gemv._api.arguments import Matrix, Options, as_matrix, compiled_when_eager
from jax_gemv._product.dot_equation import form_of, vectors_dtype
from jax_gemv._product.explaining.plan import tagged
from jax_gemv._product.explaining.untaken import listed, untaken_plan
from jax_gemv._product.form import Operands
from jax_gemv._product.primitive import product
from jax_gemv._product.xla.fallback import NoKernel
from jax_gemv._product.xla.safe_dot import safe_dot
from jax_gemv._weights.quantized_matrix import QuantizedMatrix


def dot_general(
    lhs: Matrix,
    rhs: Matrix,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: jax.NamedSharding | jax.P | None = None,
) -> jax.Array:
    """`lax.dot_general`, on the kernels where one side is small; XLA gets the rest untouched.

    Either operand may be a `QuantizedMatrix`. It fits the `dot_general=` of Flax's layers, and
    `precision` means what it does for XLA.

    Example:
        >>> x, w = jnp.ones((1, 64)), jnp.ones((64, 3), jnp.bfloat16)
        >>> jax_gemv.dot_general(x, w, (((1,), (0,)), ((), ())))
        Array([[64., 64., 64.]], dtype=float32)
    """
    options = arguments.options(precision, preferred_element_type, out_sharding, None)
    numbers = tuple(tuple(tuple(map(int, axes)) for axes in pair) for pair in dimension_numbers)
    precision = tuple(precision) if isinstance(precision, list) else precision
    return _dot_general((numbers, precision, options), as_matrix(lhs, "lhs"), as_matrix(rhs, "rhs"))


@compiled_when_eager
def _dot_general(static: tuple[Any, Any, Options], *sides: Any) -> jax.Array:
    numbers, precision, options = static
    quantized = [side for side in (0, 1) if isinstance(sides[side], QuantizedMatrix)]
    if len(quantized) == 2:
        raise TypeError("Only one operand can be quantized. Call .dequantize() on the smaller.")

    def dense(*sides: Any) -> list[jax.Array]:
        if not quantized:
            return list(map(jnp.asarray, sides))
        q, x = sides[quantized[0]], sides[1 - quantized[0]]
        dtype = arguments.promote(q, x)[0]
        return [_dense(q, dtype) if side is q else jnp.asarray(x, dtype) for side in sides]

    def plain(*sides: Any) -> jax.Array:
        lhs, rhs = dense(*sides)
        return lax.dot_general(
            lhs, rhs, numbers, precision, options.out_dtype, out_sharding=options.out_sharding
        )

    # JAX's own trace checks the arguments, and works out the result's type and sharding.
    eqn = jax.make_jaxpr(plain)(*sides).eqns[-1]
    try:
        matrix, form = form_of(eqn, *quantized)
    except NoKernel as why:
        (lhs, rhs), plan = dense(*sides), untaken_plan(eqn, str(why))
        with tagged(plan):
            return listed(safe_dot(lhs, rhs, **eqn.params), plan)
    leaves, axes, format = arguments.weights(sides[matrix], form.axes.a)
    x = jnp.asarray(sides[1 - matrix], vectors_dtype(eqn, matrix))
    return product(Operands(**leaves, x=x), form.with_axes(**axes).replace(format=format))


def _dense(q: QuantizedMatrix, dtype: np.dtype) -> jax.Array:
    return q.dequantize(jnp.finfo(dtype).dtype).astype(dtype)
