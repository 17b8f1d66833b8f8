"""The `loop` schedule: the Python loop that defines what a recurrence means."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor

from refluent import _torch_private as private
from refluent.recurrent import nests
from refluent.recurrent.cell import Cell
from refluent.recurrent.diagnosis import explain_failure
from refluent.recurrent.errors import RecurrenceError
from refluent.recurrent.modes import can_read_values
from refluent.recurrent.sequences import Sequences, where_rows
from refluent.recurrent.tracing.plain_forms import PlainCells


def run_loop(cell: Cell, sequences: Sequences) -> tuple[Any, Any]:
    """The outputs of all steps, stacked, and the last state."""
    is_transformed = not torch.compiler.is_compiling() and private.transforming()
    with PlainCells() if is_transformed else contextlib.nullcontext():
        return _Loop(cell, sequences).run()


class _Loop:
    def __init__(self, cell: Cell, sequences: Sequences) -> None:
        self.cell = cell
        self.sequences = sequences
        self.is_masked = sequences.live is not None or sequences.resets is not None
        self.blank = sequences.blank() if self.is_masked else None

    def run(self) -> tuple[Any, Any]:
        sequences = self.sequences
        xs = list(zip(*[x.unbind() for x in sequences.inputs], strict=True))
        # The cell runs a second time, from None, only in steps where some row may need that.
        restarts = [self.blank is not None] * len(xs)
        if self.blank is not None and can_read_values(self.blank):
            restarts = self.blank.any(1).tolist()
        elif sequences.resets is None and not sequences.reverse:
            restarts = [False] * len(xs)
        state, ys = sequences.state, []
        for time in reversed(range(len(xs))) if sequences.reverse else range(len(xs)):
            x = nests.rebuild(sequences.structure, xs[time])
            if self.is_masked:
                y, state = self._masked_step(x, state, time, restarts[time])
            else:
                y, state = checked_step(self.cell, x, state)
            ys.append(y)
        ys = ys[::-1] if sequences.reverse else ys
        stacked = nests.map_tensors(lambda *steps: torch.stack(steps), *ys)
        live = sequences.live
        if live is None:
            return stacked, state
        if sequences.state is None:
            state = nests.map_tensors(lambda tensor: where_rows(live[0], tensor, 0), state)
        return nests.map_tensors(lambda y: where_rows(live, y, 0), stacked), state

    def _masked_step(self, x: Any, held: Any, time: int, restarts: bool) -> tuple[Any, Any]:
        sequences, cell = self.sequences, self.cell
        resets = None if sequences.reset_state is None else sequences.resets
        if held is None and resets is None:
            return checked_step(cell, x, None)
        fresh, state = checked_step(cell, x, None) if restarts else None, held
        if fresh is not None and self.blank is not None:
            # Blank rows take the ordinary step too. From this state it gives no NaN.
            harmless = nests.map_tensors(torch.detach, fresh[1])
            state = harmless if held is None else _choose(self.blank[time], harmless, held)
        if resets is not None:
            target = sequences.reset_state
            state = target if state is None else _choose(resets[time], target, state)
        result = checked_step(cell, x, state)
        if fresh is not None and self.blank is not None:
            result = _choose(self.blank[time], fresh, result)
        if sequences.live is None or held is None:
            return result
        return result[0], _choose(sequences.live[time], result[1], held)


def checked_step(cell: Cell, x: Any, state: Any) -> tuple[Any, Any]:
    """One step. If the cell fails because of an argument, the error says which."""
    try:
        return cell(x, state)
    except RecurrenceError:
        raise
    except Exception as error:
        if (reason := explain_failure(cell, x, state, error)) is None:
            raise
        raise RecurrenceError(reason) from error


def _choose(rows: Tensor, chosen: Any, others: Any) -> Any:
    """Two nests merged row by row."""

    def choose(tensor: Tensor, other: Tensor) -> Tensor:
        if torch.broadcast_tensors(tensor, other)[0].shape[:1] != rows.shape:
            raise RecurrenceError(
                "With lengths or resets, each tensor of the state and the output must have the "
                f"batch ({len(rows)}) as its first axis, but one has shape {tuple(tensor.shape)}."
            )
        return where_rows(rows, tensor, other.to(tensor.dtype))

    if nests.flatten(chosen)[1] != nests.flatten(others)[1]:
        raise RecurrenceError(
            "With lengths or resets, state, reset_state and what the cell returns must be nests of "
            "one structure, and only their tensors may change from step to step."
        )
    return nests.map_tensors(choose, chosen, others)
