"""Hands a product to XLA: as the `xla` kernel, or because no kernel can serve it."""

import math

import jax
import numpy as np

from jax_gemv._planning.selection import refused
from jax_gemv._product.explaining.plan import Plan, record, tagged
from jax_gemv._product.explaining.untaken import listed
from jax_gemv._product.form import STACK, Form, Operands, without
from jax_gemv._product.reinterpreted import Reinterpreted
from jax_gemv._product.xla.halves import TOP, half_type, to_half
from jax_gemv._product.xla.in_pieces import in_pieces, needs_pieces
from jax_gemv._product.xla.reference import finish, reference, unfinished, within_rows
from jax_gemv._runtime.devices import Device, is_cpu
from jax_gemv._util.jax_internals import SUMS_NESTED_BROADCASTS


class NoKernel(Exception):
    """Only XLA can compute this product; the message says why."""


def is_pending(sharding: jax.NamedSharding | None) -> bool:
    """Whether it awaits a reduction across devices, which only JAX's own operations track."""
    return sharding is not None and bool(sharding.spec.unreduced or sharding.spec.reduced)


def on_xla(
    operands: Operands,
    form: Form,
    device: Device | None,
    *,
    is_split: bool = False,
    multiply_sum: bool = False,
    swapped: bool = False,
) -> jax.Array:
    """The product in plain JAX. Every product of ours that XLA computes comes through here.

    Args:
        device: None while it isn't known.
        is_split: Whether the operands span several devices. They are then not cut into pieces,
            since XLA would gather the whole matrix on each device to cut it.
    """
    if isinstance(a := operands.a, Reinterpreted):
        operands = operands._replace(a=a.array.reshape(a.shape))
    if is_cpu(device) and operands.x.ndim > 1 and not SUMS_NESTED_BROADCASTS:
        multiply_sum = False

    def run(operands: Operands, form: Form) -> jax.Array:
        return reference(operands, form, device, multiply_sum=multiply_sum, swapped=swapped)

    is_fused = multiply_sum and not is_cpu(device)  # A GPU then writes nothing out.

    def whole(operands: Operands, form: Form) -> jax.Array:
        if is_split or is_fused or not needs_pieces(operands, form, device):
            return run(operands, form)
        return in_pieces(run, operands, form, device)

    if multiply_sum or half_type(operands, form, device) != np.float16:
        return whole(operands, form)
    bare, bare_form = unfinished(operands, form)
    x = bare.x
    if operands.rows is not None and form.cutoff not in form.out_axes:
        x, _ = within_rows(x, form.axes.x, operands, form)
    x, unscaled = to_half(x, form.axes.x, form)  # Once, for all the pieces.
    return finish(unscaled(whole(bare._replace(x=x), bare_form), TOP), operands, form)


def weights_read(operands: Operands, form: Form) -> int:
    """For a plan, and so never 0 or symbolic."""
    sizes, axes = form.sizes(operands), without(form.axes.a, STACK) + (form.axes.index or "")
    count = math.prod(sizes[axis] for axis in set(axes))
    return max(count, 1) if isinstance(count, int) else 1


def plan_without_kernel(operands: Operands, form: Form, why: str) -> Plan:
    """For `explain`. It raises if a kernel was forced."""
    if form.kernel not in (None, "xla"):
        raise refused(form.kernel, f"can't run here: {why}", ["xla"])
    a, x = (jax.core.ShapedArray(v.shape, v.dtype).str_short() for v in (operands.a, operands.x))
    product = f"{form.format} in {a} @ {x}" if form.format else f"{a} @ {x}"
    return Plan("xla", why, product, _weights=weights_read(operands, form))


def with_pending_reduction(operands: Operands, form: Form) -> jax.Array:
    """The product in plain JAX already while tracing, since our primitive can't take its types."""
    plan = plan_without_kernel(operands, form, "a reduction across devices is pending")
    with tagged(plan):
        out = on_xla(operands, form, None, is_split=True)
    if not is_pending(jax.typeof(out).sharding):
        return listed(out, plan)
    record(plan)  # No primitive of ours may take such a result, so it is listed out of its turn.
    return out
