"""Traces a cell in a form that holds for every step and every batch size.

The cell is traced at two batch sizes. Comparing the two shows which axes are the batch, and
catches a cell that does not do the same thing twice.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from refluent import _torch_private as private
from refluent.recurrent import nests
from refluent.recurrent.cell import Cell
from refluent.recurrent.errors import Unfusable
from refluent.recurrent.tracing.batch_size import Condition
from refluent.recurrent.tracing.comparison import mark_batch_axes
from refluent.recurrent.tracing.fingerprint import Fingerprint
from refluent.recurrent.tracing.recorder import Recorder
from refluent.recurrent.tracing.sandbox import sandbox
from refluent.recurrent.tracing.trace import Trace, calls_behind
from refluent.recurrent.tracing.watcher import Watcher

_BATCHES = (5, 7)


class Form(NamedTuple):
    """One step's tensor without its values: `shape` leaves out the batch axis, if it has one."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    batched: bool = True


class Forms(NamedTuple):
    """A nest of tensors without their values."""

    tensors: tuple[Form, ...]
    structure: nests.Structure


class CellFailed(Unfusable):
    """The cell raised an error of its own on the tracer's tensors."""


@dataclass
class Tracer:
    """Traces `cell` on a step of `sequences`, whose forms are `inputs`.

    It collects the `conditions` that the cell puts on the batch size.
    """

    cell: Cell
    fingerprint: Fingerprint
    inputs: Forms
    sequences: list[Tensor]

    def __post_init__(self) -> None:
        self.conditions: set[Condition] = set()
        self._per_row: list[Tensor] = []
        self.batch, self.device = self.sequences[0].shape[1], self.sequences[0].device

    def trace(self, state: Forms | None) -> Trace:
        try:
            return self._trace_twice(state)
        except CellFailed:
            # A mask for variational dropout, say, that is kept in an attribute.
            per_row = [
                tensor
                for tensor in self.fingerprint.tensors
                if not isinstance(tensor, nn.Parameter) and tensor.shape[:1] == (self.batch,)
            ]
            if self._per_row or not per_row:
                raise
        self._per_row = per_row
        self.conditions.add(Condition(((operator.eq, self.batch),), True))
        return self._trace_twice(state)

    def steady_trace(self, state: Forms) -> Trace:
        """The trace of a step that gives a state like the one it takes."""
        for _ in range(3):
            trace = self.trace(state)
            following = state_forms(trace)
            if following == state:
                return trace
            state = following
        raise Unfusable("its state changes shape, dtype or Python values from step to step")

    def _trace_twice(self, state: Forms | None) -> Trace:
        (trace, conditions), (twin, twin_conditions) = (self._run(state, n) for n in _BATCHES)
        mark_batch_axes(trace, twin)
        # A feature size that happens to equal one batch size leaves a note in one trace only.
        self.conditions |= conditions & twin_conditions
        return trace

    def _run(self, state_forms: Forms | None, batch: int) -> tuple[Trace, set[Condition]]:
        recorder = Recorder()
        with _undisturbed(recorder):
            x = self._example(self.inputs, "input", batch, recorder)
            state = state_forms and self._example(state_forms, "state", batch, recorder)
            stand_ins = {id(t): _repeated(t, batch) for t in self._per_row}
            watcher = Watcher(recorder, batch, stand_ins)
            for index, tensor in enumerate(self.fingerprint.tensors):
                if type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided:
                    recorder.supply(watcher.stand_in(tensor), ("external", index))
            with sandbox(self.fingerprint):
                try:
                    with recorder, watcher:
                        y, state = self.cell(x, state)
                except Exception as error:
                    reason = f"on a batch of {batch} it raised {type(error).__name__}: {error}"
                    raise CellFailed(reason) from error
            ends = []
            for tensors, structure in map(nests.flatten, (state, y)):
                ends.append(([recorder.traced(watcher.stand_in(t)) for t in tensors], structure))
        calls = calls_behind(ends[0][0] + ends[1][0], recorder.calls)
        return Trace(batch, calls, *ends[0], *ends[1]), watcher.conditions

    def _example(self, forms: Forms, role: str, batch: int, recorder: Recorder) -> Any:
        tensors = []
        for index, (shape, dtype, batched) in enumerate(forms.tensors):
            if role == "input" and self.sequences[index].numel():  # Indices must be valid ones.
                tensor = _repeated(self.sequences[index][0], batch)
            else:
                size = (batch, *shape) if batched else shape
                tensor = torch.zeros(size, dtype=dtype, device=self.device)
            # As in the middle of a sequence: part of a graph, and no leaf of it.
            tensors.append(tensor.requires_grad_(dtype.is_floating_point).clone())
            recorder.supply(tensors[-1], (role, index))
        return nests.rebuild(forms.structure, tensors)


def _repeated(rows: Tensor, batch: int) -> Tensor:
    """A new tensor of `batch` copies of the first row."""
    return (
        rows[0].detach().expand(batch, *rows.shape[1:]).clone(memory_format=torch.contiguous_format)
    )


@contextmanager
def _undisturbed(recorder: Recorder) -> Iterator[None]:
    """Keeps tracing apart from checkpointing, Dynamo and autocast's cached weights."""

    def save(tensor: Tensor) -> Tensor:
        with recorder.paused():
            return tensor.detach()

    with ExitStack() as stack:
        stack.enter_context(private.without_compiling())
        stack.callback(recorder.forget_tensors)
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(save, lambda saved: saved))
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        yield


def state_forms(trace: Trace) -> Forms:
    return Forms(tuple(Form(t.shape[1:], t.dtype) for t in trace.state), trace.state_structure)
