"""Warps of 32 lanes, on hardware whose own have 32 or 64.

The hardware offers two things: a ballot with a bit for each of its lanes, and reading a value from
the lane that a number names, modulo its width. All else is arithmetic in the IR, where the
interpreter can run it at either width.
"""

from __future__ import annotations

from refluent.compiler.dtypes import I32, I64
from refluent.compiler.ir import BLOCK_SIZE, WARP, Const, Function, Op, Value
from refluent.compiler.passes.rewrite import Rewriter, Values
from refluent.compiler.terms import Term


def map_to_hardware(kernel: Function, lanes: int) -> Function:
    """A kernel that does with warps of `lanes` what `kernel` does with warps of 32."""
    if not any(op.name in ("shuffle", "ballot") for op in kernel.body.walk()):
        return kernel
    return _Mapping(kernel, lanes).run(kernel)


class _Mapping(Rewriter):
    def __init__(self, kernel: Function, lanes: int) -> None:
        super().__init__()
        self.lanes = lanes
        thread = self.thread_in_block().cast(I32)
        self.lane = thread & (WARP - 1)
        self.first_thread = thread - self.lane
        remaining = self.product(BLOCK_SIZE).cast(I32) - self.first_thread
        self.lanes_present = (remaining < WARP).select(remaining, WARP)
        if kernel.has_whole_warps():
            self.lanes_present = self.term(Const(I32, WARP))

    def rewrite(self, op: Op) -> Values:
        if op.name == "shuffle":
            value, n = self.all_new(op.operands)
            source = self.source_lane(op.attr, n)
            if self.lanes > WARP:
                source = source + self.first_thread
            return (self.shuffle("index", value, source.value),)
        if op.name == "ballot" and self.lanes > WARP:
            (votes,) = super().rewrite(op)
            skipped = (self.first_thread & (self.lanes - 1)).cast(I64)
            return (((self.term(votes) >> skipped) & (2**WARP - 1)).value,)
        if op.blocks:
            return super().rewrite(op)
        return self.like(op, self.all_new(op.operands))  # As it is, so that its `attr` survives.

    def source_lane(self, mode: str, n: Value) -> Term:
        if isinstance(n, Const) and abs(n.value) <= WARP:
            n = Const(I32, n.value)
        lane, other = self.lane.cast(n.type), self.term(n)
        match mode:
            case "index":
                source = other & (WARP - 1)
            case "up":
                source = lane - other
            case "down":
                source = lane + other
            case _:
                source = lane ^ other
        exists = source.apply("below", self.lanes_present.cast(n.type))
        return exists.select(source.cast(I32), self.lane)
