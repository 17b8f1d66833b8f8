"""Cuts out the part of a kernel that computes some sums' terms, for another thread to run."""

from __future__ import annotations

from dataclasses import replace

from refluent.compiler.analysis.memory import storage
from refluent.compiler.ir import TAPE, Array, Block, Function, Op, Space
from refluent.compiler.operations import COLLECTIVES, OBSERVED, WRITES
from refluent.compiler.passes.dead_code import remove_dead_code
from refluent.compiler.passes.rewrite import Rewriter, Values, zero


def summing_slice(function: Function, block: Block, totals: dict[Op, Array]) -> Block | None:
    """What `block` needs to compute the value of each site, which it adds to a variable instead.

    `None` unless that has no effect, and reads nothing that the block or the sites change.
    """
    b = _Slicing(totals)
    b.block.params = block.params[:1]
    b.rewrite_all(block.ops)
    variables = set(totals.values())
    b.block.results = tuple(b.load(total, ()) for total in variables)
    remove_dead_code(replace(function, body=b.block), scratch=function.arrays())
    del b.block.ops[-len(variables) :]
    b.block.results = ()
    targets = {storage(site.array) for site in totals}
    for op in b.block.walk():
        if op.name in COLLECTIVES:
            return None
        if op.array and op.array not in variables:
            private = op.array.space is Space.LOCAL or op.array.name == TAPE
            if op.name in WRITES or private or storage(op.array) in targets:
                return None
    return b.block


class _Slicing(Rewriter):
    def __init__(self, totals: dict[Op, Array]) -> None:
        super().__init__()
        self.totals = totals

    def rewrite(self, op: Op) -> Values:
        if total := self.totals.get(op):
            value = self.new(op.operands[-1])
            self.store(total, (), self.apply("add", self.load(total, ()), value))
            return [zero(result.type) for result in op.results]
        if op.name == "check":
            op = replace(op, attr=replace(op.attr, required=False))
        return () if op.name in OBSERVED else super().rewrite(op)
