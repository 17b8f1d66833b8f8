"""Runs a stock layer's layers and directions, as a function of its input, state and weights."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import PackedSequence

from refluent.compiler.errors import ToolchainError
from refluent.recurrent import choice, compiled, modes, nests, together
from refluent.recurrent.arguments import Arguments
from refluent.recurrent.cell import Cell, StockCell
from refluent.recurrent.diagnosis import describe_shapes
from refluent.recurrent.engine import (
    CANNOT_FUSE,
    Engine,
    Explanation,
    Options,
    explain,
    explain_plan,
)
from refluent.recurrent.errors import FusionError, RecurrenceError, Unfusable
from refluent.recurrent.folding import Fold, FoldTable, fold_for, prepare_for_capture
from refluent.recurrent.schedules import vendor
from refluent.recurrent.schedules.loop import run_loop
from refluent.recurrent.schedules.vendor import Weights
from refluent.recurrent.sequences import Sequences

_Calls = list[tuple[Cell, Sequences]]
_prepared: set[Hashable] = set()


@dataclass
class Stack:
    """A layer's settings at one call, named as in `nn.RNNBase`. `autocast` is its dtype, if on."""

    mode: str
    input_size: int
    hidden_size: int
    num_layers: int
    bias: bool
    batch_first: bool
    dropout: float
    bidirectional: bool
    proj_size: int
    training: bool
    schedule: str | None
    autocast: torch.dtype | None

    def run(self, weights: Any, *given: Any) -> tuple[Any, Any]:
        """From `all_weights` and the arguments of `forward`."""
        arguments, weights = self._arguments(weights, *given)
        x, lengths = arguments.unmasked.inputs[0], arguments.lengths_to_fold()
        if lengths is not None and (table := self.fold_table(weights[0][1], x, lengths)):
            self._prepare_for_capture(arguments, weights, lengths)
            with contextlib.suppress(Unfusable, ToolchainError):
                return self._run_folded(arguments, weights, table)
        with modes.without_autocast(x.device):
            ys, state = self._run(arguments.sequences(), weights)
        return arguments.given_outputs(ys), arguments.given_state(state, axis=1)

    def explain(self, weights: Any, *given: Any, **masks: Any) -> Explanation:
        arguments, weights = self._arguments(weights, *given, **masks)
        sequences, options = arguments.sequences(), self._options()
        if reason := self._why_vendor(sequences):
            return Explanation(True, "vendor", reason)
        with modes.without_autocast(sequences.inputs[0].device):
            stacked = self._as_one_cell(sequences, weights)
            if stacked and (planned := together.plan_wavefront(stacked, options)):
                return explain_plan(planned[1], sequences.inputs[0].shape[1], options)
            found = explain(*self._directions(sequences, weights)[0], options)
        is_refused = found.reason.startswith(CANNOT_FUSE) and not options.insists
        if is_refused and not vendor.missing_feature(self, sequences) and vendor.can_run(sequences):
            return Explanation(True, "vendor", found.reason)
        return found

    def fold_table(self, weight: Tensor, x: Tensor, lengths: Tensor) -> FoldTable | None:
        """For a recurrent `weight`, and an input that has time first."""
        has_own_way = self.schedule in ("vendor", "loop", *choice.WHOLE_ONLY)
        return None if has_own_way else fold_for(x, lengths, weight.numel())

    def prepare_for_capture(self, weights: Any, input: Tensor, hx: Any, lengths: Tensor) -> None:
        self._prepare_for_capture(*self._arguments(weights, input, hx), lengths)

    def _prepare_for_capture(self, arguments: Arguments, weights: Weights, lengths: Tensor) -> None:
        if lengths.is_cuda:
            key = *vars(self).values(), *[x.requires_grad for own in weights for x in own]
            with modes.without_autocast(lengths.device):
                run = functools.partial(self._run, weights=weights)
                prepare_for_capture(run, arguments.unmasked, key, _prepared)

    def run_folded(self, weights: Any, input: Tensor, hx: Any, table: FoldTable) -> tuple[Any, Any]:
        """As `run`, with the table of its lengths. It has nothing to fall back on."""
        return self._run_folded(*self._arguments(weights, input, hx), table)

    def _run_folded(
        self, arguments: Arguments, weights: Weights, table: FoldTable
    ) -> tuple[Any, Any]:
        given, options = arguments.unmasked, self._options()
        fold = Fold(table, given.inputs[0])
        with modes.without_autocast(given.inputs[0].device):
            ys, state = self._layers(
                lambda calls: together.run_folded(_jobs(calls), fold, options),
                fold.folded(given),
                weights,
            )
        return arguments.given_outputs(fold.unfolded(ys)), arguments.given_state(state, axis=1)

    def _run(self, sequences: Sequences, weights: Weights) -> tuple[Tensor, Any]:
        if self._why_vendor(sequences):
            return vendor.run(self, sequences, weights, self._in_the_loop)
        options = self._options()
        if torch.compiler.is_compiling():
            return self._layers(
                lambda calls: compiled.run_stock(calls, options), sequences, weights
            )
        try:
            stacked = self._as_one_cell(sequences, weights)
            if stacked and (results := together.run_wavefront(stacked, options)):
                return results[0], self._joined(results[1])
            return self._layers(self._fused, sequences, weights)
        except (Unfusable, ToolchainError) as error:  # As with no C compiler, or a broken one.
            if isinstance(error, ToolchainError) and options.insists:
                raise
            if vendor.missing_feature(self, sequences) or not vendor.can_run(sequences):
                return self._in_the_loop(sequences, weights)
        return vendor.run(self, sequences, weights, self._in_the_loop)

    def _fused(self, calls: _Calls) -> list[tuple[Any, Any]]:
        jobs, options = _jobs(calls), self._options()
        both = together.run_both_ways(jobs, options) if self.bidirectional else None
        return both or [job.engine.run(job.cell, job.sequences, options) for job in jobs]

    def _in_the_loop(self, sequences: Sequences, weights: Weights) -> tuple[Tensor, Any]:
        return self._layers(lambda calls: [run_loop(*call) for call in calls], sequences, weights)

    def _layers(self, run: Any, sequences: Sequences, weights: Weights) -> tuple[Tensor, Any]:
        """`run` takes the calls of one layer's directions, and gives the results of each."""
        directions, states = 1 + self.bidirectional, []
        calls = self._directions(sequences, weights)
        ys = sequences.inputs[0]
        for layer in range(self.num_layers):
            xs = F.dropout(ys, self.dropout, self.training) if layer else ys
            own = calls[layer * directions : (layer + 1) * directions]
            results = run([(cell, replace(given, inputs=[xs])) for cell, given in own])
            states += [state for _, state in results]
            ys = torch.cat([y for y, _ in results], -1) if self.bidirectional else results[0][0]
        return ys, self._joined(states)

    def _joined(self, states: Sequence[Any]) -> Any:
        if self.mode == "LSTM":
            return torch.stack([h for h, _ in states]), torch.stack([c for _, c in states])
        return torch.stack([*states])

    def _as_one_cell(self, sequences: Sequences, weights: Weights) -> together.Job | None:
        """All layers, if they could be a wavefront."""
        if self.num_layers == 1 or self.bidirectional or not sequences.inputs[0].is_cuda:
            return None
        flat, dropout = [x for own in weights for x in own], self.dropout * self.training
        cell = Cell(StockCell(self.mode, flat, self.num_layers, dropout), returns_output=True)
        state, reset_state = (
            None if x is None else tuple(_by_layer(x, len(weights)))
            for x in (sequences.state, sequences.reset_state)
        )
        return together.Job(
            Engine(), cell, replace(sequences, state=state, reset_state=reset_state)
        )

    def _directions(self, sequences: Sequences, weights: Weights) -> _Calls:
        """Each direction of each layer, with the first layer's input."""
        starts = [_by_layer(x, len(weights)) for x in (sequences.state, sequences.reset_state)]
        return [
            (
                Cell(StockCell(self.mode, own)),
                replace(
                    sequences,
                    state=state,
                    reset_state=reset,
                    reverse=self.bidirectional and index % 2 == 1,
                ),
            )
            for index, (own, state, reset) in enumerate(zip(weights, *starts, strict=True))
        ]

    def _options(self) -> Options:
        choice.check_name(self.schedule, is_stock=True)
        return Options(False, None if self.schedule == "vendor" else self.schedule)

    def _why_vendor(self, sequences: Sequences) -> str | None:
        if self.schedule != "vendor" or vendor.is_exporting():
            return None
        if missing := vendor.missing_feature(self, sequences):
            raise FusionError(
                f"The vendor schedule has no {missing}.", remedy="Leave schedule= out."
            )
        return "it was asked for" if vendor.can_run(sequences) else None

    def _arguments(
        self,
        weights: Any,
        input: Any,
        hx: Any,
        lengths: Any = None,
        resets: Any = None,
        reset_state: Any = None,
    ) -> tuple[Arguments, Weights]:
        """Checks everything, and under autocast casts it."""
        is_packed = isinstance(input, PackedSequence)
        data = input.data if is_packed else input
        if not isinstance(data, torch.Tensor) or data.ndim not in ((2,) if is_packed else (2, 3)):
            raise RecurrenceError(
                f"input must be a tensor of 3 axes, (T, {self.input_size}) or a PackedSequence, "
                f"but is {describe_shapes(data)}."
            )
        if data.shape[-1] != self.input_size:
            raise RecurrenceError(
                f"input has shape {tuple(data.shape)}, but its last axis must be "
                f"input_size, {self.input_size}."
            )
        unbatched = data.ndim == 2 and not is_packed
        arguments = Arguments(
            input, lengths, resets, batch_first=self.batch_first, unbatched=unbatched
        )
        sequences, like = arguments.unmasked, weights[0][0]
        rows = () if unbatched else (sequences.inputs[0].shape[1],)
        sequences.state = arguments.batched_state(self._checked(hx, "hx", rows), axis=1)
        if sequences.resets is not None:
            reset_state = self._checked(reset_state, "reset_state", rows)
            sequences.reset_state = arguments.batched_state(reset_state, axis=1)
        dtype = None if like.dtype == torch.float64 else self.autocast
        _check_placement("input", data, like, casts=dtype is not None)
        for name, nest in (("hx", hx), ("reset_state", reset_state)):
            for tensor in () if nest is None else nests.tensors_of(nest):
                _check_placement(name, tensor, like, casts=dtype is not None)
        if dtype is not None:
            everything = weights, sequences.inputs, sequences.state, sequences.reset_state
            cast = nests.map_tensors(lambda tensor: tensor.to(dtype), everything)
            weights, sequences.inputs, sequences.state, sequences.reset_state = cast
        return arguments, weights

    def _checked(self, state: Any, name: str, rows: tuple[int, ...]) -> Any:
        if state is None:
            return None
        layers = self.num_layers * (1 + self.bidirectional)
        expected: Any = (layers, *rows, self.proj_size or self.hidden_size)
        if self.mode == "LSTM":
            expected = expected, (layers, *rows, self.hidden_size)
            state = tuple(state) if isinstance(state, list) else state
        if nests.map_tensors(lambda tensor: tuple(tensor.shape), state) != expected:
            kind = "a pair (h, c) of shapes" if self.mode == "LSTM" else "a tensor of shape"
            raise RecurrenceError(
                f"{name} must be {kind} {expected}, but has shape {describe_shapes(state)}."
            )
        return state


def _jobs(calls: _Calls) -> list[together.Job]:
    return [together.Job(Engine(), *call) for call in calls]


def _by_layer(state: Any, count: int) -> list[Any]:
    if state is None:
        return [None] * count
    if isinstance(state, tuple):
        return list(zip(*[part.unbind() for part in state], strict=True))
    return list(state.unbind())


def _check_placement(name: str, tensor: Tensor, like: Tensor, casts: bool) -> None:
    if tensor.device != like.device:
        raise RecurrenceError(
            f"{name} is on {tensor.device}, but the layer is on {like.device}. Move one with .to()."
        )
    if tensor.dtype != like.dtype and not (casts and tensor.is_floating_point()):
        raise RecurrenceError(
            f"{name} has dtype {tensor.dtype}, but the layer has {like.dtype}. "
            "Convert one with .to()."
        )
