"""Warps of 32 lanes, on hardware whose own have 32 or 64.

The hardware offers two things: a ballot with a bit for each of its lanes, and reading a value from
the lane that a number names, modulo its width. All else is arithmetic in the IR, where the
interpreter can run it at either width.
"""

from __future__ import annotations

from refluent.compiler.builder import Builder, Term
from refluent.compiler.dtypes import I32, I64
from refluent.compiler.ir import BLOCK_SIZE, WARP, Block, Const, Function, Op, Value


def map_to_hardware(kernel: Function, lanes: int) -> Function:
    """A kernel that does with warps of `lanes` what `kernel` does with warps of 32."""
    if not any(op.name in ("shuffle", "ballot") for op in kernel.body.walk()):
        return kernel
    mapper = _Mapper(lanes)
    mapper.copy_ops(kernel.body)
    return Function(kernel.name, kernel.params, mapper.builder.block)


class _Mapper:
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        self.builder = Builder()
        self.copies: dict[Value, Value] = {}
        self.thread = self.builder.thread_in_block().cast(I32)
        self.lane = self.thread & (WARP - 1)
        self.first_thread = self.thread - self.lane
        threads = self.builder.product(BLOCK_SIZE).cast(I32)
        remaining = threads - self.first_thread
        self.lanes_present = (remaining < WARP).select(remaining, WARP)

    def values(self, values: tuple[Value, ...]) -> tuple[Value, ...]:
        return tuple(self.copies.get(value, value) for value in values)

    def copy_ops(self, block: Block) -> None:
        for op in block.ops:
            self.copies.update(zip(op.results, self.copy_op(op), strict=True))

    def copy_block(self, block: Block) -> Block:
        with self.builder.inside(Block(block.params)) as copy:
            self.copy_ops(block)
            copy.results = self.values(block.results)
        return copy

    def copy_op(self, op: Op) -> tuple[Value, ...]:
        operands, blocks = self.values(op.operands), tuple(map(self.copy_block, op.blocks))
        self.builder.position = op.position
        if op.name == "shuffle":
            value, n = operands
            source = self.first_thread + self.source_lane(op.attr, n)
            return (self.builder.shuffle("index", value, source.value),)
        types = [result.type for result in op.results]
        results = self.builder.emit(op.name, operands, types, op.attr, op.array, blocks)
        if op.name == "ballot" and self.lanes > WARP:
            skipped = (self.first_thread & (self.lanes - 1)).cast(I64)
            return (((self.builder.term(results[0]) >> skipped) & (2**WARP - 1)).value,)
        return results

    def source_lane(self, mode: str, n: Value) -> Term:
        if isinstance(n, Const) and abs(n.value) <= WARP:
            n = Const(I32, n.value)
        lane, other = self.lane.cast(n.type), self.builder.term(n)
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
