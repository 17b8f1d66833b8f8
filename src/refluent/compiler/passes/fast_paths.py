"""Gives each innermost loop a leaner copy, which runs whenever it is sure to do the same.

- The checks go that one test before the loop can stand for (`ends`).
- `scale` differs from a product only where that is NaN, which then reaches the loop's results. So a
  loop without effects first runs with plain products, and again with care only if it gave a NaN.
- On a GPU, any branch keeps iterations from overlapping. So a short loop takes both sides of one
  that nearly always goes the same way. And it first runs with hasty divisions and roots, which do
  not branch for rare operands, and again if any of those gave up.
"""

from __future__ import annotations

from refluent.compiler.analysis.flow import contains, producer, reachable, size
from refluent.compiler.analysis.magnitudes import is_never_negative
from refluent.compiler.analysis.memory import influences
from refluent.compiler.dtypes import F32
from refluent.compiler.ir import (
    AS_IT_IS,
    COLLECTIVES,
    STREAMING,
    TRUE,
    Block,
    Const,
    Function,
    Op,
    Value,
)
from refluent.compiler.passes.ends import Ends
from refluent.compiler.passes.rewrite import Rewriter, Values
from refluent.compiler.primitives import PRIMITIVES

_WITHOUT_EFFECT = frozenset({"if", "load", "check", *PRIMITIVES})
_LARGEST_BODY = 300
_LARGEST_STREAM = 48
_NEARLY_ZERO = 1e-3


def add_fast_paths(function: Function, *, is_gpu: bool) -> Function:
    """`function` must be narrowed."""
    return _FastPaths(is_gpu).run(function)


class _FastPaths(Rewriter):
    def __init__(self, is_gpu: bool) -> None:
        super().__init__()
        self.is_gpu = is_gpu

    def rewrite(self, op: Op) -> Values:
        if op.name == "loop" and op.attr != AS_IT_IS and size(op.blocks[0]) <= _LARGEST_BODY:
            is_innermost = all(inner.name != "loop" for inner in op.blocks[0].walk())
            if is_innermost and not contains(op, COLLECTIVES):
                return self.with_lean_copy(op)
        return super().rewrite(op)

    def with_lean_copy(self, loop: Op) -> Values:
        ends, copy = Ends(self, loop), super().rewrite
        lean, initial = _Lean(self, loop, ends), self.all_new(loop.operands[1:])
        if not (lean.plain_products or lean.hasty):
            return self.branch(ends.hold.value, lambda: lean.write(self)[:-1], lambda: copy(loop))
        *results, is_sure = self.branch(
            ends.hold.value, lambda: lean.write(self), lambda: (*initial, TRUE)
        )
        is_right = ends.hold & is_sure if lean.hasty else ends.hold
        for result in results:
            if result.type.is_float and lean.plain_products:
                is_right &= self.apply("eq", result, result)
        return self.branch(is_right.value, lambda: results, lambda: copy(loop))


class _Lean(Rewriter):
    """Decides what one loop's lean copy does without, and writes it."""

    def __init__(self, outer: _FastPaths, loop: Op, ends: Ends) -> None:
        super().__init__()
        self.values, self.original, self.unchecked = outer.values, loop, ends.unchecked
        (body,) = loop.blocks
        ops = [op for op in body.walk() if op not in self.unchecked]
        names = {op.name for op in ops}
        self.plain_products = "scale" in names and names <= _WITHOUT_EFFECT
        branches = [op for op in ops if op.name == "if"]
        self.is_stream = (
            body.results[0] == TRUE
            and len(ops) <= _LARGEST_STREAM
            and names - {"if", *PRIMITIVES} == {"load"}
            and all(outer.is_gpu and _is_lopsided(op) for op in branches)
            and ends.cover([op for op in ops if op.name == "load" and op not in body.ops])
        )
        self.hasty = _may_hasten(loop) if self.is_stream and outer.is_gpu else []
        self.is_taken: Value = TRUE  # Whether the loop as written would be here.
        self.is_sure: Value = TRUE

    def write(self, at: Rewriter) -> Values:
        """Gives the loop's results, and then whether every hasty operation had an answer."""

        def iteration(*params: Value) -> Values:
            *own, self.is_sure = params
            return *self.inline(self.original.blocks[0], *own), self.is_sure

        self.block, self.position = at.block, at.position
        results = self.like_loop(
            self.original, (*self.all_new(self.original.operands), TRUE), iteration
        )
        if self.is_stream:
            self.block.ops[-1].attr = STREAMING
        return results

    def rewrite(self, op: Op) -> Values:
        if op in self.unchecked:
            return (self.new(self.unchecked[op]),)
        if op in self.hasty:
            (result,) = self.emit(f"hasty_{op.name}", self.all_new(op.operands), (F32,))
            is_harmless = self.term(result).eq(result) | ~self.term(self.is_taken)
            self.is_sure = (is_harmless & self.is_sure).value
            return (result,)
        if op.name == "if" and self.is_stream:
            return self.both_sides(op)
        if self.plain_products and op.name == "scale":
            return (self.apply("mul", *self.all_new(op.operands)),)
        if self.plain_products and op.name == "add":
            for total, addend in (op.operands, op.operands[::-1]):
                if factors := producer(addend, "scale"):
                    return (self.apply("fma", *self.all_new((*factors, total))),)
        return super().rewrite(op)

    def both_sides(self, op: Op) -> Values:
        outer, condition, sides = self.is_taken, self.term(self.new(op.operands[0])), []
        for side, holds in zip(op.blocks, (condition, ~condition), strict=True):
            self.is_taken = (holds & outer).value
            sides.append(self.inline(side))
        self.is_taken = outer
        return [condition.select(a, b).value for a, b in zip(*sides, strict=True)]


def _is_lopsided(branch: Op) -> bool:
    """Whether it only skips a special case, as `if j != i` and `if distance > 0` do."""
    (condition,), (then, otherwise) = branch.operands, branch.blocks
    match producer(condition, "lt"):
        case (Const(value=limit), size) if limit <= _NEARLY_ZERO and size.type.is_float:
            return is_never_negative(size) and not otherwise.ops
    if producer(condition, "eq"):
        return not then.ops
    return bool(producer(condition, "ne")) and not otherwise.ops


def _may_hasten(loop: Op) -> list[Op]:
    """Its divisions and roots, unless a NaN in their place could lead a load astray."""
    ops = list(loop.blocks[0].walk())
    slow = [op for op in ops if op.name in ("div", "sqrt") and op.result.type is F32]
    affected = reachable(slow, influences(Block(ops=[loop]))) if slow else set()
    indices = (index for op in ops if op.name == "load" for index in op.indices)
    return slow if affected.isdisjoint(indices) else []
