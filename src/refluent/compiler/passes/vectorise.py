"""Vectorised accesses: a thread that goes along its own row moves several elements at a time.

A GPU moves at least 32 bytes for each thread that strays from its neighbours, and keeps too few of
them for the next iteration. A CPU would gather and scatter, where it can transpose. So the loop
takes several iterations at once, with their loads before them and their stores after. Single
iterations come last, and on a GPU also first, until the vectors are aligned.

    loop t < n:                     loop t = 0, 4, ... < n:
      v = load x[i, t]        ->      v0, v1, v2, v3 = load x[i, t : t + 4]
      store y[i, t], f(v)             store y[i, t : t + 4], f(v0), f(v1), f(v2), f(v3)
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial, reduce

from refluent.compiler.analysis.flow import (
    contains,
    defined_in,
    ingredients,
    parts,
    size,
    unchecked,
    uses,
)
from refluent.compiler.analysis.memory import storage, written
from refluent.compiler.analysis.waiting import polls
from refluent.compiler.builder import Builder
from refluent.compiler.capabilities import Capabilities
from refluent.compiler.dtypes import BOOL, F32, I64
from refluent.compiler.ir import (
    FALSE,
    FOREVER,
    THREAD,
    TRUE,
    Array,
    Const,
    Function,
    Hint,
    Op,
    Space,
    Value,
    Vectorised,
)
from refluent.compiler.operations import COLLECTIVES
from refluent.compiler.passes.formulas import restate
from refluent.compiler.passes.promote import promote, variable
from refluent.compiler.passes.rewrite import Rewriter, Values, zero
from refluent.compiler.terms import Term

_SHORTEST, _LONGEST = 4, 16  # In iterations.
_SECTOR = 8  # In elements.
_MOST_HELD = 64  # Elements in registers.
_MOST_OPS = 640

_DEEPEST = 10
_SAME, _ADJACENT, _FAR = range(3)  # How a value differs between neighbouring threads.
_LONG_ROW = 16
_SIGNS = {"add": (1, 1), "sub": (1, -1), "neg": (-1,), "check": (1,)}


def vectorise_accesses(function: Function, target: Capabilities) -> Function:
    changing, chosen, is_wide = written(function.body), {}, target.wide_accesses
    for op in function.body.walk():
        if op.name == "loop" and op.operands[0].type is I64 and not polls(op, changing):
            accesses = [
                access for access in row_accesses(op) if is_wide or access.array.dtype is F32
            ]
            if accesses and (length := _length(op, accesses, is_wide)):
                chosen[op] = accesses, length
    return promote(_Vectorising(chosen, is_wide).run(function)) if chosen else function


def _length(loop: Op, accesses: list[RowAccess], is_wide: bool) -> int | None:
    count, channels = loop.operands[0], sum(len(access.channels) for access in accesses)
    longest = _LONGEST if is_wide else _SHORTEST  # A C compiler takes long over each copy.
    most = min(longest, _MOST_OPS // size(loop.blocks[0]), _MOST_HELD // channels)
    most = min(most, count.value) if isinstance(count, Const) else most
    return 1 << most.bit_length() - 1 if most >= _SHORTEST else None


def _going_on(state: Values) -> Values:
    """A loop's results, if it also carries whether it goes on, for the next loop to see."""
    return state[0], *state


class _Vector:
    """One access's elements in one turn of the loop, held in variables."""

    def __init__(
        self, b: Builder, access: RowAccess, row: Values, lowest: Term, length: int
    ) -> None:
        self.b, self.access, self.mark = b, access, Vectorised(length * len(access.channels))
        self.places = range(length)[:: access.direction]  # For each iteration.
        self.indices = {
            (k, channel): (*row, (lowest + k).value, *channel)
            for k in range(length)
            for channel in access.channels
        }
        self.values = {x: variable(access.array.dtype.computed) for x in self.indices}
        self.changed = {x: variable(BOOL) for x in self.indices}

    def fetch(self) -> None:
        b, array = self.b, self.access.array
        for element, indices in self.indices.items():
            value: Value = zero(array.dtype.computed)
            if self.access.has("load"):
                (value,) = b.emit("load", indices, (value.type,), self.mark, array)
            b.store(self.values[element], (), value)
            b.store(self.changed[element], (), FALSE)

    def held_in(self, step: int) -> dict[Op, tuple[Array, Array]]:
        elements = {op: (self.places[step], channel) for op, channel in self.access.sites.items()}
        return {op: (self.values[x], self.changed[x]) for op, x in elements.items()}

    def flush(self) -> None:
        b, array = self.b, self.access.array
        stores = [(*indices, b.load(self.values[x], ())) for x, indices in self.indices.items()]
        changed = [b.load(flag, ()) for flag in self.changed.values()]

        def together() -> None:
            for operands in stores:
                b.emit("store", operands, (), self.mark, array)

        def singly() -> None:
            for operands, is_changed in zip(stores, changed, strict=True):
                b.branch(is_changed, partial(b.emit, "store", operands, array=array))

        b.branch(reduce(partial(b.apply, "and"), changed), together, singly)


class _Vectorising(Rewriter):
    """The state between iterations is whether the loop goes on, and then what it carries."""

    def __init__(self, chosen: dict[Op, tuple[list[RowAccess], int]], aligns: bool) -> None:
        super().__init__()
        self.chosen, self.aligns = chosen, aligns
        self.held: dict[Op, tuple[Array, Array]] = {}  # A site's element, and whether it changed.

    def rewrite(self, op: Op) -> Values:
        if op in self.chosen:
            return self.by_vectors(op, *self.chosen[op])
        if op not in self.held:
            return super().rewrite(op)
        element, changed = self.held[op]
        if op.name == "load":
            return (self.load(element, ()),)
        self.store(element, (), self.new(op.operands[-1]))
        self.store(changed, (), TRUE)
        return ()

    def by_vectors(self, loop: Op, accesses: list[RowAccess], length: int) -> Values:
        count, *initial = self.all_new(loop.operands)
        starts = [self.first_indices(loop, access) for access in accesses]
        is_inside, room = self.term(TRUE), self.term(count)
        for access, start in zip(accesses, starts, strict=True):
            shape = access.array.shape
            for index, extent in zip(start, shape, strict=False):
                is_inside &= self.apply("below", index, extent)
            if len(start) < len(shape):
                is_inside &= self.apply("eq", shape[-1], len(access.channels))
            place, extent = self.term(start[-1]), shape[len(start) - 1]
            room = room.apply("min", -place + extent if access.direction > 0 else place + 1)

        def most_of_it() -> Values:
            lead = self.until_aligned(accesses, starts, min(length, _SECTOR) if self.aligns else 1)
            state = self.singly(loop, zero(I64), lead.value, (TRUE, *initial))
            self.block.ops[-1].attr = Hint.NOT_VERSIONED
            turns = (room - lead) // length

            def turn(number: Value, _: Value, *carried: Value) -> Values:
                first = self.term(number) * length + lead
                vectors = [
                    self.vector_at(*x, first, length) for x in zip(accesses, starts, strict=True)
                ]
                return self.through(loop, vectors, first, carried)

            state = self.loop(self.apply("select", state[0], turns.value, 0), state, turn)
            self.block.ops[-1].attr = Hint.NOT_VERSIONED
            return (turns * length + lead).value, *state

        pays = is_inside & (room >= length)
        done, *state = self.branch(pays.value, most_of_it, lambda: (zero(I64), TRUE, *initial))
        rest = FOREVER if count == FOREVER else self.apply("sub", count, done)
        final = self.branch(state[0], lambda: self.singly(loop, done, rest, state), lambda: state)
        return final[1:]

    def first_indices(self, loop: Op, access: RowAccess) -> Values:
        (body,) = loop.blocks
        inner = defined_in(body)

        def given(value: Value) -> Value | None:
            if value is body.params[0]:
                return zero(I64)
            return None if value in inner else self.new(value)

        return [restate(self, index, given) for index in (*access.row, access.place)]

    def until_aligned(
        self, accesses: list[RowAccess], starts: list[Values], alignment: int
    ) -> Term:
        """Only speed depends on this, so a row with a stride of its own is taken to be aligned."""
        access, start = max(zip(accesses, starts, strict=True), key=lambda x: x[0].has("store"))
        known = start[-1:] if access.array.strides else start
        place = self.flat_index(known, access.array.shape[: len(known)])
        return (-place if access.direction > 0 else place + 1) & (alignment - 1)

    def singly(self, loop: Op, first: Value, count: Value, state: Values) -> Values:
        def step(number: Value, _: Value, *carried: Value) -> Values:
            after = self.inline(loop.blocks[0], self.apply("add", first, number), *carried)
            return _going_on(after)

        return self.loop(count, (TRUE, *state[1:]), step)

    def vector_at(self, access: RowAccess, start: Values, first: Term, length: int) -> _Vector:
        *row, place = start
        lowest = first + place if access.direction > 0 else self.term(place) - first - (length - 1)
        return _Vector(self, access, row, lowest, length)

    def through(self, loop: Op, vectors: list[_Vector], first: Term, carried: Values) -> Values:
        for vector in vectors:
            vector.fetch()
        state: Values = (TRUE, *carried)
        for step in range(len(vectors[0].places)):
            self.held = {op: x for vector in vectors for op, x in vector.held_in(step).items()}
            iterate = partial(self.inline, loop.blocks[0], (first + step).value, *state[1:])
            state = self.branch(state[0], iterate, partial(tuple, state))
        self.held = {}
        for vector in vectors:
            if vector.access.has("store"):
                vector.flush()
        return _going_on(state)


@dataclass
class RowAccess:
    """Accesses to `array[*row, place]`, or to all the constant channels of `array[*row, place, c]`.

    In each iteration `place` moves by `direction`, which is 1 or -1.
    """

    array: Array
    row: tuple[Value, ...]
    place: Value
    direction: int
    sites: dict[Op, tuple[Value, ...]] = field(default_factory=dict)  # With their channel, if any.

    @property
    def channels(self) -> list[tuple[Value, ...]]:
        if len(self.row) + 1 == self.array.ndim:
            return [()]
        return [(Const(I64, k),) for k in range(len({*self.sites.values()}))]

    def has(self, name: str) -> bool:
        return any(op.name == name for op in self.sites)


def row_accesses(loop: Op) -> list[RowAccess]:
    """Those whose loads could come some iterations earlier, and their stores some later."""
    (body,) = loop.blocks
    ops, used = list(body.walk()), set(uses(body))
    signals = any(op.name == "atomic" and op.result in used for op in ops)
    if signals or any(contains(op, {"loop", "fence", *COLLECTIVES}) for op in body.ops):
        return []
    found: dict[Hashable, RowAccess] = {}
    slopes, changing = _Slopes(loop), written(body)
    for op in ops:
        if op.name in ("load", "store") and (access := slopes.access_of(op)):
            found.setdefault((access.array, access.row, access.place), access).sites |= access.sites

    def may_move(access: RowAccess) -> bool:
        array, place = access.array, storage(access.array)
        if place not in changing:
            return True
        alone = all(op in access.sites for op in ops if op.array and storage(op.array) == place)
        return alone and (array.dtype is array.dtype.computed or not access.has("load"))

    return [x for x in found.values() if {*x.sites.values()} == {*x.channels} and may_move(x)]


class _Slopes:
    def __init__(self, loop: Op) -> None:
        (body,) = loop.blocks
        self.iteration, self.inner = body.params[0], defined_in(body)

    def access_of(self, op: Op) -> RowAccess | None:
        array, indices = op.array, [unchecked(x) for x in op.indices]
        if array.space is not Space.GLOBAL or not all(x.type is I64 for x in indices):
            return None
        channel: tuple[Value, ...] = ()
        if array.strides is None and len(indices) > 1 and isinstance(indices[-1], Const):
            channel = (indices.pop(),)
        if not indices or (array.strides and array.strides[-1] != Const(I64, 1)):
            return None
        *row, place = indices
        direction = self.of(place)
        if direction not in (1, -1) or any(self.of(x) != 0 for x in row):
            return None
        is_own = _spread(place) == _FAR or any(_spread(x) != _SAME for x in row)
        return RowAccess(array, tuple(row), place, direction, {op: channel}) if is_own else None

    def of(self, value: Value, depth: int = _DEEPEST) -> int | None:
        """How much it grows in each iteration, if that is constant."""
        if value is self.iteration or self.inner.isdisjoint(ingredients([value], self.inner)):
            return int(value is self.iteration)
        op = value.op
        if op is None or op.name not in _SIGNS or depth == 0:
            return None
        signs, slopes = _SIGNS[op.name], [self.of(x, depth - 1) for x in parts(value) or ()]
        known = [sign * x for sign, x in zip(signs, slopes, strict=True) if x is not None]
        return sum(known) if len(known) == len(slopes) else None


def _spread(value: Value, depth: int = _DEEPEST) -> int:
    """A guess. It looks past guards, which nearly all threads pass."""
    op = value.op
    if op is None or depth == 0 or op.name in ("floordiv", "shr", "loop"):
        return _ADJACENT if value is THREAD[0] else _SAME
    direct = parts(value) or op.operands
    if op.name in ("if", "select"):
        direct = direct[1:]
    widest = max((_spread(x, depth - 1) for x in direct), default=_SAME)
    if op.name == "mul" and widest != _SAME:
        is_short = any(isinstance(x, Const) and abs(x.value) < _LONG_ROW for x in direct)
        return widest if is_short else _FAR
    return widest
