"""Joins gathers of neighbouring elements, as in an interpolation."""

from __future__ import annotations

from collections.abc import Hashable

from refluent.backends.cpu.strides import IRREGULAR, Strides
from refluent.compiler.analysis.neighbours import base_and_offset
from refluent.compiler.dtypes import F32, I32
from refluent.compiler.ir import Block, Op, Vectorised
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
