"""Chooses the schedule that runs a plan."""

from __future__ import annotations

import functools
from typing import Any

import torch

from refluent import runtime
from refluent.recurrent.errors import RecurrenceError, Unfusable
from refluent.recurrent.program import StepProgram
from refluent.recurrent.schedules.base import Runner, Schedule

BY_ROWS_ONLY = ("block", "cluster", "grid", "tiled", "wavefront")
WHOLE_ONLY = ("resident", "scan", "chunked")
_SPECIAL = ("block", "tiled", "wavefront")  # That one of these refuses needs no telling.
NAMES = (*BY_ROWS_ONLY, *WHOLE_ONLY, "stepwise", "cpu", "vendor", "loop")


def check_name(name: str | None, is_stock: bool) -> None:
    if name is not None and name not in NAMES:
        raise RecurrenceError(f"schedule must be None or one of {NAMES}, not {name!r}.")
    if name == "vendor" and not is_stock:
        raise RecurrenceError('schedule="vendor" is only for rf.RNN, rf.GRU and rf.LSTM.')


def reason_for(forced: str | None, device: torch.device) -> str:
    return "it was asked for" if forced else f"it is the fastest for this call on {device}"


class Choice:
    """The schedules that take all of `programs`, among all or only the one `forced`."""

    def __init__(
        self, programs: list[StepProgram], device: torch.device, forced: str | None
    ) -> None:
        self.programs, self._device = programs, device
        self._willing: list[Schedule] = []
        self._fastest: dict[int, Schedule] = {}
        self._runners: dict[tuple[int, str], Runner] = {}
        refusals = []
        for schedule in _candidates(device, forced, is_stack=bool(programs[0].layers)):
            refusal = next(filter(None, (schedule.refusal(p, device) for p in programs)), None)
            if refusal is None:
                self._willing.append(schedule)
            elif not self._willing and (forced or schedule.name not in _SPECIAL):
                refusals.append(f"the {schedule.name} schedule refuses it: {refusal}")
        if not self._willing:
            raise Unfusable("; ".join(refusals))
        self.reason = "; ".join([reason_for(forced, device), *refusals])

    def for_batch(self, batch: int) -> Schedule:
        """Where several are willing, they are a GPU's, and can estimate their times."""
        if len(self._willing) == 1:
            return self._willing[0]
        if batch not in self._fastest:
            estimate = functools.partial(self._estimate, batch=batch)
            self._fastest[batch] = min(self._willing, key=estimate)
        return self._fastest[batch]

    def drop(self, schedule: Schedule) -> bool:
        """Gives up a schedule that did not fit the part of the GPU in use, if there is another."""
        if not (others := [x for x in self._willing if x is not schedule]):
            return False
        self._willing, self._fastest = others, {}
        return True

    def runner(self, index: int, schedule: Schedule) -> Runner:
        """What runs `programs[index]` on a schedule. It is compiled when first needed."""
        if (key := (index, schedule.name)) not in self._runners:
            with runtime.paused():
                self._runners[key] = schedule.prepare(self.programs[index], self._device)
        return self._runners[key]

    def _estimate(self, schedule: Any, batch: int) -> float:
        return sum(schedule.nanoseconds(program, self._device, batch) for program in self.programs)


def _candidates(device: torch.device, forced: str | None, is_stack: bool) -> list[Schedule]:
    # Imported late, to keep the compiler's back ends out of `import refluent`.
    from refluent.recurrent.schedules.cpu import CPU
    from refluent.recurrent.schedules.persistent import BLOCK, CLUSTER, GRID, TILED, WAVEFRONT
    from refluent.recurrent.schedules.stepwise import STEPWISE

    on_gpus: list[Schedule] = [BLOCK, CLUSTER, GRID, TILED, STEPWISE]
    if forced:
        return [schedule for schedule in (CPU, *on_gpus, WAVEFRONT) if schedule.name == forced]
    return [CPU] if device.type == "cpu" else [*on_gpus, WAVEFRONT] if is_stack else on_gpus
