"""Runs several recurrences in one loop: two directions, a stack's layers, or rows end to end.

All need plans by rows. Where they have none, or would not gain, the caller runs each by itself.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from refluent.recurrent.cache import Scheduled
from refluent.recurrent.cell import Cell
from refluent.recurrent.engine import Engine, Options, run_plan
from refluent.recurrent.errors import Unfusable
from refluent.recurrent.folding import Fold
from refluent.recurrent.fused import gather_roots
from refluent.recurrent.planning.plan import Plan
from refluent.recurrent.sequences import Sequences

# Layers run in turn are quicker than their estimate, since their inputs' products leave the loop.
_WAVEFRONT_GAIN = 0.75


class Job(NamedTuple):
    """One direction of one layer."""

    engine: Engine
    cell: Cell
    sequences: Sequences


def run_both_ways(jobs: Sequence[Job], options: Options) -> list[tuple[Any, Any]] | None:
    """For a forward and a reverse job, if their cells differ only in their tensors' values."""
    found = [x.engine.planned(x.cell, replace(x.sequences, reverse=False), options) for x in jobs]
    if not (found[0] and found[1] and found[0][1] is found[1][1]):
        return None
    batch = jobs[0].sequences.inputs[0].shape[1]
    scheduled = found[0][1].variant(ways=2).for_batch(batch, options.schedule)
    if scheduled.schedule_for(batch, options.schedule) is None:
        return None
    roots = []
    for job, (lookup, _) in zip(jobs, filter(None, found), strict=True):
        roots += gather_roots(scheduled.plan, lookup.externals, job.sequences)
        job.engine.remember(lookup, job.sequences, (scheduled, options.schedule))
    return list(run_plan(scheduled, options.schedule, roots))


def plan_wavefront(job: Job, options: Options) -> tuple[Any, Scheduled] | None:
    """For a cell that is a whole stack.

    The answer must not depend on whether gradients are on: the layers draw their random numbers in
    another order when they run in turn, and a recomputed call must draw the same.
    """
    x = job.sequences.inputs[0]
    if options.schedule not in (None, "wavefront") or not (x.is_cuda or options.schedule):
        return None
    if not (found := job.engine.planned(job.cell, job.sequences, options)):
        return None
    scheduled, batch = found[1], x.shape[1]
    if not options.schedule:
        choice = scheduled.passes((False,) * len(scheduled.plan.step.inputs), None).choice
        wavefront: Any = choice.for_batch(batch)
        if wavefront.name != "wavefront":
            return None
        given = choice.programs[0], x.device, batch
        if wavefront.nanoseconds(*given) > _WAVEFRONT_GAIN * wavefront.nanoseconds_in_turn(*given):
            return None
    scheduled = scheduled.for_batch(batch, options.schedule)
    return (found[0], scheduled) if scheduled.schedule_for(batch, options.schedule) else None


def run_wavefront(job: Job, options: Options) -> tuple[Any, Any] | None:
    if not (found := plan_wavefront(job, options)):
        return None
    return job.engine.run_planned(*found, job.sequences, options)


def weights_if_foldable(job: Job, options: Options) -> int:
    """The size of a step's products, or 0 if its rows cannot be folded."""
    probe, x = job.sequences, job.sequences.inputs[0]
    probe = replace(probe, live=x, resets=x, reset_state=probe.state, folded=True)
    found = job.engine.planned(job.cell, probe, options)
    return found[1].plan.weights if found and _can_fold(found[1].plan) else 0


def _can_fold(plan: Plan) -> bool:
    """Whether it is all the same to a row which other rows take a step with it."""
    return plan.keeps_rows_apart and not plan.conditions and all(x.per_row for x in plan.noise)


def run_folded(jobs: Sequence[Job], fold: Fold, options: Options) -> list[tuple[Any, Any]]:
    """The jobs of one layer, whose inputs are folded already. Raises `Unfusable` if it cannot."""
    started = [job._replace(sequences=fold.start(job.sequences)) for job in jobs]
    results = run_both_ways(started, options) if len(jobs) == 2 else None
    results = results or [_run_by_rows(job, options) for job in started]
    return [fold.finish(x, job.sequences.reverse) for x, job in zip(results, jobs, strict=True)]


def _run_by_rows(job: Job, options: Options) -> tuple[Any, Any]:
    found = job.engine.planned(job.cell, job.sequences, options)
    if not found or not _can_fold(found[1].plan):
        raise Unfusable("its rows cannot be folded")
    scheduled = found[1].for_batch(job.sequences.inputs[0].shape[1], options.schedule)
    return job.engine.run_planned(found[0], scheduled, job.sequences, options)
