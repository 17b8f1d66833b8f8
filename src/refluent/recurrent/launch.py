"""Runs one step program: allocates what it writes, and hands it to its schedule."""

from __future__ import annotations

import contextlib
import functools
import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from refluent import _torch_private as private
from refluent import runtime
from refluent.compiler.errors import ResidencyError
from refluent.recurrent.choice import Choice
from refluent.recurrent.planning.vectors import VectorStep
from refluent.recurrent.program import StepProgram

Item = TypeVar("Item")

_launches: weakref.WeakValueDictionary[str, StepLaunch] = weakref.WeakValueDictionary()


class StepLaunch:
    """Runs a step as program number `index` of the choice that `choose` gives at the time.

    With two `ways`, its inputs and outputs are those of one direction and then of the other.
    """

    def __init__(
        self,
        step: VectorStep,
        ways: int,
        index: int,
        choose: Callable[[], Choice],
        device: torch.device,
    ) -> None:
        self._ways, self._index, self._choose, self._device = ways, index, choose, device
        self._weights = [n for n, port in enumerate(step.inputs * ways) if port.role == "weight"]
        self._outputs = [
            (port.role == "write", port.width, port.dtype) for port in step.outputs * ways
        ]
        # Unique among processes too, because compiled graphs that hold it are cached on disk.
        self._name = uuid.uuid4().hex
        _launches[self._name] = self

    @property
    def program(self) -> StepProgram:
        return self._choose().programs[self._index]

    def __call__(self, inputs: Sequence[Tensor], steps: int, batch: int) -> list[Tensor]:
        """The step's outputs. A weight of one block may leave that axis out."""
        if private.dispatch_modes_active():
            return _operator()(self._name, list(inputs), steps, batch, self._device)
        return self.run(inputs, steps, batch)

    def run(self, inputs: Sequence[Tensor], steps: int, batch: int) -> list[Tensor]:
        tensors = [x.clone() if private.is_implicit(x) else x for x in inputs]
        for index in self._weights:
            if tensors[index].ndim == 2:
                tensors[index] = tensors[index].unsqueeze(0)
        outputs, choice = self.allocate(steps, batch), self._choose()
        pairs = zip(by_way(tensors, self._ways), by_way(outputs, self._ways), strict=True)
        tensors = [x for given, made in pairs for x in (*given, *made)]
        while True:
            schedule = choice.for_batch(batch)
            runner = choice.runner(self._index, schedule)
            try:
                with self._shown_to_profiler(schedule.name):
                    runner(tensors, steps, batch)
                return outputs
            except ResidencyError:
                runtime.decline()  # A record would hold the launch that failed.
                if not choice.drop(schedule):
                    raise

    def _shown_to_profiler(self, schedule: str) -> contextlib.AbstractContextManager[object]:
        if not private.profiling():
            return contextlib.nullcontext()
        direction = "reverse" if self.program.reverse else "forward"
        return torch.profiler.record_function(f"refluent {schedule} loop, {direction}")

    def allocate(self, steps: int, batch: int) -> list[Tensor]:
        leading = {True: (steps, batch), False: (batch,)}
        return [
            torch.empty((*leading[each_step], width), dtype=dtype, device=self._device)
            for each_step, width, dtype in self._outputs
        ]


def by_way(items: Sequence[Item], ways: int) -> list[Sequence[Item]]:
    """Each direction's share."""
    count = len(items) // ways
    return [items[way * count : (way + 1) * count] for way in range(ways)]


@functools.cache
def _operator() -> torch.library.CustomOpDef:
    """A launch as an operator, for compilers and other tracers. Defining it takes a while."""

    def run(
        name: str, inputs: list[Tensor], steps: int, batch: int, device: torch.device
    ) -> list[Tensor]:
        return _launches[name].run(inputs, steps, batch)

    operator = torch.library.custom_op(
        "refluent::run_steps", run, mutates_args=(), tags=[torch.Tag.needs_exact_strides]
    )
    operator.register_fake(lambda name, _, steps, batch, __: _launches[name].allocate(steps, batch))
    return operator
