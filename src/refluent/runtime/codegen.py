"""Turns a `Record` into a Python function that checks its guards and repeats its steps."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from refluent import _torch_private as private
from refluent.runtime.record import (
    Address,
    Buffer,
    Record,
    Step,
    Variable,
    View,
    buffers_in,
    leaves,
)
from refluent.runtime.script import Attempt, Script, listed

aten = torch.ops.aten

# These take their operations' arguments, and are quicker to call.
_FUNCTIONS: dict[Any, Any] = {
    aten.mm.default: torch.mm,
    aten.bmm.default: torch.bmm,
    aten.cat.default: torch.cat,
    aten.stack.default: torch.stack,
    aten.clone.default: torch.clone,
    aten.sum.dim_IntList: torch.sum,
    aten.zero_.default: Tensor.zero_,
    aten.copy_.default: Tensor.copy_,
}


def generate(record: Record, example: Sequence[Any] | None) -> Attempt:
    """It takes the inputs, and gives the results. Autograd sees nothing of it.

    It declines tensors that are not like those of the `example`. With none, the caller must.
    """
    return _Writer(record).function(example)


def launches_in(record: Record) -> int:
    """About how many kernels the generated function starts."""
    return sum(bool(step.used() or step.made()) for step in without_joining(record)[0])


class _Writer:
    """Each buffer is allocated where it is first used, and freed after its last use."""

    def __init__(self, record: Record) -> None:
        self.record, self.script = record, Script(len(record.inputs))
        pairs = zip(record.inputs, self.script.given, strict=True)
        self.inputs = {x: name for x, name in pairs if isinstance(x, Buffer)}
        self.tensors = dict(self.inputs)
        self.views: dict[View, str] = {}
        self.steps, self.homes = without_joining(record)
        self.holders: dict[Buffer, list[str]] = defaultdict(list)

    def function(self, example: Sequence[Any] | None) -> Attempt:
        s, record = self.script, self.record
        for name, given in zip(s.given, record.inputs, strict=True):
            if given is None:
                s.decline_if(f"{name} is not None")
        if example is not None:
            alike = private.likeness([x for x in example if isinstance(x, Tensor)])
            s.decline_if(f"not {s.call(alike, *self.inputs.values())}")
        for question, answer in record.guards:
            s.decline_if(f"{self.called(question)} != {s.name(answer)}")
        pointed_to = [x for step in self.steps for x in leaves(step.args) if isinstance(x, Address)]
        for buffer in dict.fromkeys(x.buffer for x in pointed_to):
            if buffer in self.inputs and 0 not in buffer.shape:  # Its storage may have been freed.
                s.decline_if(f"not {self.pointer(buffer)}")
        if private.is_any_autocast_enabled():  # The record has its casts already.
            s.enter(s.call(private.without_autocast))

        last_uses = {self.root(x): step for step in self.steps for x in step.used() + step.made()}
        kept = {*self.inputs, *map(self.root, buffers_in(record.results))}
        for step in self.steps:
            self.write(step)
            for buffer in dict.fromkeys(map(self.root, step.used() + step.made())):
                if last_uses[buffer] is step and buffer not in kept:
                    s.do(f"del {', '.join(self.holders[buffer])}")
        return s.finish(self.expression(record.results))

    def write(self, step: Step) -> None:
        s, expression = self.script, self.called(step)
        if step.results is None:
            return s.do(expression)
        result = s.let(expression)
        if isinstance(step.results, Buffer):
            return self.adopt(step, step.results, result)
        for place, buffer in enumerate(step.results):
            if buffer is not None:
                self.adopt(step, buffer, s.let(f"{result}[{place}]"))
        s.do(f"del {result}")

    def adopt(self, step: Step, buffer: Buffer, name: str) -> None:
        """Some operations choose their result's layout by settings that no guard covers."""
        s = self.script
        self.tensors[buffer] = name
        self.holders[buffer].append(name)
        if step.function not in _FUNCTIONS and math.prod(buffer.shape) > 1:
            differs = f"{name}.stride() != {s.name(buffer.strides)}"
            s.do_if([differs], f"{name} = {self.allocation(buffer)}.copy_({name})")

    def called(self, step: Step) -> str:
        function = _FUNCTIONS.get(step.function) or private.unwrapped_operation(step.function)
        arguments = [*map(self.expression, step.args)]
        arguments += [f"{key}={self.expression(x)}" for key, x in step.kwargs.items()]
        return self.script.call(function, *arguments)

    def expression(self, argument: Any) -> str:
        s = self.script
        match argument:
            case View():
                return self.view(argument)
            case Address(buffer, offset):
                home = self.homes.get(buffer, buffer.whole)
                offset += home.offset * buffer.dtype.itemsize
                return self.pointer(home.buffer) + (f" + {s.name(offset)}" if offset else "")
            case Variable(place):
                return s.given[place]
        if not any(isinstance(x, View | Address | Variable) for x in leaves(argument)):
            return s.name(argument)
        return listed(map(self.expression, argument))

    def view(self, view: View) -> str:
        """One variable for each view, so that equal results are one tensor."""
        s, home = self.script, self.homes.get(view.buffer, view.buffer.whole)
        if view not in self.views:
            tensor = self.tensor(home.buffer)
            # An input may require grad, and a new view of its memory does not.
            if view != home.buffer.whole or home.buffer in self.inputs:
                layout = map(s.name, (view.shape, view.strides, view.offset + home.offset))
                tensor = s.let(s.call(private.reinterpret, tensor, *layout))
                self.holders[home.buffer].append(tensor)
            self.views[view] = tensor
        return self.views[view]

    def pointer(self, buffer: Buffer) -> str:
        return self.script.once(f"{self.tensor(buffer)}.data_ptr()")

    def tensor(self, buffer: Buffer) -> str:
        if buffer not in self.tensors:
            self.tensors[buffer] = self.script.let(self.allocation(buffer))
            self.holders[buffer].append(self.tensors[buffer])
        return self.tensors[buffer]

    def allocation(self, buffer: Buffer) -> str:
        layout = map(self.script.name, (buffer.shape, buffer.strides, buffer.dtype))
        return self.script.call(private.allocator(buffer.device), *layout)

    def root(self, buffer: Buffer) -> Buffer:
        return self.homes[buffer].buffer if buffer in self.homes else buffer


def without_joining(record: Record) -> tuple[list[Step], dict[Buffer, View]]:
    """Drops each `stack` or `cat` whose parts can be made in their places within its result.

    Gives the other steps, and the place of each such part.
    """
    made = {*record.inputs, *(x for step in record.steps for x in step.made())}
    last_writes = {x: time for time, step in enumerate(record.steps) for x in step.writes}
    taken = set(buffers_in(record.results))
    steps: list[Step] = []
    homes: dict[Buffer, View] = {}
    for time, step in enumerate(record.steps):
        places = _places_of_parts(step)
        is_free = all(
            x not in made and x not in taken and last_writes.get(x, time) < time for x in places
        )
        if places and is_free and step.results not in last_writes:
            homes |= places
            taken.update(places)
        else:
            steps.append(step)
    return steps, homes


def _places_of_parts(step: Step) -> dict[Buffer, View]:
    """Empty unless it lays whole, distinct buffers end to end."""
    result = step.results
    if step.function not in (aten.stack.default, aten.cat.default) or step.args[1:] not in (
        (),
        (0,),
    ):
        return {}
    assert isinstance(result, Buffer)
    places, offset = {}, 0
    for part in step.args[0]:
        if not isinstance(part, View) or part.buffer in places or part.offset:
            return {}
        size, buffer = _size_if_contiguous(part), part.buffer
        if not size or size != _size_if_contiguous(buffer) or buffer.dtype is not result.dtype:
            return {}
        places[buffer], offset = View(result, buffer.shape, buffer.strides, offset), offset + size
    return places if offset == _size_if_contiguous(result) else {}


def _size_if_contiguous(tensor: View | Buffer) -> int | None:
    size = 1
    for length, stride in zip(tensor.shape[::-1], tensor.strides[::-1], strict=True):
        if length != 1 and stride != size:
            return None
        size *= length
    return size
