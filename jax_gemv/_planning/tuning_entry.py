"""What a tuning knows about one product, and which products that applies to."""

from dataclasses import dataclass

from jax_gemv._planning.problem import Problem


@dataclass(frozen=True)
class Key:
    """What a product must share with the tuned one. It is stored, so it never follows `Problem`."""

    device: str
    format: str
    outputs: int
    depth: int
    vectors: int
    batch: int
    transposed: bool
    x_dtype: str
    sum_dtype: str
    group_size: int
    structure: str
    """Always "general" in a file."""

    @classmethod
    def of(cls, device: str, p: Problem) -> "Key":
        sizes = p.outputs, p.depth, p.vectors, p.batch
        types = p.x_dtype, p.sum_dtype
        return cls(device, p.format.name, *sizes, p.transposed, *types, p.group_size, p.structure)


@dataclass(frozen=True)
class Choice:
    kernel: str
    params: dict[str, int]
    seconds: float


@dataclass(frozen=True)
class Entry:
    device: str
    problem: Problem
    """As it was measured. Only its `Key` has to match."""
    choices: tuple[Choice, ...]
    """The best launch of each kernel, the winner first. The others serve where it doesn't fit."""
    heuristic_kernel: str
    heuristic_seconds: float

    @property
    def key(self) -> Key:
        return Key.of(self.device, self.problem)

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
