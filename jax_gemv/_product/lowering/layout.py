"""Reads a product's axes as the strided batch of matrices that the kernels take."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jax_gemv._planning.problem import Problem
from jax_gemv._product.form import (
    FACTORS,
    PAIR,
    PART,
    STACK,
    Form,
    Operands,
    only,
    product_dtype,
    without,
)
from jax_gemv._product.precision import accuracy, is_algorithm
from jax_gemv._product.xla.fallback import NoKernel
from jax_gemv._runtime.devices import Cpu, Device
from jax_gemv._weights.formats import FLOATS, FORMATS, SCALE_BYTES

MAX_STACK = np.iinfo(np.int32).max


class Stack(NamedTuple):
    matrices: int
    """How many `a` holds, up to the last that may be read."""
    entries: int
    """How many choices an index has."""
    step: int
    """How many matrices apart those lie."""


@dataclass(frozen=True)
class Layout:
    """Which letters make up each of the problem's dimensions."""

    problem: Problem
    batch: str
    vectors: str
    outputs: str
    depth: str
    sizes: dict[str, int]
    steps: dict[str, int]
    """How many matrices apart the entries of each of `a`'s other axes lie."""

    @property
    def stack(self) -> Stack:
        last = sum(step * (self.sizes[axis] - 1) for axis, step in self.steps.items())
        return Stack(last + 1, self.sizes.get(STACK, 1), self.steps.get(STACK, 1))


def _dtypes(operands: Operands, form: Form) -> tuple[str, str, str]:
    """The format, and the types in which a kernel takes `x` and gives its result."""
    a, x, total = operands.a.dtype.name, operands.x.dtype.name, product_dtype(operands, form).name
    if x not in FLOATS or (form.format is None and a not in FLOATS):
        raise NoKernel(f"the kernels take {', '.join(FLOATS)}, not {a if x in FLOATS else x}")
    format = form.format or a
    if total == "float64" and form.format:
        raise NoKernel(f"a float64 product needs a matrix of floats, but a is {format}")
    factors = sorted({leaf.dtype.name for leaf in operands.group(FACTORS).values()})
    if len(factors) > 1 or not set(factors) <= set(SCALE_BYTES):
        shown = " and ".join(factors)
        raise NoKernel(f"scales and offsets need one type, of 16 or 32 bits, but have {shown}")
    out = form.out_dtype.name
    if total == "float64" or out not in ("bfloat16", "float16"):
        out = total
    return format, x if form.format or x == format else total, out


def _check_quantized_axes(form: Form) -> None:
    """Of the last two, a kernel sums over one, and the other must be free."""
    roles = sorted((axis in form.out_axes, axis in form.axes.x) for axis in form.axes.a[-2:])
    if roles != [(False, True), (True, False)]:
        raise NoKernel("it doesn't contract exactly one of a quantized matrix's last two axes")


def _neighbours(axes: str, among: str, whole: str) -> str:
    """The last axis that is `among`, with the neighbours before it that it can be merged with."""
    end = max(axes.rfind(axis) for axis in among) + 1
    start = end - 1
    while start > 0 and axes[start - 1] in among and axes[start] in whole:
        start -= 1
    return axes[start:end]


def _unmerged(group: str, letters: str) -> str:
    """Just one of `letters`, with its complex parts, if the group has one."""
    return only(group, letters + PART) if only(group, letters) else group


def lay_out(operands: Operands, form: Form, device: Device, unmerged: str = "") -> Layout:
    """Raises `NoKernel` if the kernels can't read these operands as they lie in memory.

    Take `ehdk,bk->behd`, with `a` of shape (2, 3, 5, 7). The letters that `x` lacks, `ehd`, are
    neighbours in memory, so they merge into 30 outputs. `k` is the depth, `b` counts the vectors,
    and there is no batch. With `a` as `ehkd` instead, only `d` is left for the outputs, the
    contraction runs down the columns, and `eh` is a batch of 6 matrices that share the vectors.

    Args:
        unmerged: Letters that must be a dimension by themselves, besides those the form implies.
    """
    format, x_dtype, out_dtype = _dtypes(operands, form)
    if is_algorithm(form.precision):
        raise NoKernel(f"the precision is an algorithm, {form.precision}")
    if form.format:
        _check_quantized_axes(form)

    axes, index_axes, sizes = form.axes.a, form.axes.index or "", form.sizes(operands)
    free = without(only(axes, form.out_axes), form.axes.x + index_axes)
    summed = without(axes, form.out_axes + index_axes + STACK)
    unmerged += form.cutoff + (form.symmetry.axes if form.symmetry else "")
    free, summed = _unmerged(free, unmerged), _unmerged(summed, unmerged)
    if not free or not summed:
        raise NoKernel("neither side is a matrix")
    if axes[-1] not in free + summed:
        raise NoKernel("a batch axis is the matrix's last, so a kernel would need a copy")
    shape = list(operands.a.shape)
    shape[-1] = FORMATS[format].weights_in(shape[-1])
    stored = dict(zip(axes, shape, strict=True))
    strides = {axis: math.prod(shape[i + 1 :]) for i, axis in enumerate(axes)}
    whole = "" if form.format else "".join(axis for axis in axes if sizes[axis] == stored[axis])
    outputs, depth = _neighbours(axes, free, whole), _neighbours(axes, summed, whole)
    if without(unmerged, outputs + depth):
        raise NoKernel("a batch axis is the matrix's last, so a kernel would need a copy")
    transposed = axes[-1] in outputs
    rows = depth if transposed else outputs

    stacked = without(axes, outputs + depth)
    batch = without(stacked, STACK) + without(index_axes, stacked)
    batch += without(form.axes.rows or "", batch)
    vectors = without(form.axes.x, batch + depth)
    matrix_stride = strides[stacked[-1]] if stacked else math.prod(shape)
    if math.prod(shape) // matrix_stride > MAX_STACK:
        raise NoKernel(f"there are more than {MAX_STACK} matrices")

    def size(group: str) -> int:
        return math.prod(sizes[axis] for axis in group)

    is_summed_again = bool(without(batch, form.out_axes))
    problem = Problem(
        format=FORMATS[format],
        outputs=size(outputs),
        depth=size(depth),
        row_stride=strides[rows[-1]],
        matrix_stride=matrix_stride,
        x_dtype=x_dtype,
        out_dtype=product_dtype(operands, form).name if is_summed_again else out_dtype,
        sum_dtype=product_dtype(operands, form).name,
        transposed=transposed,
        vectors=size(vectors),
        batch=size(batch),
        group_size=shape[-1] // operands.scales.shape[-1] if form.format else 0,
        scale_dtype=operands.scales.dtype.name if form.format else "",
        accuracy=accuracy(form.precision, isinstance(device, Cpu)),
        in_place=STACK in axes or (not form.format and whole != axes) or PAIR in form.axes.x,
        cutoff="" if not form.cutoff else "outputs" if form.cutoff in outputs else "depth",
        structure=form.symmetry.kind if form.symmetry else "general",
    )
    steps = {axis: strides[axis] // matrix_stride for axis in stacked}
    return Layout(problem, batch, vectors, outputs, depth, sizes, steps)
