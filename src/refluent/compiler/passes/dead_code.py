"""Removes what no output depends on: values, carried values, stores, and whole arrays.

a = load x[i]; b = exp a      ->     a = load x[i]
store y[i], a                        store y[i], a
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace

from refluent.compiler.analysis.flow import deciders, merges, reachable
from refluent.compiler.analysis.memory import storage, written
from refluent.compiler.analysis.waiting import polls
from refluent.compiler.ir import Array, Block, Function, Op, Space, Value
from refluent.compiler.operations import COLLECTIVES, OBSERVED, READS, WRITES


def remove_dead_code(function: Function, scratch: Collection[Array] = ()) -> Function:
    """The outputs are the results and the global arrays, except those in `scratch`.

    A barrier whose `attr` is a set of arrays is there only for them, and goes when their last
    write does. The function that is passed in is used up.
    """
    needs: dict[object, list[object]] = defaultdict(list)
    roots: list[object] = list(function.body.results)
    changing = written(function.body)

    def connect(block: Block, owner: Op | None) -> None:
        for op in block.ops:
            needs[op] += (*deciders(op), owner)
            for result in op.results:
                needs[result].append(op)
            for source, target in merges(op):
                needs[target].append(source)
            if op.name == "loop":
                for result, param in zip(op.results, op.blocks[0].params[1:], strict=True):
                    needs[result].append(param)
            if op.name in WRITES:
                needs[storage(op.array)].append(op)
                needs[op].append(("written", op.array))
            for result in op.results if op.name in READS else ():
                needs[result].append(storage(op.array))
            if op.name in COLLECTIVES and isinstance(op.attr, frozenset):
                for array in op.attr:
                    needs["written", array].append(op)
            elif _is_effect(op, scratch) or polls(op, changing):
                roots.append(op)
            for inner in op.blocks:
                connect(inner, op)

    connect(function.body, None)
    live = reachable(roots, needs)
    _prune(function.body, live)
    return replace(function)


def _is_effect(op: Op, scratch: Collection[Array]) -> bool:
    if op.name in WRITES:
        return op.array.space is Space.GLOBAL and op.array not in scratch
    if op.name == "check":
        return op.attr.required
    return op.name in OBSERVED or (op.name in COLLECTIVES and op.name != "shuffle")


def _prune(block: Block, live: set[object]) -> None:
    block.ops = [op for op in block.ops if op in live]
    for op in block.ops:
        if op.name == "if":
            keep = [result in live for result in op.results]
            op.results = _kept(op.results, keep)
            for side in op.blocks:
                side.results = _kept(side.results, keep)
        elif op.name == "loop":
            (body,) = op.blocks
            keep = [True, *(param in live for param in body.params[1:])]
            op.operands, op.results = _kept(op.operands, keep), _kept(op.results, keep[1:])
            body.params, body.results = _kept(body.params, keep), _kept(body.results, keep)
        for inner in op.blocks:
            _prune(inner, live)


def _kept(values: Iterable[Value], keep: Iterable[bool]) -> tuple[Value, ...]:
    return tuple(value for value, wanted in zip(values, keep, strict=True) if wanted)
