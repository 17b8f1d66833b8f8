"""Turns the scatter that reverses a stencil back into a gather.

If every add to a gradient is at the thread's place in the grid plus a constant, each thread can
work out what its neighbours would add to its own element, and store the sum once. That needs no
atomics, and no zeroing first if the grid covers the array.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from refluent.compiler.analysis.flow import producer
from refluent.compiler.analysis.ranges import Ranges
from refluent.compiler.builder import Builder, Term
from refluent.compiler.dtypes import I64
from refluent.compiler.ir import (
    BLOCK,
    BLOCK_SIZE,
    GRID_SIZE,
    THREAD,
    TRUE,
    Array,
    Block,
    Const,
    Function,
    Op,
    Value,
)
from refluent.compiler.passes.loops import size
from refluent.compiler.passes.promote import variable
from refluent.compiler.passes.rewrite import Rewriter, Values, zero
from refluent.compiler.passes.slices import summing_slice

_LARGEST_SLICE = 64
_MOST_NEIGHBOURS = 26

Bounds = dict[Value, tuple[int, int]]
Shift = tuple[int, int, int]  # Along the grid's axes.


@dataclass(frozen=True)
class Coverage:
    """Which elements get stored. Each of the array's axes follows one of the grid's, or is `None`
    and takes the constants in `planes`."""

    axes: tuple[int | None, ...]
    planes: frozenset[tuple[int, ...]]

    def is_whole(self, shape: Sequence[int], threads: Sequence[int]) -> bool:
        pairs = list(zip(shape, self.axes, strict=True))
        fixed = [n for n, axis in pairs if axis is None]
        inside = sum(all(map(int.__lt__, plane, fixed)) for plane in self.planes)
        return inside == math.prod(fixed) and all(a is None or n <= threads[a] for n, a in pairs)


@dataclass(frozen=True)
class _Site:
    axes: tuple[int | None, ...]
    plane: tuple[int, ...]
    shift: Shift


def gather(function: Function, sums: Collection[Array]) -> tuple[Function, dict[Array, Coverage]]:
    """`sums` start at zero, and nothing stores to an element of theirs twice."""
    sites: dict[Array, dict[Op, _Site | None]] = defaultdict(dict)
    ranges = Ranges(function.bounds)
    for op in ranges.walk(function.body):
        if op.array in sums:
            sites[op.array][op] = (
                None if op.name == "load" else _locate(op, ranges, function.bounds)
            )
    b, coverages = _Gathering(), {}
    for array, found in sites.items():
        located = {op: site for op, site in found.items() if site}
        axes = {site.axes for site in located.values()}
        if len(located) == len(found) and len(axes) == 1 and b.plan(function, array, located):
            coverages[array] = Coverage(axes.pop(), frozenset(x.plane for x in located.values()))
    if not coverages:
        return function, {}
    b.inline(function.body)
    b.finish(coverages)
    return replace(function, body=b.block), coverages


def _locate(op: Op, ranges: Ranges, bounds: Bounds) -> _Site | None:
    axes, plane, shift = [], [], [0, 0, 0]
    for index in op.indices:
        form = dict(ranges.form((producer(index, "check") or (index,))[0]))
        constant = form.pop(None, 0)
        axis = next((k for k in range(3) if form and _is_grid_index(form, k, bounds)), None)
        if form and (axis is None or axis in axes):
            return None
        axes.append(axis)
        if axis is None:
            plane.append(constant)
        else:
            shift[axis] = constant
    used = {k for k in range(3) if bounds[THREAD[k]][1] or bounds[BLOCK[k]][1]}
    x, y, z = shift
    return (
        _Site(tuple(axes), tuple(plane), (x, y, z))
        if used <= {*axes} and min(plane, default=0) >= 0
        else None
    )


def _is_grid_index(form: dict[Value | None, int], axis: int, bounds: Bounds) -> bool:
    low, high = bounds[BLOCK_SIZE[axis]]
    starts = [x for x in form if x and {*producer(x, "mul")} == {BLOCK[axis], BLOCK_SIZE[axis]}]
    start = dict.fromkeys(starts, 1) if low < high else {BLOCK[axis]: low}
    if bounds[BLOCK[axis]] == (0, 0):
        start = {}
    elif not start:
        return False
    return form == start | ({THREAD[axis]: 1} if high > 1 else {})


class _Gathering(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.sites: dict[Op, _Site] = {}
        self.totals: dict[tuple[Array, tuple[int, ...]], Array] = {}  # For each array and plane.
        self.neighbours: list[tuple[Shift, Block]] = []

    def plan(self, function: Function, array: Array, sites: dict[Op, _Site]) -> bool:
        """Whether each neighbour's share is cheap to compute again. If so, takes the array on."""
        totals = {(array, site.plane): variable(array.dtype) for site in sites.values()}
        shifted: dict[Shift, dict[Op, Array]] = defaultdict(dict)
        for op, site in sites.items():
            if any(site.shift):
                shifted[site.shift][op] = totals[array, site.plane]
        neighbours = []
        for shift, targets in shifted.items():
            part = len(shifted) <= _MOST_NEIGHBOURS and summing_slice(
                function, function.body, targets
            )
            if (
                not part
                or size(part) > _LARGEST_SLICE
                or any(x.name == "loop" for x in part.walk())
            ):
                return False
            neighbours.append((shift, part))
        self.sites |= sites
        self.totals |= totals
        self.neighbours += neighbours
        return True

    def rewrite(self, op: Op) -> Values:
        if op not in self.sites:
            return super().rewrite(op)
        site, value = self.sites[op], self.new(op.operands[-1])

        def beyond_the_grid() -> None:
            self.atomic("add", op.array, self.all_new(op.indices), value)

        if any(site.shift):
            self.branch((~_has_thread(self, site.shift)).value, beyond_the_grid)
        else:
            total = self.totals[op.array, site.plane]
            self.store(total, (), self.apply("add", self.load(total, ()), value))
        return [zero(result.type) for result in op.results]

    def finish(self, coverages: dict[Array, Coverage]) -> None:
        for shift, part in self.neighbours:
            self.add_share(tuple(-step for step in shift), part)
        for (array, plane), total in self.totals.items():
            self.store_total(array, coverages[array].axes, plane, total)

    def add_share(self, shift: Sequence[int], part: Block) -> None:
        def as_neighbour() -> None:
            for axis, step in enumerate(shift):
                place = self.grid_index(axis) + step
                self.values[THREAD[axis]] = (
                    (place % BLOCK_SIZE[axis]).value if step else THREAD[axis]
                )
                self.values[BLOCK[axis]] = (
                    (place // BLOCK_SIZE[axis]).value if step else BLOCK[axis]
                )
            self.inline(part)

        self.branch(_has_thread(self, shift).value, as_neighbour)

    def store_total(
        self, array: Array, axes: tuple[int | None, ...], plane: tuple[int, ...], total: Array
    ) -> None:
        constants, inside = iter(plane), self.term(TRUE)
        indices = [
            Const(I64, next(constants)) if k is None else self.grid_index(k).value for k in axes
        ]
        for index, length in zip(indices, array.shape, strict=True):
            inside = inside & self.apply("lt", index, length)
        self.branch(inside.value, lambda: self.store(array, indices, self.load(total, ())))


def _has_thread(b: Builder, shift: Sequence[int]) -> Term:
    """Whether the launch has a thread at this distance from this one."""
    exists = b.term(TRUE)
    for axis, step in enumerate(shift):
        place = b.grid_index(axis) + step
        if step:
            exists = exists & (
                place >= 0 if step < 0 else place < b.term(GRID_SIZE[axis]) * BLOCK_SIZE[axis]
            )
    return exists
