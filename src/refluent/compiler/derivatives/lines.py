"""Spares the zeroing of a gradient in which each thread has a line of its own, as in `x[t, i]`.

The first loop that goes along the line stores an element in every iteration, even if that is zero.
The thread also zeroes what the loop will not reach, or the whole line if it skips the loop.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

from refluent.compiler.analysis.flow import nested
from refluent.compiler.analysis.ranges import Ranges, combine
from refluent.compiler.analysis.sites import Axes, Coverage, Index, Plane, sites_of
from refluent.compiler.dtypes import I64
from refluent.compiler.ir import TRUE, Array, Block, Function, Op, Value
from refluent.compiler.passes.formulas import own_element
from refluent.compiler.passes.promote import variable
from refluent.compiler.passes.rewrite import Rewriter, Values, zero


@dataclass(frozen=True)
class _Line:
    array: Array
    axes: Axes
    loop: Op
    is_backwards: bool
    elements: dict[Plane, Array]  # The variables that stand for an iteration's elements.

    @property
    def length(self) -> Value:
        return self.array.shape[self.axes.index(Index.FREE)]


def fill_lines(
    function: Function, sums: Collection[Array]
) -> tuple[Function, dict[Array, Coverage]]:
    """`sums` start at zero."""
    ranges, around, b = Ranges(function.bounds), dict(nested(function.body)), _Filling()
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
            b.lines.append(_Line(array, axes, loop, free == [backwards], elements))
            b.held |= {op: elements[site.plane] for op, site in inside.items()}
    coverages = {x.array: Coverage(x.axes, frozenset(x.elements)) for x in b.lines}
    return (b.run(function) if coverages else function), coverages


class _Filling(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.lines: list[_Line] = []
        self.held: dict[Op, Array] = {}

    def rewrite(self, op: Op) -> Values:
        if op in self.held:
            return self.access(op, self.held[op])
        if lines := [line for line in self.lines if line.loop is op]:
            return self.along(op, lines)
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
        self.clear([line for line in self.lines if line.loop in skipped], zero(I64))
        return self.inline(taken)

    def along(self, loop: Op, lines: list[_Line]) -> Values:
        operands = self.all_new(loop.operands)
        count = self.term(operands[0])
        self.clear(lines, count.apply("max", 0).value)

        def step(iteration: Value, *carried: Value) -> Values:
            for element in (x for line in lines for x in line.elements.values()):
                self.store(element, (), zero(element.dtype))
            results = self.inline(loop.blocks[0], iteration, *carried)
            for line in lines:
                place = (count - 1 - iteration).value if line.is_backwards else iteration
                for plane, element in line.elements.items():
                    self.put(line, plane, place, self.load(element, ()))
            return results

        return self.like_loop(loop, operands, step)

    def clear(self, lines: list[_Line], start: Value) -> None:
        """From their ends down to `start`, so that a warp's lanes keep together."""

        def step(length: Value, iteration: Value) -> None:
            place = (self.term(length) - 1 - iteration).value
            for line in (line for line in lines if line.length == length):
                for plane in line.elements:
                    self.put(line, plane, place, zero(line.array.dtype))

        for length in dict.fromkeys(line.length for line in lines):
            self.repeat(self.apply("sub", length, start), partial(step, length))

    def put(self, line: _Line, plane: Plane, place: Value, value: Value) -> None:
        indices, exists = own_element(self, line.array, line.axes, plane, place)
        self.branch(exists.value, lambda: self.store(line.array, indices, value))
