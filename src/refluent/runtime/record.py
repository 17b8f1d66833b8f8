"""A call as data. It holds for any tensors with the layouts of those that it was made from.

`y = tanh(x @ w.T)`, with a generated kernel for the `tanh`, is recorded as::

    inputs   x, w
    steps    z = aten.mm(View(x), View(w, strides swapped))
             y = allocation
             launch(grid, block, 0, [Address(z), Address(y), 1024])
    results  View(y)

Operations that only make views leave no step: each use says which elements it takes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass(eq=False, slots=True)
class Buffer:
    """An input or a new tensor. It is an allocation unless it is an input or some step's result."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @property
    def whole(self) -> View:
        return View(self, self.shape, self.strides, 0)


@dataclass(frozen=True, slots=True)
class View:
    """A tensor on a buffer's memory. `offset` counts elements from the buffer's first."""

    buffer: Buffer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @property
    def is_all_of_its_buffer(self) -> bool:
        """Whether it has each of the buffer's elements once, in any order."""
        size = 1
        for stride, length in sorted(zip(self.strides, self.shape, strict=True)):
            if length != 1 and stride != size:
                return False
            size *= length
        return self.offset == 0 and size == math.prod(self.buffer.shape)


@dataclass(frozen=True, slots=True)
class Address:
    """A pointer to so many bytes after a buffer's first element."""

    buffer: Buffer
    offset: int


@dataclass(frozen=True, slots=True)
class Variable:
    """The input at this place, which is no tensor, and may differ from call to call."""

    place: int


@dataclass(eq=False, slots=True)
class Step:
    """`results = function(*args, **kwargs)`. Arguments may nest in lists and tuples.

    `function` is an ATen operation, which writes only to the buffers in `writes`, or else is
    anything. If that `is_opaque`, it may write to all that it is given.
    """

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    results: Buffer | list[Buffer | None] | None = None
    writes: tuple[Buffer, ...] = ()
    is_opaque: bool = False

    def made(self) -> list[Buffer]:
        return [x for x in leaves(self.results) if x is not None]

    def used(self) -> list[Buffer]:
        return buffers_in((self.args, [*self.kwargs.values()]))


@dataclass(eq=False)
class Record:
    """What a call did.

    Attributes:
        inputs: A buffer for each tensor, None for each None, and a variable for anything else.
        guards: Questions, each with the answer that it must have for the record to hold.
        steps: In the order in which they ran.
        results: Nested views, among constants.
    """

    inputs: list[Buffer | Variable | None]
    guards: list[tuple[Step, Any]] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    results: Any = ()


def leaves(nest: Any) -> Iterator[Any]:
    if type(nest) in (list, tuple):
        for item in nest:
            yield from leaves(item)
    else:
        yield nest


def map_leaves(function: Callable[[Any], Any], nest: Any) -> Any:
    if type(nest) in (list, tuple):
        return type(nest)([map_leaves(function, item) for item in nest])
    return function(nest)


def buffers_in(nest: Any) -> list[Buffer]:
    return [x.buffer for x in leaves(nest) if isinstance(x, View | Address)]
