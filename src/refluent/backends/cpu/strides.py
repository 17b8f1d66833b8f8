"""How each value changes from one lane of a gang to the next.

A value with a certain stride is held as one scalar, its first lane, and an index with a stride of 1
is a plain vector access. A stride that is only likely decides which case an access tests for.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from refluent.compiler.analysis.flow import contains
from refluent.compiler.dtypes import I32
from refluent.compiler.ir import Block, Const, Op, Value
from refluent.compiler.operations import COLLECTIVES


class Stride(NamedTuple):
    step: int | None
    certain: bool

    def doubted(self) -> Stride:
        return Stride(self.step, False)


UNIFORM, CONSECUTIVE, IRREGULAR = Stride(0, True), Stride(1, True), Stride(None, False)


class Strides:
    """The strides in `body`, given those of the values that it takes. The rest are uniform.

    They hold for the lanes that are running: a counter is uniform inside a loop that lanes leave
    at different times, and irregular after it.
    """

    def __init__(self, body: Block, given: Mapping[Value, Stride]) -> None:
        self._strides = dict(given)
        self.divergent: set[Op] = set()  # Branches and loops on which lanes may part.
        if given:
            self._visit(body)

    def __getitem__(self, value: Value) -> Stride:
        return self._strides.get(value, UNIFORM)

    def _visit(self, block: Block) -> None:
        for op in block.ops:
            if op.name == "if":
                self._visit_if(op)
            elif op.name == "loop":
                self._visit_loop(op)
            elif op.name == "check":
                self._visit_check(op)
            elif op.results:
                self._strides.update(dict.fromkeys(op.results, self._of_result(op)))

    def _visit_check(self, op: Op) -> None:
        stride = self[op.operands[0]]
        for deferred in op.blocks:
            self._visit(deferred)
            stride = _join(stride, self[deferred.results[0]])
        self._strides[op.result] = stride

    def _visit_if(self, op: Op) -> None:
        then, otherwise = op.blocks
        self._visit(then)
        self._visit(otherwise)
        pairs = zip(then.results, otherwise.results, strict=True)
        self._settle(op, op.operands, [_either(self[a], self[b]) for a, b in pairs])

    def _visit_loop(self, op: Op) -> None:
        (body,) = op.blocks
        carried = body.params[1:]
        strides = [
            _join(self._strides.get(param, self[initial]), self[initial])
            for param, initial in zip(carried, op.operands[1:], strict=True)
        ]
        while True:
            self._strides.update(zip(carried, strides, strict=True))
            self._visit(body)
            pairs = zip(strides, body.results[1:], strict=True)
            before, strides = strides, [_join(stride, self[value]) for stride, value in pairs]
            if strides == before:
                break
        self._settle(op, (op.operands[0], body.results[0]), strides)

    def _settle(self, op: Op, deciders: Iterable[Value], strides: list[Stride]) -> None:
        """Lowering has made all threads agree on whatever leads to a barrier."""
        if any(self[value] != UNIFORM for value in deciders) and not contains(op, COLLECTIVES):
            self.divergent.add(op)
            strides = [stride.doubted() for stride in strides]
        self._strides.update(zip(op.results, strides, strict=True))

    def _of_result(self, op: Op) -> Stride:
        strides = [self[value] for value in op.operands]
        if op.name in ("atomic", "transpose_fours"):
            return IRREGULAR
        if op.name in ("gang_first", "gang_max", "run_below"):
            return UNIFORM
        certain = all(stride.certain for stride in strides)
        if all(stride.step == 0 for stride in strides):
            return Stride(0, certain)
        if not op.result.type.is_integer or op.name == "load":
            return IRREGULAR
        if op.name == "select":
            return (
                _either(*strides[1:]) if strides[0] == UNIFORM else _either(*strides[1:]).doubted()
            )
        steps = [stride.step for stride in strides if stride.step is not None]
        if len(steps) < len(strides):
            return IRREGULAR
        if (step := _linear_step(op, steps)) is not None:
            return Stride(Const(op.result.type, step).value, certain)
        return Stride(_likely_step(op, steps), False)


def _linear_step(op: Op, steps: list[int]) -> int | None:
    """The step where it is exact, even if lanes overflow."""
    match op.name, op.operands:
        case "add", _:
            return steps[0] + steps[1]
        case "sub", _:
            return steps[0] - steps[1]
        case "neg", _:
            return -steps[0]
        case "mul", (Const(value=factor), _) | (_, Const(value=factor)):
            return sum(steps) * factor
        case "shl", (_, Const(value=count)):
            return steps[0] << count
        case "cast", (source,) if op.result.type is I32 or source.type.bits == 64:
            return steps[0]
    return None


def _likely_step(op: Op, steps: list[int]) -> int | None:
    """Widening, and cutting a flat index into rows and columns, mostly keep a gang together."""
    if op.name == "cast" or (op.name in ("rem", "and") and sorted(steps) == [0, 1]):
        return sum(steps)
    return 0 if op.name in ("quot", "shr") and steps == [1, 0] else None


def _join(a: Stride, b: Stride) -> Stride:
    return Stride(a.step, a.certain and b.certain) if a.step == b.step else IRREGULAR


def _either(a: Stride, b: Stride) -> Stride:
    """As `_join`, but guesses that an index which is clamped to a constant mostly is not."""
    return Stride(1, False) if {a.step, b.step} == {0, 1} else _join(a, b)
