"""Writing IR: a `Builder` appends operations."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from refluent.compiler.dtypes import I64, DType
from refluent.compiler.errors import GENERATED, Position
from refluent.compiler.ir import (
    BLOCK,
    BLOCK_SIZE,
    GRID_SIZE,
    THREAD,
    TRUE,
    Array,
    Block,
    Const,
    Fault,
    Number,
    Op,
    Value,
)
from refluent.compiler.primitives import PRIMITIVES, evaluate, scalar
from refluent.compiler.terms import Term


class Builder:
    """Appends to `block`, stamping each operation with `position`.

    >>> b, x = Builder(), Value(F32)
    >>> b.block.results = ((b.term(x) * 2 + 1).apply("tanh").value,)
    >>> Function("example", (x,), b.block)
    """

    def __init__(self) -> None:
        self.block = Block()
        self.position: Position = GENERATED

    def emit(
        self,
        name: str,
        operands: Sequence[Value] = (),
        types: Sequence[DType] = (),
        attr: Any = None,
        array: Array | None = None,
        blocks: tuple[Block, ...] = (),
    ) -> tuple[Value, ...]:
        """Appends any operation, and gives its results."""
        op = Op(name, tuple(operands), (), self.position, attr, array, blocks)
        op.results = tuple([Value(type, op) for type in types])
        self.block.ops.append(op)
        return op.results

    @contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        """Appends to `block` for a while."""
        outer, self.block = self.block, block
        try:
            yield block
        finally:
            self.block = outer

    def apply(self, name: str, *operands: Value | Number) -> Value:
        """A primitive. Python numbers take the type of the other operands."""
        typed = operands[1:] if name == "select" else operands
        type = next(operand.type for operand in typed if isinstance(operand, Value))
        values = tuple([x if isinstance(x, Value) else Const(type, x) for x in operands])
        return self.primitive(name, values, PRIMITIVES[name].gives or type)

    def primitive(self, name: str, operands: tuple[Value, ...], type: DType) -> Value:
        """Every primitive passes through here, and is folded if its operands are constants."""
        constants = [scalar(x.type, x.value) for x in operands if isinstance(x, Const)]
        if len(constants) == len(operands):
            return Const(type, evaluate(name, type, *constants).item())
        return self.emit(name, operands, (type,))[0]

    def cast(self, value: Value, type: DType) -> Value:
        return value if value.type is type else self.primitive("cast", (value,), type)

    def term(self, value: Value) -> Term:
        return Term(self, value)

    def load(self, array: Array, indices: Sequence[Value]) -> Value:
        return self.emit("load", indices, (array.dtype.computed,), array=array)[0]

    def store(self, array: Array, indices: Sequence[Value], value: Value) -> None:
        self.emit("store", (*indices, value), array=array)

    def atomic(self, kind: str, array: Array, indices: Sequence[Value], *values: Value) -> Value:
        return self.emit("atomic", (*indices, *values), (array.dtype.computed,), kind, array)[0]

    def check(self, value: Value, condition: Value, fault: Fault, *details: Value) -> Value:
        """`value`, once `condition` is known to hold."""
        if condition == TRUE:
            return value
        return self.emit("check", (value, condition, *details), (value.type,), fault)[0]

    def shuffle(self, mode: str, value: Value, n: Value) -> Value:
        return self.emit("shuffle", (value, n), (value.type,), mode)[0]

    def branch(
        self,
        condition: Value,
        then: Callable[[], Sequence[Value] | None],
        otherwise: Callable[[], Sequence[Value] | None] = lambda: None,
    ) -> tuple[Value, ...]:
        """An `if`. Each function writes its side and gives that side's results."""
        if isinstance(condition, Const):
            return tuple((then if condition.value else otherwise)() or ())
        position, blocks = self.position, (Block(), Block())
        for block, write in zip(blocks, (then, otherwise), strict=True):
            with self.inside(block):
                block.results = tuple(write() or ())
        self.position = position
        return self.emit("if", (condition,), [x.type for x in blocks[0].results], blocks=blocks)

    def loop(
        self, count: Value, initial: Sequence[Value], body: Callable[..., Sequence[Value]]
    ) -> tuple[Value, ...]:
        """A `loop`. `body(iteration, *carried)` writes its block and gives `(go_on, *carried)`."""
        position, types = self.position, [value.type for value in initial]
        block = Block(tuple(Value(type) for type in (count.type, *types)))
        with self.inside(block):
            block.results = tuple(body(*block.params))
        self.position = position
        return self.emit("loop", (count, *initial), types, blocks=(block,))

    def repeat(self, count: Value, body: Callable[[Value], object]) -> None:
        """A loop that carries nothing and never stops early."""

        def step(iteration: Value) -> tuple[Value]:
            body(iteration)
            return (TRUE,)

        self.loop(count, (), step)

    def product(self, values: Sequence[Value]) -> Term:
        total = self.term(Const(I64, 1))
        for value in values:
            total = total * value
        return total

    def flat_index(self, indices: Sequence[Value], shape: Sequence[Value]) -> Term:
        """The place of `indices` in a row-major array of `shape`."""
        flat = self.term(indices[0] if indices else Const(I64, 0))
        for index, size in zip(indices[1:], shape[1:], strict=True):
            flat = flat * size + index
        return flat

    def grid_index(self, axis: int) -> Term:
        return self.term(BLOCK[axis]) * BLOCK_SIZE[axis] + THREAD[axis]

    def thread_in_block(self) -> Term:
        return self.flat_index(THREAD[::-1], BLOCK_SIZE[::-1])

    def block_in_grid(self) -> Term:
        return self.flat_index(BLOCK[::-1], GRID_SIZE[::-1])


def launch_bounds(threads: int, blocks_per_row: int) -> dict[Value, tuple[int, int]]:
    """What the compiler may assume of a launch of `(rows, blocks_per_row)` blocks of `threads`."""
    bounds: dict[Value, tuple[int, int]] = dict.fromkeys(BLOCK_SIZE, (1, 1))
    bounds[BLOCK_SIZE[0]] = threads, threads
    bounds[THREAD[0]] = 0, threads - 1
    bounds[BLOCK[1]] = 0, blocks_per_row - 1
    return bounds
