"""The primitive for `aᴴ @ (diagonal * (a @ x))`, with its rules and its lowering.

Its operands are a dense `a` (..., M, K), `x` (..., K), and factors: real ones (..., M), or scalars
(..., 1), which may be complex. `x` has the result's shape and the type of the sums, and the others'
batch dimensions broadcast to its. Where the CPU's kernel can't serve, it is two ordinary products.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_gemv._planning.heuristic import Candidate
from jax_gemv._planning.kernels.cpu_sweeps import GRAM, general_seconds
from jax_gemv._planning.selection import refused
from jax_gemv._product.explaining.copies import watching
from jax_gemv._product.explaining.plan import Plan, noting, record
from jax_gemv._product.form import GAINS, PAIR, PART, Form, Operands, align, letters, with_its_types
from jax_gemv._product.lowering import ffi
from jax_gemv._product.lowering.complex_parts import as_real, conjugate_if, from_columns
from jax_gemv._product.lowering.folding import fold
from jax_gemv._product.lowering.layout import lay_out
from jax_gemv._product.lowering.target import target_device
from jax_gemv._product.precision import Precision
from jax_gemv._product.primitive import evaluate_compiled, product, varying_alike
from jax_gemv._product.xla.fallback import NoKernel
from jax_gemv._runtime import settings
from jax_gemv._runtime.devices import Cpu, Device
from jax_gemv._util import jax_internals

gram_p = Primitive("jax_gemv_gram")


class Factor(NamedTuple):
    """How a factor applies. Its place decides only which values on the way must be in range."""

    place: Literal["first", "between", "second"] = "between"
    """On the first product's matrix, on its result, or on the second one's matrix."""
    divides: bool = False

    def applied(self, array: jax.Array, factor: jax.Array) -> jax.Array:
        factor = lax.broadcast_to_rank(factor.astype(array.dtype), array.ndim)
        return array / factor if self.divides else array * factor

    def mirrored(self) -> "Factor":
        places: dict[str, Any] = {"first": "second", "between": "between", "second": "first"}
        return self._replace(place=places[self.place])


@dataclass(frozen=True)
class GramForm:
    precision: Precision
    kernel: str | None
    """None, "cpu_gram" or "xla"."""
    factors: tuple[Factor, ...] = ()
    """In the order in which they apply."""


def gram(a: jax.Array, x: jax.Array, factors: Sequence[jax.Array], form: GramForm) -> jax.Array:
    return gram_p.bind(*varying_alike([a, x, *factors]), form=form)


def _batch_letters(x: Any) -> str:
    return "".join(letter for letter, _ in zip(letters("mk"), x.shape[:-1], strict=False))


def _named(array: Any, core: str, x: Any) -> tuple[tuple[int, ...], str]:
    """The axes of `array` that only broadcast, and the letters of the others."""
    count = array.ndim - len(core)
    names, sizes = _batch_letters(x)[x.ndim - 1 - count :], x.shape[x.ndim - 1 - count :]
    dropped = tuple(i for i in range(count) if array.shape[i] != sizes[i])
    return dropped, "".join(name for i, name in enumerate(names) if i not in dropped) + core


def _inner(a: Any, x: Any, form: GramForm) -> Form:
    """That of `a @ x`, for an `a` without the axes that only broadcast."""
    batch = _batch_letters(x)
    return Form(
        axes=Operands(a=_named(a, "mk", x)[1], x=batch + "k"),
        out_axes=batch + "m",
        out_shape=(*x.shape[:-1], a.shape[-2]),
        out_dtype=x.dtype,
        precision=form.precision,
        kernel="xla" if form.kernel == "xla" else None,
    )


def two_products(a: Any, x: Any, *factors: Any, form: GramForm) -> jax.Array:
    there = _inner(a, x, form)
    back = there.with_axes(x=there.out_axes).replace(
        out_axes=there.axes.x, out_shape=x.shape, conjugated=jnp.iscomplexobj(a)
    )
    a = lax.squeeze(a, _named(a, "mk", x)[0])

    def at(place: str) -> list[tuple[Factor, jax.Array]]:
        return [pair for pair in zip(form.factors, factors, strict=True) if pair[0].place == place]

    def multiplied(vectors: jax.Array, own: Form, place: str) -> jax.Array:
        gains = {}
        for name, (how, factor) in zip(GAINS, at(place), strict=False):
            dropped, axes = _named(factor, "m", x)
            gains[name] = lax.squeeze(factor, (*dropped, -1))
            own = own.with_axes(**{name: axes[:-1]})
            own = own.replace(divisors=(*own.divisors, name)) if how.divides else own
        return product(Operands(a, vectors, **gains), own)

    rows = multiplied(x, there, "first")
    for how, factor in at("between"):
        rows = how.applied(rows, factor)
    return multiplied(rows, back, "second")


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, form: GramForm) -> tuple[Any, Any]:
    def changed(position: int) -> jax.Array:
        def with_one(value: jax.Array) -> jax.Array:
            arrays = [*primals[:position], value, *primals[position + 1 :]]
            return two_products(*arrays, form=form)

        if position == 1:
            return gram_p.bind(primals[0], tangents[1], *primals[2:], form=form)
        return jax.jvp(with_one, [primals[position]], [tangents[position]])[1]

    with _with_types(form, *map(jax.typeof, primals[:2])):
        moving = [i for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]
        return gram_p.bind(*primals, form=form), functools.reduce(lax.add, map(changed, moving))


def _transpose(cotangent: Any, a: Any, x: Any, *factors: Any, form: GramForm) -> list[Any]:
    """But for complex scalars the operator is Hermitian, so its transpose is its conjugate."""
    found: list[Any] = [None] * (2 + len(factors))
    if type(cotangent) is ad.Zero:
        return found
    if ad.is_undefined_primal(a):
        raise TypeError("gram_matvec is not linear in a, so it has no transpose there. Use vjp.")
    with _with_types(form, jax.typeof(a), jax.typeof(cotangent)):
        if ad.is_undefined_primal(x):
            back = replace(form, factors=tuple(how.mirrored() for how in reversed(form.factors)))
            conjugates = [factor.conj() for factor in reversed(factors)]
            found[1] = gram_p.bind(a, cotangent.conj(), *conjugates, form=back).conj()
            return found
        (i,) = (i for i, factor in enumerate(factors) if ad.is_undefined_primal(factor))

        def linear(factor: jax.Array) -> jax.Array:
            return two_products(a, x, *factors[:i], factor, *factors[i + 1 :], form=form)

        (found[2 + i],) = jax.linear_transpose(linear, factors[i].aval)(cotangent)
        return found


def _with_types(form: GramForm, a: Any, x: Any) -> Any:
    return with_its_types(_inner(a, x, form), (a, x))


def _batch(axis: Any, arrays: Sequence[Any], dims: Sequence[Any], *, form: GramForm) -> Any:
    if all(dim is None for dim in dims):
        return gram_p.bind(*arrays, form=form), None
    rank = arrays[1].ndim - (dims[1] is not None)

    def in_front(position: int) -> jax.Array:
        if dims[position] is None and position != 1:
            return arrays[position]
        array = batching.bdim_at_front(
            arrays[position], dims[position], axis.size, axis.explicit_mesh_axis
        )
        missing = rank + (2 if position == 0 else 1) - array.ndim
        return lax.expand_dims(array, range(1, 1 + missing))

    return gram_p.bind(*varying_alike([in_front(i) for i in range(len(arrays))]), form=form), 0


def _fused(
    a: Any, x: Any, diagonal: Any, inner: Form, device: Cpu, is_forced: bool
) -> tuple[jax.Array, Plan]:
    """`conj(a)` in place of `a` conjugates both `x` and the result."""
    vectors = conjugate_if(inner.conjugated, x)
    operands, real, _ = as_real(Operands(a, vectors), inner.replace(conjugated=False))
    layout = lay_out(operands, real, unmerged="mk")
    problem = replace(layout.problem, structure="gram")
    if (why := GRAM.refusal(problem, device)) is not None:
        raise NoKernel(f"cpu_gram {why}")
    (launch,) = GRAM.launches(problem, device)
    if not is_forced and launch.seconds >= general_seconds(problem, device):
        raise NoKernel("two products are estimated to be faster")

    if diagonal is not None:
        dropped, axes = _named(diagonal, "m", x)
        diagonal = lax.squeeze(diagonal, dropped), axes
    layout = replace(layout, problem=problem)
    out = ffi.call_gram(operands, real, layout, Candidate(GRAM.name, launch), diagonal)
    if PART in real.axes.x:
        out = from_columns(align(out, real.axes.x, PAIR + inner.axes.x + PART), conjugated=True)
    elif PAIR in real.axes.x:
        out = lax.complex(out[0], out[1])
    return conjugate_if(inner.conjugated, out), Plan(GRAM.name, launch.note, str(problem))


def _in_range(
    fused: Callable[..., jax.Array], a: Any, x: Any, factors: Sequence[Any], form: GramForm
) -> jax.Array:
    """`fused(x, diagonal)` for any factors, though the kernel takes just one diagonal.

    Scalars that enlarge go first and the others last, so that nothing underflows which wouldn't as
    written. If something overflows, or the diagonal underflows, it is all done again as written.
    """
    pairs = list(zip(form.factors, factors, strict=True))
    scalars = [(how, factor) for how, factor in pairs if factor.shape[-1] == 1]
    enlarges = [(abs(factor) >= 1) != how.divides for how, factor in scalars]
    early = x
    for (how, factor), is_early in zip(scalars, enlarges, strict=True):
        early = how.applied(early, jnp.where(is_early, factor, 1))

    diagonal, is_lost = None, jnp.bool_(False)
    if weights := [(how, factor) for how, factor in pairs if factor.shape[-1] != 1]:
        shape = jnp.broadcast_shapes(*(factor.shape for _, factor in weights))
        diagonal, has_no_zero = jnp.ones(shape, jnp.finfo(x.dtype).dtype), jnp.ones(shape, bool)
        for how, factor in weights:
            diagonal = how.applied(diagonal, factor)
            has_no_zero &= lax.broadcast_to_rank(factor != 0, len(shape))
        is_lost = ((diagonal == 0) & has_no_zero).any()

    out = fused(early, diagonal)
    for (how, factor), is_early in zip(scalars, enlarges, strict=True):
        out = how.applied(out, jnp.where(is_early, 1, factor))
    is_lost |= ~jnp.isfinite(out).all()
    return lax.cond(is_lost, lambda: two_products(a, x, *factors, form=form), lambda: out)


def _check_can_fuse(ctx: mlir.LoweringRuleContext, device: Device, form: GramForm) -> Cpu:
    if form.kernel == "xla":
        raise NoKernel("xla is forced")
    if not isinstance(device, Cpu):
        raise NoKernel(f"no kernel for {device.name} does both at once")
    if jax_internals.devices_to_split_over(ctx) > 1:
        raise NoKernel("the program is split over devices")
    if any(0 in aval.shape for aval in ctx.avals_in):  # type: ignore[attr-defined]
        raise NoKernel("the product is empty")
    return device


def _lower_fused(ctx: mlir.LoweringRuleContext, a: Any, *others: Any, form: GramForm) -> Any:
    device = _check_can_fuse(ctx, target_device(ctx), form)
    avals: Sequence[Any] = ctx.avals_in
    inner, (dropped, _) = _inner(avals[0], avals[1], form), _named(avals[0], "mk", avals[1])
    source, aval = a, avals[0]
    if not dropped:
        source, aval, inner = fold(a, aval, avals[1].dtype, inner)
    plans = []

    def compute(source: jax.Array, a: jax.Array, x: jax.Array, *factors: jax.Array) -> jax.Array:
        def fused(x: jax.Array, diagonal: jax.Array | None = None) -> jax.Array:
            matrix, is_forced = lax.squeeze(source, dropped), form.kernel is not None
            out, plan = _fused(matrix, x, diagonal, inner, device, is_forced)
            plans.append(plan)
            return out

        is_diagonal = form.factors == (Factor(),) and factors[0].shape[-1] == a.shape[-2]
        if not factors or is_diagonal:
            return fused(x, *factors)
        return _in_range(fused, a, x, factors, form)

    with watching(ctx, [source]) as results:
        with settings.explanation(None):  # Only the kernel is listed, and not what backs it up.
            lowering = mlir.lower_fun(compute, multiple_results=False)
            results += lowering(ctx.replace(avals_in=(aval, *avals)), source, a, *others)
        record(plans[0])
    return results


def _divisions(a: Any, x: Any, *factors: Any, form: GramForm) -> list[jax.Array]:
    """What `checkify` needs to see."""
    return [1 / factor for how, factor in zip(form.factors, factors, strict=True) if how.divides]


def _lower(ctx: mlir.LoweringRuleContext, *values: Any, form: GramForm) -> Any:
    with _with_types(form, *ctx.avals_in[:2]):
        if len(form.factors) > 1:  # XLA would multiply constant ones by each other.
            hide = mlir.lower_fun(lambda *arrays: lax.optimization_barrier(arrays))
            own = ctx.replace(avals_in=ctx.avals_in[2:], avals_out=ctx.avals_in[2:])
            values = (*values[:2], *hide(own, *values[2:]))
        try:
            return _lower_fused(ctx, *values, form=form)
        except NoKernel as why:
            if form.kernel == GRAM.name:
                raise refused(GRAM.name, f"can't run here: {why}", ["xla"]) from None
            note = f"one of gram_matvec's two products, since {why}"
        with noting(note):
            return mlir.lower_fun(two_products, multiple_results=False)(ctx, *values, form=form)


gram_p.def_abstract_eval(lambda a, x, *factors, form: x)
evaluate_compiled(gram_p)
ad.primitive_jvps[gram_p] = _jvp
ad.primitive_transposes[gram_p] = _transpose
batching.fancy_primitive_batchers[gram_p] = _batch
jax_internals.checkify_as_dot(gram_p, _divisions)
mlir.register_lowering(gram_p, _lower, cacheable=False)
