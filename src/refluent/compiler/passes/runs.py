"""Has a thread that walks along its own row load and store a run of elements at a time.

A GPU moves at least 32 bytes for each thread that strays from its neighbours, and keeps too few of
them for the next iteration. A CPU would gather and scatter, where it can transpose. So the loop
takes several iterations at once, with their loads before them and their stores after. Single
iterations come last, and on a GPU also first, until the runs are aligned.
"""

from __future__ import annotations

from functools import partial, reduce

from refluent.compiler.analysis.flow import defined_in, size
from refluent.compiler.analysis.memory import polls, written
from refluent.compiler.analysis.walks import Walk, walks_in
from refluent.compiler.builder import Builder, Term
from refluent.compiler.dtypes import BOOL, F32, I64
from refluent.compiler.ir import (
    AS_IT_IS,
    FALSE,
    FOREVER,
    TRUE,
    Array,
    Const,
    Function,
    InRun,
    Op,
    Value,
)
from refluent.compiler.passes.formulas import restate
from refluent.compiler.passes.promote import promote, variable
from refluent.compiler.passes.rewrite import Rewriter, Values, zero

_SHORTEST, _LONGEST = 4, 16  # In iterations.
_SECTOR = 8  # In elements.
_MOST_HELD = 64  # Elements in registers.
_MOST_OPS = 640


def in_runs(function: Function, *, is_gpu: bool) -> Function:
    changing, chosen = written(function.body), {}
    for op in function.body.walk():
        if op.name == "loop" and op.operands[0].type is I64 and not polls(op, changing):
            walks = [walk for walk in walks_in(op) if is_gpu or walk.array.dtype is F32]
            if walks and (length := _length(op, walks, is_gpu)):
                chosen[op] = walks, length
    return promote(_Runs(chosen, is_gpu).run(function)) if chosen else function


def _length(loop: Op, walks: list[Walk], is_gpu: bool) -> int | None:
    count, channels = loop.operands[0], sum(len(walk.channels) for walk in walks)
    longest = _LONGEST if is_gpu else _SHORTEST  # A C compiler takes long over each copy.
    most = min(longest, _MOST_OPS // size(loop.blocks[0]), _MOST_HELD // channels)
    most = min(most, count.value) if isinstance(count, Const) else most
    return 1 << most.bit_length() - 1 if most >= _SHORTEST else None


def _going_on(state: Values) -> Values:
    """A loop's results, if it also carries whether it goes on, for the next loop to see."""
    return state[0], *state


class _Run:
    """One walk's elements in one turn of the loop, held in variables."""

    def __init__(self, b: Builder, walk: Walk, row: Values, lowest: Term, length: int) -> None:
        self.b, self.walk, self.mark = b, walk, InRun(length * len(walk.channels))
        self.places = range(length)[:: walk.direction]  # For each iteration.
        self.indices = {
            (k, channel): (*row, (lowest + k).value, *channel)
            for k in range(length)
            for channel in walk.channels
        }
        self.values = {x: variable(walk.array.dtype.computed) for x in self.indices}
        self.changed = {x: variable(BOOL) for x in self.indices}

    def fetch(self) -> None:
        b, array = self.b, self.walk.array
        for element, indices in self.indices.items():
            value: Value = zero(array.dtype.computed)
            if self.walk.has("load"):
                (value,) = b.emit("load", indices, (value.type,), self.mark, array)
            b.store(self.values[element], (), value)
            b.store(self.changed[element], (), FALSE)

    def held_in(self, step: int) -> dict[Op, tuple[Array, Array]]:
        elements = {op: (self.places[step], channel) for op, channel in self.walk.sites.items()}
        return {op: (self.values[x], self.changed[x]) for op, x in elements.items()}

    def flush(self) -> None:
        b, array = self.b, self.walk.array
        stores = [(*indices, b.load(self.values[x], ())) for x, indices in self.indices.items()]
        changed = [b.load(flag, ()) for flag in self.changed.values()]

        def together() -> None:
            for operands in stores:
                b.emit("store", operands, (), self.mark, array)

        def singly() -> None:
            for operands, is_changed in zip(stores, changed, strict=True):
                b.branch(is_changed, partial(b.emit, "store", operands, array=array))

        b.branch(reduce(partial(b.apply, "and"), changed), together, singly)


class _Runs(Rewriter):
    """The state between iterations is whether the loop goes on, and then what it carries."""

    def __init__(self, chosen: dict[Op, tuple[list[Walk], int]], aligns: bool) -> None:
        super().__init__()
        self.chosen, self.aligns = chosen, aligns
        self.held: dict[Op, tuple[Array, Array]] = {}  # A site's element, and whether it changed.

    def rewrite(self, op: Op) -> Values:
        if op in self.chosen:
            return self.by_runs(op, *self.chosen[op])
        if op not in self.held:
            return super().rewrite(op)
        element, changed = self.held[op]
        if op.name == "load":
            return (self.load(element, ()),)
        self.store(element, (), self.new(op.operands[-1]))
        self.store(changed, (), TRUE)
        return ()

    def by_runs(self, loop: Op, walks: list[Walk], length: int) -> Values:
        count, *initial = self.all_new(loop.operands)
        starts = [self.first_indices(loop, walk) for walk in walks]
        is_inside, room = self.term(TRUE), self.term(count)
        for walk, start in zip(walks, starts, strict=True):
            shape = walk.array.shape
            for index, extent in zip(start, shape, strict=False):
                is_inside &= self.apply("below", index, extent)
            if len(start) < len(shape):
                is_inside &= self.apply("eq", shape[-1], len(walk.channels))
            place, extent = self.term(start[-1]), shape[len(start) - 1]
            room = room.apply("min", -place + extent if walk.direction > 0 else place + 1)

        def most_of_it() -> Values:
            lead = self.until_aligned(walks, starts, min(length, _SECTOR) if self.aligns else 1)
            state = self.singly(loop, zero(I64), lead.value, (TRUE, *initial))
            self.block.ops[-1].attr = AS_IT_IS
            turns = (room - lead) // length

            def turn(number: Value, _: Value, *carried: Value) -> Values:
                first = self.term(number) * length + lead
                runs = [self.run_at(*x, first, length) for x in zip(walks, starts, strict=True)]
                return self.through(loop, runs, first, carried)

            state = self.loop(self.apply("select", state[0], turns.value, 0), state, turn)
            self.block.ops[-1].attr = AS_IT_IS
            return (turns * length + lead).value, *state

        pays = is_inside & (room >= length)
        done, *state = self.branch(pays.value, most_of_it, lambda: (zero(I64), TRUE, *initial))
        rest = FOREVER if count == FOREVER else self.apply("sub", count, done)
        final = self.branch(state[0], lambda: self.singly(loop, done, rest, state), lambda: state)
        return final[1:]

    def first_indices(self, loop: Op, walk: Walk) -> Values:
        (body,) = loop.blocks
        inner = defined_in(body)

        def given(value: Value) -> Value | None:
            if value is body.params[0]:
                return zero(I64)
            return None if value in inner else self.new(value)

        return [restate(self, index, given) for index in (*walk.row, walk.place)]

    def until_aligned(self, walks: list[Walk], starts: list[Values], alignment: int) -> Term:
        """Only speed depends on this, so a row with a stride of its own is taken to be aligned."""
        walk, start = max(zip(walks, starts, strict=True), key=lambda x: x[0].has("store"))
        known = start[-1:] if walk.array.strides else start
        place = self.flat_index(known, walk.array.shape[: len(known)])
        return (-place if walk.direction > 0 else place + 1) & (alignment - 1)

    def singly(self, loop: Op, first: Value, count: Value, state: Values) -> Values:
        def step(number: Value, _: Value, *carried: Value) -> Values:
            after = self.inline(loop.blocks[0], self.apply("add", first, number), *carried)
            return _going_on(after)

        return self.loop(count, (TRUE, *state[1:]), step)

    def run_at(self, walk: Walk, start: Values, first: Term, length: int) -> _Run:
        *row, place = start
        lowest = first + place if walk.direction > 0 else self.term(place) - first - (length - 1)
        return _Run(self, walk, row, lowest, length)

    def through(self, loop: Op, runs: list[_Run], first: Term, carried: Values) -> Values:
        for run in runs:
            run.fetch()
        state: Values = (TRUE, *carried)
        for step in range(len(runs[0].places)):
            self.held = {op: x for run in runs for op, x in run.held_in(step).items()}
            iterate = partial(self.inline, loop.blocks[0], (first + step).value, *state[1:])
            state = self.branch(state[0], iterate, partial(tuple, state))
        self.held = {}
        for run in runs:
            if run.walk.has("store"):
                run.flush()
        return _going_on(state)
