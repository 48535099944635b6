"""`aᴴ @ (diagonal * (a @ x))` as a composite operation.

Its operands are `a` (..., M, K), `x` (..., K) in the type of the sums, and factors: real ones
(..., M), or scalars (..., 1), which may be complex.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax import lax
from jax.interpreters import mlir

from jax_gemv._api import arguments
from jax_gemv._composites.gram_factors import Factor, Pairs, in_range
from jax_gemv._planning.kernels.cpu_sweeps import GRAM
from jax_gemv._planning.selection import select
from jax_gemv._product.composite import Composite
from jax_gemv._product.explaining.plan import Decision, Plan, amending, record, tagged
from jax_gemv._product.form import GAINS, PAIR, PART, Form, Operands, align, letters
from jax_gemv._product.lowering import ffi
from jax_gemv._product.lowering.complex_parts import as_real, conjugate_if, from_columns
from jax_gemv._product.lowering.folding import fold
from jax_gemv._product.lowering.layout import lay_out
from jax_gemv._product.xla.fallback import NoKernel
from jax_gemv._runtime.devices import Cpu, Device


@dataclass(frozen=True)
class Gram(Composite):
    factors: tuple[Factor, ...] = ()
    """In the order in which they apply."""
    PARTS = "gram_matvec's two products"

    def rank(self, position: int) -> int:
        return 2 if position == 0 else 1

    def expand(self, *arrays: Any, shardings: tuple[Any, Any] = (None, None)) -> jax.Array:
        """It also takes what the kernel doesn't: a quantized matrix, and the results' shardings."""
        a, x, *factors = arrays
        pairs, there = self._pairs(factors), _first_product(a, x)
        a = jax.tree.map(lambda leaf: lax.squeeze(leaf, _named(a, "mk", x)[0]), a)
        leaves, stored, format = arguments.weights(a, there.axes.a)
        there = there.with_axes(**stored).replace(format=format)
        back = there.with_axes(x=there.out_axes).replace(
            out_axes=there.axes.x, out_shape=x.shape, conjugated=a.dtype.kind == "c"
        )

        def multiplied(vectors: jax.Array, form: Form, place: str, sharding: Any) -> jax.Array:
            gains, own = {}, [pair for pair in pairs if pair[0].place == place]
            for name, (how, factor) in zip(GAINS, own, strict=False):
                dropped, axes = _named(factor, "m", x)
                gains[name] = lax.squeeze(factor, (*dropped, -1))
                form = form.with_axes(**{name: axes[:-1]})
                form = form.replace(divisors=(*form.divisors, name)) if how.divides else form
            kernel = "xla" if self.kernel == "xla" else None
            options = arguments.Options(self.precision, None, sharding, kernel)
            return arguments.run(Operands(**leaves, x=vectors, **gains), form, options)

        rows = multiplied(x, there, "first", shardings[0])
        for how, factor in pairs:
            rows = how.applied(rows, factor) if how.place == "between" else rows
        return multiplied(rows, back, "second", shardings[1])

    def _pairs(self, factors: Sequence[jax.Array]) -> Pairs:
        if len(factors) > 1:  # XLA would multiply constant ones by each other.
            factors = list(map(lax.optimization_barrier, factors))
        return list(zip(self.factors, factors, strict=True))

    def tangent(self, arrays: Sequence[Any], position: int, change: jax.Array) -> jax.Array:
        if position != 1:
            return super().tangent(arrays, position, change)
        return self(arrays[0], change, *arrays[2:])

    def cotangent(self, arrays: Sequence[Any], position: int, given: jax.Array) -> jax.Array:
        """But for complex scalars the operator is Hermitian, so its transpose is its conjugate."""
        a, _, *factors = arrays
        if position == 0:
            raise TypeError("gram_matvec is not linear in a, so it can't be transposed. Use vjp.")
        if position != 1:
            return super().cotangent(arrays, position, given)
        back = replace(self, factors=tuple(how.mirrored() for how in reversed(self.factors)))
        return back(a, given.conj(), *(factor.conj() for factor in reversed(factors))).conj()

    def lower_fused(self, ctx: mlir.LoweringRuleContext, device: Device, *values: Any) -> Any:
        if not isinstance(device, Cpu):
            raise NoKernel(f"no kernel for {device.name} does both at once")
        avals: Sequence[Any] = ctx.avals_in
        form, (dropped, _) = _first_product(*avals[:2]), _named(avals[0], "mk", avals[1])
        source, aval = values[0], avals[0]
        if not dropped:
            source, aval, form = fold(source, aval, avals[1].dtype, form)
        form = form.replace(precision=self.precision, kernel=self.kernel)

        def compute(source: jax.Array, a: jax.Array, x: jax.Array, *factors: Any) -> jax.Array:
            def fused(x: jax.Array, diagonal: jax.Array | None = None) -> jax.Array:
                return _on_kernel(lax.squeeze(source, dropped), x, diagonal, form, device)

            if not factors or (self.factors == (Factor(),) and factors[0].shape[-1] == a.shape[-2]):
                return fused(x, *factors)
            return in_range(fused, x, self._pairs(factors), lambda: self.expand(a, x, *factors))

        lowering = mlir.lower_fun(compute, multiple_results=False)
        with amending(lambda plans: plans[:1]):  # What backs the kernel up isn't listed.
            return lowering(ctx.replace(avals_in=(aval, *avals)), source, *values)


def _named(array: Any, core: str, x: Any) -> tuple[tuple[int, ...], str]:
    """The axes of `array` that only broadcast, and the letters of the others."""
    count, batch = array.ndim - len(core), dict(zip(letters("mk"), x.shape[:-1], strict=False))
    names = list(batch)[len(batch) - count :]
    dropped = tuple(i for i, name in enumerate(names) if array.shape[i] != batch[name])
    return dropped, "".join(name for i, name in enumerate(names) if i not in dropped) + core


def _first_product(a: Any, x: Any) -> Form:
    """`a @ x`, for an `a` without the axes that only broadcast."""
    batch = _named(x, "k", x)[1][:-1]
    axes = Operands(a=_named(a, "mk", x)[1], x=batch + "k")
    return Form(axes, batch + "m", (*x.shape[:-1], a.shape[-2]), x.dtype)


def _on_kernel(a: Any, x: Any, diagonal: Any, form: Form, cpu: Cpu) -> jax.Array:
    """`conj(a)` in place of `a` conjugates both `x` and the result."""
    vectors = conjugate_if(form.conjugated, x)
    operands, real, _ = as_real(Operands(a, vectors), form.replace(conjugated=False))
    layout = lay_out(operands, real, cpu, unmerged="mk")
    problem = replace(layout.problem, structure="gram")
    if (why := GRAM.refusal(problem, cpu)) is not None:
        raise NoKernel(f"cpu_gram {why}")
    candidate, reason = select(problem, cpu, form.kernel)
    decision = Decision(problem, cpu, candidate, is_forced=form.kernel is not None)
    if candidate.kernel != GRAM.name:
        record(decision)
        raise NoKernel(reason.partition(";")[0])

    if diagonal is not None:
        dropped, axes = _named(diagonal, "m", x)
        diagonal = lax.squeeze(diagonal, dropped), axes
    record(plan := Plan(GRAM.name, reason, str(problem), decision, _weights=problem.weights))
    with tagged(plan):
        out = ffi.call_gram(operands, real, replace(layout, problem=problem), candidate, diagonal)
    if PART in real.axes.x:
        out = from_columns(align(out, real.axes.x, PAIR + form.axes.x + PART), conjugated=True)
    elif PAIR in real.axes.x:
        out = lax.complex(out[0], out[1])
    return conjugate_if(form.conjugated, out)
