"""The primitive's JVP and transpose. Importing this module registers them."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from jax_gemv._product.form import (
    ADDEND,
    FACTORS,
    GAINS,
    STACK,
    WEIGHTS,
    Form,
    Operands,
    align,
    cast,
    only,
    product_dtype,
    with_its_types,
    without,
)
from jax_gemv._product.primitive import product, product_p
from jax_gemv._product.sharding.explicit import in_auto_mode
from jax_gemv._product.xla.reference import clamp_index, reference, unfinished
from jax_gemv._util import jax_internals


def _times(form: Form, dtype: Any, *factors: tuple[jax.Array, str]) -> jax.Array:
    first, second = (cast(align(array, axes, form.out_axes), dtype) for array, axes in factors)
    return first * second


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], form: Form) -> tuple[Any, Any]:
    operands = form.axes.fill(primals)
    out = product_p.bind(*primals, form=form)
    named = form.axes.fill(tangents).named()
    moving = {name: tangent for name, tangent in named.items() if type(tangent) is not ad.Zero}
    dtype, sharding = product_dtype(operands, form), jax.typeof(out).sharding

    # The product is linear in each of these: in a quantized matrix's scales and offsets together.
    linear = {"a", "x", "alpha", *GAINS}.difference(form.divisors)
    changes = [{name: moving[name]} for name in moving if name in linear]
    if moving.keys() & FACTORS:
        changes.append({name: ad.instantiate_zeros(named[name]) for name in named.keys() & FACTORS})
    unshifted = operands.without(ADDEND)
    sharded = form.replace(out_sharding=sharding) if form.axes.y is not None else form
    # A tangent of `a` need not be symmetric, so it can't have a kernel that was forced for that.
    general = sharded.replace(symmetry=None, kernel=None) if form.symmetry else sharded
    terms = [
        product(unshifted._replace(**change), general if "a" in change else sharded)
        for change in changes
    ]

    for name in ADDEND:
        if name in moving:
            changed = operands._replace(**{name: moving[name]})
            term = _times(form, dtype, (changed.beta, form.axes.beta), (changed.y, form.axes.y))
            terms.append(_like(term, jax.typeof(out)))
    for name in form.divisors:
        if name in moving:
            change = -moving[name] / getattr(operands, name)
            term = _times(form, dtype, (change, getattr(form.axes, name)), (out, form.out_axes))
            terms.append(_like(term, jax.typeof(out)))
    if not terms:
        return out, ad.Zero(jax.typeof(out).to_tangent_aval())
    return out, functools.reduce(lax.add, terms)


def _like(array: jax.Array, aval: Any) -> jax.Array:
    """`array` with the type of `aval`, whose shape it broadcasts to."""
    sharding = None if aval.sharding.mesh.empty else aval.sharding
    return jnp.broadcast_to(cast(array, aval.dtype), aval.shape, out_sharding=sharding)


def _transpose(cotangent: Any, arrays: Sequence[Any], form: Form) -> list[Any]:
    operands = form.axes.fill(arrays)
    linear = {name: v.aval for name, v in operands.named().items() if ad.is_undefined_primal(v)}
    if type(cotangent) is ad.Zero:
        return [None] * len(arrays)
    operands = operands._replace(**linear)
    dtype, outputs = product_dtype(operands, form), (cotangent, form.out_axes)
    bare, plain = unfinished(operands, form)
    found: dict[str, Any] = {}

    def summed_onto(name: str, factor: tuple[jax.Array, str]) -> jax.Array:
        axes, terms = getattr(form.axes, name), _times(form, dtype, outputs, factor)
        total = terms.sum([form.out_axes.index(axis) for axis in without(form.out_axes, axes)])
        return _like(align(total, only(form.out_axes, axes), axes), linear[name])

    if "x" in linear:
        x = linear["x"]
        swapped = form.with_axes(x=form.out_axes).replace(
            out_axes=form.axes.x,
            out_shape=x.shape,
            out_dtype=x.dtype,
            weak_type=False,
            out_sharding=None if x.sharding.mesh.empty else x.sharding,
            kernel=None,
        )
        vectors = cotangent if cotangent.dtype == x.dtype else cast(cotangent, dtype)
        found["x"] = product(operands.without(ADDEND)._replace(x=vectors), swapped)
    if weights := {name: linear[name] for name in WEIGHTS if name in linear}:
        scaled = cast(cotangent, dtype)
        if operands.alpha is not None:
            scaled = _times(form, dtype, outputs, (operands.alpha, form.axes.alpha))
        cotangents = _increments if _picks_one_matrix(operands, form) else _weight_cotangents
        found |= cotangents(scaled, bare, weights, plain.replace(out_sharding=None))
    for name in linear.keys() & {"alpha", *GAINS}:
        found[name] = summed_onto(name, (product(bare.without([name]), plain), form.out_axes))
    if "beta" in linear:
        found["beta"] = summed_onto("beta", (operands.y, form.axes.y))
    if "y" in linear:
        found["y"] = summed_onto("y", (operands.beta, form.axes.beta))
    return [found.get(name) for name in operands.named()]


def _weight_cotangents(
    cotangent: jax.Array, operands: Operands, weights: dict[str, Any], form: Form
) -> dict[str, jax.Array]:
    """An outer product has the matrix's size and no matrix to read, so XLA computes it."""

    def transposed(cotangent: jax.Array, known: Operands) -> dict[str, jax.Array]:
        mesh = jax.typeof(cotangent).sharding.mesh
        whole = {
            name: aval.update(sharding=jax.NamedSharding(mesh, jax.P()))
            for name, aval in weights.items()
        }
        fn = jax.linear_transpose(
            lambda given: reference(known._replace(**given), form, masks_matrix=True), whole
        )
        return fn(cotangent)[0]

    shardings = {name: aval.sharding for name, aval in weights.items()}
    known = operands.without(weights)
    return in_auto_mode(transposed, shardings, cotangent, known)


def _picks_one_matrix(operands: Operands, form: Form) -> bool:
    is_whole = jax.typeof(operands.x).sharding.mesh.empty
    return form.axes.index == "" and is_whole and jax_internals.UPDATES_16_BITS_IN_PLACE


def _increments(
    cotangent: jax.Array, operands: Operands, weights: dict[str, Any], form: Form
) -> dict[str, jax_internals.Increment]:
    """The picked matrix's cotangents. Whole stacks would make a loop over layers quadratic."""
    axis, axes = form.axes.a.index(STACK), without(form.axes.a, STACK)
    index = clamp_index(operands.index, operands.a.shape[axis])
    weights = {
        name: aval.update(shape=aval.shape[:axis] + aval.shape[axis + 1 :], sharding=None)
        for name, aval in weights.items()
    }
    known = {
        name: lax.dynamic_index_in_dim(stack, index, axis, keepdims=False)
        for name, stack in operands.without(weights).group(WEIGHTS).items()
    }
    form = form.with_axes(index=None, **dict.fromkeys(operands.group(WEIGHTS), axes))
    found = _weight_cotangents(cotangent, operands._replace(index=None, **known), weights, form)
    return {name: jax_internals.Increment(value, index, axis) for name, value in found.items()}


def _jvp_rule(primals: Sequence[Any], tangents: Sequence[Any], *, form: Form) -> tuple[Any, Any]:
    with with_its_types(form, map(jax.typeof, primals)):
        return _jvp(primals, tangents, form)


def _transpose_rule(cotangent: Any, *arrays: Any, form: Form) -> list[Any]:
    avals = [v.aval if ad.is_undefined_primal(v) else jax.typeof(v) for v in arrays]
    with with_its_types(form, avals):
        return _transpose(cotangent, arrays, form)


ad.primitive_jvps[product_p] = _jvp_rule
jax_internals.register_transpose(product_p, _transpose_rule)
