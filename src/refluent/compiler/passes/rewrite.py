"""The base of every pass: copy a function, operation by operation, changing some."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from refluent.compiler.builder import Builder
from refluent.compiler.dtypes import DType
from refluent.compiler.ir import Array, Block, Const, Function, Hint, Op, Value
from refluent.compiler.primitives import PRIMITIVES

Values = Sequence[Value]


def zero(type: DType) -> Const:
    return Const(type, 0)


class Rewriter(Builder):
    """Override `rewrite`. `self.new(value)` is what stands for an old value in the copy."""

    def __init__(self, substitutions: Mapping[Value, Value] | None = None) -> None:
        super().__init__()
        self.values: dict[Value, Value] = dict(substitutions or {})

    def run(self, function: Function) -> Function:
        self.block.results = tuple(self.inline(function.body))
        return replace(function, body=self.block)

    def new(self, value: Value) -> Value:
        return self.values.get(value, value)

    def all_new(self, values: Iterable[Value]) -> tuple[Value, ...]:
        known = self.values
        return tuple([known.get(value, value) for value in values])

    def bind(self, old: Iterable[Value], new: Iterable[Value]) -> None:
        self.values.update(zip(old, new, strict=True))

    def inline(self, block: Block, *arguments: Value) -> Values:
        """Rewrites `block` in the current one, and gives its results."""
        self.bind(block.params, arguments)
        self.rewrite_all(block.ops)
        return self.all_new(block.results)

    def rewrite_all(self, ops: Iterable[Op]) -> None:
        for op in ops:
            self.position = op.position
            self.bind(op.results, self.rewrite(op))

    def rewrite(self, op: Op) -> Values:
        """Writes what replaces `op`, and gives what stands for its results."""
        operands = self.all_new(op.operands)
        if op.name in PRIMITIVES:
            return (self.primitive(op.name, operands, op.results[0].type),)
        if op.attr is Hint.BY_ALL:
            with self.inside(Block()) as side:
                self.inline(op.blocks[0])
            return self.emit("if", operands, attr=op.attr, blocks=(side, Block()))
        if op.name == "if":
            then, otherwise = op.blocks
            return self.branch(
                operands[0], lambda: self.inline(then), lambda: self.inline(otherwise)
            )
        if op.name == "loop":
            return self.like_loop(op, operands, lambda *params: self.inline(op.blocks[0], *params))
        return self.like(op, operands)

    def like(self, op: Op, operands: Values, array: Array | None = None) -> Values:
        """An operation without blocks, on other operands and perhaps another array."""
        types = [result.type for result in op.results]
        return self.emit(op.name, operands, types, op.attr, array or op.array)

    def like_loop(self, op: Op, operands: Values, body: Any) -> Values:
        """A loop in the place of `op`. It inherits any label that a derivative put there."""
        results = self.loop(operands[0], operands[1:], body)
        self.block.ops[-1].attr = op.attr
        return results


def rename_arrays(function: Function, new: Mapping[Array, Array]) -> Function:
    """A `Renaming` that also replaces the arrays among the parameters."""
    if not new:
        return function
    return replace(
        Renaming(new).run(function), params=tuple(new.get(x, x) for x in function.params)
    )


class Renaming(Rewriter):
    """Puts other `arrays` in the place of some, in accesses and barriers."""

    def __init__(self, arrays: Mapping[Array, Array]) -> None:
        super().__init__()
        self.arrays = arrays

    def rewrite(self, op: Op) -> Values:
        if isinstance(op.attr, frozenset):
            op = replace(op, attr=frozenset(self.arrays.get(x, x) for x in op.attr))
        if op.array in self.arrays:
            return self.like(op, self.all_new(op.operands), self.arrays[op.array])
        return super().rewrite(op)
