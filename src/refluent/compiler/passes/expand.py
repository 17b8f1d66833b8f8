"""Replaces the primitives that no back end spells, using what is known about their operands.

r = mod i, 8, where i >= 0      ->      r = and i, 7
"""

from __future__ import annotations

import math
from collections import Counter

from refluent.compiler.analysis.flow import producer, uses
from refluent.compiler.dtypes import BOOL, DType
from refluent.compiler.ir import TRUE, Const, Function, Op, Value
from refluent.compiler.passes.rewrite import Rewriter, Values
from refluent.compiler.passes.simplify import Simplifier
from refluent.compiler.primitives import PRIMITIVES

_RULES = "attach", "unknown_slope"


def without_rules(function: Function) -> Function:
    """Drops the slopes that rules have attached to values, once no derivative will be taken."""
    has_rules = any(op.name in _RULES for op in function.body.walk())
    return _WithoutRules().run(function) if has_rules else function


class _WithoutRules(Rewriter):
    def rewrite(self, op: Op) -> Values:
        return self.all_new(op.operands[:1]) if op.name in _RULES else super().rewrite(op)


def expand(function: Function) -> Function:
    return _Expansion(function).run(function)


class _Expansion(Simplifier):
    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self.uses = Counter(uses(function.body))

    def rewrite(self, op: Op) -> Values:
        if op.name == "add":
            for total, addend in (op.operands, op.operands[::-1]):
                if self.uses[addend] == 1 and (factors := producer(addend, "scale")):
                    return (self.add_scaled(self.new(total), *self.all_new(factors)),)
        if op.name in ("fmin", "fmax") and (clamped := self.clamp(op, *self.all_new(op.operands))):
            return (clamped,)
        if op.name not in PRIMITIVES or (expansion := PRIMITIVES[op.name].expansion) is None:
            return super().rewrite(op)
        operands = self.all_new(op.operands)
        if op.name == "scale":
            product = self.apply("mul", *operands)
            return (self.apply("select", self.neither_zero(*operands), product, 0),)
        if op.name in ("floordiv", "mod") and (direct := self.divide(op.name, *operands)):
            return (direct,)
        return (expansion(*map(self.term, operands)).value,)

    def clamp(self, op: Op, x: Value, bound: Value) -> Value | None:
        """`fmin` or `fmax` with a constant is one comparison, which a NaN fails."""
        if not isinstance(bound, Const) or math.isnan(bound.value):
            return None
        if op.name == "fmax":
            return self.apply("select", self.apply("lt", bound, x), x, bound)
        within = self.apply("lt" if bound.value else "le", x, bound)  # min(-0.0, 0) keeps its sign.
        return self.apply("select", within, x, bound)

    def add_scaled(self, total: Value, a: Value, b: Value) -> Value:
        return self.apply("select", self.neither_zero(a, b), self.apply("fma", a, b, total), total)

    def neither_zero(self, a: Value, b: Value) -> Value:
        """Or true, where a plain product would come to the same."""
        if any(isinstance(x, Const) and math.isfinite(x.value) and x.value for x in (a, b)):
            return TRUE
        return (self.term(a).ne(0) & self.term(b).ne(0)).value

    def divide(self, name: str, a: Value, b: Value) -> Value | None:
        divisor = b.value if isinstance(b, Const) else 0
        if divisor > 0 and math.frexp(divisor)[0] == 0.5:
            if a.type.is_integer:
                mask, shift = divisor - 1, divisor.bit_length() - 1
                return self.apply("and", a, mask) if name == "mod" else self.apply("shr", a, shift)
            if divisor == 1:
                whole = self.apply("floor", a)
                fraction = self.apply("sub", a, whole)
                # Python's `inf // 1` is NaN, as its `inf % 1` is.
                finite = self.apply("eq", fraction, fraction)
                return fraction if name == "mod" else self.apply("select", finite, whole, math.nan)
        if a.type.is_integer and self.ranges.not_negative(a) and self.ranges.not_negative(b):
            return self.apply("rem" if name == "mod" else "quot", a, b)
        return None

    def primitive(self, name: str, operands: tuple[Value, ...], type: DType) -> Value:
        if name == "not":  # Simplifying a select can bring one back.
            return self.apply("xor", operands[0], True if type is BOOL else -1)
        return super().primitive(name, operands, type)
