"""Makes all threads reach each barrier and warp operation together.

A thread that has returned, or skips a branch, now tags along: it follows the control flow and
computes primitives, but touches no memory and has no vote. After this a reverse sweep can mirror
the barriers, and a CPU can run the code between two barriers as a loop over threads.

    if c:                           if c: store s[me], v
      store s[me], v        ->      barrier
      barrier                       if c: w = load s[0]
      w = load s[0]
"""

from __future__ import annotations

from collections import Counter
from itertools import groupby

from refluent.compiler.analysis.flow import contains, deciders, uses
from refluent.compiler.analysis.uniformity import IN_BLOCK, IN_WARP, variations
from refluent.compiler.dtypes import I64
from refluent.compiler.ir import FOREVER, TRUE, WARP, Block, Const, Function, Hint, Op, Value
from refluent.compiler.operations import BLOCK_COLLECTIVES, COLLECTIVES
from refluent.compiler.passes.rewrite import Rewriter, Values, zero
from refluent.compiler.primitives import PRIMITIVES


def converge(function: Function, *, whole_block: bool = False) -> Function:
    """With `whole_block`, warp operations too are reached by the whole block together."""
    if not any(op.name in COLLECTIVES for op in function.body.walk()):
        return function
    return Convergence(function, whole_block).run(function)


def _widest_wait(block: Block) -> int:
    """0 if its threads never wait, 1 if only for their warp, and 2 if for their block."""
    names = {op.name for op in block.walk()}
    return bool(names & COLLECTIVES) + bool(names & BLOCK_COLLECTIVES)


class Convergence(Rewriter):
    def __init__(self, function: Function, whole_block: bool) -> None:
        super().__init__()
        self.whole_block, self.are_warps_whole = whole_block, function.has_whole_warps()
        self.variation = variations(function, converged=True)
        self.uses = Counter(uses(function.body))
        self.active: Value = TRUE  # Whether this thread would really be here.

    def under(self, active: Value, block: Block, *arguments: Value) -> Values:
        outer, self.active = self.active, active
        results = self.inline(block, *arguments)
        self.active = outer
        return results

    def rewrite_all(self, ops: list[Op]) -> None:  # type: ignore[override]
        if self.active == TRUE:
            return super().rewrite_all(ops)
        for collective, group in groupby(ops, lambda op: contains(op, COLLECTIVES)):
            if collective:
                super().rewrite_all(group)
            else:
                self.guard(list(group))

    def guard(self, ops: list[Op]) -> None:
        """Runs `ops` for active threads only, except the primitives that need nothing from them."""
        guarded = Block()
        private: set[Value] = set()
        for op in ops:
            if op.name in PRIMITIVES and private.isdisjoint(op.operands):
                super().rewrite_all([op])
            else:
                guarded.ops.append(op)
                private.update(op.results)
        inner = Counter(uses(guarded))
        guarded.results = tuple(
            x for op in guarded.ops for x in op.results if self.uses[x] > inner[x]
        )
        if guarded.ops:
            skipped = [zero(x.type) for x in guarded.results]
            results = self.branch(self.active, lambda: self.under(TRUE, guarded), lambda: skipped)
            self.bind(guarded.results, results)

    def rewrite(self, op: Op) -> Values:
        if op.name in ("block_count", "ballot"):
            condition = self.apply("and", self.new(op.operands[0]), self.active)
            if op.name == "ballot" and condition == TRUE and self.are_warps_whole:
                return (Const(I64, 2**WARP - 1),)
            return self.like(op, [condition])
        if op.attr is Hint.BY_ALL:
            return self.under(TRUE, op.blocks[0])
        if not op.blocks or not contains(op, COLLECTIVES):
            return super().rewrite(op)
        in_block = self.whole_block or contains(op, BLOCK_COLLECTIVES)
        across = IN_BLOCK if in_block else IN_WARP
        if any(self.variation[x] & across for x in deciders(op)):
            return self.both_sides(op) if op.name == "if" else self.until_all_done(op, in_block)
        if op.operands[0] == FOREVER and self.active != TRUE:
            # It might never end if it ran with nobody in it.
            initial, copy = self.all_new(op.operands[1:]), super().rewrite
            return self.branch(
                self.anyone(self.active, in_block), lambda: copy(op), lambda: initial
            )
        return super().rewrite(op)

    def both_sides(self, op: Op) -> Values:
        condition = self.term(self.new(op.operands[0]))
        takers = dict(zip(op.blocks, (condition, ~condition), strict=True))
        results = {
            # What threads do on their way to return comes before the barrier that the rest wait at.
            side: self.under((takers[side] & self.active).value, side)
            for side in sorted(op.blocks, key=_widest_wait)
        }
        pairs = zip(*(results[side] for side in op.blocks), strict=True)
        return [condition.select(a, b).value for a, b in pairs]

    def until_all_done(self, op: Op, in_block: bool) -> Values:
        count, *initial = self.all_new(op.operands)

        def within_count(live: Value, iteration: Value) -> Value:
            if count == FOREVER:
                return live
            return self.apply("and", live, self.apply("lt", iteration, count))

        def body(iteration: Value, live: Value, *carried: Value) -> Values:
            iteration = self.cast(iteration, count.type)
            go_on, *after = self.under(live, op.blocks[0], iteration, *carried)
            kept = [self.apply("select", live, a, b) for a, b in zip(after, carried, strict=True)]
            live = within_count(self.apply("and", live, go_on), self.apply("add", iteration, 1))
            return self.anyone(live, in_block), live, *kept

        # A count that all threads share still limits the loop, and so the size of its tape.
        limit = FOREVER if self.variation[op.operands[0]] & IN_BLOCK else count
        return self.loop(limit, (within_count(self.active, zero(count.type)), *initial), body)[1:]

    def anyone(self, condition: Value, in_block: bool) -> Value:
        (votes,) = self.emit("block_count" if in_block else "ballot", (condition,), (I64,))
        return self.apply("ne", votes, 0)
