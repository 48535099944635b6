"""`Padding`: the static field by which a quantized matrix knows that its rows were cut."""

from typing import Any


class Padding(int):
    """How many stored columns follow a row's last weight, in a row that has to stay whole.

    A part of a padded row would lose columns to padding that it doesn't have, and a part of an
    act-order row names columns that it doesn't have. The parts' shapes show neither, so this holds
    the whole row's length too. It is pickled and exported as the plain int, which it equals: the
    length is no part of the stored formats, and is taken from the leaves again.
    """

    stored: int
    """The columns of the whole row, with the padding."""

    def __new__(cls, padding: int, stored: int) -> "Padding":
        self = super().__new__(cls, padding)
        self.stored = stored
        return self

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Padding):
            return (int(self), self.stored) == (int(other), other.stored)
        return int(self) == other

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = int.__hash__

    def __repr__(self) -> str:
        return f"{int(self)}_of_{self.stored}"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return int, (int(self),)
