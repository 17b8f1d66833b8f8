"""`Recurrence`, which runs any cell over a sequence."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from refluent import _torch_private as private
from refluent.recurrent import calling, choice, compiled, nests
from refluent.recurrent.arguments import Arguments, is_one_step
from refluent.recurrent.axes import BATCHED, ONE_ROW, Axes, axes_of, stand_in_for_input
from refluent.recurrent.cell import Cell, Cells, UnbatchedCell
from refluent.recurrent.diagnosis import may_be_the_arguments
from refluent.recurrent.engine import Engine, Explanation, Options
from refluent.recurrent.errors import FusionError, RecurrenceError
from refluent.recurrent.schedules.loop import checked_step, run_loop
from refluent.recurrent.sequences import Sequences
from refluent.recurrent.together import Job, run_both_ways
from refluent.runtime import node


class Recurrence(nn.Module):
    """Runs `cell(x, state) -> state` over a sequence, fused into one loop with its backward pass.

    The meaning is `for x in xs: state = cell(x, state); ys.append(output(state))`.

    Args:
        cell: Any module or function, in the convention of `torch.nn.GRUCell` and `LSTMCell`.
            Or a list of them, each of which takes the outputs of the one before. The state is then
            a tuple of theirs, and the other arguments apply to each.
        batch_first: Whether `xs`, `resets` and the outputs are `(B, T, ...)`, not `(T, B, ...)`.
        reverse: Whether to run from the last step to the first. Outputs stay in the order of `xs`.
        output: Takes each step's output from its state. By default it is the state's first tensor.
        returns_output: Whether the cell returns `(y, state)`.
        strict: Whether a cell that cannot be fused is an error, rather than a warning.
        schedule: Forces "block", "cluster", "grid", "tiled", "wavefront", "resident", "scan",
            "chunked", "stepwise", "cpu" or "loop".
        checkpoint_every: Keeps only every so many states, and recomputes the others in the
            backward pass. By default the layer does that where a large state calls for it.

    Example:
        >>> layer = Recurrence(torch.nn.LSTMCell(8, 32))
        >>> ys, (h, c) = layer(torch.randn(100, 4, 8))
        >>> ys.shape, h.shape
        (torch.Size([100, 4, 32]), torch.Size([4, 32]))
    """

    checkpoint_every: int | None = None

    def __init__(
        self,
        cell: Callable[..., Any] | Sequence[Callable[..., Any]],
        *,
        batch_first: bool = False,
        reverse: bool = False,
        output: Callable[[Any], Any] | None = None,
        returns_output: bool = False,
        strict: bool = False,
        schedule: str | None = None,
        checkpoint_every: int | None = None,
    ) -> None:
        super().__init__()
        is_list = isinstance(cell, list | tuple | nn.ModuleList)
        cells: Any = cell if is_list else [cell]
        for each in cells if len(cells) else [cell]:
            if not callable(each) or isinstance(each, type | nn.RNNBase | nn.ModuleList):
                raise RecurrenceError(
                    "cell must be a module or a function for one step, cell(x, state) -> state, "
                    f"such as torch.nn.GRUCell(8, 32), or a list of them, not {each!r}."
                )
        if output is not None and (returns_output or not callable(output)):
            raise RecurrenceError(
                "output must be a function of the state, and goes with returns_output=False."
            )
        self.cell: Any = Cells(cells) if is_list else cell
        self.output = output
        self.batch_first = batch_first
        self.reverse = reverse
        self.returns_output = returns_output
        self.strict = strict
        self.schedule = schedule
        self.checkpoint_every = checkpoint_every
        self._options()
        self._engine = Engine()
        compiled.LAYERS[id(self)] = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        compiled.LAYERS[id(self)] = self

    def forward(
        self,
        xs: Any,
        state: Any = None,
        *,
        lengths: Tensor | None = None,
        resets: Tensor | None = None,
        reset_state: Any = None,
        context: Any = None,
        steps: int | None = None,
    ) -> tuple[Any, Any]:
        """The outputs of all steps, laid out like `xs`, and the last state.

        Args:
            xs: A tensor `(T, B, ...)` or `(T, features)`, a nest of them, or a `PackedSequence`.
                One of shape `(T,)` or `(T, 1, ...)` is shared by the rows.
            state: A tensor `(B, ...)`, one row for all, or a nest of them. With None, the cell
                starts from None.
            lengths: Integers `(B,)`. Padding is ignored, outputs past a row's end are zero, and
                its state is the one at its end.
            resets: Booleans like the first two axes of `xs`. Where set, that row's step starts
                from `reset_state`, or from None if there is none.
            reset_state: Like `state`, or one row for all.
            context: A nest of tensors that every step reads, as `cell(x, state, context)`.
            steps: The number of steps, for `xs=None`. Each is then `cell(None, state)`.
        """
        step, time_axis = (self.cell, self.output, self.returns_output), int(self.batch_first)
        if lengths is None and resets is None and context is None and steps is None:
            found = self._like_last(xs, state)
            if found and (results := node.replay(*found)):
                return self._as_given(*nests.rebuild(results[1], results[0]))
        cell = Cell(*step, context)
        if xs is None and type(steps) is int and steps == 0:  # One step shows the outputs' shapes.
            y = cell(None, state)[0]
            return nests.map_tensors(
                lambda x: x.unsqueeze(time_axis).narrow(time_axis, 0, 0), y
            ), state
        if xs is None or steps is not None:
            return self._run(
                cell, self._without_input(xs, steps, state, lengths, resets, reset_state)
            )
        # One step at a time, as in generation, must cost little more than the cell.
        is_plain = lengths is None and resets is None and not (self.strict or self.schedule)
        if is_plain and is_one_step(xs, time_axis):
            y, state = checked_step(cell, xs.squeeze(time_axis), state, xs.shape[1 - time_axis])
            if isinstance(y, Tensor):
                return torch.stack([y], time_axis), state
            return nests.map_tensors(lambda part: torch.stack([part], time_axis), y), state
        given = xs, state, lengths, resets, reset_state
        axes = axes_of(self, cell, xs, state, lengths, resets)
        if axes.refusal is None:
            return self._run(cell, self._arguments(axes, *given))
        try:
            return self._run(_as_seen(cell, axes), self._arguments(axes, *given))
        except Exception as error:
            if isinstance(error, FusionError) or not may_be_the_arguments(error):
                raise
            return self._run(cell, self._arguments(ONE_ROW, *given))  # It needs a batch axis.

    def explain(
        self, xs: Any, state: Any = None, *, context: Any = None, steps: Any = None, **masks: Any
    ) -> Explanation:
        """How such a call would run: `.fused`, `.schedule`, `.reason` and `.library_calls`.

        Of a list of cells that run in turn, it tells of the first.
        """
        cell = Cell(self.cell, self.output, self.returns_output, context)
        if xs is None or steps is not None:
            arguments = self._without_input(xs, steps, state, **masks)
        else:
            axes = axes_of(self, cell, xs, state, masks.get("lengths"), masks.get("resets"))
            cell, arguments = _as_seen(cell, axes), self._arguments(axes, xs, state, **masks)
        return calling.explain_all(Job(Engine(), cell, arguments.sequences()), self._options())

    def extra_repr(self) -> str:
        flags = (
            "batch_first",
            "reverse",
            "returns_output",
            "strict",
            "schedule",
            "checkpoint_every",
        )
        parts = [f"{name}={getattr(self, name)!r}" for name in flags if getattr(self, name)]
        if not isinstance(self.cell, nn.Module):
            parts.insert(0, getattr(self.cell, "__name__", type(self.cell).__name__))
        return ", ".join(parts)

    def _options(self) -> Options:
        choice.check_name(self.schedule, is_stock=False)
        every = self.checkpoint_every
        if every is not None and (type(every) is not int or every < 1):
            raise RecurrenceError(f"checkpoint_every must be a positive integer, not {every!r}.")
        return Options(self.strict, self.schedule, every)

    def _without_input(
        self,
        xs: Any,
        steps: Any,
        state: Any,
        lengths: Any = None,
        resets: Any = None,
        reset_state: Any = None,
    ) -> Arguments:
        clock = stand_in_for_input(xs, steps, state, lengths, resets, self)
        arguments = self._arguments(BATCHED, clock, state, lengths, resets, reset_state)
        arguments.unmasked.structure = nests.flatten(None)[1]
        return arguments

    def _like_last(self, xs: Any, state: Any) -> tuple[Any, list[Tensor]] | None:
        """What `node.replay` takes, for a call without masks that is like the last."""
        if type(xs) is not Tensor or torch.compiler.is_compiling() or xs.ndim < 3:
            return None
        if self.checkpoint_every is not None or xs.size(int(self.batch_first)) < 2:
            return None
        step, options = (self.cell, self.output, self.returns_output), (self.reverse, self.schedule)
        time_first = xs.transpose(0, 1) if self.batch_first else xs
        return self._engine.like_last(step, options, time_first, state)

    def _as_given(self, ys: Any, state: Any) -> tuple[Any, Any]:
        return nests.map_tensors(lambda y: y.transpose(0, 1), ys) if self.batch_first else ys, state

    def _run(self, cell: Cell, arguments: Arguments) -> tuple[Any, Any]:
        if not torch.compiler.is_compiling():
            ys, state = calling.run(self._engine, cell, arguments, self._options())
        else:
            ys, state = calling.in_turn(self._run_compiled, cell, arguments.sequences())
        return arguments.given_outputs(ys), arguments.given_state(state)

    def _run_compiled(self, index: int | None, cell: Cell, sequences: Sequences) -> tuple[Any, Any]:
        if isinstance(cell, UnbatchedCell):
            return run_loop(cell, sequences)
        return compiled.run(cell, sequences, self._options(), self, index)

    def _arguments(
        self,
        axes: Axes,
        xs: Any,
        state: Any,
        lengths: Any = None,
        resets: Any = None,
        reset_state: Any = None,
    ) -> Arguments:
        arguments = Arguments(
            xs,
            lengths,
            resets,
            batch_first=self.batch_first,
            unbatched=axes.unbatched,
            rows=axes.rows,
        )
        sequences = arguments.unmasked
        sequences.state, sequences.reverse = arguments.batched_state(state), self.reverse
        if sequences.resets is not None:
            sequences.reset_state = arguments.batched_state(reset_state)
        return arguments


def _as_seen(cell: Cell, axes: Axes) -> Cell:
    if axes.refusal is None:
        return cell
    return UnbatchedCell(
        cell.function, cell.output, cell.returns_output, cell.context, refusal=axes.refusal
    )


def both_directions(
    pair: Sequence[Recurrence], xs: Any, states: Any, lengths: Any, resets: Any, reset_states: Any
) -> list[tuple[Any, Any]] | None:
    """What a forward and a reverse layer would give, if they can share one loop."""
    if torch.compiler.is_compiling() or any(type(layer) is not Recurrence for layer in pair):
        return None
    if any(private.module_hooks(x) or "forward" in vars(x) or type(x.cell) is Cells for x in pair):
        return None
    if [(x.reverse, x.batch_first) for x in pair] != [(x, pair[0].batch_first) for x in (0, 1)]:
        return None
    if lengths is None and resets is None:
        first, second = (x._like_last(xs, state) for x, state in zip(pair, states, strict=True))
        is_alike = first and second and first[0] == second[0]
        if results := first and second and is_alike and node.replay(first[0], first[1] + second[1]):
            return [pair[0]._as_given(*ends) for ends in nests.rebuild(results[1], results[0])]
    is_batched = isinstance(xs, PackedSequence) or (
        type(xs) is Tensor and xs.ndim > 2 and xs.size(0 if pair[0].batch_first else 1) != 1
    )
    if not is_batched or (options := pair[0]._options()) != pair[1]._options():
        return None
    arguments = pair[0]._arguments(BATCHED, xs, states[0], lengths, resets, reset_states[0])
    cells = [Cell(layer.cell, layer.output, layer.returns_output) for layer in pair]
    if calling.fold_of(pair[0]._engine, cells[0], arguments, options):
        return None
    ahead = arguments.sequences()
    reset_state = None if resets is None else reset_states[1]
    back = replace(ahead, state=states[1], reset_state=reset_state, reverse=True)
    jobs = [Job(pair[n]._engine, cells[n], x) for n, x in enumerate((ahead, back))]
    both = run_both_ways(jobs, options)
    return both and [(arguments.given_outputs(ys), state) for ys, state in both]
