"""The arguments of a call in one form: batched, time first, padded, and checked."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from refluent.recurrent import nests


@dataclass
class Sequences:
    """`inputs` are the tensors of `xs`, each `(T, B, ...)`. The masks are boolean, `(T, B)`.

    Attributes:
        live: Where a row has not ended, or None if none does.
    """

    inputs: list[Tensor]
    structure: nests.Structure
    state: Any = None
    live: Tensor | None = None
    resets: Tensor | None = None
    reset_state: Any = None
    reverse: bool = False

    def first_step(self) -> Any:
        return nests.rebuild(self.structure, [x[0] for x in self.inputs])

    def blank(self) -> Tensor | None:
        """Where a row's step is `cell(x, None)`."""
        if self.state is not None:
            return self.resets if self.reset_state is None else None
        x = self.inputs[0]
        live = x.new_ones(x.shape[:2], dtype=torch.bool) if self.live is None else self.live
        edge = torch.zeros_like(live[:1])
        first = live & ~torch.cat([live[1:], edge] if self.reverse else [edge, live[:-1]])
        if self.resets is None:
            return first
        return first | self.resets if self.reset_state is None else first & ~self.resets


def where_rows(mask: Tensor, chosen: Tensor, other: Tensor | int) -> Tensor:
    """`torch.where` with a mask over the leading axes."""
    ndim = max(chosen.ndim, other.ndim if isinstance(other, torch.Tensor) else 0)
    otherwise = other if isinstance(other, torch.Tensor) else chosen.new_full((), other)
    return torch.where(mask.reshape(*mask.shape, *[1] * (ndim - mask.ndim)), chosen, otherwise)


def without_padding(inputs: list[Tensor], live: Tensor, lengths: Tensor) -> list[Tensor]:
    """Puts a real step in place of the padding.

    The cell runs on padded steps too, and its results there are dropped. Zeros would not do: the
    gradient of `log(x)` at 0 is NaN even when multiplied by zero.
    """
    longest = lengths.argmax(0, keepdim=True)
    is_real = live[0].index_select(0, longest)
    fillers = [where_rows(is_real, x[0].detach().index_select(0, longest), 0) for x in inputs]
    return [where_rows(live, x, filler) for x, filler in zip(inputs, fillers, strict=True)]
