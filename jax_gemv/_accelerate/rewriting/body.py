"""A rewritten jaxpr, and how far its program has come."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.extend.core import Literal

from jax_gemv._accelerate.views.view import View
from jax_gemv._util.jax_internals import opened, with_body


class Stage(enum.Enum):
    """Which transformations are still to come. It only matters to picks from a stack.

    JAX gives a stack that is indexed in a loop a whole gradient at each step. It also copies the
    operands of a `cond` when it differentiates that, and broadcasts them when it batches it.
    """

    TRACED = enum.auto()
    """Any. Products with picks, and `cond`s that get them, are deferred."""
    DIFFERENTIATED = enum.auto()
    """The first derivative is taken. Products read picks, but those enter no `cond`."""
    FINAL = enum.auto()
    """None: it is only lowered."""


@dataclass(eq=False)
class Body:
    jaxpr: Any
    """Its inputs are the views' extra leaves, and then the original ones."""
    changed: bool
    used: list[bool]
    """Which inputs it needs."""
    outputs: list[View | None]
    _variants: dict[tuple[int, ...], Any] = field(default_factory=dict)

    def taking(self, inputs: Sequence[int]) -> Any:
        """The jaxpr with only these inputs. It is the same object each time, for JAX's caches."""
        key, invars = tuple(inputs), opened(self.jaxpr).invars
        if key not in self._variants:
            self._variants[key] = with_body(self.jaxpr, invars=[invars[i] for i in key])
        return self._variants[key]

    def views_outside(self, operands: dict[int, Any]) -> list[View | None]:
        """The results as views of the caller's variables, given those for some of the inputs."""
        invars = opened(self.jaxpr).invars
        outer = {invars[i]: atom for i, atom in operands.items()}

        def moved(view: View | None) -> View | None:
            leaves, structure = jax.tree.flatten(view)
            atoms = [leaf if isinstance(leaf, Literal) else outer.get(leaf) for leaf in leaves]
            return (
                None
                if any(atom is None for atom in atoms)
                else jax.tree.unflatten(structure, atoms)
            )

        return [moved(view) for view in self.outputs]
