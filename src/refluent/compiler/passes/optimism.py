"""Runs a loop of derivative arithmetic with plain products first.

`scale` differs from a product only where the product is NaN, and a NaN among tangents or cotangents
that matters reaches the loop's results. So a loop without effects is run again, carefully, only then.
"""

from __future__ import annotations

from refluent.compiler.analysis.flow import producer
from refluent.compiler.ir import FALSE, Function, Op
from refluent.compiler.passes.rewrite import Rewriter, Values
from refluent.compiler.primitives import PRIMITIVES

_WITHOUT_EFFECT = frozenset({"if", "load", "check", *PRIMITIVES})


def try_plain_products(function: Function) -> Function:
    return _Optimism().run(function)


class _Optimism(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.plain = False

    def rewrite(self, op: Op) -> Values:
        if self.plain:
            return self.with_plain_products(op)
        names = {inner.name for inner in op.blocks[0].walk()} if op.name == "loop" else set()
        if "scale" not in names or not names <= _WITHOUT_EFFECT:
            return super().rewrite(op)
        self.plain = True
        results = super().rewrite(op)
        self.plain = False
        spoilt, again = self.term(FALSE), super().rewrite
        for result in results:
            if result.type.is_float:
                spoilt = spoilt | self.apply("ne", result, result)
        return self.branch(spoilt.value, lambda: again(op), lambda: results)

    def with_plain_products(self, op: Op) -> Values:
        if op.name == "scale":
            return (self.apply("mul", *self.all_new(op.operands)),)
        for total, addend in (op.operands, op.operands[::-1]) if op.name == "add" else ():
            if factors := producer(addend, "scale"):
                return (self.apply("fma", *self.all_new((*factors, total))),)
        return super().rewrite(op)
