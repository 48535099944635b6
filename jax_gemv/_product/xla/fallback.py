"""Hands a product to XLA: as the `xla` kernel, or because no kernel can serve it."""

import jax

from jax_gemv._planning.selection import refused
from jax_gemv._product.explaining.left_alone import noted
from jax_gemv._product.explaining.plan import Plan, record
from jax_gemv._product.form import Form, Operands
from jax_gemv._product.reinterpreted import Reinterpreted
from jax_gemv._product.xla.in_pieces import in_pieces, needs_pieces
from jax_gemv._product.xla.reference import reference
from jax_gemv._runtime.devices import Device, is_cpu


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

    def run(operands: Operands, form: Form) -> jax.Array:
        return reference(operands, form, device, multiply_sum=multiply_sum, swapped=swapped)

    is_fused = multiply_sum and not is_cpu(device)  # A GPU then writes nothing out.
    if is_split or is_fused or not needs_pieces(operands, form, device):
        return run(operands, form)
    return in_pieces(run, operands, form, device)


def plan_without_kernel(operands: Operands, form: Form, why: str) -> Plan:
    """For `explain`. It raises if a kernel was forced."""
    if form.kernel not in (None, "xla"):
        raise refused(form.kernel, f"can't run here: {why}", ["xla"])
    a, x = (jax.core.ShapedArray(v.shape, v.dtype).str_short() for v in (operands.a, operands.x))
    return Plan("xla", why, f"{form.format} in {a} @ {x}" if form.format else f"{a} @ {x}")


def with_pending_reduction(operands: Operands, form: Form) -> jax.Array:
    """The product in plain JAX already while tracing, since our primitive can't take its types."""
    plan = plan_without_kernel(operands, form, "a reduction across devices is pending")
    out = on_xla(operands, form, None, is_split=True)
    if not is_pending(jax.typeof(out).sharding):
        return noted(out, plan)
    record(plan)  # No primitive of ours may take such a result, so it is listed out of its turn.
    return out
