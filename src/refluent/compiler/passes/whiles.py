"""Gives a `while` loop with a counter its count, and so all that is done for a `for` loop.

The new loop runs the rounds that pass the counter's test. Unless one of them stops it, the round
that fails the test follows, and that usually simplifies to nothing.

    loop forever, carrying i:            loop k < ceil((n - start) / step):
      if i >= n: stop              ->      i = start + k * step; ...
      ...; i = i + step

A loop whose end follows from constants alone, as when a tree reduction halves its stride, is run
here to find its count.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from refluent.compiler.analysis.counters import Counter, counters_of
from refluent.compiler.analysis.flow import defined_in, ingredients, reachable
from refluent.compiler.analysis.intervals import within
from refluent.compiler.analysis.memory import influences, storage, written
from refluent.compiler.dtypes import BOOL, I64
from refluent.compiler.ir import FOREVER, TRUE, Block, Const, Function, Op, Space, Value
from refluent.compiler.passes.formulas import restate
from refluent.compiler.passes.loops import hoist
from refluent.compiler.passes.optimise import tidy
from refluent.compiler.passes.rewrite import Values
from refluent.compiler.passes.simplify import Simplifier
from refluent.compiler.primitives import PRIMITIVES, evaluate, scalar
from refluent.compiler.terms import Term

_FAR_FROM_OVERFLOW = -(2**61), 2**61
_MOST_ROUNDS_TRIED = 32


def count_whiles(function: Function) -> Function:
    if not any(map(_is_while, function.body.walk())):
        return function
    prepared = tidy(hoist(tidy(function)))  # A limit may be computed, or loaded, in the test.
    b = _Counting(prepared)
    counted = b.run(prepared)
    return counted if b.has_counted else function


def _is_while(op: Op) -> bool:
    return op.name == "loop" and op.operands[0] == FOREVER


def _rounds(loop: Op) -> int | None:
    """How often its body runs, if constants decide that and it is not often."""
    (body,), carried = loop.blocks, _constants(Block(results=loop.operands[1:]), {})
    for count in range(1, _MOST_ROUNDS_TRIED + 1):
        goes_on, *carried = _constants(body, dict(zip(body.params[1:], carried, strict=True)))
        if not goes_on:
            return None if goes_on is None else count
    return None


def _constants(block: Block, known: dict[Value, Any]) -> list[Any]:
    """The block's results, with None for each that is a float or depends on more than constants."""

    def read(x: Value) -> Any:
        return (
            scalar(x.type, x.value)
            if isinstance(x, Const) and not x.type.is_float
            else known.get(x)
        )

    for op in block.ops:
        if any(x is None for x in map(read, op.operands)):
            continue
        if op.name == "if":
            taken = op.blocks[0 if read(op.operands[0]) else 1]
            known.update(zip(op.results, _constants(taken, known), strict=True))
        elif op.name in PRIMITIVES and not op.result.type.is_float:
            known[op.result] = evaluate(op.name, op.result.type, *map(read, op.operands))
    return [*map(read, block.results)]


class _Counting(Simplifier):
    def __init__(self, function: Function) -> None:
        super().__init__(function)
        seen_by_others = {storage(x) for x in function.arrays() if x.space is not Space.LOCAL}
        self.signals = seen_by_others & written(function.body)
        self.decided: dict[Op, Const] = {}  # What each test gives in the round being written.
        self.has_counted = False

    def rewrite(self, op: Op) -> Values:
        if op in self.decided:
            return (self.decided[op],)
        if _is_while(op) and not self.may_wait(op):
            for counter in counters_of(op):
                if (results := self.counted(op, counter)) is not None:
                    self.has_counted = True
                    return results
            if rounds := _rounds(op):
                self.has_counted, initial = True, self.all_new(op.operands[1:])
                return self.loop(Const(I64, rounds), initial, partial(self.inline, op.blocks[0]))
        return super().rewrite(op)

    def may_wait(self, loop: Op) -> bool:
        """A spin with a limit on its tries must stay a `while`, which lets other threads run."""
        (body,) = loop.blocks
        inner = defined_in(body)
        polls = [
            op
            for op in body.walk()
            if op.array and storage(op.array) in self.signals
            if op.name != "load" or ingredients(op.indices, inner).isdisjoint(body.params)
        ]
        return body.results[0] in reachable(polls, influences(Block(ops=[loop])))

    def counted(self, loop: Op, counter: Counter) -> Values | None:
        (body,), initial = loop.blocks, self.all_new(loop.operands[1:])
        inner, place = defined_in(body), body.params.index(counter.variable) - 1
        amount = restate(self, counter.amount, lambda x: None if x in inner else self.new(x))
        stride = self.term(amount) * (counter.sign * counter.direction)
        count = self.count(counter, self.term(initial[place]), stride)
        if count is None:
            return None

        def run(passes: bool, iteration: Value, carried: Values) -> Values:
            self.decided[counter.test] = Const(BOOL, passes == counter.stays)
            return self.inline(body, iteration, *carried)

        def passing(iteration: Value, _: Value, *carried: Value) -> Values:
            value = self.term(iteration) * (stride * counter.direction) + initial[place]
            after = run(True, iteration, (*carried[:place], value.value, *carried[place + 1 :]))
            return after[0], *after

        goes_on, *carried = self.loop(count.value, (TRUE, *initial), passing)
        last = count.apply("max", 0).value
        return self.branch(goes_on, lambda: run(False, last, carried)[1:], lambda: carried)

    def count(self, counter: Counter, start: Term, stride: Term) -> Term | None:
        """As `range` has it, if the counter is sure to near its limit and never to wrap round."""
        low, high = (start, self.term(self.new(counter.limit)))[:: counter.direction]
        intervals = [self.ranges.interval(x.value) for x in (stride, low, high)]
        if intervals[0][0] < 1:
            return None
        if all(within(x, _FAR_FROM_OVERFLOW) for x in intervals):
            return (high - low + int(counter.includes_limit) + stride - 1) // stride
        if stride.value != Const(I64, 1) or counter.includes_limit:
            return None
        if intervals[2][1] - intervals[1][0] <= FOREVER.value:
            return high.apply("max", low) - low
        span = high - low  # If this overflows, the loop can only end in some other way.
        return (low < high).select((span > 0).select(span, FOREVER), 0)
