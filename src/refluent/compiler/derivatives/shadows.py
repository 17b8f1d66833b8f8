"""The reverse of each memory access, made with atomics only where threads can meet."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from refluent.compiler.analysis.ownership import Ownership
from refluent.compiler.analysis.races import Repeats
from refluent.compiler.builder import Builder
from refluent.compiler.derivatives.activity import Activity
from refluent.compiler.derivatives.rules import SELECTING, as_stored, companion
from refluent.compiler.dtypes import I64
from refluent.compiler.ir import Array, Const, Function, Op, Space, Value
from refluent.compiler.operations import WRITES
from refluent.compiler.passes.initialise import fill_with_zeros
from refluent.compiler.passes.rewrite import Rewriter, Values, zero


class Scatter(NamedTuple):
    """An array whose stores the launch has checked. `verdict[word]` says if any were repeats.

    No thread stores to one of its elements twice. The `claims` start at zero.
    """

    verdict: Array
    word: int
    claims: Array


class Shadows:
    """A shadow for each active array, holding the cotangent of what the array holds.

    An array with atomic maxima also gets `winners`, the value that each cotangent was meant for. A
    thread whose operand equals it takes the cotangent, and of several such threads only one.
    """

    def __init__(
        self,
        function: Function,
        activity: Activity,
        wanted: Collection[Array] = (),
        seeded: Collection[Array] = (),
        scatters: Mapping[Array, Scatter] | None = None,
    ) -> None:
        """The shadows of `wanted` are results, and those of `seeded` do not start at zero.

        The launch is taken to have had no data race.
        """
        self._wanted, self._scatters = wanted, scatters or {}
        loads: dict[Array, list[Op]] = {}
        writes: dict[Array, list[Op]] = {}
        for op in function.body.walk():
            if op.array in activity and (op.name in WRITES or op.result in activity):
                (writes if op.name in WRITES else loads).setdefault(op.array, []).append(op)
        self.arrays = {array: companion(array, "d") for array in {**loads, **writes}}
        self.winners = {
            array: companion(array, "winner")
            for array, ops in writes.items()
            if any(op.attr in SELECTING for op in ops)
        }
        # What barriers are there for: cotangents that go from one thread to another.
        self.exchanged = frozenset(self.arrays[x] for x in writes if x.space is not Space.LOCAL)

        self._own_writes, self._own_loads, self._once = set(), set(), set()
        self._updates: set[Op] = set()
        if not self.arrays:
            return
        ownership = Ownership(function)
        for store, load in Repeats(function, ownership).updates.items():
            self._updates.update((store, load) if load.result in activity else ())
        for array in self.arrays:
            reading = loads.get(array, [])
            writing = [op for op in writes.get(array, ()) if op.attr != "add"]
            if ownership.private(writing):
                self._own_writes.add(array)
                if ownership.private(reading):
                    self._own_loads.add(array)
            if array.space is Space.GLOBAL:
                only_read = array not in seeded and array not in writes
                only_stored = not reading and array not in wanted and writing == writes[array]
                if (only_read or only_stored) and ownership.distinct(reading or writing):
                    self._once.add(array)

    def clear(self, b: Builder) -> None:
        """Zeroes the shadows that the kernel itself owns."""
        for shadow in self.arrays.values():
            if shadow.space is not Space.GLOBAL:
                fill_with_zeros(b, shadow)
        if any(array.space is Space.SHARED for array in self.arrays):
            b.emit("barrier", attr=self.exchanged)

    def is_contended(self, load: Op) -> bool:
        """Whether other threads may add to the same element of the shadow."""
        return not (
            load.array in self._once or load.array in self._own_loads or load in self._updates
        )

    def add_for_load(self, b: Rewriter, op: Op, cotangent: Value) -> None:
        shadow, indices = self.arrays[op.array], b.all_new(op.indices)
        if op.array in self.winners:
            b.store(self.winners[op.array], indices, b.new(op.result))
        if op.array in self._once:
            b.store(shadow, indices, cotangent)
        elif self.is_contended(op):
            b.atomic("add", shadow, indices, cotangent)
        else:
            b.store(shadow, indices, b.apply("add", b.load(shadow, indices), cotangent))

    def of_write(self, b: Rewriter, op: Op) -> Value:
        """The cotangent of the value written. What it replaced has none from here on."""
        shadow, indices = self.arrays[op.array], b.all_new(op.indices)
        nothing = zero(shadow.dtype)

        def take_alone() -> Values:
            cotangent = b.load(shadow, indices)
            if op.array not in self._once:
                b.store(shadow, indices, nothing)
            return (cotangent,)

        def take_first() -> Values:
            """Threads that store the same value to one element must count once between them."""
            return (b.atomic("exch", shadow, indices, nothing),)

        def take() -> Values:
            if op.array in self._own_writes or op in self._updates:
                return take_alone()
            if op.array not in self._scatters or op.array in self._wanted:
                return take_first()
            verdict, word, claims = self._scatters[op.array]
            any_repeats = b.apply("ne", b.load(verdict, [Const(I64, word)]), 0)
            # The cotangent is only read, so it need not be copied first.
            claim = lambda: [b.atomic("exch", claims, indices, Const(I64, 1))]  # noqa: E731
            (claimed,) = b.branch(any_repeats, claim, lambda: [zero(I64)])
            return (b.term(claimed).eq(0).select(b.load(shadow, indices), nothing).value,)

        if op.attr == "add":
            return b.load(shadow, indices)
        if op.name == "store":
            return take()[0]
        offered = as_stored(b, op.array, b.new(op.operands[-1]))
        won = b.apply("eq", offered, b.load(self.winners[op.array], indices))
        return b.branch(won, take, lambda: (nothing,))[0]
