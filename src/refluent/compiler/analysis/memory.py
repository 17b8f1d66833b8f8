"""What a function reads and writes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

from refluent.compiler.analysis.flow import deciders, merges, nested, uses
from refluent.compiler.ir import Array, Block, Function, Op, Space
from refluent.compiler.operations import WRITES


def storage(array: Array) -> Hashable:
    """Arrays that may share memory have the same storage."""
    if array.aliased:
        return "aliased"
    return "dynamic" if array.is_dynamic and array.shadow_of is None else array


def written_arrays(block: Block) -> set[Array]:
    return {op.array for op in block.walk() if op.name in WRITES}


def written(block: Block) -> set[Hashable]:
    """The storage that `block` may change."""
    return set(map(storage, written_arrays(block)))


def plain_sums(function: Function) -> set[Op]:
    """The float `atomic.add`s between threads whose old value nothing uses."""
    used = set(uses(function.body))
    return {
        op
        for op in function.body.walk()
        if op.name == "atomic" and op.attr == "add" and op.result not in used
        if op.array.dtype.is_float and op.array.space is not Space.LOCAL
    }


def influences(block: Block) -> dict[object, list[object]]:
    """What each value, operation and storage can affect, through data, memory or control.

    An operation is affected by what decides whether it runs, and by its operands.
    """
    edges: dict[object, list[object]] = defaultdict(list)
    for op in block.walk():
        for value in deciders(op):
            edges[value].append(op)
        for source, target in merges(op):
            edges[source].append(target)
        edges[op] += (*op.results, *(inner for body in op.blocks for inner in body.ops))
        if op.name in WRITES:
            edges[op].append(storage(op.array))
        if op.array is not None:
            edges[storage(op.array)] += op.results
    return edges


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
