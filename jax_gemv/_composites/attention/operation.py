"""Attention as a composite operation."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.interpreters import mlir

from jax_gemv._composites.attention import expansion, fused
from jax_gemv._composites.attention.inputs import Inputs, Window, rank_of
from jax_gemv._product.composite import Composite
from jax_gemv._product.precision import Precision, is_algorithm
from jax_gemv._product.sharding.explicit import in_auto_mode
from jax_gemv._product.xla.fallback import NoKernel
from jax_gemv._runtime.devices import Cpu, Device


@dataclass(frozen=True)
class Attention(Composite):
    names: tuple[str, ...]
    """Which of the `Inputs` its operands are."""
    window: Window
    PARTS = "attention's two products"

    def inputs(self, arrays: Sequence[Any]) -> Inputs:
        return Inputs(**dict(zip(self.names, arrays, strict=True)))

    def rank(self, position: int) -> int:
        return rank_of(self.names[position], "index" in self.names)

    def _run(self, way: Callable[..., jax.Array], arrays: Sequence[Any]) -> jax.Array:
        """On an explicit mesh, the result is split as the query is."""
        run = functools.partial(way, window=self.window, precision=self.precision)
        return in_auto_mode(run, jax.typeof(arrays[1]).sharding, self.inputs(arrays))

    def expand(self, *arrays: Any) -> jax.Array:
        return self._run(expansion.expanded, arrays)

    def tangents(self, arrays: Sequence[Any], changes: dict[int, jax.Array]) -> jax.Array:
        def of_some(some: dict[int, jax.Array]) -> jax.Array:
            every = [some.get(i, array) for i, array in enumerate(arrays)]
            return self._run(expansion.for_derivatives, every)

        return jax.jvp(of_some, [{i: arrays[i] for i in changes}], [changes])[1]

    def lower_fused(self, ctx: mlir.LoweringRuleContext, device: Device, *values: Any) -> Any:
        if not isinstance(device, Cpu):
            raise NoKernel(f"no kernel for {device.name} fuses them")
        if is_algorithm(self.precision):
            raise NoKernel("the precision is an algorithm")
        return fused.lower(ctx, self.inputs(values), self.inputs(ctx.avals_in), self.window, device)


def attend(inputs: Inputs, window: Window, precision: Precision) -> jax.Array:
    named = inputs.named()
    return Attention(precision, None, tuple(named), window)(*named.values())
