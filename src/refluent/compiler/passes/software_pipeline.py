"""Starts each iteration's loads in the one before, for launches with too few threads to hide them.

loop t < n:                 v = load x[0, i]
  v = load x[t, i]    ->    loop t < n, carrying v:
  f(v)                        following = load x[t + 1, i], if it exists
                              f(v); v = following
"""

from __future__ import annotations

from refluent.compiler.analysis.flow import defined_in, ingredients, size
from refluent.compiler.analysis.memory import storage, written
from refluent.compiler.ir import Function, Op, Space, Value
from refluent.compiler.passes.formulas import load_if_inside, restate
from refluent.compiler.passes.rewrite import Rewriter, Values, zero

SMALLEST_BODY = 48  # A compiler unrolls a smaller one, which starts the loads early too.
_MOST_LOADS = 8  # Many at once overlap with each other, and would take too many registers.


def pipeline_loads(function: Function) -> Function:
    changing, b = written(function.body), _Pipelining()
    for loop in (op for op in function.body.walk() if op.name == "loop"):
        (body,) = loop.blocks
        if size(body) < SMALLEST_BODY or any(op.name == "loop" for op in body.walk()):
            continue
        inner = defined_in(body)
        loads = [
            op
            for op in body.walk()
            if op.name == "load" and op.attr is None and op.array.space is Space.GLOBAL
            if storage(op.array) not in changing
            if ingredients(op.indices, inner) & inner == {body.params[0]}
        ]
        if 0 < len(loads) <= _MOST_LOADS:
            b.loads[loop] = loads
    return b.run(function) if b.loads else function


class _Pipelining(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.loads: dict[Op, list[Op]] = {}
        self.loaded: dict[Op, Value] = {}

    def rewrite(self, op: Op) -> Values:
        if op in self.loaded:
            return (self.loaded[op],)
        if op not in self.loads:
            return super().rewrite(op)
        operands, own = self.all_new(op.operands), len(op.operands)

        def step(*params: Value) -> Values:
            following = self.fetch(op, self.apply("add", params[0], 1))
            self.loaded |= zip(self.loads[op], params[own:], strict=True)
            return *self.inline(op.blocks[0], *params[:own]), *following

        first = self.fetch(op, zero(operands[0].type))
        return self.like_loop(op, (*operands, *first), step)[: own - 1]

    def fetch(self, loop: Op, iteration: Value) -> Values:
        (body,) = loop.blocks
        inner = defined_in(body)

        def given(value: Value) -> Value | None:
            if value is body.params[0]:
                return iteration
            return None if value in inner else self.new(value)

        return [
            load_if_inside(self, load, [restate(self, index, given) for index in load.indices])
            for load in self.loads[loop]
        ]
