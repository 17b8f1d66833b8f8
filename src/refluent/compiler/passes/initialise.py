"""Zeroes a kernel's shared and local arrays before it starts.

A launch and its derivative then find the same value where a thread reads what none has set.

    v = load shared[i]     ->     store shared[me], 0; store shared[me + threads], 0; ...
                                  barrier
                                  v = load shared[i]
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from refluent.compiler.builder import Builder
from refluent.compiler.dtypes import I64
from refluent.compiler.ir import (
    BLOCK_SIZE,
    SHARED_BYTES,
    TAPE,
    Array,
    Const,
    Function,
    Hint,
    Space,
    Value,
)
from refluent.compiler.operations import READS
from refluent.compiler.passes.rewrite import Rewriter, zero

_OWN_MEMORY = Space.SHARED, Space.LOCAL


def with_zeroed_memory(function: Function) -> Function:
    """Tapes need no zeros, and a pass may have zeroed an array of its own already."""
    ops = [op for op in function.body.walk() if op.array and op.array.space in _OWN_MEMORY]
    firsts = {op.array: op for op in reversed(ops)}
    arrays = [
        array
        for array in dict.fromkeys(op.array for op in ops if op.name in READS)
        if array.original.name != TAPE and firsts[array].attr is not Hint.CLEARING
    ]
    if not arrays:
        return function
    b = Rewriter()
    for array in arrays:
        fill_with_zeros(b, array)
    if any(array.space is Space.SHARED for array in arrays):
        b.emit("barrier")
    b.inline(function.body)
    return replace(function, body=b.block)


def fill_with_zeros(b: Builder, array: Array) -> None:
    """A local array, or a shared one with the whole block's help. No barrier follows."""
    nothing = zero(array.dtype.computed)

    def clear(indices: list[Value], _: Value) -> None:
        b.emit("store", (*indices, nothing), attr=Hint.CLEARING, array=array)

    for_each_element(b, array, clear)


def for_each_element(
    b: Builder, array: Array, visit: Callable[[list[Value], Value], object]
) -> None:
    """`visit` takes the indices of each of this thread's elements, and its number among those."""
    start, stop, step = b.term(Const(I64, 0)), b.product(array.shape), b.term(Const(I64, 1))
    if array.is_dynamic:
        stop = b.term(SHARED_BYTES) // array.original.dtype.itemsize
    if array.space is Space.SHARED:
        start, step = b.thread_in_block(), b.product(BLOCK_SIZE)

    def turn(iteration: Value) -> None:
        flat, indices = b.term(iteration) * step + start, []
        for size in array.shape[:0:-1]:
            indices.append((flat % size).value)
            flat = flat // size
        visit([flat.value, *indices[::-1]][: array.ndim], iteration)

    b.repeat(((stop - start + step - 1) // step).value, turn)
