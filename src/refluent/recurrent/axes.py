"""Finds the batch of a call, which inputs of shape `(T,)`, `(T, 1, ...)` or `(T, n)` leave open.

The cell must see `x[t]` of each input. The one exception is an unbatched sequence, which a cell is
given as a batch of one if it needs a batch axis, or if that makes no difference to it.
"""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from refluent import _torch_private as private
from refluent.recurrent import compiled, modes, nests
from refluent.recurrent.arguments import Arguments
from refluent.recurrent.cache import Lookup, Scheduled
from refluent.recurrent.cell import Cell
from refluent.recurrent.engine import fall_back
from refluent.recurrent.errors import RecurrenceError, Unfusable
from refluent.recurrent.tracing.tracer import CellFailed


class Axes(NamedTuple):
    """How a call is read.

    Attributes:
        unbatched: Whether it is one sequence with no batch axis.
        refusal: Why the cell must see that sequence as it is, in the loop, if it must.
        rows: The batch size, if all of `xs` is shared by the rows of the state.
    """

    unbatched: bool = False
    refusal: Unfusable | None = None
    rows: int | None = None


BATCHED, ONE_ROW = Axes(), Axes(unbatched=True)
_UNTRACED = Axes(unbatched=True, refusal=Unfusable("its input has no batch axis"))

# For each plan, whether it also serves one sequence that has no batch axis.
_serves_unbatched: weakref.WeakKeyDictionary[Scheduled, bool] = weakref.WeakKeyDictionary()


def axes_of(layer: Any, cell: Cell, xs: Any, state: Any, lengths: Any, resets: Any) -> Axes:
    axis = 0 if layer.batch_first else 1
    if isinstance(xs, PackedSequence) or (
        type(xs) is Tensor and xs.ndim > 2 and xs.size(axis) != 1
    ):
        return BATCHED
    inputs = nests.tensors_of(xs)
    has_grid = any(x.ndim == 1 for x in inputs)
    are_vectors = all(x.ndim < 2 or (x.ndim == 2 and x.is_floating_point()) for x in inputs)
    sizes = [x.shape[axis] for x in inputs if x.ndim > 1 and x.shape[axis] != 1]
    if not inputs or (sizes and not has_grid and not are_vectors):
        return BATCHED

    parts, mask_rows = nests.tensors_of(state), _rows_of_masks(lengths, resets, axis)
    has_matrix = any(part.ndim > 1 for part in parts)
    rows = None
    if not sizes:  # Beside a grid alone, a state of vectors may have a number for each row.
        by_row = [part for part in parts if part.ndim > int(has_matrix or not has_grid)]
        rows = next((len(part) for part in by_row if len(part) != 1), None)
    batched = Axes(rows=rows) if mask_rows is None or mask_rows == rows else BATCHED
    can_trace = not (torch.compiler.is_compiling() or modes.observer())
    can_trace = can_trace and all(x.numel() for x in inputs)
    if not has_grid and (has_matrix or not are_vectors):
        # Beside an input of one row, a state `(K, V)` may be one matrix and not K rows.
        is_open = batched.rows and can_trace and mask_rows is None
        return BATCHED if is_open and _refusal(layer, cell, xs, state, batched) else batched

    # What is left may be one unbatched sequence.
    has_unbatched_resets = isinstance(resets, Tensor) and resets.ndim == 1
    if not has_unbatched_resets and (resets is not None or mask_rows not in (None, 1)):
        return batched
    steps = [x.shape[1 - axis if x.ndim > 1 else 0] for x in inputs if x.ndim]
    batch = sizes[0] if sizes else batched.rows or 1
    fits = (
        all(count == steps[0] for count in steps)
        and all(size == batch for size in sizes)
        and (mask_rows is None or (mask_rows == batch and not has_unbatched_resets))
    )
    shows_batch = fits and (has_matrix or not are_vectors)
    if shows_batch and (not can_trace or (layer.batch_first and not are_vectors)):
        return batched
    if has_grid and not (shows_batch or sizes) and (layer.batch_first or rows is None):
        fits = False  # Nothing shows that the outputs have a batch axis.
    if can_trace:
        return _by_tracing(layer, cell, xs, state, batched if fits else None, shows_batch)
    if torch.compiler.is_dynamo_compiling() and not private.exporting():
        outlines = [compiled.outline(x, int(not layer.batch_first)) for x in inputs]
        outlines += [compiled.outline(part, 0) for part in parts]
        structure = nests.flatten((xs, state))[1]
        unbatched, is_refused = _when_compiled(id(layer), tuple(outlines), structure, fits, rows)
        return _UNTRACED if is_refused else ONE_ROW if unbatched else batched
    is_by_row = fits and not has_grid and getattr(cell.function, "input_size", 1) == 1
    return batched if is_by_row else _UNTRACED


def stand_in_for_input(
    xs: Any, steps: Any, state: Any, lengths: Any, resets: Any, layer: Any
) -> Tensor:
    """For `xs=None`: a tensor that only shows the number of steps and of rows, and the device."""
    if xs is not None:
        raise RecurrenceError("steps is for xs=None. Here xs has its own number of steps.")
    if not isinstance(steps, int | torch.SymInt) or isinstance(steps, bool) or steps < 0:
        raise RecurrenceError(f"With xs=None, steps must be an integer from 0 up, not {steps!r}.")
    rows = _rows_of_masks(lengths, resets, int(not layer.batch_first))
    like = [*nests.tensors_of(state), *layer.parameters(), *layer.buffers()]
    shape = (steps, 1 if rows is None else rows)[:: -1 if layer.batch_first else 1]
    return torch.zeros((), dtype=torch.bool, device=like[0].device if like else None).expand(shape)


def _rows_of_masks(lengths: Any, resets: Any, axis: int) -> int | None:
    if isinstance(resets, Tensor):
        return resets.shape[axis] if resets.ndim == 2 else 1
    return None if lengths is None else torch.as_tensor(lengths).numel()


def _by_tracing(
    layer: Any, cell: Cell, xs: Any, state: Any, batched: Axes | None, shows_batch: bool
) -> Axes:
    """Prefers the reading that fuses. If neither does, the cell sees each step as it is.

    Args:
        batched: The batched reading, if the shapes allow one.
        shows_batch: Whether the shapes favour it.
    """
    if batched is not None:
        refusal, inputs = _refusal(layer, cell, xs, state, batched), nests.tensors_of(xs)
        takes_numbers = all(x.ndim == 2 for x in inputs) and not isinstance(refusal, CellFailed)
        if not refusal or takes_numbers or len({len(x) for x in inputs}) > 1:
            return batched
    try:
        lookup = _look_up(layer, cell, xs, state, ONE_ROW)
        scheduled = lookup.scheduled()
        if scheduled not in _serves_unbatched:
            plan, tracer = scheduled.plan, lookup.tracer()
            _serves_unbatched[scheduled] = plan.keeps_rows_apart and tracer.is_like_unbatched(
                plan.signature.state, plan.trace, may_reshape=not shows_batch
            )
        if _serves_unbatched[scheduled]:
            return ONE_ROW
        refusal = Unfusable("its input has no batch axis, and it treats a batch of one differently")
    except Unfusable as unfusable:
        refusal = unfusable.with_traceback(None)
    return batched if batched and shows_batch else Axes(unbatched=True, refusal=refusal)


@private.constant_when_compiled
def _when_compiled(
    who: int, outlines: Any, structure: nests.Structure, fits: bool, rows: int | None
) -> tuple[bool, bool]:
    """`_by_tracing` for the layer with the id `who`: whether unbatched, and whether refused."""
    layer = compiled.LAYERS[who]
    cell = Cell(layer.cell, layer.output, layer.returns_output)
    xs, state = nests.rebuild(structure, map(compiled.example, outlines))
    axes = _by_tracing(layer, cell, xs, state, Axes(rows=rows) if fits else None, False)
    if axes.refusal and layer.schedule != "loop":
        fall_back(axes.refusal, insists=layer.strict or layer.schedule is not None)
    return axes.unbatched, axes.refusal is not None


def _look_up(layer: Any, cell: Cell, xs: Any, state: Any, axes: Axes) -> Lookup:
    arguments = Arguments(
        xs, None, None, batch_first=layer.batch_first, unbatched=axes.unbatched, rows=axes.rows
    )
    sequences = arguments.unmasked
    sequences.state, sequences.reverse = arguments.batched_state(state), layer.reverse
    return Lookup(cell, sequences)


def _refusal(layer: Any, cell: Cell, xs: Any, state: Any, axes: Axes) -> Unfusable | None:
    try:
        _look_up(layer, cell, xs, state, axes).scheduled()
    except Unfusable as refusal:
        return refusal.with_traceback(None)
    return None
