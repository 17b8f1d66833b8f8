"""Checks the arguments of a call, brings them into one form, and puts results back into theirs."""

from __future__ import annotations

import operator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from refluent import _torch_private as private
from refluent import runtime
from refluent.recurrent import nests
from refluent.recurrent.diagnosis import describe_shapes
from refluent.recurrent.errors import RecurrenceError
from refluent.recurrent.folding import FEWEST_ROWS
from refluent.recurrent.modes import can_read_values
from refluent.recurrent.sequences import Sequences
from refluent.runtime import is_capturing


class Arguments:
    """`sequences()` is `xs`, which may be packed, batch first, unbatched or empty, with its masks.

    `rows` is the batch size where every input is shared by the rows, so that none shows it.
    `unmasked` is the same without the lengths, and is where the caller puts the state.
    """

    def __init__(
        self,
        xs: Any,
        lengths: Any,
        resets: Any,
        *,
        batch_first: bool,
        unbatched: bool,
        rows: int | None = None,
    ) -> None:
        self._packed = xs if isinstance(xs, PackedSequence) else None
        self._unbatched = unbatched
        self._batch_first = batch_first and not unbatched and self._packed is None
        if self._packed is not None:
            if lengths is not None:
                raise RecurrenceError("A PackedSequence has its own lengths: leave out lengths=.")
            xs, lengths = pad_packed_sequence(xs)
            if isinstance(resets, PackedSequence):
                resets = pad_packed_sequence(resets)[0]
            elif batch_first and isinstance(resets, torch.Tensor):
                resets = resets.transpose(0, -1)
        given, structure = nests.flatten(xs)
        inputs, shared = self._with_batch(given, rows)
        steps, batch, device = inputs[0].shape[0], inputs[0].shape[1], inputs[0].device
        if resets is not None:
            both = (batch, steps) if self._batch_first else (steps, batch)
            leading = (steps,) if unbatched else both
            resets = self._time_first(_checked_resets(resets, leading).to(device))
        if lengths is not None:
            lengths = _checked_lengths(lengths, steps, batch, unbatched)
        self._is_empty = steps == 0
        if self._is_empty:  # One step of padding, from which the cell shows the shapes it gives.
            inputs = [torch.cat([x, x.new_zeros(1, *x.shape[1:])]) for x in inputs]
            lengths, resets = torch.zeros(batch, dtype=torch.long, device=device), None
        self.unmasked = Sequences(inputs, structure, resets=resets, shared=shared)
        self._lengths = lengths if batch > 0 else None

    def sequences(self) -> Sequences:
        given = self.unmasked
        if self._lengths is None:
            return given
        steps, device = given.inputs[0].shape[0], given.inputs[0].device
        live = torch.arange(steps, device=device)[:, None] < self._lengths.to(device)
        resets = None if given.resets is None else given.resets & live
        return replace(given, inputs=given.inputs_where(live), live=live, resets=resets)

    def lengths_to_fold(self) -> Tensor | None:
        """The lengths, if nothing about the call stands in the way of folding its rows."""
        given, lengths = self.unmasked, self._lengths
        if lengths is None or torch.compiler.is_compiling() or runtime.is_recording():
            return None
        if given.resets is not None or given.shared or len(lengths) < FEWEST_ROWS:
            return None
        is_readable = can_read_values(lengths) and not is_capturing(given.inputs[0].device)
        return lengths if is_readable else None

    def batched_state(self, state: Any, axis: int = 0) -> Any:
        return nests.map_tensors(lambda x: x.unsqueeze(axis), state) if self._unbatched else state

    def given_state(self, state: Any, axis: int = 0) -> Any:
        return nests.map_tensors(lambda x: x.squeeze(axis), state) if self._unbatched else state

    def given_outputs(self, ys: Any) -> Any:
        """`ys`, laid out as `xs` was."""
        if self._packed is not None:
            return nests.map_tensors(lambda y: _packed_like(y, self._packed), ys)
        if self._is_empty:
            ys = nests.map_tensors(lambda y: y[:0], ys)
        if self._batch_first:
            return nests.map_tensors(lambda y: y.transpose(0, 1), ys)
        return self.given_state(ys, axis=1)

    def _time_first(self, tensor: Tensor) -> Tensor:
        if self._unbatched:
            return tensor.unsqueeze(1)
        return tensor.transpose(0, 1) if self._batch_first else tensor

    def _with_batch(self, given: list[Tensor], rows: int | None) -> tuple[list[Tensor], Any]:
        """The inputs as `(T, B, ...)`, and which of them are shared, as `Sequences` lists them."""
        if len(given) == 1 and given[0].ndim > 1 and rows is None:
            return [self._time_first(given[0])], ()
        axes = (
            "(T, ...)" if self._unbatched else "(B, T, ...)" if self._batch_first else "(T, B, ...)"
        )
        if not given or any(x.ndim == 0 for x in given):
            raise RecurrenceError(
                f"xs must be a tensor {axes}, a nest of them or a PackedSequence."
            )
        inputs = [x[:, None] if x.ndim == 1 else self._time_first(x) for x in given]
        sizes = [x.shape[1] for x in inputs if x.shape[1] != 1]
        steps, batch = inputs[0].shape[0], sizes[0] if sizes else 1 if rows is None else rows
        shared = []
        for index, x in enumerate(inputs):
            if x.shape[0] != steps or (x.shape[1] != batch and x.shape[1] != 1):
                raise RecurrenceError(
                    f"Every tensor of xs must be {axes} with the same leading sizes, but the "
                    f"shapes are {describe_shapes(given)}."
                )
            if x.device != inputs[0].device:
                raise RecurrenceError(f"xs has tensors on both {inputs[0].device} and {x.device}.")
            is_grid = given[index].ndim == 1 and not self._unbatched
            if is_grid or x.shape[1] != batch:
                shared.append((index, () if is_grid else (1, *map(operator.index, x.shape[2:]))))
                inputs[index] = x.expand(steps, batch, *x.shape[2:])
        return inputs, tuple(shared)


def is_one_step(xs: Any, time_axis: int) -> bool:
    """Whether `xs` is a batched tensor of one step, in a call where that is worth knowing."""
    if type(xs) is not Tensor or torch.compiler.is_compiling() or private.transforming():
        return False
    # A trace would keep the short way, and take it for longer sequences too.
    return xs.ndim > 2 and not torch.jit.is_tracing() and xs.shape[time_axis] == 1


def _checked_resets(resets: Any, leading: tuple[int, ...]) -> Tensor:
    if not isinstance(resets, torch.Tensor) or resets.dtype != torch.bool:
        kind = resets.dtype if isinstance(resets, torch.Tensor) else type(resets).__name__
        raise RecurrenceError(f"resets must be a tensor of dtype torch.bool, not {kind}.")
    if resets.shape != leading:
        raise RecurrenceError(
            f"resets must have the shape of the leading axes of xs, {leading}, "
            f"but has {tuple(resets.shape)}."
        )
    return resets


def _checked_lengths(given: Any, steps: int, batch: int, unbatched: bool) -> Tensor:
    lengths = given if isinstance(given, torch.Tensor) else torch.tensor(given, device="cpu")
    if unbatched and lengths.ndim == 0:
        lengths = lengths[None]
    if lengths.shape != (batch,):
        raise RecurrenceError(
            f"lengths must have one entry for each row, shape ({batch},), "
            f"but has shape {tuple(lengths.shape)}."
        )
    if batch and (lengths.is_floating_point() or lengths.dtype == torch.bool):
        raise RecurrenceError(f"lengths must hold integers, not {lengths.dtype}.")
    if batch and can_read_values(lengths):
        runtime.call(_require_within, lengths, steps)
    return lengths


def _require_within(lengths: Tensor, steps: int) -> None:
    values = lengths.tolist()
    if min(values) < 0 or max(values) > steps:
        raise RecurrenceError(
            f"lengths must lie between 0 and the number of steps, {steps}, "
            f"but they run from {min(values)} to {max(values)}."
        )


def _packed_like(padded: Tensor, like: Any) -> PackedSequence:
    times, ranks = (
        (torch.arange(padded.shape[1], device="cpu") < like.batch_sizes[:, None]).nonzero().T
    )
    times, ranks = times.to(padded.device), ranks.to(padded.device)
    rows = ranks if like.sorted_indices is None else like.sorted_indices[ranks]
    data = padded.flatten(0, 1).index_select(0, times * padded.shape[1] + rows)
    return PackedSequence(data, like.batch_sizes, like.sorted_indices, like.unsorted_indices)
