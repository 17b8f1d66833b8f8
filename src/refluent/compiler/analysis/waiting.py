"""Whether a thread may wait for another, as on a lock or a flag.

That cannot be decided, so each test here errs as its use allows. `is_volatile` slows every access,
and wants evidence. `may_wait` and `may_spin` only forgo an optimisation, and say yes more readily.
"""

from __future__ import annotations

from collections.abc import Hashable

from refluent.compiler.analysis.flow import contains, reachable, uses
from refluent.compiler.analysis.memory import influences, storage, written
from refluent.compiler.ir import FOREVER, TRUE, Block, Function, Op, Space
from refluent.compiler.operations import BLOCK_COLLECTIVES, COLLECTIVES

_TESTS = frozenset({"if", "select", "cast", "eq", "ne", "lt", "le", "and", "or", "not"})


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
