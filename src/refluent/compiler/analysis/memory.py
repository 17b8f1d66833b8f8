"""What a function reads and writes."""

from __future__ import annotations

from collections.abc import Hashable

from refluent.compiler.analysis.flow import contains, nested
from refluent.compiler.ir import COLLECTIVES, FOREVER, Array, Block, Op, Space

WRITES = frozenset({"store", "atomic"})


def storage(array: Array) -> Hashable:
    """Arrays that may share memory have the same storage."""
    if array.aliased:
        return "aliased"
    return "dynamic" if array.is_dynamic and array.shadow_of is None else array


def written(block: Block) -> set[Hashable]:
    """The storage that `block` may change."""
    return {storage(op.array) for op in block.walk() if op.name in WRITES}


def polls(op: Op, changing: set[Hashable]) -> list[Op]:
    """If `op` is a loop that can only be waiting for another thread, the loads that it repeats."""
    if op.name != "loop" or op.operands[0] != FOREVER or contains(op, COLLECTIVES):
        return []
    (body,) = op.blocks
    repeated = []
    moving = set(body.params)
    for inner in body.walk():
        if inner.blocks or not moving.isdisjoint(inner.operands):
            moving.update(inner.results, *(block.params for block in inner.blocks))
        elif inner.name == "load" and inner.array.space is not Space.LOCAL:
            repeated.append(inner)
    changed_by_others = changing - written(body)
    return [load for load in repeated if storage(load.array) in changed_by_others]


def load_timing(block: Block) -> tuple[set[Op], set[Op]]:
    """The loads that no write to their array can come before, and those that none can follow."""
    spans: dict[Op, tuple[int, int]] = {}
    ops = list(nested(block))
    for time, (op, loops) in enumerate(ops):
        # Anything in a loop can happen at any time during the outermost one.
        whole = loops[0] if loops else op
        spans[whole] = spans.get(whole, (time, time))[0], time
    first: dict[Hashable, int] = {}
    last: dict[Hashable, int] = {}
    for time, (op, _) in enumerate(ops):
        if op.name in WRITES:
            first.setdefault(storage(op.array), time)
            last[storage(op.array)] = time
    early, late = set(), set()
    for op, loops in ops:
        if op.name == "load":
            start, end = spans[loops[0] if loops else op]
            if end < first.get(storage(op.array), len(ops)):
                early.add(op)
            if start > last.get(storage(op.array), -1):
                late.add(op)
    return early, late
