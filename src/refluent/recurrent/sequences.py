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
        shared: For each input that all rows share, its number and the shape of one of its steps.
            Its tensor in `inputs` is expanded to the batch.
        folded: Whether each row is several, end to end. Then `reset_state` has a time axis, and a
            run gives the states of all steps. Only a plan by rows can do that.
    """

    inputs: list[Tensor]
    structure: nests.Structure
    state: Any = None
    live: Tensor | None = None
    resets: Tensor | None = None
    reset_state: Any = None
    reverse: bool = False
    shared: tuple[tuple[int, tuple[int, ...]], ...] = ()
    folded: bool = False

    def as_given(self) -> list[Tensor]:
        """The inputs, with steps of the shapes that the cell must see."""
        inputs = list(self.inputs)
        for index, shape in self.shared:
            inputs[index] = inputs[index][:, :1] if shape else inputs[index][:, 0]
        return inputs

    def first_step(self) -> Any:
        return nests.rebuild(self.structure, [x[0] for x in self.as_given()])

    def inputs_where(self, mask: Tensor) -> list[Tensor]:
        """The inputs, with a stand-in wherever `mask` is not set. Shared ones stay shared."""
        inputs = only_where(mask, self.inputs)
        for index, _ in self.shared:
            x = self.inputs[index]
            inputs[index] = only_where(mask.any(1, True), [x[:, :1]])[0].expand_as(x)
        return inputs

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

    def ordinary(self) -> Tensor | None:
        """Where a row takes a step from a state, or None if that is everywhere."""
        blank = self.blank()
        if blank is None:
            return self.live
        return ~blank if self.live is None else self.live & ~blank


def where_rows(mask: Tensor, chosen: Tensor, other: Tensor | int) -> Tensor:
    """`torch.where` with a mask over the leading axes."""
    ndim = max(chosen.ndim, other.ndim if isinstance(other, torch.Tensor) else 0)
    otherwise = other if isinstance(other, torch.Tensor) else chosen.new_full((), other)
    return torch.where(mask.reshape(*mask.shape, *[1] * (ndim - mask.ndim)), chosen, otherwise)


def repeating(rows: Tensor, tensor: Tensor) -> Tensor:
    """`tensor`, with the first of `rows` in place of each row that is not among them."""
    first = rows.to(torch.int32).argmax(0, keepdim=True)
    return where_rows(rows, tensor, tensor.detach().index_select(0, first))


def only_where(mask: Tensor, tensors: list[Tensor]) -> list[Tensor]:
    """Where a mask `(T, B)` is not set, repeats the first place where it is.

    The cell runs on padding too, and its results there are dropped. Zeros would not do for padding:
    the gradient of `log(x)` at 0 is NaN even when multiplied by zero.
    """
    is_set, first = mask.flatten().to(torch.int32).max(0, keepdim=True)
    is_real, place = is_set != 0, (first // mask.shape[1], first % mask.shape[1])
    return [where_rows(mask, x, where_rows(is_real, x.detach()[place], 0)) for x in tensors]
