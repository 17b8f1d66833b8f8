"""What a function reads and writes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

from refluent.compiler.analysis.flow import contains, deciders, merges, nested, reachable, uses
from refluent.compiler.ir import FOREVER, TRUE, Array, Block, Function, Op, Space
from refluent.compiler.operations import BLOCK_COLLECTIVES, COLLECTIVES, WRITES

_TESTS = frozenset({"if", "select", "cast", "eq", "ne", "lt", "le", "and", "or", "not"})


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


def polls(op: Op, changing: set[Hashable]) -> list[Op]:
    """If `op` is a loop that only another thread can end, the loads by which it would find out."""
    if op.name != "loop" or op.operands[0] != FOREVER or contains(op, COLLECTIVES):
        return []
    (body,) = op.blocks
    repeated, progress = [], [body.params[0]]
    moving = set(body.params)
    for inner in body.walk():
        if inner.blocks or not moving.isdisjoint(inner.operands):
            moving.update(inner.results, *(block.params for block in inner.blocks))
            progress += () if inner.name in _TESTS else inner.results
        elif inner.name == "load" and inner.array.space is not Space.LOCAL:
            repeated.append(inner)
    changed_by_others = changing - written(body)
    repeated = [load for load in repeated if storage(load.array) in changed_by_others]
    if not repeated:
        return []
    edges, go_on = influences(Block(ops=[op])), body.results[0]
    if go_on in reachable(progress, edges):
        return []
    return [load for load in repeated if go_on in reachable([load], edges)]


def is_volatile(function: Function) -> bool:
    """Whether it has a fence or may spin on a lock or a flag, so loads must see others' stores."""
    changing = written(function.body)

    def spins(loop: Op) -> bool:
        atomics = {op.attr for op in loop.blocks[0].walk() if op.name == "atomic"}
        return bool(atomics & {"cas", "exch"} or polls(loop, changing))

    return any(
        op.name == "fence" or (op.name == "loop" and op.operands[0] == FOREVER and spins(op))
        for op in function.body.walk()
    )


def may_wait(function: Function) -> bool:
    """Whether a loop might go on until another thread acts, as a load or an atomic tells it."""
    used = set(uses(function.body))

    def is_ended_by_an_atomic(loop: Op) -> bool:
        (body,), go_on = loop.blocks, loop.blocks[0].results[0]
        news = [op.result for op in body.walk() if op.name == "atomic" and op.result in used]
        return bool(news) and go_on in reachable(news, influences(Block(ops=[loop])))

    loops = (op for op in function.body.walk() if op.name == "loop")
    open_ended = (loop for loop in loops if loop.blocks[0].results[0] != TRUE)
    return is_volatile(function) or any(map(is_ended_by_an_atomic, open_ended))


def may_spin(function: Function) -> bool:
    """Whether a thread might spin until another acts, which a new order could prevent."""
    endless = (op for op in function.body.walk() if op.name == "loop" and op.operands[0] == FOREVER)
    spins = any(BLOCK_COLLECTIVES.isdisjoint(x.name for x in op.blocks[0].ops) for op in endless)
    return spins or any(op.name == "fence" for op in function.body.walk())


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
