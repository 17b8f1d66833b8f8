"""Makes a loop that runs once of each long stretch of products between barriers and inner loops.

`versioning` works on innermost loops that can be run again, and then takes these too.

    loop t:                          loop t:
      barrier                          barrier
      many products          ->        loop once: many products
      barrier                          barrier
"""

from __future__ import annotations

from collections.abc import Collection
from itertools import groupby

from refluent.compiler.analysis.flow import contains, nested, uses
from refluent.compiler.analysis.memory import plain_sums
from refluent.compiler.analysis.products import plain_products
from refluent.compiler.dtypes import I32
from refluent.compiler.ir import TRUE, Block, Const, Function, Op, Value
from refluent.compiler.operations import BLOCK_COLLECTIVES
from refluent.compiler.passes.rewrite import Rewriter, Values, zero

FEWEST_PRODUCTS = 24  # Besides two for each value that it gives, which must be tested.
ONCE = Const(I32, 1)
_BOUNDARIES = BLOCK_COLLECTIVES | {"loop"}


def mark_stretches(function: Function) -> Function:
    divided = {x for op, around in nested(function.body) if op.name in _BOUNDARIES for x in around}
    bodies = {
        loop.blocks[0]
        for loop in divided
        if sum(op.name == "scale" for op in loop.blocks[0].walk()) >= FEWEST_PRODUCTS
    }
    return _Marking(bodies, plain_sums(function)).run(function) if bodies else function


class _Marking(Rewriter):
    def __init__(self, bodies: set[Block], sums: Collection[Op]) -> None:
        super().__init__()
        self.bodies, self.sums = bodies, sums

    def inline(self, block: Block, *arguments: Value) -> Values:
        if block not in self.bodies:
            return super().inline(block, *arguments)
        self.bind(block.params, arguments)
        parts = *(Block(ops=[op]) for op in block.ops), Block(results=block.results)
        last_uses, end = {x: time for time, part in enumerate(parts) for x in uses(part)}, 0
        for is_boundary, group in groupby(block.ops, lambda op: contains(op, _BOUNDARIES)):
            ops = list(group)
            end += len(ops)
            if is_boundary:
                self.bodies.update(x for op in ops if op.name == "if" for x in op.blocks)
            given = [x for op in ops for x in op.results if last_uses.get(x, 0) >= end]
            if is_boundary or not self.pays(ops, given):
                self.rewrite_all(ops)
            else:
                self.once(ops, given)
        return self.all_new(block.results)

    def pays(self, ops: list[Op], given: Values) -> bool:
        loop = Op("loop", (ONCE,), blocks=(Block((Value(I32),), ops, (TRUE,)),))
        return len(plain_products(loop, self.sums).products) >= FEWEST_PRODUCTS + 2 * len(given)

    def once(self, ops: list[Op], given: Values) -> None:
        body = Block(ops=ops, results=(TRUE, *given))
        initial = [zero(x.type) for x in given]
        self.bind(given, self.loop(ONCE, initial, lambda *_: self.inline(body)))
