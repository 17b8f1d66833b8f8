"""Tapes: where a thread keeps values that a derivative will need and cannot compute again.

A tape is a local array with one element for each iteration of a loop, so dead code elimination
drops the ones that nothing reads. Its length is a parameter, which a launch first bounds or counts.
`TapeLayout` then moves the tapes that remain to global memory.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from itertools import accumulate

from refluent.compiler.analysis.intervals import Interval
from refluent.compiler.analysis.ranges import Ranges
from refluent.compiler.analysis.trip_counts import TripCounts
from refluent.compiler.dtypes import I64, DType
from refluent.compiler.errors import DerivativeError
from refluent.compiler.ir import (
    BLOCK_SIZE,
    TAPE,
    THREAD,
    Array,
    Const,
    Fault,
    Function,
    Lengths,
    Op,
    Space,
    Value,
)
from refluent.compiler.passes.loops import solve_recurrences
from refluent.compiler.passes.promote import promote, variable
from refluent.compiler.passes.rewrite import Rewriter, Values
from refluent.compiler.passes.simplify import simplify

ONCE = Const(I64, 1)

_OVERRUN = Fault(
    DerivativeError,
    "A loop ran more than {} times in the derivative, though fewer when it was counted",
    "Memory that it reads has probably been changed by another stream or library since.",
    required=False,
)


def label_loops(function: Function) -> Function:
    labelled = Rewriter().run(function)
    for op in labelled.body.walk():
        if op.name == "loop":
            op.attr = Lengths()
    return labelled


def tape(type: DType, length: Value, width: int | None = None) -> Array:
    """One of constant length stays in the thread's own memory."""
    return Array(TAPE, type, (length, *([Const(I64, width)] if width else [])), Space.LOCAL)


def width_of(tape: Array) -> int:
    return math.prod(size.value for size in tape.shape[1:] if isinstance(size, Const))


def is_tape(array: Array) -> bool:
    return array.space is Space.LOCAL and not all(isinstance(n, Const) for n in array.shape)


def mark(function: Function, sites: Collection[Op]) -> Function:
    """Passes the result of each site through `keep(value, position)`, whose `attr` is a tape.

    The position counts the thread's iterations of the loop around the site.
    """
    if not sites:
        return function
    return simplify(
        solve_recurrences(promote(solve_recurrences(promote(_Marking(sites).run(function)))))
    )


class _Marking(Rewriter):
    def __init__(self, sites: Collection[Op]) -> None:
        super().__init__()
        self.sites = sites
        self.place: tuple[Value, Value] = Const(I64, 0), ONCE  # The position, and the length.

    def rewrite(self, op: Op) -> Values:
        if op.name == "loop" and any(inner in self.sites for inner in op.blocks[0].walk()):
            return self.numbered_loop(op)
        results = super().rewrite(op)
        if op not in self.sites:
            return results
        position, length = self.place
        type = op.result.type
        return self.emit("keep", (results[0], position), (type,), tape(type, length))

    def numbered_loop(self, op: Op) -> Values:
        outer, counter = self.place, variable(I64)

        def body(*params: Value) -> Values:
            position = self.load(counter, ())
            self.store(counter, (), self.apply("add", position, 1))
            self.place = position, op.attr.overall
            return self.inline(op.blocks[0], *params)

        results = self.like_loop(op, self.all_new(op.operands), body)
        self.place = outer
        return results


def bound_lengths(
    function: Function, known: Mapping[Value, Interval], by_checks: TripCounts | None = None
) -> dict[Value, Interval]:
    """What each label's lengths lie within in a launch with these parameters, for any data.

    `by_checks` narrows them, and then `overall` may leave out last iterations that tape nothing.
    """
    ranges = Ranges({**function.bounds, **known})
    found: dict[Value, Interval] = {}
    around: dict[Op, Interval] = {}
    for op in ranges.walk(function.body):
        if op.name == "loop":
            low, high = (max(0, n) for n in ranges.interval(op.operands[0]))
            low *= isinstance(op.blocks[0].results[0], Const)
            busy, (fewest, most) = high, around.get(op, (1, 1))
            if by_checks and low < high:
                high = int(max(low, min(high, by_checks.most_started(op))))
                taping = 0 if op in around else by_checks.most_busy(op)
                busy = int(max(low, min(high, taping or high)))
            found[op.attr.run], found[op.attr.overall] = (low, high), (low * fewest, busy * most)
            around.update(dict.fromkeys(op.blocks[0].walk(), found[op.attr.overall]))
    return found


def count_lengths(function: Function, lengths: Values) -> tuple[Function, Array]:
    """Makes `function` also raise each element of a new array to the length that it needs."""
    counts = Array("counts", I64, (Const(I64, len(lengths)),))
    b = _Counting(lengths)
    b.inline(function.body)
    for index, length in enumerate(lengths):
        b.report(counts, Const(I64, index), b.load(b.counters[length], ()))
    return replace(function, params=(*function.params, counts), body=b.block), counts


class _Counting(Rewriter):
    def __init__(self, lengths: Values) -> None:
        super().__init__()
        self.counters = {length: variable(I64) for length in lengths}

    def rewrite(self, op: Op) -> Values:
        if not isinstance(op.attr, Lengths):
            return super().rewrite(op)

        def body(iteration: Value, *carried: Value) -> Values:
            if run := self.counters.get(op.attr.run):
                longest = self.term(self.load(run, ())).apply("max", self.term(iteration) + 1)
                self.store(run, (), longest.value)
            if overall := self.counters.get(op.attr.overall):
                self.store(overall, (), self.apply("add", self.load(overall, ()), 1))
            return self.inline(op.blocks[0], iteration, *carried)

        return self.like_loop(op, self.all_new(op.operands), body)

    def report(self, counts: Array, index: Value, needed: Value) -> None:
        def raise_count() -> None:
            self.atomic("max", counts, (index,), needed)

        self.branch(self.apply("lt", self.load(counts, (index,)), needed), raise_count)


class TapeLayout:
    """Tapes of one length and type share a global array `[block, position, tape, thread]`.

    A `compact` layout is for blocks in which only a corner of the threads runs, as in `forall(4)`.
    It has room for those alone, and takes the corner's size as the parameters in `corner`.
    """

    def __init__(self, tapes: Iterable[Array], compact: bool) -> None:
        groups: dict[tuple[Value, DType], list[Array]] = {}
        for array in tapes:
            groups.setdefault((array.shape[0], array.dtype), []).append(array)
        self.blocks, self.threads = Value(I64), Value(I64)  # The threads are those of a block.
        self.corner = tuple(Value(I64) for _ in BLOCK_SIZE) if compact else ()
        self.arrays: list[Array] = []
        self._places: dict[Array, tuple[Array, Value]] = {}
        for (length, type), group in groups.items():
            *starts, width = accumulate(map(width_of, group), initial=0)
            shape = (self.blocks, length, Const(I64, width), self.threads)
            self.arrays.append(Array(TAPE, type, shape))
            for array, start in zip(group, starts, strict=True):
                self._places[array] = self.arrays[-1], Const(I64, start)
        self.lengths = [*dict.fromkeys(x for x, _ in groups if not isinstance(x, Const))]

    def apply(self, function: Function, *, drop_overruns: bool = False) -> Function:
        """An access past a tape's end is a fault, or with `drop_overruns` a store is skipped."""
        if not self.arrays:
            return function
        moved = _Moving(self._places, self.corner or BLOCK_SIZE, drop_overruns).run(function)
        sizes = self.blocks, *self.lengths, self.threads, *self.corner
        params = (*function.params, *self.arrays, *sizes)
        bounds = function.bounds | dict.fromkeys(self.lengths, (0, 2**31 - 1))
        least, most = zip(*(function.bounds[size] for size in BLOCK_SIZE), strict=True)
        bounds[self.threads] = 1 if self.corner else math.prod(least), math.prod(most)
        bounds |= {size: (1, n) for size, n in zip(self.corner, most, strict=False)}
        return replace(moved, params=params, bounds=bounds)


class _Moving(Rewriter):
    def __init__(
        self, places: dict[Array, tuple[Array, Value]], sizes: Values, drop_overruns: bool
    ) -> None:
        super().__init__()
        self.places, self.sizes = places, sizes
        self.drop_overruns = drop_overruns

    def rewrite(self, op: Op) -> Values:
        if op.array not in self.places:
            return super().rewrite(op)
        array, slot = self.places[op.array]
        position, *value = self.all_new(op.operands)
        if op.array.ndim > 1:
            slot = self.apply("add", slot, self.cast(value.pop(0), I64))
        fits = self.apply("below", position, array.shape[1])

        def access(position: Value) -> Values:
            thread = self.flat_index(THREAD[::-1], self.sizes[::-1])
            indices = (self.block_in_grid().value, position, slot, thread.value)
            return self.like(op, (*indices, *value), array)

        if self.drop_overruns:
            return self.branch(fits, lambda: access(position))
        return access(self.check(position, fits, _OVERRUN, array.shape[1]))
