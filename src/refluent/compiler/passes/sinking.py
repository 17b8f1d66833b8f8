"""Moves loads of shared memory down to their first use, where there are too many for registers.

A sweep first recomputes a whole iteration, and then uses its values in reverse order.

    a = load tile[0]; b = load tile[1]; ...          b = load tile[1]; f(b)
    f(b); f(a)                                ->     a = load tile[0]; f(a)
"""

from __future__ import annotations

from refluent.compiler.analysis.flow import contains, uses
from refluent.compiler.analysis.memory import storage, written
from refluent.compiler.ir import Block, Function, Op, Space, Value
from refluent.compiler.operations import COLLECTIVES, OBSERVED
from refluent.compiler.passes.rewrite import Rewriter, Values
from refluent.compiler.primitives import PRIMITIVES

MOST_HELD = 64  # So many loads in one block are left where they are.


def sink_loads(function: Function) -> Function:
    blocks = (function.body, *(x for op in function.body.walk() for x in op.blocks))
    crowded = {x for x in blocks if sum(map(_is_shared_load, x.ops)) > MOST_HELD}
    return _Sinking(crowded).run(function) if crowded else function


def _is_shared_load(op: Op) -> bool:
    return op.name == "load" and op.array.space is Space.SHARED


class _Sinking(Rewriter):
    def __init__(self, crowded: set[Block]) -> None:
        super().__init__()
        self.crowded = crowded

    def inline(self, block: Block, *arguments: Value) -> Values:
        if block in self.crowded:
            block = Block(block.params, _reordered(block), block.results)
        return super().inline(block, *arguments)


def _reordered(block: Block) -> list[Op]:
    """The operations that can wait do so until they are needed, or a load could see a change."""
    can_wait, ordered, waiting = _can_wait(block), list[Op](), dict[Value, Op]()

    def place(op: Op) -> None:
        pending = [op]
        while pending:
            needed = (waiting.pop(x) for x in uses(Block(ops=pending[-1:])) if x in waiting)
            if operand := next(needed, None):
                pending.append(operand)
            else:
                ordered.append(pending.pop())

    for op in block.ops:
        if op in can_wait:
            waiting[op.result] = op
            continue
        changed, is_ordering = written(Block(ops=[op])), contains(op, COLLECTIVES | OBSERVED)
        for load in [*filter(_is_shared_load, waiting.values())] if changed or is_ordering else ():
            if (is_ordering or storage(load.array) in changed) and load.result in waiting:
                place(waiting.pop(load.result))
        place(op)
    return [*ordered, *waiting.values()]


def _can_wait(block: Block) -> set[Op]:
    """The loads, and what is computed from them without keeping another value alive for longer."""
    first: dict[Value, int] = {}
    last: dict[Value, int] = {}
    for time, op in enumerate(block.ops):
        for value in uses(Block(ops=[op])):
            first.setdefault(value, time)
            last[value] = time
    own, found = {*block.params, *(x for op in block.ops for x in op.results)}, set()
    for op in block.ops:
        if _is_shared_load(op):
            found.add(op)
        elif op.name in PRIMITIVES and op.result in first:
            others = [x for x in op.operands if x.op not in found]
            live_on = all(x not in own or last[x] >= first[op.result] for x in others)
            if live_on and len(others) < len(op.operands):
                found.add(op)
    return found
