"""Brings a product on a symmetric or Hermitian matrix to the form that its kernel reads."""

from jax_gemv._planning.kernels.cpu_sweeps import SYMMETRIC
from jax_gemv._product.form import Form
from jax_gemv._runtime.devices import Cpu, Gpu


def along_rows(form: Form, device: Cpu | Gpu) -> Form:
    """With the contraction along the rows, or else without the symmetry."""
    if form.symmetry is None:
        return form
    kind, square = form.symmetry
    axes, last = form.axes.a, form.axes.a[-1]
    can_use = isinstance(device, Cpu) and form.kernel in (None, SYMMETRIC.name)
    if not can_use or last not in square or not set(square) <= set(axes):
        return form.replace(symmetry=None)
    if last not in form.out_axes:
        return form
    form = form.with_axes(a=axes.translate(str.maketrans(square, square[::-1])))
    return form.replace(conjugated=form.conjugated != (kind == "hermitian"))
