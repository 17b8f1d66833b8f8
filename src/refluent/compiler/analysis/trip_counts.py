"""Bounds a loop whose length is data by the arrays that it indexes.

    for t in range(lengths[b]):
        h = f(h, x[b, t])

The check on `t` stops the thread at the end of the row, so no more iterations can start than the
row is long, and the one that fails.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from refluent.compiler.analysis.flow import nested, producer, unchecked
from refluent.compiler.analysis.intervals import Interval
from refluent.compiler.analysis.memory import storage, written
from refluent.compiler.analysis.ranges import Linear, combine, extremes
from refluent.compiler.dtypes import I64
from refluent.compiler.ir import FOREVER, Array, Block, Builtin, Const, Function, Op, Value

_DEEPEST_INDEX = 6


class TripCounts:
    """For a launch whose arrays' shapes and whose builtins are `known`. No argument matters."""

    def __init__(self, function: Function, known: Mapping[Value, Interval]) -> None:
        self._known = {**function.launch_bounds(), **known}
        self._sizes = {n for x in function.params if isinstance(x, Array) for n in x.shape}
        self._changing = written(function.body)
        self._limits: dict[tuple[Op, Op], int] = {}  # By a check, and a loop around it.
        for op, around in nested(function.body):
            if op.name == "check" and op.attr.required and around:
                self._limits |= {(op, x): n for x, n in self._passed(op, around)}

    def most_started(self, loop: Op) -> float:
        """How many iterations one run of the loop can start."""
        return self._stopped(loop, loop.blocks[0])

    def most_busy(self, loop: Op) -> float:
        """After how many iterations it only computes, and reads what never changes."""
        return self._busy(loop, loop.blocks[0])

    def _stopped(self, loop: Op, block: Block) -> float:
        return min(
            (self._limits.get((op, loop), math.inf) + 1 for op in block.ops), default=math.inf
        )

    def _busy(self, loop: Op, block: Block) -> float:
        if any(map(self._changes, block.ops)):
            return self._stopped(loop, block)
        inner = max((self._busy(loop, x) for op in block.ops for x in op.blocks), default=0)
        return min(inner, self._stopped(loop, block))

    def _changes(self, op: Op) -> bool:
        return op.array is not None and storage(op.array) in self._changing

    def _passed(self, check: Op, loops: tuple[Op, ...]) -> Iterator[tuple[Op, int]]:
        """Loops, each with the number of its first iteration in which the check cannot pass."""
        if not (tested := producer(check.operands[1], "below")):
            return
        index, size = tested
        if not (isinstance(size, Const) or (size in self._sizes and size in self._known)):
            return
        length = size.value if isinstance(size, Const) else self._known[size][1]
        form, numbers = _form(unchecked(index)), {x.blocks[0].params[0]: x for x in loops}
        if all(x is None or isinstance(x, Builtin) or (x in numbers and form[x] > 0) for x in form):
            least = extremes(form, self._known | dict.fromkeys(numbers, (0, FOREVER.value)))[0]
            for number in numbers.keys() & form.keys():
                yield numbers[number], max(0, (length - 1 - least) // form[number] + 1)


def _form(value: Value, depth: int = _DEEPEST_INDEX) -> Linear:
    """Unlike `Ranges`, it ignores overflow, which comes long after the first failure."""
    if isinstance(value, Const):
        return {None: value.value}
    if value.op and value.type is I64 and depth and value.op.name in ("add", "sub", "mul"):
        a, b = (_form(x, depth - 1) for x in value.op.operands)
        if value.op.name != "mul":
            return combine(a, b, 1 if value.op.name == "add" else -1)
        if b.keys() == {None}:
            return combine({}, a, b[None])
    return {value: 1}
