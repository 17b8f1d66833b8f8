"""Chooses the schedule that runs a plan."""

from __future__ import annotations

import torch

from refluent.recurrent.errors import RecurrenceError, Unfusable
from refluent.recurrent.program import StepProgram
from refluent.recurrent.schedules.base import Schedule

NAMES = ("cluster", "grid", "stepwise", "cpu", "vendor", "loop")


def check_name(name: str | None, is_stock: bool) -> None:
    if name is not None and name not in NAMES:
        raise RecurrenceError(f"schedule must be None or one of {NAMES}, not {name!r}.")
    if name == "vendor" and not is_stock:
        raise RecurrenceError('schedule="vendor" is only for rf.RNN, rf.GRU and rf.LSTM.')


def choose(
    programs: list[StepProgram], device: torch.device, forced: str | None
) -> tuple[Schedule, str]:
    """The fastest schedule that takes all the programs, or the one `forced`, and why it is that."""
    refusals = []
    for schedule in _candidates(device, forced):
        refusal = next(filter(None, (schedule.refusal(p, device) for p in programs)), None)
        if refusal is None:
            reason = (
                "it was asked for" if forced else f"it is the fastest for this cell on {device}"
            )
            return schedule, "; ".join([reason, *refusals])
        refusals.append(f"the {schedule.name} schedule refuses it: {refusal}")
    raise Unfusable("; ".join(refusals))


def _candidates(device: torch.device, forced: str | None) -> list[Schedule]:
    # Imported late, to keep the compiler's back ends out of `import refluent`.
    from refluent.recurrent.schedules.cpu import CPU
    from refluent.recurrent.schedules.persistent import CLUSTER, GRID
    from refluent.recurrent.schedules.stepwise import STEPWISE

    on_gpus: list[Schedule] = [CLUSTER, GRID, STEPWISE]
    if forced:
        return [schedule for schedule in (CPU, *on_gpus) if schedule.name == forced]
    return [CPU] if device.type == "cpu" else on_gpus
