"""Works out whether `xs` has a batch axis, which floats with two axes leave open."""

from __future__ import annotations

from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from refluent.recurrent import modes, nests
from refluent.recurrent.cache import Lookup
from refluent.recurrent.cell import Cell
from refluent.recurrent.errors import Unfusable
from refluent.recurrent.sequences import Sequences
from refluent.recurrent.tracing.tracer import CellFailed


class Axes(Enum):
    BATCHED = auto()
    ONE_ROW = auto()  # Unbatched, for a cell that can be given it as a batch of one.
    AS_GIVEN = auto()  # Unbatched, for a cell that may depend on having no batch axis.


def axes_of(cell: Cell, xs: Any, state: Any, lengths: Any, resets: Any) -> Axes:
    if isinstance(xs, PackedSequence):
        return Axes.BATCHED
    inputs, structure = nests.flatten(xs)
    if any(x.ndim == 1 for x in inputs):
        return Axes.ONE_ROW
    if not inputs or not all(x.ndim == 2 and x.is_floating_point() for x in inputs):
        return Axes.BATCHED
    if isinstance(resets, Tensor):
        return Axes.ONE_ROW if resets.ndim == 1 else Axes.BATCHED
    if lengths is not None:
        is_one_length = torch.as_tensor(lengths).numel() == 1 != inputs[0].shape[1]
        return Axes.ONE_ROW if is_one_length else Axes.BATCHED
    if any(tensor.ndim > 1 for tensor in nests.tensors_of(state)):
        return Axes.BATCHED
    if torch.compiler.is_compiling() or modes.observer() or inputs[0].numel() == 0:
        return Axes.ONE_ROW if getattr(cell.function, "input_size", 1) != 1 else Axes.BATCHED
    return _by_tracing(cell, Sequences(inputs, structure, state))


def _by_tracing(cell: Cell, given: Sequences) -> Axes:
    """`(T, B)` if the cell takes one number for each row, and otherwise `(T, features)`."""
    try:
        Lookup(cell, given).scheduled()
        return Axes.BATCHED
    except CellFailed:
        pass
    except Unfusable:
        return Axes.BATCHED
    state = nests.map_tensors(lambda tensor: tensor[None], given.state)
    try:
        row = Lookup(cell, Sequences([x[:, None] for x in given.inputs], given.structure, state))
        return Axes.ONE_ROW if row.scheduled().plan.keeps_rows_apart else Axes.AS_GIVEN
    except Unfusable:
        return Axes.AS_GIVEN
