"""Runs a `Recurrence`'s cell, or its list of cells: folded, as a wavefront, or each in turn."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from refluent.recurrent import nests, together
from refluent.recurrent.arguments import Arguments
from refluent.recurrent.cell import Cell, Cells
from refluent.recurrent.engine import Engine, Explanation, Options, explain, explain_plan
from refluent.recurrent.errors import RecurrenceError, Unfusable
from refluent.recurrent.folding import Fold, fold_for, may_fold, prepare_for_capture
from refluent.recurrent.sequences import Sequences
from refluent.recurrent.together import Job

# Takes a cell's place in the list, if there is one, and gives the outputs and the last state.
RunOne = Callable[[int | None, Cell, Sequences], tuple[Any, Any]]

_MANY_WEIGHTS = 1 << 20


def run(engine: Engine, cell: Cell, arguments: Arguments, options: Options) -> tuple[Any, Any]:
    def run_one(index: int | None, own: Cell, sequences: Sequences) -> tuple[Any, Any]:
        return engine.of_layer(index).run(own, sequences, options)

    def run_unfolded(sequences: Sequences) -> tuple[Any, Any]:
        is_list = type(cell.function) is Cells
        results = together.run_wavefront(Job(engine, cell, sequences), options) if is_list else None
        return results or in_turn(run_one, cell, sequences)

    if fold := fold_of(engine, cell, arguments, options):

        def run_folded(index: int | None, own: Cell, sequences: Sequences) -> tuple[Any, Any]:
            jobs = [Job(engine.of_layer(index), own, sequences)]
            return together.run_folded(jobs, fold, options)[0]

        try:
            ys, state = in_turn(run_folded, cell, fold.folded(given := arguments.unmasked))
        except Unfusable:
            engine.can_fold = False
        else:
            if (lengths := arguments.lengths_to_fold()) is not None and lengths.is_cuda:
                prepare_for_capture(run_unfolded, given, options, engine.prepared)
            return fold.unfolded(ys), state
    return run_unfolded(arguments.sequences())


def explain_all(job: Job, options: Options) -> Explanation:
    if type(job.cell.function) is Cells and (planned := together.plan_wavefront(job, options)):
        return explain_plan(planned[1], job.sequences.inputs[0].shape[1], options)
    return explain(*_calls(job.cell, job.sequences)[0][1:], options)


def fold_of(engine: Engine, cell: Cell, arguments: Arguments, options: Options) -> Fold | None:
    """It goes by the first cell. A call that is small for any cell is not even planned."""
    lengths, x = arguments.lengths_to_fold(), arguments.unmasked.inputs[0]
    if (
        lengths is None
        or not engine.can_fold
        or not may_fold(len(x), x.shape[1], _MANY_WEIGHTS, x.device)
    ):
        return None
    index, first, given = _calls(cell, arguments.unmasked)[0]
    weights = together.weights_if_foldable(Job(engine.of_layer(index), first, given), options)
    table = fold_for(x, lengths, weights) if weights else None
    return table and Fold(table, x)


def in_turn(run_one: RunOne, cell: Cell, sequences: Sequences) -> tuple[Any, Any]:
    if type(cell.function) is not Cells:
        return run_one(None, cell, sequences)
    ys, states = None, []
    for index, own, given in _calls(cell, sequences):
        if index:
            inputs, structure = nests.flatten(ys)
            if not inputs:
                raise RecurrenceError(f"Cell {index - 1} gives no output for the next to take.")
            given = replace(given, inputs=inputs, structure=structure, shared=())
            if given.live is not None:
                given.inputs = given.inputs_where(given.live)
        ys, state = run_one(index, own, given)
        states.append(state)
    return ys, tuple(states)


def _calls(cell: Cell, sequences: Sequences) -> list[tuple[int | None, Cell, Sequences]]:
    """Each cell with its own states, and the first one's input."""
    if type(cells := cell.function) is not Cells:
        return [(None, cell, sequences)]
    states = cells.split(sequences.state), cells.split(sequences.reset_state, "reset_state")
    return [
        (n, replace(cell, function=cells[n]), replace(sequences, state=state, reset_state=reset))
        for n, (state, reset) in enumerate(zip(*states, strict=True))
    ]
