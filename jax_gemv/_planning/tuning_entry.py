"""What a tuning knows about one product, and which products that applies to."""

from collections.abc import Hashable
from dataclasses import dataclass

from jax_gemv._planning.problem import Problem


def key_of(device: str, p: Problem) -> Hashable:
    """What a product must share with a tuned one. Stored tunings rely on it, so it can't grow."""
    sizes, types = (p.outputs, p.depth, p.vectors, p.batch), (p.format.name, p.x_dtype, p.sum_dtype)
    return device, sizes, types, p.transposed, p.group_size, p.structure


@dataclass(frozen=True)
class Choice:
    kernel: str
    params: dict[str, int]
    seconds: float


@dataclass(frozen=True)
class Entry:
    device: str
    problem: Problem
    """As it was measured. Only its key has to match."""
    choices: tuple[Choice, ...]
    """The best launch of each kernel, the winner first. The others serve where it doesn't fit."""
    heuristic_kernel: str
    heuristic_seconds: float

    def likeness(self, problem: Problem) -> tuple[bool, ...]:
        """Orders the entries of one key by how closely they describe this problem."""
        return (
            self.problem == problem,
            self.problem.accuracy == problem.accuracy,
            self.problem.in_place == problem.in_place,
            self.problem.row_stride == problem.row_stride,
        )

    def choices_for(self, problem: Problem) -> list[Choice]:
        """XLA goes last if it would copy a matrix that it didn't have to when it was measured."""
        copies = bool(problem.cutoff) or (problem.in_place and not self.problem.in_place)
        return sorted(self.choices, key=lambda choice: copies and choice.kernel == "xla")
