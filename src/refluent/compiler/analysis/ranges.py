"""What is known of integers at a point in a function: intervals, and linear inequalities.

A check teaches nothing about its operands, only about its result. So whatever relies on a check
also uses it, and a derivative may drop the checks whose results it does not use.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from refluent.compiler.analysis.flow import producer
from refluent.compiler.analysis.intervals import Interval, interval_of, within
from refluent.compiler.dtypes import BOOL
from refluent.compiler.ir import BLOCK, BLOCK_SIZE, GRID_SIZE, THREAD, Block, Const, Op, Value

# A sum of values times coefficients. The key `None` holds the constant term.
Linear = dict[Value | None, int]

_MOST_TERMS = 6  # These two keep the cost of a question independent of the function's size.
_MOST_FACTS = 6


def combine(a: Linear, b: Linear, factor: int = 1) -> Linear:
    """`a + factor * b`."""
    total = dict(a)
    for term, coefficient in b.items():
        total[term] = total.get(term, 0) + factor * coefficient
    return {term: coefficient for term, coefficient in total.items() if coefficient}


def extremes(form: Linear, intervals: Mapping[Value, Interval]) -> Interval:
    """The least and greatest that the sum can be. A term with no interval has its type's."""
    least = greatest = 0
    for term, coefficient in form.items():
        low, high = (1, 1) if term is None else intervals.get(term) or term.type.limits
        least += coefficient * (low if coefficient > 0 else high)
        greatest += coefficient * (high if coefficient > 0 else low)
    return least, greatest


class Ranges:
    """Told of each operation and branch in program order, it answers questions about that point."""

    def __init__(self, bounds: Mapping[Value, Interval]) -> None:
        self._intervals: dict[Value, Interval] = dict(bounds)
        self._forms: dict[Value, Linear] = {}
        self._facts: dict[Value, list[Linear]] = defaultdict(list)  # Each is at least 0.
        self._truths: dict[Value, bool] = {}
        self._counts: dict[Value, Value] = {}  # Of the loop that each iteration number belongs to.
        self._undo: list[tuple[dict, Value, object]] = []
        for index, size in zip(THREAD + BLOCK, BLOCK_SIZE + GRID_SIZE, strict=True):
            self._order(index, size, 1)

    def walk(self, block: Block) -> Iterator[Op]:
        """Every operation in program order, each yielded while its facts hold."""
        for op in block.ops:
            if not op.blocks:
                self.define(op)
            yield op
            for index, inner in enumerate(op.blocks):
                with self.inside(op.operands[0], inner, taken=index == 0):
                    yield from self.walk(inner)
            if op.blocks:
                self.define(op)

    @contextmanager
    def inside(self, decider: Value, block: Block, taken: bool) -> Iterator[None]:
        """Within one side of an `if` with this condition, or the body of a loop with this count."""
        mark = len(self._undo)
        if decider.type is BOOL:
            self._assume(decider, taken)
        else:
            self._enter_loop(decider, block.params[0])
        yield
        while len(self._undo) > mark:
            table, key, previous = self._undo.pop()
            if previous is None:
                del table[key]
            else:
                table[key] = previous

    # Questions.

    def form(self, value: Value) -> Linear:
        if isinstance(value, Const):
            return {None: value.value}
        return self._forms.get(value) or {value: 1}

    def interval(self, value: Value) -> Interval:
        if isinstance(value, Const):
            return value.value, value.value
        low, high = self._intervals.get(value) or value.type.limits
        if form := self._forms.get(value):
            least, greatest = extremes(form, self._intervals)
            low, high = max(low, least), min(high, greatest)
        return low, high

    def at_most(self, a: Value, b: Value, gap: int = 0) -> bool:
        """Whether `a + gap <= b` for certain."""
        if self.interval(a)[1] + gap <= self.interval(b)[0]:
            return True
        return self._holds(combine(combine(self.form(b), self.form(a), -1), {None: -gap}), depth=2)

    def not_negative(self, value: Value) -> bool:
        return self.interval(value)[0] >= 0 or self._holds(self.form(value), depth=2)

    def facts(self, value: Value) -> list[Linear]:
        """Sums that involve `value`, and are known not to be negative."""
        return self._facts.get(value, [])

    def truth(self, condition: Value) -> bool | None:
        """The value of a condition that an enclosing branch has tested."""
        return self._truths.get(condition)

    def _holds(self, claim: Linear, depth: int) -> bool:
        """Proves `claim >= 0` by taking away up to `depth` facts that each cancel a term."""
        if extremes(claim, self._intervals)[0] >= 0:
            return True
        return depth > 0 and any(
            self._holds(combine(claim, fact, -1), depth - 1)
            for term, coefficient in claim.items()
            if term is not None
            for fact in self._facts.get(term, ())
            if fact[term] == coefficient
        )

    # Learning.

    def define(self, op: Op) -> None:
        if op.name == "if":
            for result, *sides in zip(op.results, *(b.results for b in op.blocks), strict=True):
                if result.type.is_integer:
                    lows, highs = zip(*map(self.interval, sides), strict=True)
                    self._intervals[result] = min(lows), max(highs)
        elif len(op.results) == 1 and op.result.type.is_integer and not op.blocks:
            exact = interval_of(op, self.interval)
            if exact is not None and within(exact, op.result.type.limits):
                self._intervals[op.result] = exact
                self._relate(op, op.result)

    def _relate(self, op: Op, result: Value) -> None:
        """Ties the result to the operands, of an operation that is known not to overflow."""
        form = None
        match op.name, op.operands:
            case "add" | "sub", (a, b):
                form = combine(self.form(a), self.form(b), 1 if op.name == "add" else -1)
            case "neg", (a,):
                form = combine({}, self.form(a), -1)
            case "mul", (a, b):
                if isinstance(b, Const):
                    form = combine({}, self.form(a), b.value)
                if self._stays_below(a, b, result):
                    form = None
            case "cast", (a,) if a.type.is_integer:
                form = self.form(a)
            case "min" | "max", operands:
                for x in operands:
                    self._order(*((result, x) if op.name == "min" else (x, result)))
            case "mod" | "rem", (_, n) if self.interval(n)[0] > 0:
                self._order(result, n, 1)
            case "check", (value, condition, *_):
                if (tested := producer(condition, "below")) and tested[0] == value:
                    self._checked(result, tested[1])
        if form and len(form) <= _MOST_TERMS:
            self._forms[result] = form

    def _checked(self, index: Value, size: Value) -> None:
        """Learns that `index < size`, but only for questions about `index`."""
        (low, high), most = self.interval(index), self.interval(size)[1]
        self._narrow(index, low, min(high, most - 1))
        room = combine(combine(self.form(size), {index: 1}, -1), {None: -1})
        self._set(self._facts, index, [room])

    def _stays_below(self, iteration: Value, step: Value, product: Value) -> bool:
        """In a loop that runs `span // step` times, learns that `product + step <= span`."""
        count = self._counts.get(iteration)
        divided = count and (producer(count, "floordiv") or producer(count, "quot"))
        if not divided or divided[1] != step or self.interval(step)[0] < 1:
            return False
        room = combine(self.form(divided[0]), self.form(step), -1)
        self._learn(combine(room, {product: 1}, -1))
        self._narrow(product, 0, self.interval(divided[0])[1])
        return True

    def _enter_loop(self, count: Value, iteration: Value) -> None:
        if (clamped := producer(count, "max")) and clamped[1] == Const(count.type, 0):
            count = clamped[0]
        self._counts[iteration] = count
        self._intervals[iteration] = 0, max(0, self.interval(count)[1] - 1)
        self._order(iteration, count, 1)

    def _assume(self, condition: Value, holds: bool) -> None:
        self._set(self._truths, condition, holds)
        op = condition.op
        if op is None or not op.operands:
            return
        if op.name == "not":
            self._assume(op.operands[0], not holds)
        elif op.name == ("and" if holds else "or"):
            for part in op.operands:
                self._assume(part, holds)
        elif op.name == "if":  # As from `a and b`, where `b` is evaluated only if `a` holds.
            for side, is_taken in zip(op.blocks, (True, False), strict=True):
                if side.results[op.results.index(condition)] == Const(BOOL, not holds):
                    self._assume(op.operands[0], not is_taken)
        elif len(op.operands) == 2 and op.operands[0].type.is_integer:
            self._assume_comparison(op.name, op.operands[0], op.operands[1], holds)

    def _assume_comparison(self, name: str, a: Value, b: Value, holds: bool) -> None:
        if name in ("lt", "le"):
            self._order(*((a, b) if holds else (b, a)), gap=int(holds == (name == "lt")))
        elif name == "below" and holds:
            self._order(Const(a.type, 0), a)
            self._order(a, b, 1)
        elif name == ("eq" if holds else "ne"):
            self._order(a, b)
            self._order(b, a)
        elif name in ("eq", "ne"):
            for x, y in ((a, b), (b, a)):
                if self.at_most(x, y):
                    self._order(x, y, 1)

    def _order(self, a: Value, b: Value, gap: int = 0) -> None:
        """Learns that `a + gap <= b`."""
        (a_low, a_high), (b_low, b_high) = self.interval(a), self.interval(b)
        self._narrow(a, a_low, min(a_high, b_high - gap))
        self._narrow(b, max(b_low, a_low + gap), b_high)
        self._learn(combine(combine(self.form(b), self.form(a), -1), {None: -gap}))

    def _learn(self, fact: Linear) -> None:
        for term in fact:
            if term is not None:
                self._set(self._facts, term, [*self._facts.get(term, ()), fact][-_MOST_FACTS:])

    def _narrow(self, value: Value, low: int, high: int) -> None:
        if not isinstance(value, Const) and low <= high:
            self._set(self._intervals, value, (low, high))

    def _set(self, table: dict, key: Value, value: object) -> None:
        """Changes a table until the end of the current block."""
        self._undo.append((table, key, table.get(key)))
        table[key] = value
