"""The reverse of each memory access, made with atomics only where threads can meet."""

from __future__ import annotations

from collections.abc import Collection

from refluent.compiler.analysis.memory import WRITES
from refluent.compiler.analysis.ownership import Ownership
from refluent.compiler.builder import Builder
from refluent.compiler.derivatives.activity import Activity
from refluent.compiler.derivatives.rules import SELECTING, as_stored, companion
from refluent.compiler.dtypes import I64
from refluent.compiler.ir import BLOCK_SIZE, SHARED_BYTES, Array, Const, Function, Op, Space, Value
from refluent.compiler.passes.rewrite import Rewriter, zero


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
    ) -> None:
        """The shadows of `wanted` are results, and those of `seeded` do not start at zero."""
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
        ownership = Ownership(function) if self.arrays else None
        for array in self.arrays:
            assert ownership is not None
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
        shared = False
        for array, shadow in self.arrays.items():
            if array.space is Space.GLOBAL:
                continue
            size = b.product(array.shape)
            if array.is_dynamic:
                size = b.term(SHARED_BYTES) // array.dtype.itemsize
            start, step = b.term(Const(I64, 0)), b.term(Const(I64, 1))
            if array.space is Space.SHARED:
                start, step, shared = b.thread_in_block(), b.product(BLOCK_SIZE), True
            _fill(b, shadow, start.value, size.value, step.value)
        if shared:
            b.emit("barrier", attr=self.exchanged)

    def add_for_load(self, b: Rewriter, op: Op, cotangent: Value) -> None:
        shadow, indices = self.arrays[op.array], b.all_new(op.indices)
        if op.array in self.winners:
            b.store(self.winners[op.array], indices, b.new(op.result))
        if op.array in self._once:
            b.store(shadow, indices, cotangent)
        elif op.array in self._own_loads:
            b.store(shadow, indices, b.apply("add", b.load(shadow, indices), cotangent))
        else:
            b.atomic("add", shadow, indices, cotangent)

    def of_write(self, b: Rewriter, op: Op) -> Value:
        """The cotangent of the value written. What it replaced has none from here on."""
        shadow, indices = self.arrays[op.array], b.all_new(op.indices)
        nothing = zero(shadow.dtype)

        def take() -> tuple[Value]:
            if op.array not in self._own_writes:
                # Threads that store the same value to one element must count once between them.
                return (b.atomic("exch", shadow, indices, nothing),)
            cotangent = b.load(shadow, indices)
            if op.array not in self._once:
                b.store(shadow, indices, nothing)
            return (cotangent,)

        if op.attr == "add":
            return b.load(shadow, indices)
        if op.name == "store":
            return take()[0]
        offered = as_stored(b, op.array, b.new(op.operands[-1]))
        won = b.apply("eq", offered, b.load(self.winners[op.array], indices))
        return b.branch(won, take, lambda: (nothing,))[0]


def _fill(b: Builder, array: Array, start: Value, stop: Value, step: Value) -> None:
    def write(iteration: Value) -> None:
        flat, indices = b.term(iteration) * step + start, []
        for size in array.shape[:0:-1]:
            indices.append((flat % size).value)
            flat = flat // size
        b.store(array, [flat.value, *indices[::-1]][: array.ndim], zero(array.dtype))

    b.repeat(((b.term(stop) - start + step - 1) // step).value, write)
