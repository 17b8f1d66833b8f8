"""Finds the shared and local arrays that a derivative can fill again, and need not tape.

A *tile* is used in one loop alone, its home, where each iteration first stores and then loads. What
it loads before its last store must still be taped.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

from refluent.compiler.analysis.flow import contains, defined_in, nested, reachable, unchecked
from refluent.compiler.analysis.memory import influences, written
from refluent.compiler.ir import TRUE, Array, Block, Function, Op, Space, Value
from refluent.compiler.operations import BLOCK_COLLECTIVES, COLLECTIVES


class Tile(NamedTuple):
    """`leftovers` is each thread's share of the elements, or 0 if none outlasts an iteration.

    Where an iteration may store fewer than the one before, the rest are part of the loop's state.
    The `unfinished` loads are those that a store of the same iteration can follow.
    """

    home: Op
    leftovers: int
    unfinished: frozenset[Op]


def find_tiles(function: Function) -> Iterator[tuple[Array, Tile]]:
    accesses: dict[Array, list[tuple[Op, tuple[Op, ...]]]] = defaultdict(list)
    for op, loops in nested(function.body):
        if op.array is not None and op.array.space is not Space.GLOBAL and not op.array.is_dynamic:
            accesses[op.array].append((op, loops))
    for array, found in accesses.items():
        around = reduce(_common, (loops for _, loops in found))
        if not around or {op.name for op, _ in found} != {"load", "store"}:
            continue
        last = max(k for k, (op, _) in enumerate(found) if op.name == "store")
        finished = {op: x for op, x in found[last + 1 :] if _common(x, found[last][1]) == around}
        if not finished:
            continue
        unfinished = frozenset(op for op, _ in found if op.name == "load" and op not in finished)
        if array.space is Space.LOCAL:
            filled = set(_filled(around[-1].blocks[0], array))
            if all(_region(op, loops[len(around) :]) in filled for op, loops in finished.items()):
                yield array, Tile(around[-1], 0, unfinished)
        elif not contains(around[-1], BLOCK_COLLECTIVES):  # Else the block may not keep in step.
            continue
        elif _stores_alike(around[-1].blocks[0], array, _changing(function, around)):
            yield array, Tile(around[-1], 0, unfinished)
        elif len(around) == 1 and (block := function.fixed_block()):
            elements = math.prod(size.value for size in array.shape)  # type: ignore[attr-defined]
            yield array, Tile(around[0], math.ceil(elements / math.prod(block)), unfinished)


def _common(first: tuple[Op, ...], second: tuple[Op, ...]) -> tuple[Op, ...]:
    return tuple(a for a, b in zip(first, second, strict=False) if a is b)


class _Span(NamedTuple):
    """The indices from 0 up to `stop`."""

    stop: Value


def _region(access: Op, loops: tuple[Op, ...]) -> tuple[Value | _Span, ...]:
    """The elements that an access may reach, as these loops run."""
    spans = {loop.blocks[0].params[0]: _Span(loop.operands[0]) for loop in loops}
    return tuple(spans.get(unchecked(index), index) for index in access.indices)


def _filled(
    block: Block, array: Array, loops: tuple[Op, ...] = ()
) -> Iterator[tuple[Value | _Span, ...]]:
    """The regions that a block is sure to store whole."""
    for op in block.ops:
        if op.name == "loop" and op.blocks[0].results[0] == TRUE:
            yield from _filled(op.blocks[0], array, (*loops, op))
        elif op.name == "store" and op.array is array:
            indices = [*map(unchecked, op.indices)]
            if all(indices.count(loop.blocks[0].params[0]) == 1 for loop in loops):
                yield _region(op, loops)


def _changing(function: Function, loops: tuple[Op, ...]) -> set[object]:
    """What in the innermost of these loops may differ from one of its iterations to another."""
    (body,) = loops[-1].blocks
    roots: list[object] = [*body.params, *defined_in(loops[0].blocks[0]) - defined_in(body)]
    roots += written(function.body)
    roots += (x for op in body.walk() if op.name in COLLECTIVES for x in op.results)
    return reachable(roots, influences(body))


def _stores_alike(block: Block, array: Array, changing: set[object]) -> bool:
    """Whether a thread stores to the same elements each time that it runs the block."""
    for op in block.ops:
        stores = [x for x in Block(ops=[op]).walk() if x.name == "store" and x.array is array]
        if not stores:
            continue
        if op.blocks and op not in changing:
            is_alike = all(_stores_alike(inner, array, changing) for inner in op.blocks)
        else:
            places = {store.indices for store in stores}
            is_alike = places <= _always_stored(Block(ops=[op]), array) and all(
                map(changing.isdisjoint, places)
            )
        if not is_alike:
            return False
    return True


def _always_stored(block: Block, array: Array) -> set[tuple[Value, ...]]:
    places = set()
    for op in block.ops:
        if op.name == "store" and op.array is array:
            places.add(op.indices)
        elif op.name == "if":
            places |= _always_stored(op.blocks[0], array) & _always_stored(op.blocks[1], array)
    return places
