"""Joins accesses to neighbouring elements: the gathers of an interpolation, and sums to a row."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Hashable

from refluent.backends.cpu.strides import IRREGULAR, UNIFORM, Strides
from refluent.compiler.analysis.memory import storage
from refluent.compiler.analysis.neighbours import base_and_offset
from refluent.compiler.dtypes import F32, I32
from refluent.compiler.ir import Array, Block, Op, Vectorised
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
    """Changes the block in place. Where all lanes add to the same four consecutive elements, the
    new `add_four` sums the four values over the lanes together, in the place of the last add.
    """
    waiting: dict[tuple[Array, Hashable], dict[int, Op]] = defaultdict(dict)  # Then by offset.
    joined: dict[Op, Op | None] = {}
    for op in block.ops:
        for inner in op.blocks:
            group_sums(inner, strides, sums)
        if op in sums and op.array.dtype is F32 and strides[op.operands[0]] == UNIFORM:
            base, offset = base_and_offset(op.operands[0], exactly=True)
            row = waiting[op.array, base]
            row[offset] = op
            for start in range(offset - 3, offset + 1):
                if all(k in row for k in range(start, start + 4)):
                    four = [row.pop(k) for k in range(start, start + 4)]
                    operands = four[0].operands[0], *(x.operands[1] for x in four)
                    joined |= dict.fromkeys(four)
                    joined[op] = Op("add_four", operands, position=op.position, array=op.array)
        elif op.name == "load":
            for key in [key for key in waiting if storage(key[0]) == storage(op.array)]:
                del waiting[key]
        elif op.name not in PRIMITIVES and op.name != "check" and op not in sums:
            waiting.clear()
    block.ops = [new for op in block.ops if (new := joined.get(op, op))]
