"""An index that moves steadily with a loop's iteration is in bounds if it is so at both ends."""

from __future__ import annotations

from refluent.compiler.analysis.flow import defined_in, producer
from refluent.compiler.builder import Term
from refluent.compiler.dtypes import I32, I64
from refluent.compiler.ir import TRUE, Op, Value
from refluent.compiler.passes.rewrite import Rewriter

_DEEPEST_INDEX = 8


class Ends:
    """Writes one test, `hold`, before a loop. Only 32-bit indices are known not to wrap round."""

    def __init__(self, b: Rewriter, loop: Op) -> None:
        (body,) = loop.blocks
        self.b, self.inner, self.iteration = b, defined_in(body), body.params[0]
        self.count = b.term(b.new(loop.operands[0])).cast(I64)
        self.hold = b.term(TRUE)
        self.unchecked: dict[Op, Value] = {}  # The checks that it stands for, with their indices.
        for op in body.walk():
            tested = producer(op.operands[1], "below") if op.name == "check" else ()
            if tested and tested[0] == op.operands[0] and tested[0].type is I32:
                index = (producer(tested[0], "wrap") or tested)[0]
                if self._degree(index) <= 1 and self._degree(tested[1]) == 0:
                    self.unchecked[op] = index
                    self._test(index, tested[1])

    def cover(self, loads: list[Op]) -> bool:
        """Makes the test prove, if it can, that these loads are safe in every iteration."""
        pairs = [
            ((producer(index, "cast") or [index])[0] if index in self.inner else index, extent)
            for load in loads
            for index, extent in zip(load.indices, load.array.shape, strict=True)
        ]
        if any(x.array.is_dynamic for x in loads) or any(self._degree(x) > 1 for x, _ in pairs):
            return False
        for index, extent in pairs:
            self._test(index, extent)
        return True

    def _test(self, index: Value, extent: Value) -> None:
        for end in (self.count * 0, self.count - 1):
            self.hold &= self._at(index, end).apply("below", self._at(extent, end))

    def _at(self, value: Value, step: Term) -> Term:
        if value is self.iteration or value not in self.inner:
            return step if value is self.iteration else self.b.term(self.b.new(value)).cast(I64)
        assert value.op is not None
        if value.op in self.unchecked:
            return self._at(self.unchecked[value.op], step)
        first, *others = (self._at(operand, step) for operand in value.op.operands)
        return first if value.op.name == "cast" else first.apply(value.op.name, *others)

    def _degree(self, value: Value, depth: int = 0) -> int:
        """Of `value` as a polynomial in the iteration, or 2 if it is no such thing."""
        if value is self.iteration or value not in self.inner:
            return int(value is self.iteration) if value.type in (I32, I64) else 2
        op = value.op
        if op is None or value.type is not I32 or depth == _DEEPEST_INDEX:
            return 2
        if op in self.unchecked:
            return self._degree(self.unchecked[op], depth + 1)
        is_cast_of_outer = op.name == "cast" and op.operands[0] not in self.inner
        if op.name not in ("add", "sub", "mul", "neg") and not is_cast_of_outer:
            return 2
        degrees = [self._degree(x, depth + 1) for x in op.operands]
        return sum(degrees) if op.name == "mul" else max(degrees)
