"""Guesses which accesses of a lowered kernel are to adjacent elements, as in any interpolation."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

from refluent.compiler.analysis.flow import producer
from refluent.compiler.analysis.memory import plain_sums, storage
from refluent.compiler.ir import COLLECTIVES, Block, Const, Function, InRun, Op, Space, Value

_DEEPEST = 8  # How many sums an index is followed through.


def unwrapped(index: Value) -> Value:
    """The `i` of `i + n if i < 0 else i`, and otherwise the index itself."""
    match producer(index, "select"):
        case (negative, _, plain) if producer(negative, "lt") == (plain, Const(plain.type, 0)):
            return plain
    return index


def base_and_offset(index: Value, depth: int = _DEEPEST) -> tuple[Hashable, int]:
    """The index as something unknown plus a constant, if it is not wrapped."""
    op = (index := unwrapped(index)).op
    if isinstance(index, Const):
        return None, index.value
    if depth and op and op.name in ("check", "cast") and op.operands[0].type.is_integer:
        return base_and_offset(op.operands[0], depth - 1)
    if not (depth and op and op.name == "add"):
        return index, 0
    (a, first), (b, second) = (base_and_offset(operand, depth - 1) for operand in op.operands)
    return (frozenset((a, b)) if a and b else a or b), first + second


def whole_runs(block: Block) -> dict[Op, list[Op]]:
    """The run of each access that is in one, unless optimisation has taken some of it away."""
    runs: dict[Hashable, list[Op]] = defaultdict(list)
    for op in block.ops:
        if isinstance(op.attr, InRun):
            runs[op.name, op.attr.run].append(op)
    return {op: run for run in runs.values() for op in run if len(run) == op.attr.length}


def paired_adds(kernel: Function) -> dict[Op, Op]:
    """Maps a float `atomic.add` in global memory to an earlier one beside it, which can wait."""
    sums, pairs = plain_sums(kernel), {}

    def visit(block: Block) -> None:
        waiting: dict[Hashable, dict[Hashable, Op]] = defaultdict(dict)  # By storage, then place.
        for op in block.ops:
            for inner in op.blocks:
                visit(inner)
            if op in sums and op.array.space is Space.GLOBAL:
                here, (base, offset) = waiting[storage(op.array)], base_and_offset(op.operands[0])
                before, own, after = ((op.array, base, offset + step) for step in (-1, 0, 1))
                if earlier := here.pop(before, None) or here.pop(after, None):
                    pairs[op] = earlier
                else:
                    here[own] = op
                continue
            for other in Block(ops=[op]).walk():
                if other.name in COLLECTIVES or other.name == "fence":
                    waiting.clear()
                elif other.array:
                    waiting.pop(storage(other.array), None)

    visit(kernel.body)
    return pairs
