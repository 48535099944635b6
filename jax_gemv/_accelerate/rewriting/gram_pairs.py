"""Finds `Aᴴ (w * (A x))` among a jaxpr's rewritten equations, and makes it one product.

By now each product reads its matrix's source, so however the two were spelled, they name one array.
What lies between them must be elementwise, and its factors become those of the one product.
"""

import collections
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, primitives

from jax_gemv._accelerate.rewriting.body import Stage
from jax_gemv._accelerate.rewriting.scope import Scope, inlined
from jax_gemv._composites.gram import Gram
from jax_gemv._composites.gram_factors import Factor
from jax_gemv._product.form import GAINS, Form, align, cast, only, sum_dtype, without
from jax_gemv._product.lowering.folding import cast_can_be_skipped
from jax_gemv._product.primitive import product_p
from jax_gemv._product.sharding.explicit import explicit_axes
from jax_gemv._util.jax_internals import aval_of, opened, regions

_SHORT_CALL = 12
"""A `jit` of one product and at most so many equations, such as `jnp.vecmat`, is looked into."""
_RESHAPES = (lax.reshape_p, lax.squeeze_p, lax.broadcast_in_dim_p)
_MOVES = (*_RESHAPES, lax.transpose_p, lax.conj_p, lax.copy_p)
_SCALINGS = (lax.mul_p, lax.div_p, lax.neg_p)


class _Scaling(NamedTuple):
    """One factor of the pair."""

    how: Factor
    axes: str
    """Those of the array that it scales, or none for a scalar."""
    shape: tuple[int, ...]
    conjugated: bool
    """By the steps that follow it."""


class _Pair(NamedTuple):
    """The two products, in the first one's letters. Axes of length 1 have none."""

    first: Form
    second: Form
    out_axes: str
    conjugates: bool
    """Whether the steps between the products do."""
    negates: bool
    scalings: tuple[_Scaling, ...]
    dtype: np.dtype


class _Flow:
    """Which equation makes each variable, and how many use it."""

    def __init__(self, eqns: Sequence[JaxprEqn], outvars: Sequence[Any]) -> None:
        self.producers = {id(var): eqn for eqn in eqns for var in eqn.outvars}
        self.uses = collections.Counter(id(atom) for eqn in eqns for atom in eqn.invars)
        self.uses.update(map(id, outvars))

    def root(self, atom: Any) -> tuple[Any, bool]:
        """The array whose memory this is, and whether its gradient is stopped."""
        is_frozen = False
        while (eqn := self.producers.get(id(atom))) is not None:
            is_reshape = eqn.primitive is lax.reshape_p and eqn.params["dimensions"] is None
            if not is_reshape and eqn.primitive is not primitives.stop_gradient_p:
                break
            atom, is_frozen = eqn.invars[0], is_frozen or not is_reshape
        return atom, is_frozen

    def is_real(self, atom: Any) -> bool:
        """Whether it is known to have no imaginary part, whatever its type."""
        while aval_of(atom).dtype.kind == "c":
            if isinstance(atom, Literal):
                return not np.imag(atom.val).any()
            eqn = self.producers.get(id(atom))
            if eqn is None or eqn.primitive not in (*_MOVES, lax.convert_element_type_p):
                return False
            atom = eqn.invars[0]
        return True

    def chain(self, atom: Any, matrix: Any) -> list[JaxprEqn] | None:
        """A product with `matrix`, and the steps from it to `atom`, if nothing else needs them."""
        waiting: list[tuple[Any, list[JaxprEqn]]] = [(atom, [])]
        while waiting:
            atom, steps = waiting.pop()
            eqn = self.producers.get(id(atom))
            if eqn is None or self.uses[id(atom)] > 1:
                continue
            if _is_plain(eqn) and self.root(eqn.invars[0])[0] is matrix:
                return [eqn, *steps]
            waiting += [(operand, [eqn, *steps]) for operand in _linear_operands(eqn)]
        return None


def _long(values: Sequence[Any], atom: Any) -> list[Any]:
    """Those of `values`, one for each axis, whose axis is longer than 1."""
    return [value for value, size in zip(values, aval_of(atom).shape, strict=True) if size != 1]


def _is_plain(eqn: JaxprEqn) -> bool:
    """Whether it is the product of a whole dense matrix and its vectors, with scalars at most."""
    if eqn.primitive is not product_p:
        return False
    form, avals = eqn.params["form"], [aval_of(atom) for atom in (*eqn.invars, *eqn.outvars)]
    if len(form.axes.without(GAINS).present()) != 2 or any(form.axes.group(GAINS).values()):
        return False
    if form.format or form.kernel or form.symmetry or form.weak_type:
        return False
    if any(explicit_axes(aval.sharding.mesh) for aval in avals):
        return False
    if not all(isinstance(size, int) and size > 0 for aval in avals for size in aval.shape):
        return False
    is_whole = form.covers(form.axes.fill(avals[:-1]))
    return is_whole and all(jnp.issubdtype(aval.dtype, jnp.inexact) for aval in avals)


def _linear_operands(eqn: JaxprEqn) -> list[Any]:
    """Those whose elements the result only scales, conjugates or moves."""
    if eqn.primitive not in (*_MOVES, *_SCALINGS, lax.convert_element_type_p):
        return []
    operand, out = eqn.invars[0], aval_of(eqn.outvars[0])
    if eqn.primitive in _SCALINGS:
        factors = eqn.invars if eqn.primitive is lax.mul_p else [operand]
        return [
            v for v in factors if (aval_of(v).shape, aval_of(v).dtype) == (out.shape, out.dtype)
        ]
    if eqn.primitive is lax.convert_element_type_p:
        return (
            [operand] if cast_can_be_skipped(aval_of(operand).dtype, out.dtype, out.dtype) else []
        )
    if eqn.primitive in _RESHAPES:
        order = eqn.params.get("broadcast_dimensions") or ()
        moves = eqn.primitive is lax.reshape_p and eqn.params["dimensions"] is not None
        is_same = _long(aval_of(operand).shape, operand) == _long(out.shape, eqn.outvars[0])
        return [operand] if is_same and not moves and list(order) == sorted(order) else []
    return [operand]


def _named(eqn: JaxprEqn) -> Form:
    """A product's form, without its axes of length 1."""
    form, (a, x, *_), (out,) = eqn.params["form"], eqn.invars, eqn.outvars
    axes = {"a": "".join(_long(form.axes.a, a)), "x": "".join(_long(form.axes.x, x))}
    return form.with_axes(**axes).replace(out_axes="".join(_long(form.out_axes, out)))


def _groups(form: Form) -> tuple[str, str, str]:
    """The matrix's batch axes, its free ones, and its summed ones."""
    shared = only(form.axes.a, form.axes.x)
    free = only(without(form.axes.a, shared), form.out_axes)
    return only(shared, form.out_axes), free, without(shared, form.out_axes)


def _gains(eqn: JaxprEqn, place: Any, conjugated: bool) -> list[tuple[_Scaling, Any]]:
    form = eqn.params["form"]
    return [
        (_Scaling(Factor(place, name in form.divisors), "", (), conjugated), atom)
        for name, atom in form.axes.fill(eqn.invars).group(GAINS).items()
    ]


def _conjugates(steps: Sequence[JaxprEqn]) -> bool:
    return sum(step.primitive is lax.conj_p for step in steps) % 2 == 1


def _as_pair(chain: list[JaxprEqn], last: JaxprEqn, flow: _Flow) -> tuple[_Pair, list[Any]] | None:
    """The pair and its factors, if `last` takes the adjoint of `chain`'s matrix as it lies."""
    first, second = _named(chain[0]), _named(last)
    matrices = [aval_of(eqn.invars[0]) for eqn in (chain[0], last)]
    if matrices[0].shape != matrices[1].shape or first.precision != second.precision:
        return None
    axes, conjugates = first.out_axes, _conjugates(chain)
    scalings = _gains(chain[0], "first", conjugates)
    for i, step in enumerate(chain[1:], 1):
        if step.primitive in (lax.mul_p, lax.div_p):
            (factor,) = (atom for atom in step.invars if atom is not chain[i - 1].outvars[0])
            is_scalar, shape = aval_of(factor).size == 1, aval_of(step.outvars[0]).shape
            if not is_scalar and not flow.is_real(factor):
                return None
            how = Factor("between", step.primitive is lax.div_p)
            scaling = _Scaling(how, "" if is_scalar else axes, shape, _conjugates(chain[i:]))
            scalings.append((scaling, factor))
        if step.primitive is lax.transpose_p:
            old = dict(
                zip(_long(range(aval_of(step.invars[0]).ndim), step.invars[0]), axes, strict=True)
            )
            axes = "".join(old[axis] for axis in step.params["permutation"] if axis in old)
    by_matrix = dict(zip(second.axes.a, first.axes.a, strict=True))
    names = dict(zip(second.axes.x, axes, strict=True))
    if any(by_matrix.get(old, new) != new for old, new in names.items()):
        return None
    names |= by_matrix

    batch, free, summed = _groups(first)
    swapped = ["".join(map(names.__getitem__, group)) for group in _groups(second)]
    if not free or not summed or swapped != [batch, summed, free]:
        return None
    if first.axes.a != batch + free + summed:
        return None
    if matrices[0].dtype.kind == "c" and first.conjugated ^ conjugates == second.conjugated:
        return None  # The transpose, which is not the adjoint.

    scalings += _gains(last, "second", conjugated=False)
    negates = sum(step.primitive is lax.neg_p for step in chain) % 2 == 1
    out_axes = "".join(map(names.__getitem__, second.out_axes))
    dtype = sum_dtype(*(aval_of(atom).dtype for atom in (*chain[0].invars, *last.invars)))
    described = tuple(scaling for scaling, _ in scalings)
    pair = _Pair(first, second, out_axes, conjugates, negates, described, dtype)
    return pair, [atom for _, atom in scalings]


def _multiply(pair: _Pair, a: jax.Array, x: jax.Array, factors: list[jax.Array]) -> jax.Array:
    first, second = pair.first, pair.second
    lengths = [size for size in (*a.shape, *x.shape) if size != 1]
    sizes = dict(zip(first.axes.a + first.axes.x, lengths, strict=True))
    batch, free, summed = _groups(first)
    front = without(first.axes.x, first.axes.a) + batch

    def shape(*groups: str) -> list[int]:
        return [math.prod(sizes[axis] for axis in group) for group in groups]

    def vectors(array: jax.Array, axes: str, last: str) -> jax.Array:
        return align(jnp.squeeze(array), axes, front + last).reshape(shape(*front, last))

    # Aᵀ (w * (conj(A) x)) is the conjugate of Aᴴ (w * (A conj(x))), for a real w.
    is_mirrored = jnp.iscomplexobj(a) and not second.conjugated
    x = vectors(x, first.axes.x, summed).astype(pair.dtype)
    x = x.conj() if is_mirrored != pair.conjugates else x

    def arranged(scaling: _Scaling, factor: jax.Array) -> jax.Array:
        if scaling.axes:
            factor = vectors(jnp.broadcast_to(factor, scaling.shape), scaling.axes, free)
            return cast(factor, jnp.finfo(pair.dtype).dtype)
        factor = jnp.reshape(factor, (1,)).astype(pair.dtype)
        return factor.conj() if is_mirrored != scaling.conjugated else factor

    gram = Gram(first.precision, None, tuple(scaling.how for scaling in pair.scalings))
    factors = list(map(arranged, pair.scalings, factors))
    out = gram(a.reshape(shape(*batch, free, summed)), x, *factors)
    out = out.conj() if is_mirrored else out
    out = -out if pair.negates else out
    out = align(out.reshape(shape(*front, *summed)), front + summed, pair.out_axes)
    return cast(out.reshape(second.out_shape), second.out_dtype)


def _short_call(eqn: JaxprEqn) -> Any:
    """The body of a `jit` that holds little more than one product, or None."""
    if eqn.primitive is not primitives.jit_p or eqn.effects:
        return None
    body = opened(eqn.params["jaxpr"])
    if len(body.eqns) > _SHORT_CALL or body.constvars or regions(eqn) is None:
        return None
    is_last = bool(body.eqns) and list(body.outvars) == list(body.eqns[-1].outvars)
    return body if is_last and sum(map(_is_plain, body.eqns)) == 1 else None


def fuse(eqns: list[JaxprEqn], outvars: Sequence[Any], scope: Scope) -> list[JaxprEqn] | None:
    """`eqns` with each such pair of products made one, or None if there is none."""
    flat: list[JaxprEqn] = []
    for eqn in eqns:
        body = _short_call(eqn)
        flat += [eqn] if body is None else inlined(body, eqn.invars, eqn)
    products = [eqn for eqn in flat if eqn.primitive is product_p]
    if len(products) < 2:
        return None
    flow, seen = _Flow(flat, outvars), set()
    replaced: dict[int, list[JaxprEqn]] = {}
    for last in products:
        matrix, is_frozen = flow.root(last.invars[0])
        is_repeated = id(matrix) in seen
        seen.add(id(matrix))
        chain = flow.chain(last.invars[1], matrix) if is_repeated and _is_plain(last) else None
        if (
            chain is None
            or id(chain[0]) in replaced
            or (found := _as_pair(chain, last, flow)) is None
        ):
            continue
        first = chain[0]
        if flow.root(first.invars[0])[1] != is_frozen and scope.rewriter.stage is not Stage.FINAL:
            continue
        pair, factors = found
        replaced |= {id(step): [] for step in chain}
        replaced[id(last)] = scope.traced(last, _multiply, pair, *first.invars[:2], factors)
    return [new for eqn in flat for new in replaced.get(id(eqn), [eqn])] if replaced else None
