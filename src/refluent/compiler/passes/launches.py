"""Rewrites that change how a kernel's threads are numbered or launched.

store y[blockIdx.x], v      ->      store y[first + blockIdx.x], v      (in waves)
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from refluent.compiler.analysis.flow import producer, unchecked, uses
from refluent.compiler.dtypes import I64
from refluent.compiler.ir import (
    BLOCK,
    BLOCK_SIZE,
    GRID_SIZE,
    SHARED_BYTES,
    THREAD,
    TRUE,
    Block,
    Builtin,
    Const,
    Function,
    Op,
    Space,
    Value,
)
from refluent.compiler.operations import COLLECTIVES
from refluent.compiler.passes.rewrite import Rewriter

MOST_BLOCKS_IN_A_WAVE = 2**30


def _grid_axis(op: Op) -> int | None:
    """The axis, if `op` completes `blockIdx * blockDim + threadIdx`."""
    for start, thread in (op.operands, op.operands[::-1]) if op.name == "add" else ():
        axis = thread.axis if isinstance(thread, Builtin) else 0
        if thread is THREAD[axis] and {*producer(start, "mul")} == {BLOCK[axis], BLOCK_SIZE[axis]}:
            return axis
    return None


def ignores_blocks(body: Block) -> bool:
    """Whether a thread's place in the whole grid is all that the kernel knows of its launch."""
    partial: Counter[Value] = Counter()  # Uses of pieces of that place, other than to complete it.
    starts = [{index, size} for index, size in zip(BLOCK, BLOCK_SIZE, strict=True)]
    for op in body.walk():
        if op.name in COLLECTIVES or (op.array and op.array.space is Space.SHARED):
            return False
        if op.name == "mul" and set(op.operands) in starts:
            partial[op.result] = 0
        elif _grid_axis(op) is None:
            given = (*op.operands, *(x for block in op.blocks for x in block.results))
            partial.update(x for x in given if isinstance(x, Builtin) or x in partial)
    return not any(partial.values())


def memory_order(body: Block) -> tuple[int, ...]:
    """The grid's axes, starting with the one along which the fewest accesses are strided.

    Otherwise they go by how near they are to the ends of indices.
    """
    follows: dict[Value, set[int]] = {}
    votes, strided = [0, 0, 0], [0, 0, 0]
    for op in body.walk():
        axes = {axis for x in op.operands for axis in follows.get(x, ())}
        if (own := _grid_axis(op)) is not None:
            axes = {own}
        if op.array is None:
            follows.update(dict.fromkeys(op.results, axes))
            continue
        for depth, index in enumerate(op.indices[::-1]):
            for axis in follows.get(index, ()):
                votes[axis] += 4 >> depth
        moving = [x for x in op.indices if not isinstance(unchecked(x), Const)]
        for axis in {axis for index in moving[:-1] for axis in follows.get(index, ())}:
            strided[axis] += 1 if op.name == "load" else 2
    order = sorted(range(3), key=lambda axis: -votes[axis])
    first = min(order, key=lambda axis: (not votes[axis], strided[axis]))
    return first, *(axis for axis in order if axis != first)


def for_exactly(function: Function, counts: Sequence[Value], axes: Sequence[int]) -> Function:
    """Runs only the first `counts` threads, with the kernel's `axes` as the launch's x, y and z."""
    kinds = (THREAD, BLOCK, BLOCK_SIZE)
    b = Rewriter({kind[axis]: kind[place] for kind in kinds for place, axis in enumerate(axes)})
    inside = b.term(TRUE)
    for place, count in enumerate(counts):
        inside = inside & (b.grid_index(place) < count)
    b.branch(inside.value, lambda: b.inline(function.body))
    return replace(function, params=(*function.params, *counts), body=b.block)


def in_waves(function: Function) -> tuple[Function, tuple[Value, ...]]:
    """Makes the kernel run any range of its blocks, launched in a row.

    The new parameters are the number of the first block and the whole grid's three sizes.
    """
    first, *sizes = added = tuple(Value(I64) for _ in range(4))
    bounds = dict(function.bounds)
    b = Rewriter(dict(zip(GRID_SIZE, sizes, strict=True)))
    rest = b.term(first) + BLOCK[0]
    for axis, size in enumerate(sizes):
        is_last = all(function.bounds[later] == (1, 1) for later in GRID_SIZE[axis + 1 :])
        index = rest if is_last else rest % size
        b.values[BLOCK[axis]] = index.apply("min", function.bounds[BLOCK[axis]][1]).value
        rest = rest // size
        most = MOST_BLOCKS_IN_A_WAVE if axis == 0 else 1
        bounds[size] = function.bounds[GRID_SIZE[axis]]
        bounds[GRID_SIZE[axis]], bounds[BLOCK[axis]] = (1, most), (0, most - 1)
    bounds[first] = 0, min(2**62, math.prod(bounds[size][1] for size in sizes))
    return replace(b.run(function), params=(*function.params, *added), bounds=bounds), added


def with_shared_size(function: Function) -> tuple[Function, Value]:
    """Passes the user's dynamic shared size as a parameter, since a launch asks for more."""
    size = Value(I64)
    if SHARED_BYTES not in uses(function.body):
        return function, size
    bounds = function.bounds | {size: function.bounds[SHARED_BYTES]}
    rewritten = Rewriter({SHARED_BYTES: size}).run(function)
    return replace(rewritten, params=(*function.params, size), bounds=bounds), size
