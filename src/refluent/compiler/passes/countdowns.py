"""Makes lanes that count down from different numbers end together, instead of start together.

The reverse of a loop counts down. Once aligned, its lanes are at the same step at the same time, as
they were going forward, so the step is uniform and their accesses are consecutive.
"""

from __future__ import annotations

from collections.abc import Callable

from refluent.compiler.analysis.flow import contains, producer
from refluent.compiler.builder import Builder
from refluent.compiler.ir import COLLECTIVES, TRUE, Const, Function, Op, Value
from refluent.compiler.passes.rewrite import Rewriter, Values


def has_countdowns(kernel: Function) -> bool:
    return any(_countdowns(op) for op in kernel.body.walk())


def align_countdowns(
    kernel: Function, varies: Callable[[Value], bool], greatest: Callable[[Builder, Value], Value]
) -> Function:
    """`varies` tells if lanes can differ in a count, and `greatest` writes their maximum of it."""
    return _Alignment(varies, greatest).run(kernel)


def _countdowns(op: Op) -> list[Op]:
    """The operations that compute `count - 1 - iteration` in a loop that never stops early."""
    if op.name != "loop" or op.blocks[0].results[0] != TRUE:
        return []
    count, (body,) = op.operands[0], op.blocks
    return [
        inner
        for inner in body.walk()
        if inner.name == "sub"
        and inner.operands[1] is body.params[0]
        and producer(inner.operands[0], "add") == (count, Const(count.type, -1))
    ]


class _Alignment(Rewriter):
    def __init__(
        self, varies: Callable[[Value], bool], greatest: Callable[[Builder, Value], Value]
    ) -> None:
        super().__init__()
        self.varies = varies
        self.greatest = greatest
        self.steps: dict[Op, Value] = {}

    def rewrite(self, op: Op) -> Values:
        if op in self.steps:
            return (self.steps[op],)
        countdowns = _countdowns(op)
        if not countdowns or not self.varies(op.operands[0]) or contains(op, COLLECTIVES):
            return super().rewrite(op)
        count, *initial = self.all_new(op.operands)
        longest = self.greatest(self, count)

        def body(iteration: Value, *carried: Value) -> Values:
            step = self.term(longest) - 1 - iteration
            self.steps.update(dict.fromkeys(countdowns, step.value))

            def run() -> Values:
                return self.inline(op.blocks[0], (count - step - 1).value, *carried)[1:]

            return TRUE, *self.branch((step < count).value, run, lambda: carried)

        return self.loop(longest, initial, body)
