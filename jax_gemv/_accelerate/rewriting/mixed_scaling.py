"""Shows a complex array times a real one as one equation, for as long as a jaxpr is rewritten.

Since JAX 0.12, `z * r` is traced as `complex(real(z) * r, imag(z) * r)`, and `z / r` likewise. No
step of that is a view by itself. The joined equation has operands of two types, so it is not valid,
and it must be taken apart again.
"""

import collections
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, Literal) and isinstance(other, Literal):
        return np.array_equal(one.val, other.val)
    return one is other


class Joined:
    def __init__(self, eqns: Sequence[JaxprEqn], outvars: Sequence[Any]) -> None:
        self.eqns = list(eqns)
        self._originals: dict[int, list[JaxprEqn]] = {}
        if not any(eqn.primitive is lax.complex_p for eqn in eqns):
            return
        uses = collections.Counter(id(atom) for eqn in eqns for atom in eqn.invars)
        uses.update(map(id, outvars))
        self._producers = {id(v): eqn for eqn in eqns for v in eqn.outvars if uses[id(v)] == 1}
        found = [self._joined(eqn) for eqn in eqns]
        hidden = {id(eqn) for parts in self._originals.values() for eqn in parts}
        self.eqns = [eqn for eqn in found if id(eqn) not in hidden]

    def apart(self, eqns: Iterable[JaxprEqn]) -> list[JaxprEqn]:
        return [part for eqn in eqns for part in self._originals.get(id(eqn), [eqn])]

    def _joined(self, eqn: JaxprEqn) -> JaxprEqn:
        if eqn.primitive is not lax.complex_p:
            return eqn
        first, second = (self._producers.get(id(atom)) for atom in eqn.invars)
        if first is None or second is None or first.primitive is not second.primitive:
            return eqn
        for side in {lax.mul_p: (0, 1), lax.div_p: (0,)}.get(first.primitive, ()):
            real, imag = (self._producers.get(id(step.invars[side])) for step in (first, second))
            if (
                real is not None
                and imag is not None
                and (real.primitive, imag.primitive) == (lax.real_p, lax.imag_p)
                and _is_same(real.invars[0], imag.invars[0])
                and _is_same(first.invars[1 - side], second.invars[1 - side])
            ):
                operands = list(first.invars)
                operands[side] = real.invars[0]
                joined = first.replace(invars=operands, outvars=eqn.outvars)
                self._originals[id(joined)] = [real, first, imag, second, eqn]
                return joined
        return eqn
