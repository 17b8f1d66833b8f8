"""Keeps the state that enters each iteration of a loop, and visits the iterations backwards.

A short loop keeps every state. A long one keeps the first of each *span* of iterations, and runs
the span again just before it is swept. If even those are more than its tape has slots, it keeps
some and reaches the others by running on from the nearest, placing them as in Griewank and
Walther's binomial checkpointing. So a few slots serve any number of iterations, and no launch
needs to know that number.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from refluent.compiler.builder import Builder
from refluent.compiler.derivatives.long_sums import Memo
from refluent.compiler.derivatives.tape import tape
from refluent.compiler.dtypes import I32, I64
from refluent.compiler.ir import FOREVER, TRUE, Array, Block, Const, Op, Value
from refluent.compiler.passes.initialise import for_each_element
from refluent.compiler.passes.promote import variable
from refluent.compiler.passes.rewrite import Values, zero
from refluent.compiler.terms import Term

FEWEST_SLOTS = 3
MOST_LOCAL_BYTES = 1024  # What a GPU sets aside for each thread anyway.
_MOST_SPANS = 2**31 - 2

Cotangents = dict[Value, Value]
# Writes an iteration, from its number, the carried values and perhaps a `memo` to fill.
# It gives `(go_on, *carried)`.
Step = Callable[..., Values]
# Writes an iteration's reverse, from its number, the carried values, its memo, and their cotangents
# after it. It gives their cotangents before it, and those of the values from outside the loop.
StepBack = Callable[[Value, Values, Memo, Values], tuple[Values, Cotangents]]


class Checkpointing(NamedTuple):
    """For a long loop. With `spans`, it has at most so many, and a thread keeps them all."""

    span: int
    spans: int | None = None
    has_few_slots: bool = False  # Whether its tape may have too few for them all.


class LoopTape:
    """The states of one run of `loop`. `shares` are the `Tile.leftovers` of its tiles.

    Its long `sums` are kept by whichever run comes just before their sweep: that of a span, or if
    the loop `is_inner`, its own. That pays only in a thread's own memory, which is cached.
    """

    def __init__(
        self,
        loop: Op,
        checkpointing: Checkpointing | None,
        shares: Mapping[Array, int],
        sums: Values,
        is_inner: bool,
    ) -> None:
        self.span, spans, self.has_few_slots = checkpointing or Checkpointing(1)
        self.stops_early = loop.blocks[0].results[0] != TRUE
        self.slots: Value = Const(I64, spans) if spans else loop.attr.run
        self.carried = [tape(value.type, self.slots) for value in loop.results]
        self.sums, keeps_all = sums, is_inner and self.span == 1 and spans
        self.kept_sums = {x: tape(x.type, self.slots) for x in sums if keeps_all}
        self.snapshots = {x: tape(x.dtype.computed, self.slots, n) for x, n in shares.items() if n}
        self.places = tape(I32, self.slots)  # The span that starts with each slot's state.
        self.used, self.due = variable(I64), variable(I64)  # Slots, and the next span to keep.

    def record(self, b: Builder, count: Value, initial: Values, step: Step) -> Values:
        """Runs the loop, and gives the number of iterations and the results."""
        spans = self._spans(b, count)
        last = b.term(self.slots) // 2 if count == FOREVER else spans.cast(I64) - 1

        def counted(iteration: Value, _: Value, *carried: Value) -> Values:
            go_on, *after = step(iteration, *carried, memo=Memo(self.kept_sums, iteration, False))
            return go_on, b.apply("add", iteration, 1), *after

        def one_span(number: Value, trips: Value, *carried: Value) -> Values:
            if self.has_few_slots:
                self._keep_if_due(b, b.term(number).cast(I64), last, carried, {})
            else:
                self._keep(b, number, carried, {})
            return self._through(b, number, count, counted, (trips, *carried))

        if self.has_few_slots:
            b.store(self.used, (), zero(I64))
            b.store(self.due, (), zero(I64))
        return b.loop(spans.value, (zero(count.type), *initial), one_span)

    def go_back(
        self,
        b: Builder,
        trips: Value,
        tiles: Mapping[Array, Array],
        step: Step,
        back: StepBack,
        flowing: Values,
        outer: Cotangents,
    ) -> tuple[Values, Cotangents]:
        """Sweeps each iteration, with the copies in `tiles`. It takes over some `outer` sums."""

        def one_span(number: Value, flowing: Values) -> tuple[Values, Cotangents]:
            slot = self._reach(b, number, trips, tiles, step) if self.has_few_slots else number
            carried = self._restore(b, slot, tiles)
            if self.span == 1:
                return back(number, carried, Memo(self.kept_sums, slot, True), flowing)
            start = b.term(number) * self.span
            length = (-start + trips).apply("min", self.span).value
            own = [tape(value.type, Const(I64, self.span)) for value in carried]
            sums = {x: tape(x.type, Const(I64, self.span)) for x in self.sums}

            def again(place: Value, *carried: Value) -> Values:
                for array, value in zip(own, carried, strict=True):
                    b.store(array, (place,), value)
                memo = Memo(sums, place, is_filled=False)
                return TRUE, *step((start + place).value, *carried, memo=memo)[1:]

            def one_back(place: Value, flowing: Values) -> tuple[Values, Cotangents]:
                entering = [b.load(x, (place,)) for x in own]
                return back((start + place).value, entering, Memo(sums, place, True), flowing)

            b.loop(length, carried, again)
            return _count_down(b, length, one_back, flowing, {})

        return _count_down(b, self._spans(b, trips).value, one_span, flowing, outer)

    def _spans(self, b: Builder, count: Value) -> Term:
        if self.span == 1 or count == FOREVER:
            return b.term(count)
        return (b.term(count).apply("max", 0) - 1) // self.span + 1

    def _through(
        self, b: Builder, number: Value, count: Value, step: Step, carried: Values
    ) -> Values:
        """Runs one span of a loop of `count` iterations."""
        if self.span == 1:
            return step(number, *carried)
        start = b.term(number) * self.span

        def iteration(place: Value, _: Value, *carried: Value) -> Values:
            go_on, *after = step((start + place).value, *carried)
            return go_on, go_on, *after

        length = (-start + count).apply("min", self.span).value
        go_on, *after = b.loop(length, (TRUE, *carried), iteration)
        return go_on if self.stops_early else TRUE, *after

    def _keep(self, b: Builder, slot: Value, carried: Values, tiles: Mapping[Array, Array]) -> None:
        for array, value in zip(self.carried, carried, strict=True):
            b.store(array, (slot,), value)

        def copy(tile: Array, snapshot: Array, indices: Values, share: Value) -> None:
            b.store(snapshot, (slot, share), b.load(tile, indices))

        self._with_snapshots(b, tiles, copy)

    def _restore(self, b: Builder, slot: Value, tiles: Mapping[Array, Array]) -> Values:
        def copy(tile: Array, snapshot: Array, indices: Values, share: Value) -> None:
            b.store(tile, indices, b.load(snapshot, (slot, share)))

        self._with_snapshots(b, tiles, copy)
        return [b.load(array, (slot,)) for array in self.carried]

    def _with_snapshots(
        self, b: Builder, tiles: Mapping[Array, Array], copy: Callable[..., None]
    ) -> None:
        pairs = [(tiles.get(tile, tile), snapshot) for tile, snapshot in self.snapshots.items()]
        if pairs:
            ordered = frozenset(tile for tile, _ in pairs)
            b.emit("barrier", attr=ordered)
            for pair in pairs:
                for_each_element(b, pair[0], partial(copy, *pair))
            b.emit("barrier", attr=ordered)

    def _keep_if_due(
        self, b: Builder, number: Term, last: Term, carried: Values, tiles: Mapping[Array, Array]
    ) -> None:
        def keep() -> None:
            slot = b.load(self.used, ())
            self._keep(b, slot, carried, tiles)
            b.store(self.places, (slot,), number.value)
            b.store(self.used, (), b.apply("add", slot, 1))
            self._plan(b, number, last)

        b.branch(number.eq(b.load(self.due, ())).value, keep)

    def _plan(self, b: Builder, number: Term, last: Term) -> None:
        """Chooses the next span to keep, on the way from one that is kept to the `last`.

        With f free slots and r repetitions of each span, C(f + r, r) spans can be visited.
        """
        free = b.term(self.slots) - b.load(self.used, ())
        ahead = last.apply("min", _MOST_SPANS) - number

        def one_more(done: Value, _: Value, reach: Value) -> Values:
            repetitions = b.term(done) + 1
            further = b.term(reach) * (free + repetitions) // repetitions
            return (further <= ahead).value, repetitions.value, further.value

        def sparsely() -> Values:
            repetitions = b.term(b.loop(ahead.value, [Const(I64, 1)] * 2, one_more)[0])
            stride = (ahead + 1) * repetitions // (free + repetitions)
            return [stride.apply("max", 1).value]

        (stride,) = b.branch((ahead > free).value, sparsely, lambda: [(ahead > 0).cast(I64).value])
        b.store(self.due, (), (number + stride).value)

    def _reach(
        self, b: Builder, wanted: Value, trips: Value, tiles: Mapping[Array, Array], step: Step
    ) -> Value:
        """The slot that holds a span's state, which is then free again."""
        last, top = b.term(wanted).cast(I64), b.term(b.load(self.used, ())) - 1
        nearest = b.term(b.load(self.places, (top.value,)))

        def whole(iteration: Value, *carried: Value) -> Values:
            return TRUE, *step(iteration, *carried)[1:]

        def one_span(done: Value, *carried: Value) -> Values:
            number = nearest + done
            after = self._through(b, number.cast(trips.type).value, trips, whole, carried)[1:]
            self._keep_if_due(b, number + 1, last, after, tiles)
            return TRUE, *after

        def run_on() -> None:
            self._plan(b, nearest, last)
            b.loop((last - nearest).value, self._restore(b, top.value, tiles), one_span)

        b.branch((nearest < last).value, run_on)
        slot = b.apply("sub", b.load(self.used, ()), 1)
        b.store(self.used, (), slot)
        return slot


def _count_down(
    b: Builder,
    count: Value,
    visit: Callable[[Value, Values], tuple[Values, Cotangents]],
    flowing: Values,
    outer: Cotangents,
) -> tuple[Values, Cotangents]:
    """Sums the cotangents of values from outside, starting from those that it takes off `outer`."""
    position, done, later = b.position, Value(count.type), [Value(x.type) for x in flowing]
    with b.inside(Block()) as block:
        earlier, found = visit((b.term(count) - 1 - done).value, later)
        sums = [Value(value.type) for value in found]
        added = [b.apply("add", *pair) for pair in zip(sums, found.values(), strict=True)]
    block.params, block.results = (done, *later, *sums), (TRUE, *earlier, *added)
    initial = [*flowing, *(outer.pop(value, zero(value.type)) for value in found)]
    b.position = position
    results = b.emit("loop", (count, *initial), [x.type for x in initial], blocks=(block,))
    return results[: len(flowing)], dict(zip(found, results[len(flowing) :], strict=True))
