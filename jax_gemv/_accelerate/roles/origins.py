"""Where the values of a model's dataflow come from."""

from collections.abc import Iterator, Sequence

from jax_gemv._accelerate.roles import kinds
from jax_gemv._accelerate.roles.dataflow import Step, Value, after, before, makers_before


class Origins:
    """What is known of each input.

    Args:
        leaves: The float arrays among the model's parameters.
        given: Its other inputs, such as tokens and positions.
    """

    def __init__(self, leaves: Sequence[Value], given: Sequence[Value]) -> None:
        self.leaves, self.given = set(leaves), set(given)
        self.varying = set(after(given, kinds.anything))
        """All that depends on those other inputs."""

    def is_leaf(self, value: Value) -> bool:
        """Whether it is a dense or a quantized leaf, or a matrix out of one."""
        return any(
            source in self.leaves or any(step.name == "dequantize" for step in source.makers)
            for source in before([value], kinds.keeps_matrices)
        )

    def is_parameter(self, value: Value) -> bool:
        """Whether it is only read from a leaf, a quantized matrix or a constant matrix."""
        is_matrix = False
        for source in before([value], kinds.moves_or_slices):
            makers = [step for step in source.makers if step.name != "dequantize"]
            if source in self.given or not all(map(_only_reads, makers)):
                return False
            is_matrix |= not makers and len(source.shape) > 1
        return is_matrix

    def is_weight(self, value: Value) -> bool:
        """Of a product's factor. It may also be computed from parameters, as `w + a @ b` is."""
        return value not in self.varying or self.is_parameter(value)

    def is_given(self, indices: Sequence[Value]) -> bool:
        """Whether the caller chooses them, and not a router or a loop over layers."""
        sources = before(indices, kinds.is_no_product)
        return not self.given.isdisjoint(sources) and not any(map(depends_on_a_product, indices))


def _only_reads(step: Step) -> bool:
    return any(kinds.moves_or_slices(step, i) for i in range(len(step.inputs)))


def depends_on_a_product(value: Value) -> bool:
    return any(map(kinds.is_product, makers_before([value], kinds.is_no_product)))


def products_in(value: Value) -> Iterator[Step]:
    """The products whose results are its features, the nearest first."""
    features = [value] if kinds.has_features(value) else []
    return filter(kinds.is_product, makers_before(features, kinds.keeps_features))
