"""`Composite`: an operation that is defined in plain JAX, and may have a fused kernel.

Its expansion gives its type, its derivatives and its checks, and runs wherever the kernel can't.
Under `vmap` it stays one operation, since it takes batch dimensions anyway.
"""

import abc
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_gemv._planning.selection import refused
from jax_gemv._product.explaining.plan import amending, with_note
from jax_gemv._product.explaining.source_lines import with_sources
from jax_gemv._product.lowering.target import target_device
from jax_gemv._product.precision import Precision
from jax_gemv._product.primitive import evaluate_compiled, varying_alike
from jax_gemv._product.xla.fallback import NoKernel
from jax_gemv._runtime.devices import Device
from jax_gemv._util import jax_internals
from jax_gemv._util.jax_internals import trace, wide_enough

composite_p = Primitive("jax_gemv_composite")


@dataclass(frozen=True)
class Composite(abc.ABC):
    """Calling it computes it. Its operands are a matrix, the vectors, and any others.

    The vectors have all of the result's batch dimensions, and the others' broadcast to those.
    """

    precision: Precision
    kernel: str | None
    """None, the fused kernel, or "xla"."""
    PARTS: ClassVar[str]
    """What `explain` calls the expansion's products."""
    IS_DENSE: ClassVar[bool] = True
    """Whether its first operand is the matrix as an array, which `accelerate` may read in place."""

    def __call__(self, *arrays: jax.Array) -> jax.Array:
        return composite_p.bind(*varying_alike(list(arrays)), op=self)

    @abc.abstractmethod
    def expand(self, *arrays: Any) -> jax.Array:
        """The result, from ordinary products and plain JAX."""

    @abc.abstractmethod
    def rank(self, position: int) -> int:
        """How many dimensions that operand has beside those of the batch."""

    def lower_fused(self, ctx: mlir.LoweringRuleContext, device: Device, *values: Any) -> Any:
        """A lowering rule for one device. It raises `NoKernel` where the expansion is to run."""
        raise NoKernel("no kernel fuses them")

    def tangent(self, arrays: Sequence[Any], position: int, change: jax.Array) -> jax.Array:
        """Of the result, for a change in one operand. Override it where it can stay fused."""
        return jax.jvp(self._of_one(arrays, position), [arrays[position]], [change])[1]

    def tangents(self, arrays: Sequence[Any], changes: dict[int, jax.Array]) -> jax.Array:
        """The same for changes in several operands, by their positions."""
        return functools.reduce(lax.add, [self.tangent(arrays, *each) for each in changes.items()])

    def cotangent(self, arrays: Sequence[Any], position: int, given: jax.Array) -> jax.Array:
        """Likewise, that of an operand in which the result is linear."""
        return jax.linear_transpose(self._of_one(arrays, position), arrays[position].aval)(given)[0]

    def _of_one(self, arrays: Sequence[Any], position: int) -> Any:
        return lambda array: self.expand(*arrays[:position], array, *arrays[position + 1 :])


def expanded(*arrays: Any, op: Composite) -> jax.Array:
    return op.expand(*arrays)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, op: Composite) -> tuple[Any, Any]:
    moving = {i: change for i, change in enumerate(tangents) if type(change) is not ad.Zero}
    with wide_enough(primals):
        return op(*primals), op.tangents(primals, moving)


def _transpose(given: Any, *arrays: Any, op: Composite) -> list[Any]:
    linear = [ad.is_undefined_primal(array) and type(given) is not ad.Zero for array in arrays]
    with wide_enough([given, *arrays]):
        return [op.cotangent(arrays, i, given) if is_so else None for i, is_so in enumerate(linear)]


def _batch(axis: Any, arrays: Sequence[Any], dims: Sequence[Any], *, op: Composite) -> Any:
    if all(dim is None for dim in dims):
        return op(*arrays), None
    batch_rank = arrays[1].ndim - op.rank(1) + (dims[1] is None)

    def in_front(position: int, array: jax.Array) -> jax.Array:
        if dims[position] is None and position != 1:
            return array
        array = batching.bdim_at_front(array, dims[position], axis.size, axis.explicit_mesh_axis)
        return lax.expand_dims(array, range(1, 1 + batch_rank + op.rank(position) - array.ndim))

    return op(*map(in_front, range(len(arrays)), arrays)), 0


def _lower(ctx: mlir.LoweringRuleContext, *values: Any, op: Composite) -> Any:
    avals: Sequence[Any] = ctx.avals_in
    with wide_enough(avals), with_sources(ctx):
        try:
            if op.kernel == "xla":
                raise NoKernel("xla is forced")
            if jax_internals.devices_to_split_over(ctx) > 1:
                raise NoKernel("the program is split over devices")
            if any(0 in aval.shape for aval in avals):
                raise NoKernel("the product is empty")
            return op.lower_fused(ctx, target_device(ctx), *values)
        except NoKernel as why:
            if op.kernel not in (None, "xla"):
                raise refused(op.kernel, f"can't run here: {why}", ["xla"]) from None
            note = f"one of {op.PARTS}: {why}"
        with amending(lambda plans: [with_note(note, plan) for plan in plans]):
            return mlir.lower_fun(op.expand, multiple_results=False)(ctx, *values)


composite_p.def_abstract_eval(lambda *avals, op: trace(op.expand, *avals).out_avals[0])
evaluate_compiled(composite_p)
ad.primitive_jvps[composite_p] = _jvp
ad.primitive_transposes[composite_p] = _transpose
batching.fancy_primitive_batchers[composite_p] = _batch
jax_internals.checkify_as(composite_p, expanded)
mlir.register_lowering(composite_p, _lower, cacheable=False)
