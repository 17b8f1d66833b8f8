"""Has a block fetch together what all its threads read in a long loop.

In `for j in range(n): total += f(mine, a[j])` each thread would wait for each `a[j]`. The loop is
cut into tiles instead. Each thread copies one element of a tile to shared memory, and all then read
them from there, several to an instruction, as a hand-written n-body kernel does.

    loop j < n:                 loop over tiles:
      v = load a[j]      ->       barrier; store tile[me], a[start + me]; barrier
                                  loop j < 256: v = load tile[j]
"""

from __future__ import annotations

import math
from collections.abc import Callable

from refluent.compiler.analysis.flow import contains, nested, parts, size
from refluent.compiler.analysis.memory import storage, written
from refluent.compiler.analysis.uniformity import IN_BLOCK, variations
from refluent.compiler.analysis.waiting import may_spin
from refluent.compiler.dtypes import I64
from refluent.compiler.ir import (
    FALSE,
    THREAD,
    TRUE,
    Array,
    Block,
    Const,
    Function,
    Hint,
    Op,
    Space,
    Value,
)
from refluent.compiler.operations import COLLECTIVES
from refluent.compiler.passes.converge import converge
from refluent.compiler.passes.formulas import load_if_inside, restate
from refluent.compiler.passes.rewrite import Rewriter, Values
from refluent.compiler.passes.spill import bytes_of, shared_room
from refluent.compiler.terms import Term

FEWEST_THREADS = 64
FEWEST_TRIPS = 128
SHORTEST_TILE = 256
_LARGEST_BODY = 120  # A larger one has enough other work to do while it waits.
_DEEPEST_FORMULA = 12


def stage_loads(function: Function) -> Function:
    block = function.fixed_block()
    if block is None or math.prod(block) < FEWEST_THREADS or may_spin(function):
        return function
    staging = _Staging(function, math.prod(block))
    return converge(staging.run(function)) if staging.tiles else function


class _Staging(Rewriter):
    def __init__(self, function: Function, threads: int) -> None:
        super().__init__()
        self.threads, self.length = threads, max(threads, SHORTEST_TILE)
        self.tiles: dict[Op, dict[Op, Array]] = {}  # By loop, and then by load.
        self.staged: dict[Op, tuple[Array, Value]] = {}  # Where each load is, in a tile's loop.
        self.uneven: dict[Op, list[Op]] = {}  # Loops with a count for each thread, and theirs.
        self.changing = written(function.body)
        self.room = shared_room(function)
        self.given = {x for x in function.params if isinstance(x, Value)}
        candidates = [(op, around) for op, around in nested(function.body) if self.suits(op)]
        variation = variations(function, converged=True) if candidates else {}
        for loop, around in candidates:
            # A block waits for its slowest thread, which in a loop with exits may be far behind.
            if any(variation[outer.blocks[0].results[0]] & IN_BLOCK for outer in around):
                continue
            counters = [outer.blocks[0].params[0] for outer in around]
            uneven = [
                k for k, outer in enumerate(around) if variation[outer.operands[0]] & IN_BLOCK
            ]
            depth = min(uneven, default=len(around))
            if self.is_common(loop.operands[0], {*counters[:depth]}):
                self.choose(loop, {*counters})
            if uneven and loop in self.tiles:
                self.uneven.setdefault(around[depth], []).append(loop)

    def suits(self, op: Op) -> bool:
        if op.name != "loop":
            return False
        (body,), count = op.blocks, op.operands[0]
        if isinstance(count, Const) and count.value < FEWEST_TRIPS:
            return False
        is_plain = not any(contains(x, {"loop", *COLLECTIVES}) for x in body.ops)
        return is_plain and body.results[0] == TRUE and size(body) <= _LARGEST_BODY

    def choose(self, loop: Op, counters: set[Value]) -> None:
        """Finds the loads whose indices any thread could work out, even one that tags along."""
        (body,) = loop.blocks
        for op in body.walk():
            if op.name != "load" or op.array.space is not Space.GLOBAL:
                continue
            tile = Array("tile", op.result.type, (Const(I64, self.length),), Space.SHARED)
            # Only floats, because an integer's own type may be what keeps an index in bounds.
            if (
                op.result.type.is_float
                and storage(op.array) not in self.changing
                and all(self.is_common(x, {*counters, body.params[0]}) for x in op.indices)
                and bytes_of(tile) <= self.room
            ):
                self.room -= bytes_of(tile)
                self.tiles.setdefault(loop, {})[op] = tile

    def is_common(self, value: Value, counters: set[Value]) -> bool:
        level = {value}
        for _ in range(_DEEPEST_FORMULA):
            direct = [parts(x) for x in level if not self.is_known(x, counters)]
            if None in direct or not direct:
                return not direct
            level = {x for some in direct for x in some or ()}
        return False

    def is_known(self, value: Value, counters: set[Value]) -> bool:
        is_builtin = type(value) is not Value and value not in THREAD
        return is_builtin or value in self.given or value in counters

    def afresh(self, value: Value, known: dict[Value, Value]) -> Value:
        """A common value, with those in `known` replaced."""
        return restate(self, value, lambda x: known.get(x) or (None if x.op else self.new(x)))

    def rewrite(self, op: Op) -> Values:
        if op in self.staged:
            tile, place = self.staged[op]
            return (self.load(tile, (self.cast(place, I64),)),)
        if op in self.uneven:
            return self.in_step_if_it_pays(op)
        if op not in self.tiles:
            return super().rewrite(op)
        count, copy = self.term(self.afresh(op.operands[0], {})), super().rewrite

        def if_anyone_is_here() -> Values:
            (present,) = self.emit("block_count", (TRUE,), (I64,))
            initial = self.all_new(op.operands[1:])
            anyone = self.apply("ne", present, 0)
            return self.branch(anyone, lambda: self.by_tiles(op, count), lambda: initial)

        return self.branch((count >= FEWEST_TRIPS).value, if_anyone_is_here, lambda: copy(op))

    def in_step_if_it_pays(self, outer: Op) -> Values:
        """Tiles make threads take each turn of a grid-stride loop together, which has its price."""
        pays, copy = self.term(FALSE), super().rewrite
        for loop in self.uneven[outer]:
            pays |= self.term(self.afresh(loop.operands[0], {})) >= FEWEST_TRIPS
        return self.branch(
            pays.value, lambda: copy(outer), lambda: self.without_tiles(lambda: copy(outer))
        )

    def without_tiles(self, write: Callable[[], Values]) -> Values:
        chosen, self.tiles = self.tiles, {}
        results = write()
        self.tiles = chosen
        return results

    def by_tiles(self, loop: Op, count: Term) -> Values:
        def one_tile(number: Value, *initial: Value) -> Values:
            start = self.term(number) * self.length
            trips = (count - start).apply("min", self.length)
            with self.inside(Block()) as filling:
                self.fill(loop, start)
            self.emit("if", (TRUE,), attr=Hint.BY_ALL, blocks=(filling, Block()))

            def step(place: Value, *carried: Value) -> Values:
                self.staged = {load: (tile, place) for load, tile in self.tiles[loop].items()}
                results = self.inline(loop.blocks[0], (start + place).value, *carried)
                self.staged = {}
                return results

            return TRUE, *self.loop(trips.value, initial, step)

        tiles = (count - 1) // self.length + 1
        return self.loop(tiles.value, self.all_new(loop.operands[1:]), one_tile)

    def fill(self, loop: Op, start: Term) -> None:
        """All loads come first, so that they are under way while the last tile is finished."""
        stores = []
        for first in range(0, self.length, self.threads):
            place = self.thread_in_block() + first
            known = {loop.blocks[0].params[0]: (start + place.cast(start.type)).value}
            for load, tile in self.tiles[loop].items():
                indices = [self.afresh(index, known) for index in load.indices]
                stores.append((tile, (place.value,), load_if_inside(self, load, indices)))
        self.emit("barrier")
        for store in stores:
            self.store(*store)
        self.emit("barrier")
