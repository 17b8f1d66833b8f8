"""The arguments of the normal form."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor


class Coefficients(NamedTuple):
    """Each is `(steps, rows, heads, features)`. A decay has K features, or one for all of them."""

    query: Tensor
    key: Tensor
    value: Tensor
    feedback: Tensor | None
    decay: Tensor | None


class ChunkOptions(NamedTuple):
    """How the coefficients are to be taken.

    Attributes:
        half: Whether products may round their factors to 16 bits.
        logarithm: Whether the decay is given as its logarithm.
        rank: So many steps in a row are the updates of one of the user's. Only the first of them
            decays, and only the last is read.
        fed: So many of those, from the first, have feedback, all from the state before the first.
    """

    half: bool = False
    logarithm: bool = False
    rank: int = 1
    fed: int = 0

    @property
    def together(self) -> int:
        """So many steps in a row, a power of two, must take their feedback from one state."""
        return self.rank if self.fed > 1 else 1
