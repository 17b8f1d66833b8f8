"""How the reverse pass gets the values that the kernel saw.

It first runs the kernel again, on copies. That run keeps on tapes what its outermost loops carry,
and whatever it loaded from memory that later changes. After it any stretch of the kernel can be
computed afresh with no effect on memory, as often as the sweep likes. Dead code elimination removes
all of this that is not needed.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from refluent.compiler.analysis.flow import nested, producer, uses
from refluent.compiler.analysis.memory import load_timing, storage, written, written_arrays
from refluent.compiler.derivatives.checkpoints import MOST_LOCAL_BYTES, Checkpointing, LoopTape
from refluent.compiler.derivatives.journal import Keeping
from refluent.compiler.derivatives.long_sums import Memo, long_sums
from refluent.compiler.derivatives.tape import ONCE, mark, tape
from refluent.compiler.derivatives.tiles import find_tiles
from refluent.compiler.dtypes import I64
from refluent.compiler.ir import Array, Const, Function, Op, Space, Value
from refluent.compiler.operations import COLLECTIVES, WRITES
from refluent.compiler.passes.rewrite import Rewriter, Values, zero


class Memory:
    """Decides where each load's value comes from when it is needed again.

    - What the kernel never writes, or has not written yet, is loaded from the input.
    - What it never writes again is loaded from the first run's copy.
    - A tile that a loop fills anew in each iteration is filled again.
    - Anything else is kept on a tape.

    If the first run `is_launch`, it has no copies, and only its tapes outlast it.
    """

    def __init__(
        self,
        function: Function,
        checkpointing: Mapping[Value, Checkpointing],
        is_launch: bool = False,
    ) -> None:
        self.function, self.checkpointing, self.is_launch = function, checkpointing, is_launch
        self._local: dict[Op, int] = {}  # The bytes of each tape in a thread's own memory.
        while sites := self._unkept():  # Marking simplifies, which can change what is needed.
            self.function = mark(self.function, sites)
        changing = written_arrays(self.function.body)
        self.copies = {
            x: replace(x, strides=None)
            for x in function.params
            if x in changing and x.space is Space.GLOBAL and not is_launch
        }

    def _unkept(self) -> set[Op]:
        """Sorts the loads, and gives the operations that need a tape and have none yet."""
        function = self.function
        early, late = load_timing(function.body)
        self.late = set() if self.is_launch else late
        changing = written(function.body)
        self.early = {
            op
            for op in early
            if op.array.space is Space.GLOBAL or storage(op.array) not in changing
        }
        self.tiles = dict(find_tiles(function))
        ops = list(function.body.walk())
        direct = Counter(uses(function.body)) - Counter(
            x.operands[0] for x in ops if x.name == "keep"
        )
        return {op for op in ops if self.needs_tape(op) and direct[op.result]}

    def needs_tape(self, op: Op) -> bool:
        if op.name == "load" and op.array in self.tiles:
            return op in self.tiles[op.array].unfinished
        return op.name == "load" and not (op in self.early or op in self.late)

    def source(self, op: Op) -> Array:
        return op.array if op in self.early else self.copies.get(op.array, op.array)

    def tiles_of(self, loop: Op) -> list[Array]:
        counter = loop.blocks[0].params[0]  # A projection of the loop has the same one.
        return [x for x, tile in self.tiles.items() if tile.home.blocks[0].params[0] is counter]

    def new_tape(self, loop: Op, is_inner: bool) -> LoopTape:
        shares = {array: self.tiles[array].leftovers for array in self.tiles_of(loop)}
        sums = long_sums(loop)
        checkpointing = self.checkpointing.get(loop.attr.run) or self._if_local(loop, sums)
        return LoopTape(loop, checkpointing, shares, sums, is_inner)

    def _if_local(self, loop: Op, sums: Values) -> Checkpointing | None:
        """A loop with a constant limit keeps its states in the thread's memory, if they fit."""
        limits = producer(loop.operands[0], "min") or loop.operands[:1]
        count = min((x.value for x in limits if isinstance(x, Const)), default=0)
        size = count * sum(x.type.itemsize for x in (*loop.results, *sums))
        if (
            0 < 2 * size <= MOST_LOCAL_BYTES
            and sum(self._local.values()) + size <= MOST_LOCAL_BYTES
        ):
            self._local[loop] = size
        return Checkpointing(1, count) if loop in self._local else None


class FirstRun(Keeping):
    """The kernel, writing only to copies and tapes.

    For each outermost loop, `outcomes` has its tape, and one for its trips and for each result.
    """

    def __init__(self, memory: Memory) -> None:
        super().__init__()
        self.memory = memory
        ops = list(nested(memory.function.body))
        arrays = (memory.source(op) for op, _ in ops if op.name in WRITES)
        self.ordered = frozenset(x for x in arrays if x.space is not Space.LOCAL)
        self.outcomes = {
            op: (memory.new_tape(op, is_inner=False), [tape(x.type, ONCE) for x in op.operands])
            for op, around in ops
            if op.name == "loop" and not around
        }

    def rewrite(self, op: Op) -> Values:
        if op in self.outcomes:
            (count, *initial), (states, kept) = self.all_new(op.operands), self.outcomes[op]
            results = states.record(
                self, count, initial, lambda *x, memo: self.inline(op.blocks[0], *x)
            )
            for array, value in zip(kept, results, strict=True):
                self.store(array, (zero(I64),), value)
            return results[1:]
        if op.array is not None:
            return self.like(op, self.all_new(op.operands), self.memory.source(op))
        if op.name in COLLECTIVES and op.name != "shuffle" and not self.memory.is_launch:
            op = replace(op, attr=self.ordered)
        return super().rewrite(op)


class Recomputation(Rewriter):
    """Computes the kernel's values again, from inputs and tapes."""

    def __init__(self, first_run: FirstRun) -> None:
        super().__init__()
        self.memory, self.outcomes = first_run.memory, first_run.outcomes
        self.tiles: dict[Array, Array] = {}  # Each run of a loop fills copies of its own.
        self.originals: dict[Array, Array] = {}  # Of all such copies.
        self.filling: set[Array] = set()
        self.taped: dict[Op, tuple[Value, LoopTape]] = {}  # Iterations run, and their states.
        self.memos: dict[Value, Memo] = {}  # Of the iterations that are being written.

    def copy_tiles(self, loop: Op) -> None:
        for array in self.memory.tiles_of(loop):
            self.tiles[array] = replace(array)
            self.originals[self.tiles[array]] = array

    def shared_copies(self, tiles: Iterable[Array]) -> frozenset[Array]:
        """The copies that a barrier must order."""
        return frozenset(self.tiles[x] for x in tiles if x.space is Space.SHARED)

    def iterate(self, loop: Op, *arguments: Value, memo: Memo | None = None) -> Values:
        own = set(self.memory.tiles_of(loop))
        self.filling |= own
        with self.using(memo):
            results = self.inline(loop.blocks[0], *arguments)
        self.filling -= own
        return results

    @contextmanager
    def using(self, memo: Memo | None) -> Iterator[None]:
        before = self.memos
        self.memos = before | dict.fromkeys(memo.tapes, memo) if memo else before
        yield
        self.memos = before

    def rewrite(self, op: Op) -> Values:
        results = list(self.recompute(op))
        for k, value in enumerate(op.results):
            if (memo := self.memos.get(value)) and memo.is_filled:
                results[k] = self.load(memo.tapes[value], (memo.place,))
            elif memo:
                self.store(memo.tapes[value], (memo.place,), results[k])
        return results

    def recompute(self, op: Op) -> Values:
        if op.name == "loop":
            return self.taping_loop(op)
        if op.name == "keep":
            return (self.load(op.attr, (self.new(op.operands[1]),)),)
        if op.array in self.filling or (op.name == "load" and op.array in self.tiles):
            return self.like(op, self.all_new(op.operands), self.tiles[op.array])
        if op.name == "load" and not self.memory.needs_tape(op):
            return self.like(op, self.all_new(op.operands), self.memory.source(op))
        if op.array is not None:
            return [zero(result.type) for result in op.results]  # Only a `keep` uses these.
        if op.name in COLLECTIVES and op.name != "shuffle":
            name = "barrier" if op.name == "grid_barrier" else op.name  # Only tiles are written.
            op = replace(op, name=name, attr=self.shared_copies(self.filling))
        return super().rewrite(op)

    def taping_loop(self, op: Op) -> Values:
        """Keeps what the loop carries into each iteration, in case this run of it is swept."""
        count, *initial = self.all_new(op.operands)
        if op in self.outcomes:
            states, kept = self.outcomes[op]
            trips, *results = (self.load(array, (zero(I64),)) for array in kept)
        else:
            states = self.memory.new_tape(op, is_inner=True)
            self.copy_tiles(op)
            trips, *results = states.record(self, count, initial, partial(self.iterate, op))
        # The clamp changes nothing, but shows later passes how small the number is.
        trips = self.term(trips).apply("min", count).apply("max", 0).value
        self.taped[op] = trips if states.stops_early else count, states
        return results
