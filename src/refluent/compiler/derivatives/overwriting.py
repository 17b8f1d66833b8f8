"""Has each thread store its part of a gradient, which then needs no atomics and no zeroing first.

Scatter to gather, for a stencil: a thread works out what its neighbours would add to its element.

    atomic add dx[i - 1], a(i)     ->     store dx[i], a(i + 1) + b(i - 1)
    atomic add dx[i + 1], b(i)

Zero-fill elision, where a thread has a whole row: the first loop along it stores in every
iteration. The thread also zeroes what that loop will not reach, or the row if it skips the loop.

    loop t < n:                           loop t < n: store dx[t, i], select(c, g, 0)
      if c: atomic add dx[t, i], g   ->   loop n <= t < length: store dx[t, i], 0

Where lanes count down from different numbers, one loop runs over the whole row. With two, each
would write a part of the same cache lines, which memory must then read to merge them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

from refluent.compiler.analysis.flow import contains, nested, size
from refluent.compiler.analysis.ranges import Ranges, combine
from refluent.compiler.analysis.sites import Axes, Coverage, IndexKind, Plane, Shift, Site, sites_of
from refluent.compiler.analysis.uniformity import IN_WARP, variations
from refluent.compiler.builder import Builder
from refluent.compiler.dtypes import I64
from refluent.compiler.ir import (
    BLOCK,
    BLOCK_SIZE,
    GRID_SIZE,
    THREAD,
    TRUE,
    Array,
    Block,
    Function,
    Op,
    Value,
)
from refluent.compiler.operations import COLLECTIVES
from refluent.compiler.passes.formulas import own_element
from refluent.compiler.passes.optimise import tidy
from refluent.compiler.passes.promote import variable
from refluent.compiler.passes.rewrite import Rewriter, Values, zero
from refluent.compiler.passes.slicing import summing_slice
from refluent.compiler.terms import Term

_LARGEST_SLICE = 64
_MOST_NEIGHBOURS = 26
_MOST_WORK = 320  # For all neighbours. Beyond this the atomics are cheaper.


def scatter_to_gather(
    function: Function, sums: Collection[Array]
) -> tuple[Function, dict[Array, Coverage]]:
    """`sums` start at zero, and nothing stores to an element of theirs twice."""
    b, coverages = _Gathering(), {}
    for array, sites in sites_of(function, sums).items():
        axes = next(iter(sites.values())).axes
        is_stencil = not any(site.free or op.name == "load" for op, site in sites.items())
        if is_stencil and b.plan(function, array, sites):
            coverages[array] = Coverage(axes, frozenset(x.plane for x in sites.values()))
    if not coverages:
        return function, {}
    b.inline(function.body)
    b.finish(coverages)
    return replace(function, body=b.block), coverages


class _Gathering(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.sites: dict[Op, Site] = {}
        self.totals: dict[tuple[Array, Plane], Array] = {}  # For each array and plane.
        self.neighbours: list[tuple[Shift, Block]] = []

    def plan(self, function: Function, array: Array, sites: dict[Op, Site]) -> bool:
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
        if sum(size(part) for _, part in neighbours) > _MOST_WORK:
            return False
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

    def store_total(self, array: Array, axes: Axes, plane: Plane, total: Array) -> None:
        indices, inside = own_element(self, array, axes, plane)
        self.branch(inside.value, lambda: self.store(array, indices, self.load(total, ())))


def within_grid(function: Function, arrays: Collection[Array]) -> Function:
    """Drops the adds beyond the grid, for gathered arrays that have no element there."""
    return tidy(_WithoutAdds(arrays).run(function)) if arrays else function


class _WithoutAdds(Rewriter):
    def __init__(self, arrays: Collection[Array]) -> None:
        super().__init__()
        self.arrays = arrays

    def rewrite(self, op: Op) -> Values:
        is_dropped = op.name == "atomic" and op.array in self.arrays
        return (zero(op.result.type),) if is_dropped else super().rewrite(op)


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


@dataclass(frozen=True)
class _Row:
    array: Array
    axes: Axes
    loop: Op
    is_backwards: bool
    elements: dict[Plane, Array]  # The variables that stand for an iteration's elements.

    @property
    def length(self) -> Value:
        return self.array.shape[self.axes.index(IndexKind.FREE)]


def elide_zero_fill(
    function: Function, sums: Collection[Array]
) -> tuple[Function, dict[Array, Coverage]]:
    """`sums` start at zero."""
    ranges, around, b = Ranges(function.bounds), dict(nested(function.body)), _Filling(function)
    loops = (op for op in ranges.walk(function.body) if op.name == "loop")
    counts = {loop: ranges.form(loop.operands[0]) for loop in loops}
    for array, sites in sites_of(function, sums).items():
        first = next(iter(sites))
        if not around[first] or any(any(site.shift) for site in sites.values()):
            continue
        loop = around[first][0]
        (iteration, *_), (go_on, *_) = loop.blocks[0].params, loop.blocks[0].results
        forwards, backwards = {iteration: 1}, combine(counts[loop], {iteration: 1, None: 1}, -1)
        inside = {op: site for op, site in sites.items() if loop in around[op]}
        axes, free = sites[first].axes, sites[first].free
        agree = all((site.axes, site.free) == (axes, free) for site in inside.values())
        if go_on == TRUE and agree and free in ([forwards], [backwards]):
            elements = {site.plane: variable(array.dtype) for site in inside.values()}
            b.rows.append(_Row(array, axes, loop, free == [backwards], elements))
            b.held |= {op: elements[site.plane] for op, site in inside.items()}
    coverages = {x.array: Coverage(x.axes, frozenset(x.elements)) for x in b.rows}
    return (b.run(function) if coverages else function), coverages


class _Filling(Rewriter):
    def __init__(self, function: Function) -> None:
        super().__init__()
        self.variation = variations(function)
        self.rows: list[_Row] = []
        self.held: dict[Op, Array] = {}

    def rewrite(self, op: Op) -> Values:
        if op in self.held:
            return self.access(op, self.held[op])
        if rows := [row for row in self.rows if row.loop is op]:
            return self.along(op, rows)
        if op.name == "if":
            sides = (partial(self.side, *pair) for pair in (op.blocks, op.blocks[::-1]))
            return self.branch(self.new(op.operands[0]), *sides)
        return super().rewrite(op)

    def access(self, op: Op, element: Array) -> Values:
        if op.name == "store":
            return self.like(op, self.all_new(op.operands[-1:]), element)
        before = self.load(element, ())
        if op.name == "atomic":
            self.store(element, (), self.apply("add", before, self.new(op.operands[-1])))
        return (before,)

    def side(self, taken: Block, other: Block) -> Values:
        skipped = set(other.walk())
        self.clear([row for row in self.rows if row.loop in skipped], zero(I64))
        return self.inline(taken)

    def along(self, loop: Op, rows: list[_Row]) -> Values:
        (body,), operands = loop.blocks, self.all_new(loop.operands)
        count = turns = self.term(operands[0])
        is_ragged = self.variation[loop.operands[0]] & IN_WARP and not contains(loop, COLLECTIVES)
        if is_padded := is_ragged and all(row.is_backwards for row in rows):
            for row in rows:
                turns = turns.apply("max", row.length)
        else:
            self.clear(rows, count.apply("max", 0).value)

        def if_reached(left: Term, carried: Values) -> Values:
            def run() -> Values:
                return self.inline(body, (count - 1 - left).value, *carried)[1:]

            return TRUE, *self.branch((left < count).value, run, lambda: carried)

        def step(iteration: Value, *carried: Value) -> Values:
            for element in (x for row in rows for x in row.elements.values()):
                self.store(element, (), zero(element.dtype))
            left = turns - 1 - iteration
            results = (
                if_reached(left, carried) if is_padded else self.inline(body, iteration, *carried)
            )
            for row in rows:
                place = left.value if row.is_backwards else iteration
                for plane, element in row.elements.items():
                    self.put(row, plane, place, self.load(element, ()))
            return results

        if is_padded:
            return self.loop(turns.value, operands[1:], step)
        return self.like_loop(loop, operands, step)

    def clear(self, rows: list[_Row], start: Value) -> None:
        """From their ends down to `start`, so that a warp's lanes keep together."""

        def step(length: Value, iteration: Value) -> None:
            place = (self.term(length) - 1 - iteration).value
            for row in (row for row in rows if row.length == length):
                for plane in row.elements:
                    self.put(row, plane, place, zero(row.array.dtype))

        for length in dict.fromkeys(row.length for row in rows):
            self.repeat(self.apply("sub", length, start), partial(step, length))

    def put(self, row: _Row, plane: Plane, place: Value, value: Value) -> None:
        indices, exists = own_element(self, row.array, row.axes, plane, place)
        self.branch(exists.value, lambda: self.store(row.array, indices, value))
