"""Traces a cell in a form that holds for every step and every batch size.

The cell is traced at two batch sizes. Comparing the two shows which axes are the batch, and
catches a cell that does not do the same thing twice.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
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
_MOST_GUESSES = 32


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


class _Run(NamedTuple):
    """One run of the cell, and the `values` that its trace's ends had."""

    trace: Trace
    conditions: set[Condition]
    values: list[Tensor]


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
        except CellFailed as failure:
            known, first_failure = self._per_row, failure
        for guess in itertools.islice(self._guesses_at_rows(known), _MOST_GUESSES):
            self._per_row = [*known, *guess]
            with suppress(CellFailed):
                trace = self._trace_twice(state)
                self.conditions.add(Condition(((operator.eq, self.batch),), True))
                return trace
        raise first_failure

    def steady_trace(self, state: Forms) -> Trace:
        """The trace of a step that gives a state like the one it takes."""
        given = state
        for _ in range(3):
            trace = self.trace(state)
            following = state_forms(trace)
            if following == state:
                self._check_broadcast(given, state)
                return trace
            state = following
        raise Unfusable("its state changes shape, dtype or Python values from step to step")

    def _guesses_at_rows(self, known: list[Tensor]) -> Iterator[Sequence[Tensor]]:
        """Which of the cell's own tensors have a row for each row of the batch.

        A mask for variational dropout does, say. A weight has as many rows only by chance.
        """
        found = [
            tensor
            for tensor in self.fingerprint.tensors
            if tensor.shape[:1] == (self.batch,) and not any(tensor is x for x in known)
        ]
        if likely := [tensor for tensor in found if not isinstance(tensor, nn.Parameter)]:
            yield likely
        for count in range(1, len(found) + 1):
            yield from itertools.combinations(found, count)

    def _check_broadcast(self, given: Forms, steady: Forms) -> None:
        """A state of one row for all is spread over the batch, which the cell must not notice."""
        if all(form.batched for form in given.tensors) or not keeps_shape(given, steady):
            return
        runs = [self._run(forms, _BATCHES[0]).values for forms in (given, steady)]
        kinds = [x.dtype for x in runs[0] if x.is_floating_point()]
        slack = max([torch.finfo(dtype).eps ** (1 / 3) for dtype in kinds], default=0)
        for mine, theirs in zip(*runs, strict=False):
            close = mine.shape == theirs.shape and torch.allclose(
                mine, theirs.to(mine.dtype), rtol=slack, atol=slack, equal_nan=True
            )
            if not close:
                raise Unfusable("it treats a state of one row unlike one with a row for each input")

    def _trace_twice(self, state: Forms | None) -> Trace:
        run, twin = (self._run(state, batch) for batch in _BATCHES)
        trace = run.trace
        mark_batch_axes(trace, twin.trace)
        # A feature size that happens to equal one batch size leaves a note in one trace only.
        self.conditions |= run.conditions & twin.conditions
        names = {call.name: call for call in trace.calls}
        if "noise" in names and self.fingerprint.mentions("manual_seed", "set_rng_state"):
            raise Unfusable("it seeds the generator that it samples from", names["noise"].position)
        if "squeeze" in names and self._loses_a_single_row(state, trace):
            self.conditions.add(Condition(((operator.eq, 1),), False))
        return trace

    def _loses_a_single_row(self, state: Forms | None, trace: Trace) -> bool:
        """`squeeze()` takes away the axis of a batch of one."""
        try:
            ends = self._run(state, 1).trace.ends
        except Unfusable:
            return False
        return [end.shape for end in ends] != [(1, *end.shape[1:]) for end in trace.ends]

    def _run(self, state_forms: Forms | None, batch: int) -> _Run:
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
        values = [watcher.stand_in(x).detach() for x in nests.tensors_of((state, y))]
        return _Run(Trace(batch, calls, *ends[0], *ends[1]), watcher.conditions, values)

    def _example(self, forms: Forms, role: str, batch: int, recorder: Recorder) -> Any:
        tensors = []
        for index, (shape, dtype, batched) in enumerate(forms.tensors):
            if role == "input" and self.sequences[index].numel():  # Indices must be valid ones.
                tensor = _repeated(self.sequences[index][0], batch)
            else:
                row = torch.linspace(0.25, 0.75, math.prod(shape), device="cpu").view(1, *shape)
                row = row.to(self.device, dtype)
                tensor = _repeated(row, batch) if batched else row[0].clone()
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


def keeps_shape(given: Forms, steady: Forms) -> bool:
    """A state may start out in another dtype, or as one row for all, but not in another shape."""
    return given.structure == steady.structure and all(
        form.shape == like.shape or (not form.batched and form.shape == (1, *like.shape))
        for form, like in zip(given.tensors, steady.tensors, strict=True)
    )


def state_forms(trace: Trace) -> Forms:
    return Forms(tuple(Form(t.shape[1:], t.dtype) for t in trace.state), trace.state_structure)
