"""Spreads a record's steps over several streams, while the caller captures a CUDA graph.

In the graph, steps that do not depend on each other then run at once. A loop over time leaves most
of a GPU idle, so the weights' gradients of one layer hide behind the loop of the next. Outside a
graph the host would spend more on switching streams than the GPU gains.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from refluent.backends import device_for
from refluent.runtime.codegen import generate, without_joining
from refluent.runtime.record import Address, Buffer, Record, Step, Variable
from refluent.runtime.script import Attempt

# The lanes for what a later launch waits for, and for the rest. Lane 0 is the caller's stream.
_URGENT, _LEISURELY = (0, 1), (2, 3)


def generate_overlapped(record: Record, device: torch.device) -> Attempt:
    """As `generate` with no example, and without the guards."""
    steps, homes = without_joining(record)

    def roots(buffers: Sequence[Buffer]) -> set[Buffer]:
        return {homes[x].buffer if x in homes else x for x in buffers}

    inputs = {x for x in record.inputs if isinstance(x, Buffer)}
    touched = {step: roots(step.used() + step.made()) for step in steps}
    written = {x: roots([*x.writes, *x.made()]) - (inputs if x.is_opaque else set()) for x in steps}
    if any(step.function is id for step in steps):  # Launches may share memory that is no buffer.
        elsewhere = Buffer((), (), torch.uint8, device)
        for step in (x for x in steps if x.is_opaque):
            written[step].add(elsewhere)
    needs = {
        step: [
            x
            for x in steps[:n]
            if written[x] & (touched[step] | written[step]) or written[step] & touched[x]
        ]
        for n, step in enumerate(steps)
    }
    lanes, streams = _lanes(steps, needs), Variable(len(record.inputs))
    spread = []
    for step in record.steps:
        if step not in lanes:
            spread.append(step)
            continue
        latest = {lanes[x]: steps.index(x) for x in needs[step] if lanes[x] != lanes[step]}
        spread.append(Step(_Streams.enter, (streams, lanes[step], tuple(latest.values()))))
        spread += step, Step(_Streams.note_end, (streams,))
    # Memory returns to the stream that allocated it, which knows nothing of its use on others.
    users = defaultdict(set)
    for step in steps:
        for buffer in touched[step] - inputs:
            users[buffer].add(lanes[step])
    held = [Address(x, 0) for x, used_on in users.items() if len(used_on) > 1]
    spread.append(Step(_Streams.join, (streams, held)))
    run = generate(Record([*record.inputs, streams], [], spread, record.results), None)

    def attempt(given: Sequence[Any]) -> Any:
        with torch.cuda.stream(torch.cuda.current_stream(device)):  # Restores it after an error.
            return run([*given, _Streams(device)], True)

    return attempt


def _lanes(steps: list[Step], needs: dict[Step, list[Step]]) -> dict[Step, int]:
    """A step follows one that it needs if that ends a lane, and else takes the longest unused."""
    urgent: set[Step] = set()
    for step in reversed(steps):
        if step.is_opaque or step in urgent:
            urgent.update([step, *needs[step]])
    last_launch = max((n for n, step in enumerate(steps) if step.is_opaque), default=-1)
    lanes: dict[Step, int] = {}
    ends = dict.fromkeys(_URGENT + _LEISURELY, -1)
    for number, step in enumerate(steps):
        open_to = _URGENT if step in urgent else _LEISURELY if number < last_launch else (*ends,)
        following = [x for x in open_to if ends[x] >= 0 and steps[ends[x]] in needs[step]]
        lanes[step] = max(
            following, key=ends.__getitem__, default=min(open_to, key=ends.__getitem__)
        )
        ends[lanes[step]] = number
    return lanes


class _Streams:
    """The stream of each lane in one run, and an event for the end of each step so far."""

    def __init__(self, device: torch.device) -> None:
        caller = torch.cuda.current_stream(device)
        self._all = [caller, *_beside(device, caller.cuda_stream)]
        self._current, self._ends = caller, list[torch.cuda.Event]()
        for stream in self._all[1:]:
            stream.wait_stream(caller)

    def enter(self, lane: int, after: Sequence[int]) -> None:
        self._current = self._all[lane]
        for step in after:
            self._current.wait_event(self._ends[step])
        torch.cuda.set_stream(self._current)

    def note_end(self) -> None:
        self._ends.append(self._current.record_event())

    def join(self, *_: object) -> None:
        for stream in self._all[1:]:
            self._all[0].wait_stream(stream)
        torch.cuda.set_stream(self._all[0])


@functools.cache
def _beside(device: torch.device, stream: int) -> list[torch.cuda.Stream]:
    """They serve that stream alone, so what they allocate may be freed after a use on it."""
    backend: Any = device_for(device)
    handles = [backend.create_stream() for _ in (*_URGENT[1:], *_LEISURELY)]
    return [torch.cuda.ExternalStream(handle, device.index) for handle in handles]
