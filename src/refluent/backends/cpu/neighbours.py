"""Joins accesses to neighbouring elements: the gathers of an interpolation, and sums to a row."""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterator

from refluent.backends.cpu.strides import IRREGULAR, UNIFORM, Strides
from refluent.compiler.analysis.neighbours import (
    adjacent_adds,
    base_and_offset,
    by_last,
    in_groups,
    row_length,
)
from refluent.compiler.dtypes import F32, I32
from refluent.compiler.ir import Block, Op, Value, Vectorised
from refluent.compiler.primitives import PRIMITIVES

_FARTHEST = 64  # How many operations a load may be delayed by.


def pair_neighbours(block: Block, strides: Strides) -> None:
    """Changes the block in place. The new `load_pair` takes two indices and gives two elements.

    It tests whether they really are neighbours, so a wrong guess here only costs time.
    """
    ops: list[Op] = []
    unpaired: dict[Hashable, Op] = {}
    for op in block.ops:
        for inner in op.blocks:
            pair_neighbours(inner, strides)
        ops.append(op)
        if op.name != "load" or op.array.dtype is not F32 or isinstance(op.attr, Vectorised):
            continue
        if (index := op.operands[0]).type is I32 and strides[index] == IRREGULAR:
            base, offset = base_and_offset(index)
            for step in (-1, 1):
                earlier = unpaired.pop((op.array, base, offset + step), None)
                if earlier and _join(ops, earlier, in_order=step < 0):
                    break
            else:
                unpaired[op.array, base, offset] = op
    block.ops = ops


def _join(ops: list[Op], earlier: Op, in_order: bool) -> bool:
    """Delays a load, and what is computed from it, until the last of `ops`, if nothing can tell."""
    if earlier not in ops[-_FARTHEST:]:
        return False
    start, later = ops.index(earlier, -_FARTHEST), ops[-1]
    late, staying, delayed = {earlier.result}, [], []
    for op in ops[start + 1 : -1]:
        if op.name in PRIMITIVES and not late.isdisjoint(op.operands):
            late.add(op.result)
            delayed.append(op)
        elif op.name in ("check", "load", "load_pair", *PRIMITIVES) and late.isdisjoint(
            op.operands
        ):
            staying.append(op)
        else:
            return False
    if not late.isdisjoint(later.operands):
        return False
    low, high = (earlier, later) if in_order else (later, earlier)
    pair = Op(
        "load_pair", low.operands + high.operands, low.results + high.results, array=low.array
    )
    low.result.op = high.result.op = pair
    ops[start:] = [*staying, pair, *delayed]
    return True


def group_sums(block: Block, strides: Strides, sums: Container[Op]) -> None:
    """Changes the block in place. It joins adds to consecutive elements, where the last stood.

    Where all lanes add to the same four, `add_four` sums over the lanes. Where each names its own
    row, as of a table's channels, `add_rows` adds two or four to it at once.
    """
    for op in block.ops:
        for inner in op.blocks:
            group_sums(inner, strides, sums)

    def groups() -> Iterator[list[Op]]:
        for run in adjacent_adds(block, sums, exactly=True):
            index, found = run[0].operands[0], in_groups(run, 4)
            if run[0].array.dtype is F32 and strides[index] == UNIFORM:
                yield from (group for group in found if len(group) == 4)
            elif run[0].array.dtype is F32 and _names_rows(index, strides):
                yield from found

    def joined(op: Op, group: list[Op]) -> Op:
        index = group[0].operands[0]
        name = "add_four" if strides[index] == UNIFORM else "add_rows"
        values = (add.operands[1] for add in group)
        return Op(name, (index, *values), position=op.position, array=op.array)

    found = by_last(block, groups())
    staying = (op for op in block.ops if found.get(op, True))
    block.ops = [joined(op, found[op]) if op in found else op for op in staying]


def _names_rows(index: Value, strides: Strides) -> bool:
    """Rows that partly overlap would be slow: a load would wait for the last lane's store."""
    base, _ = base_and_offset(index, exactly=True)
    length = row_length(base, lambda term: strides[term] == UNIFORM)
    return strides[index].step not in (0, 1) and length != 1
