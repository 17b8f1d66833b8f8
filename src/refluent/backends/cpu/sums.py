"""Joins a gang's adds to consecutive elements.

Where each lane names its own row, as of a table's channels, `add_rows` adds two or four to it at
once. Where all lanes add to the same elements, `add_sums` sums over the lanes, which takes
shuffles. An outer product needs few, if its vector outlasts a loop and is transposed before it:

    loop j < n:                             t0, t1, t2, t3 = transpose_fours v0, v1, v2, v3
      atomic add a[j, 0], s * v0     ->     loop j < n:
      ...                                     add_products a[j, 0], s, t0, t1, t2, t3
      atomic add a[j, 3], s * v3
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import cache

from refluent.backends.cpu.strides import UNIFORM, Strides
from refluent.compiler.analysis.flow import defined_in, producer
from refluent.compiler.analysis.memory import plain_sums
from refluent.compiler.analysis.neighbours import (
    adjacent_adds,
    base_and_offset,
    by_last,
    in_groups,
    row_length,
)
from refluent.compiler.builder import Builder
from refluent.compiler.dtypes import F32
from refluent.compiler.ir import Block, Function, Op, Value
from refluent.compiler.passes.rewrite import Values


def group_sums(kernel: Function, strides: Strides, lanes: int) -> None:
    """Changes the kernel in place. Each group is added where its last stood."""
    _Grouping(kernel, strides, lanes).visit(kernel.body, ())


class _Grouping:
    def __init__(self, kernel: Function, strides: Strides, lanes: int) -> None:
        self.strides, self.sums = strides, plain_sums(kernel)
        self.longest = 8 if lanes == 8 else 4
        self.inside = cache(lambda loop: defined_in(loop.blocks[0]))
        self.before: dict[Op, Builder] = defaultdict(Builder)  # By loop.

    def visit(self, block: Block, loops: tuple[Op, ...]) -> None:
        for op in block.ops:
            for inner in op.blocks:
                self.visit(inner, (*loops, op) if op.name == "loop" else loops)
        found, ops = by_last(block, self.groups(block)), []
        for op in block.ops:
            if op in self.before:
                ops += self.before[op].block.ops
            if op not in found:
                ops.append(op)
            elif found[op]:
                name, operands = self.joined(found[op], loops)
                ops.append(Op(name, tuple(operands), position=op.position, array=op.array))
        block.ops = ops

    def groups(self, block: Block) -> Iterator[list[Op]]:
        for run in adjacent_adds(block, self.sums, exactly=True):
            index = run[0].operands[0]
            if run[0].array.dtype is F32 and self.strides[index] == UNIFORM:
                fours = run[: len(run) // 4 * 4]
                yield from (fours[k : k + self.longest] for k in range(0, len(fours), self.longest))
            elif run[0].array.dtype is F32 and _names_rows(index, self.strides):
                yield from in_groups(run, 4)

    def joined(self, group: list[Op], loops: tuple[Op, ...]) -> tuple[str, Values]:
        """The name and operands of the operation that makes these adds."""
        index, values = group[0].operands[0], [add.operands[1] for add in group]
        if self.strides[index] != UNIFORM:
            return "add_rows", (index, *values)
        # Its products are fused with the adds, which only a derivative leaves to the compiler.
        for factor, vector in _as_multiples(values) if group[0].array.shadow_of else ():
            if loop := next((x for x in loops if self.inside(x).isdisjoint(vector)), None):
                b, fours = self.before[loop], (vector[k : k + 4] for k in range(0, len(vector), 4))
                rows = [x for four in fours for x in b.emit("transpose_fours", four, [F32] * 4)]
                return "add_products", (index, factor, *rows)
        return "add_sums", (index, *values)


def _as_multiples(values: list[Value]) -> Iterator[tuple[Value, list[Value]]]:
    """Each factor that all these share, with their other factors."""
    products = [producer(x, "mul") for x in values]
    for factor in products[0]:
        if all(factor in pair for pair in products):
            yield factor, [pair[1 - pair.index(factor)] for pair in products]


def _names_rows(index: Value, strides: Strides) -> bool:
    """Rows that partly overlap would be slow: a load would wait for the last lane's store."""
    base, _ = base_and_offset(index, exactly=True)
    length = row_length(base, lambda term: strides[term] == UNIFORM)
    return strides[index].step not in (0, 1) and length != 1
