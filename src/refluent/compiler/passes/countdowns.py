"""Makes lanes that count down from different numbers end together, instead of start together.

The reverse of a loop counts down. Once aligned, its lanes are at the same step at the same time, as
they were going forward, so the step is uniform and their accesses are consecutive.

    loop k < n:                   longest = the greatest n in the warp
      f(n - 1 - k)        ->      loop k < longest:
                                    if longest - 1 - k < n: f(longest - 1 - k)
"""

from __future__ import annotations

from collections.abc import Callable

from refluent.compiler.analysis.flow import contains, producer
from refluent.compiler.analysis.ranges import Ranges
from refluent.compiler.analysis.uniformity import IN_WARP, variations
from refluent.compiler.builder import Builder
from refluent.compiler.ir import TRUE, Const, Function, Op, Value
from refluent.compiler.operations import COLLECTIVES
from refluent.compiler.passes.lanes import Lanes
from refluent.compiler.passes.rewrite import Rewriter, Values

Greatest = Callable[[Builder, Value, Op], Value]  # Writes the lanes' maximum of a loop's count.


def has_countdowns(kernel: Function) -> bool:
    return any(_countdowns(op) for op in kernel.body.walk())


def align_countdowns(
    kernel: Function, varies: Callable[[Value], bool], greatest: Greatest
) -> Function:
    """`varies` tells if lanes can differ in a count."""
    return _Alignment(varies, greatest).run(kernel)


def align_within_warps(kernel: Function) -> Function:
    """For a GPU. It counts on `converge` afterwards."""
    if not has_countdowns(kernel):
        return kernel
    variation, ranges = variations(kernel), Ranges(kernel.bounds)
    loops = (op for op in ranges.walk(kernel.body) if op.name == "loop")
    most = {loop: ranges.interval(loop.operands[0])[1] for loop in loops}

    def greatest(b: Builder, count: Value, loop: Op) -> Value:
        # The clamp changes nothing, but shows later passes how small the number is.
        longest = Lanes(b).greatest(count, most[loop])
        return longest.apply("min", most[loop]).apply("max", 0).value

    return align_countdowns(kernel, lambda x: bool(variation[x] & IN_WARP), greatest)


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
        and (
            producer(inner.operands[0], "add") == (count, Const(count.type, -1))
            or producer(count, "add") == (inner.operands[0], Const(count.type, 1))
        )
    ]


class _Alignment(Rewriter):
    def __init__(self, varies: Callable[[Value], bool], greatest: Greatest) -> None:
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
        longest = self.greatest(self, count, op)

        def body(iteration: Value, *carried: Value) -> Values:
            step = self.term(longest) - 1 - iteration
            self.steps.update(dict.fromkeys(countdowns, step.value))

            def run() -> Values:
                return self.inline(op.blocks[0], (count - step - 1).value, *carried)[1:]

            return TRUE, *self.branch((step < count).value, run, lambda: carried)

        return self.loop(longest, initial, body)
