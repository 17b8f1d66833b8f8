"""Where a thread's accesses to a gradient lie, and whether a launch then stores all of it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum

from refluent.compiler.analysis.flow import parts, producer
from refluent.compiler.analysis.ranges import Linear, Ranges
from refluent.compiler.builder import Builder, Term
from refluent.compiler.dtypes import I64
from refluent.compiler.ir import BLOCK, BLOCK_SIZE, THREAD, TRUE, Array, Const, Op, Value

Bounds = Mapping[Value, tuple[int, int]]
Shift = tuple[int, int, int]  # Along the grid's axes.
Plane = tuple[int, ...]


class Index(Enum):
    """What an index can be, other than the thread's place along one of the grid's axes."""

    CONSTANT = "constant"
    FREE = "free"


Axes = tuple[int | Index, ...]


@dataclass(frozen=True)
class Site:
    """`plane` holds the constant indices, and `shift` what is added to the thread's place."""

    axes: Axes
    plane: Plane
    shift: Shift


@dataclass(frozen=True)
class Coverage:
    """The elements that get stored: in these planes, all that a thread exists for."""

    axes: Axes
    planes: frozenset[Plane]

    def is_whole(self, shape: Sequence[int], threads: Sequence[int]) -> bool:
        pairs = list(zip(shape, self.axes, strict=True))
        fixed = [n for n, axis in pairs if axis is Index.CONSTANT]
        inside = sum(all(map(int.__lt__, plane, fixed)) for plane in self.planes)
        has_threads = all(n <= threads[axis] for n, axis in pairs if isinstance(axis, int))
        return has_threads and inside == math.prod(fixed)


def linear(index: Value, ranges: Ranges) -> Linear:
    """Sees through checks, and through a guard that is known to hold, as hoisting leaves one."""
    match index.op and index.op.name, parts(index):
        case "check", (unchecked,):
            return linear(unchecked, ranges)
        case "if", (condition, guarded, _):
            if _holds(condition, ranges):
                return linear(guarded, ranges)
    return dict(ranges.form(index))


def _holds(condition: Value, ranges: Ranges) -> bool:
    match producer(condition, "lt"):
        case (low, high) if low.type is I64:
            return ranges.at_most(low, high, 1)
    return bool(ranges.truth(condition))


def locate(op: Op, ranges: Ranges, bounds: Bounds) -> Site | None:
    """`None` unless the indices tell each of the launch's threads from the others."""
    axes: list[int | Index] = []
    plane, shift = [], [0, 0, 0]
    for index in op.indices:
        form = linear(index, ranges)
        constant = form.pop(None, 0)
        axis = next((k for k in range(3) if form and _is_grid_index(form, k, bounds)), None)
        if not form:
            axes.append(Index.CONSTANT)
            plane.append(constant)
        elif axis is None or axis in axes:
            axes.append(Index.FREE)
        else:
            axes.append(axis)
            shift[axis] = constant
    used = {k for k in range(3) if bounds[THREAD[k]][1] or bounds[BLOCK[k]][1]}
    if not used <= {*axes} or min(plane, default=0) < 0:
        return None
    x, y, z = shift
    return Site(tuple(axes), tuple(plane), (x, y, z))


def own_element(
    b: Builder, array: Array, axes: Axes, plane: Plane, free: Value | None = None
) -> tuple[list[Value], Term]:
    """The indices of this thread's element, and whether the array has it."""
    constants, indices, exists = iter(plane), [], b.term(TRUE)
    for axis, length in zip(axes, array.shape, strict=True):
        if isinstance(axis, int):
            index = b.grid_index(axis).value
        else:
            index = free if free and axis is Index.FREE else Const(I64, next(constants))
        indices.append(index)
        exists &= b.apply("lt", index, length)
    return indices, exists


def _is_grid_index(form: Linear, axis: int, bounds: Bounds) -> bool:
    low, high = bounds[BLOCK_SIZE[axis]]
    starts = [x for x in form if x and {*producer(x, "mul")} == {BLOCK[axis], BLOCK_SIZE[axis]}]
    start = dict.fromkeys(starts, 1) if low < high else {BLOCK[axis]: low}
    if bounds[BLOCK[axis]] == (0, 0):
        start = {}
    elif not start:
        return False
    return form == start | ({THREAD[axis]: 1} if high > 1 else {})
