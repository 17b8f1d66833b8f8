"""Privatisation: takes the contention out of a sum by having blocks add to different copies.

atomic add total[0], v     ->     atomic add copies[block % count, 0], v
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from refluent.compiler.analysis.memory import plain_sums
from refluent.compiler.dtypes import I64
from refluent.compiler.ir import FOREVER, Array, Function, Op, Value
from refluent.compiler.passes.rewrite import Rewriter, Values

MOST_COPIES = 1024


def only_added_to(function: Function) -> set[Array]:
    """The float arrays that the kernel does nothing with but add to, ignoring the old values."""
    sums = plain_sums(function)
    return {op.array for op in sums} - {op.array for op in function.body.walk() if op not in sums}


def privatise(function: Function, arrays: Collection[Array]) -> tuple[Function, dict[Array, Array]]:
    """Has blocks add to different copies of each array, which the launch sums afterwards.

    The new array's shape is two new parameters: how many copies, a power of two, and their pitch.
    """
    if not arrays:
        return function, {}
    copies = {x: replace(x, shape=(Value(I64), Value(I64))) for x in arrays}
    params, bounds = [copies.get(x, x) for x in function.params], dict(function.bounds)
    for array in copies.values():
        params += array.shape
        bounds |= {array.shape[0]: (1, MOST_COPIES), array.shape[1]: (0, FOREVER.value)}
    return replace(_Privatising(copies).run(function), params=tuple(params), bounds=bounds), copies


class _Privatising(Rewriter):
    def __init__(self, copies: dict[Array, Array]) -> None:
        super().__init__()
        self.copies = copies

    def rewrite(self, op: Op) -> Values:
        if op.array not in self.copies:
            return super().rewrite(op)
        array = self.copies[op.array]
        copy = self.block_in_grid() & (self.term(array.shape[0]) - 1)
        place = self.flat_index(self.all_new(op.indices), op.array.shape)
        return self.like(op, (copy.value, place.value, self.new(op.operands[-1])), array)
