"""Asks for what a later iteration will load, in launches with too few threads to hide the wait.

loop t < n:                 loop t < n:
  v = load x[t, i]    ->      prefetch x[t + 8, i]
                              v = load x[t, i]
"""

from __future__ import annotations

from functools import cache, partial

from refluent.compiler.analysis.flow import defined_in, ingredients, nested, parts, size, unchecked
from refluent.compiler.analysis.ranges import Ranges
from refluent.compiler.ir import (
    Const,
    Function,
    Hint,
    Op,
    Space,
    Value,
)
from refluent.compiler.passes.formulas import are_inside, restate
from refluent.compiler.passes.rewrite import Rewriter, Values
from refluent.compiler.passes.stretches import ONCE

_SHORT_LOOP = 16  # It looks one turn of the loop around it ahead.
_OPERATIONS_AHEAD, _DISTANCES = 1024, (4, 32)
_LINE_BYTES, _MOST_LINES = 128, 8


def prefetch_loads(function: Function) -> Function:
    ranges = Ranges(function.bounds)
    loops = (op for op in ranges.walk(function.body) if op.name == "loop")
    is_short = {op: ranges.interval(op.operands[0])[1] <= _SHORT_LOOP for op in loops}
    b = _Prefetching()
    for loop, around in nested(function.body):
        if loop.name != "loop" or loop.attr is Hint.STREAMING:
            continue
        (body,) = loop.blocks
        if any(op.name == "loop" and op.operands[0] != ONCE for op in body.walk()):
            continue
        if not is_short[loop]:
            distance = _OPERATIONS_AHEAD // max(size(body), 1)
            b.choose(loop, loop, max(_DISTANCES[0], min(distance, _DISTANCES[1])))
        elif around and not is_short[around[-1]] and not isinstance(loop.operands[0], Const):
            b.choose(loop, around[-1], 1)
    return b.run(function) if b.plans else function


class _Prefetching(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.plans: dict[Op, tuple[Op, int, list[Op]]] = {}

    def choose(self, loop: Op, moving: Op, distance: int) -> None:
        """Takes one load for each cache line that `loop` reads `distance` turns of `moving` on."""
        counters = {loop.blocks[0].params[0], moving.blocks[0].params[0]}
        inner = defined_in(moving.blocks[0])
        lines: dict[object, Op] = {}
        firsts: dict[object, Value] = {}

        @cache
        def formula(index: Value) -> Value:
            """The first index that was computed in the same way, as in another branch."""
            if (bare := unchecked(index)) is not index:
                return formula(bare)
            if not (index in inner and index.op and (operands := parts(index))):
                return index
            return firsts.setdefault((index.op.name, index.type, *map(formula, operands)), index)

        for op in loop.blocks[0].walk():
            if op.name == "load" and op.attr is None and op.array.space is Space.GLOBAL:
                made_of = ingredients(op.indices, inner) & inner
                if moving.blocks[0].params[0] in made_of and made_of <= counters:
                    *row, last = op.indices
                    each = _LINE_BYTES // op.array.dtype.itemsize
                    place = last.value // each if isinstance(last, Const) else formula(last)
                    lines.setdefault((op.array, *map(formula, row), place), op)
        if 0 < len(lines) <= _MOST_LINES:
            self.plans[loop] = moving, distance, list(lines.values())

    def rewrite(self, op: Op) -> Values:
        if op not in self.plans:
            return super().rewrite(op)
        (moving, distance, loads), (body,) = self.plans[op], op.blocks
        counter, inner = moving.blocks[0].params[0], defined_in(moving.blocks[0])

        def ask() -> None:
            ahead = self.apply("add", self.new(counter), distance)

            def given(value: Value) -> Value | None:
                if value is counter:
                    return ahead
                return None if value in inner and value.op else self.new(value)

            for load in loads:
                indices = [restate(self, index, given) for index in load.indices]
                fetch = partial(self.emit, "prefetch", indices, array=load.array)
                self.branch(are_inside(self, load.array, indices).value, fetch)

        def step(*params: Value) -> Values:
            self.bind(body.params, params)
            ask()
            return self.inline(body, *params)

        return self.like_loop(op, self.all_new(op.operands), step)
