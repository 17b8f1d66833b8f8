"""What a schedule is: one way of running step programs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

import torch

from refluent.recurrent.program import StepProgram


class Runner(Protocol):
    """A step program made ready for one device."""

    def __call__(self, tensors: Sequence[torch.Tensor], steps: int, batch: int) -> None:
        """Run `steps` >= 1 steps on `batch` >= 1 rows, on the current stream.

        `tensors` are as the program's `tensors` describe them, and the caller allocates those that
        are written. Autograd sees nothing of the run, and nothing that depends on the tensors'
        values is kept for the next. It reports its work to `refluent.runtime`.
        """


class Schedule(Protocol):
    """One way of running step programs, which users can force by `name`."""

    @property
    def name(self) -> str: ...

    def refusal(self, program: StepProgram, device: torch.device) -> str | None:
        """Why this schedule cannot run `program` on `device`, or None. It is quick to answer."""

    def prepare(self, program: StepProgram, device: torch.device) -> Runner:
        """The runner of a program that is not refused. Callers keep it: it serves any T and B."""


def one_way_at_a_time(prepare: Callable[[StepProgram], Runner], program: StepProgram) -> Runner:
    """For a schedule that gains nothing from running both directions of time together."""
    if program.ways == 1:
        return prepare(program)
    runners = [prepare(program.with_settings(ways=1, reverse=program.reverse != x)) for x in (0, 1)]

    def run(tensors: Sequence[torch.Tensor], steps: int, batch: int) -> None:
        half = len(tensors) // 2
        runners[0](tensors[:half], steps, batch)
        runners[1](tensors[half:], steps, batch)

    return run
