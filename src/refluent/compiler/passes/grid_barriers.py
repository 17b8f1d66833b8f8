"""Builds a barrier across the launch from a counter, for blocks that are all resident at once.

grid_barrier     ->     barrier
                        in thread 0: ticket = atomic add arrivals, 1
                                     wait until arrivals reaches the next multiple of the blocks
                        barrier

No block waits for one that will never come: a block that ends or fails sets a bit of the counter.
"""

from __future__ import annotations

from dataclasses import replace

from refluent.compiler.dtypes import I64
from refluent.compiler.errors import RaceError
from refluent.compiler.ir import FOREVER, GRID_SIZE, Array, Const, Fault, Function, Op, Value
from refluent.compiler.passes.rewrite import Rewriter, Values, zero

ARRIVALS = "<arrivals>"  # The counter's name. It must start at zero.
_ENDED, _FAILED = 1 << 60, 1 << 61
_MISMATCH = Fault(
    RaceError,
    "a block has ended without reaching this sync() of the grid",
    "Have every block call it the same number of times.",
)


def has_grid_barriers(function: Function) -> bool:
    return any(op.name == "grid_barrier" for op in function.body.walk())


def with_counter(function: Function) -> tuple[Function, Array]:
    """`function` must be converged."""
    b = _Counting()
    b.inline(function.body)
    b.emit("barrier")
    b.branch(b.thread_in_block().eq(0).value, lambda: b.flag(_ENDED))
    return replace(function, params=(*function.params, b.arrivals), body=b.block), b.arrivals


class _Counting(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.arrivals = Array(ARRIVALS, I64, (Const(I64, 1),))

    def flag(self, bit: int) -> None:
        self.atomic("or", self.arrivals, [zero(I64)], Const(I64, bit))

    def rewrite(self, op: Op) -> Values:
        if op.name == "check" and op.attr.required:
            self.branch(self.apply("not", self.new(op.operands[1])), lambda: self.flag(_FAILED))
        if op.name != "grid_barrier":
            return super().rewrite(op)
        self.emit("barrier")
        self.branch(self.thread_in_block().eq(0).value, self.wait)
        self.emit("barrier")
        return ()

    def wait(self) -> None:
        self.emit("fence")
        blocks = self.product(GRID_SIZE)
        ticket = self.term(self.atomic("add", self.arrivals, [zero(I64)], Const(I64, 1)))
        goal = ((ticket & _ENDED - 1) // blocks + 1) * blocks

        def look(_: Value, __: Value) -> Values:
            seen = self.term(self.atomic("or", self.arrivals, [zero(I64)], zero(I64)))
            return (seen < goal).value, seen.value

        seen = self.term(self.loop(FOREVER, [zero(I64)], look)[0])
        is_met = ((seen & _ENDED - 1) >= goal) | (seen >= _FAILED)
        self.branch((~is_met).value, lambda: self.flag(_FAILED))
        self.check(is_met.value, is_met.value, _MISMATCH)
        self.emit("fence")
