"""Reads and clears an element with one atomic, in a loop that also adds to its array atomically.

The reverse of a dynamic programme does this in every round. A GPU runs plain stores and atomics on
the same memory several times more slowly than atomics alone.

    g = load dx[i]        ->        g = atomic exch dx[i], 0
    store dx[i], 0
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

from refluent.compiler.ir import Block, Const, Function, Op, Space
from refluent.compiler.passes.rewrite import Rewriter, Values
from refluent.compiler.primitives import PRIMITIVES


def use_exchanges(function: Function) -> Function:
    loops = (op.blocks[0] for op in function.body.walk() if op.name == "loop")
    stores = {load: store for body in loops for load, store in _clearings(body)}
    return _Exchanging(stores).run(function) if stores else function


def _clearings(body: Block) -> Iterator[tuple[Op, Op]]:
    added_to = {
        op.array
        for op in body.walk()
        if op.name == "atomic" and op.attr == "add" and op.array.space is Space.GLOBAL
        if op.array.dtype.is_float and op.array.dtype is op.array.dtype.computed
    }
    for block in (body, *(x for op in body.walk() for x in op.blocks)) if added_to else ():
        for load, store in pairwise(op for op in block.ops if op.name not in PRIMITIVES):
            if (
                (load.name, load.attr, store.name, store.attr) == ("load", None, "store", None)
                and load.array in added_to
                and (load.array, load.indices) == (store.array, store.indices)
                and isinstance(store.operands[-1], Const)
            ):
                yield load, store


class _Exchanging(Rewriter):
    def __init__(self, stores: dict[Op, Op]) -> None:
        super().__init__()
        self.stores, self.dropped = stores, set(stores.values())

    def rewrite(self, op: Op) -> Values:
        if op in self.stores:
            value = self.stores[op].operands[-1]
            return (self.atomic("exch", op.array, self.all_new(op.indices), value),)
        return () if op in self.dropped else super().rewrite(op)
