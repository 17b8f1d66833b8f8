"""Moves shared arrays that do not fit on the chip to global memory, with a row for each block.

load shared[i, j]     ->     load spilled[block, i * width + j]
"""

from __future__ import annotations

import math
from dataclasses import replace

from refluent.compiler.analysis.memory import storage
from refluent.compiler.builder import Builder
from refluent.compiler.dtypes import I64, DType
from refluent.compiler.ir import Array, Const, Function, Op, Space, Value
from refluent.compiler.passes.rewrite import Renaming, Values
from refluent.compiler.sizes import round_up

ALIGNMENT = 16
_MOST_SHARED_BYTES = 40 * 1024  # What passes may fill, with the kernel's own arrays.


def block_memory(shared: Array, dtype: DType) -> Array:
    """Its shape is two new parameters: the number of blocks, and the length of a row."""
    return Array(shared.name, dtype, (Value(I64), Value(I64)), large=True)


def place_in(b: Builder, shared: Array, indices: Values) -> tuple[Value, Value]:
    element = b.flat_index([b.cast(index, I64) for index in indices], shared.shape)
    return b.block_in_grid().value, element.value


def elements_of(shared: Array, dynamic_bytes: int) -> int:
    if shared.is_dynamic:
        return dynamic_bytes // shared.original.dtype.itemsize
    return math.prod(size.value for size in shared.shape if isinstance(size, Const))


def bytes_of(array: Array) -> float:
    """Infinite if only the launch settles its size."""
    sizes = [x.value if isinstance(x, Const) else math.inf for x in array.shape]
    return math.prod(sizes) * array.dtype.itemsize


def shared_room(function: Function, limit: int = _MOST_SHARED_BYTES) -> float:
    """The bytes of shared memory that a pass may add, on any GPU."""
    own = (array for array in function.arrays() if array.space is Space.SHARED)
    return limit - sum(map(bytes_of, own))


def spill(function: Function, room: int, dynamic_bytes: int) -> tuple[Function, dict[Array, Array]]:
    """Shadows go first, the largest first. It also gives each new parameter, with its array."""

    def size(array: Array) -> int:
        return round_up(elements_of(array, dynamic_bytes) * array.dtype.itemsize, ALIGNMENT)

    own = [x for x in function.arrays() if x.space is Space.SHARED and storage(x) is x]
    needed, moved = sum(map(size, own)) + round_up(dynamic_bytes, ALIGNMENT), {}
    for array in sorted(own, key=lambda x: (x.shadow_of is None, -size(x))):
        if needed > room:
            needed, moved[array] = needed - size(array), block_memory(array, array.dtype)
    params = (*function.params, *(x for new in moved.values() for x in (new, *new.shape)))
    return replace(_Spilling(moved).run(function), params=params), {y: x for x, y in moved.items()}


class _Spilling(Renaming):
    def rewrite(self, op: Op) -> Values:
        if op.array not in self.arrays:
            return super().rewrite(op)
        place = place_in(self, op.array, self.all_new(op.indices))
        values = self.all_new(op.operands[op.array.ndim :])
        return self.like(op, (*place, *values), self.arrays[op.array])
