"""Gives each warp its own copy of a shared array that it adds its sums to.

NVIDIA has no instruction for a float's atomic add to shared memory, and each is a loop. In a copy
of its own, a warp whose lanes add to different elements needs none. The total is also the same in
every run.

    atomic add a[j], v     ->     store copies[warp, j], copies[warp, j] + v
    load a[j]                     load copies[0, j] + load copies[1, j] + ...
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace
from functools import partial, reduce

from refluent.compiler.analysis.uniformity import IN_WARP, joint, variations
from refluent.compiler.dtypes import I64
from refluent.compiler.ir import LEAST_SHARED_BYTES, WARP, Array, Const, Function, Op, Space
from refluent.compiler.passes.rewrite import Renaming, Rewriter, Values, zero
from refluent.compiler.passes.spill import elements_of, shared_room

WARP_COPIES = "<warp copies>"  # The name of each such array.
_MOST_WARPS = 4  # A load reads every copy.


def copy_for_warps(function: Function, apart: Collection[Op]) -> Function:
    """`apart` are the adds whose lanes never meet. They stay atomics until `without_atomics`."""
    warps = math.prod(function.fixed_block() or [0]) // WARP
    if not (apart and function.has_whole_warps() and warps <= _MOST_WARPS):
        return function
    variation = variations(function)

    def rules_out(op: Op) -> bool:
        """Lanes that go down a column would wait for one bank, in every copy."""
        axes = (op.indices[:-1], op.indices[-1:])
        down, along = (joint(variation, indices) & IN_WARP for indices in axes)
        return (op.name == "atomic" and op.attr != "exch") or bool(warps > 1 and down and not along)

    others = (op for op in function.body.walk() if op.array and op not in apart)
    unsuited = {op.array for op in others if rules_out(op)}
    room, copies = shared_room(function, LEAST_SHARED_BYTES), {}
    for array in dict.fromkeys(op.array for op in function.body.walk() if op in apart):
        if array.space is Space.SHARED and not (array.is_dynamic or array in unsuited):
            more = (warps - 1) * elements_of(array, 0) * array.dtype.itemsize
            if array.shadow_of and (not more or more <= room):
                shape, room = (Const(I64, warps), *array.shape), room - more
                copies[array] = replace(array, name=WARP_COPIES, shape=shape)
    return _Copying(copies, warps).run(function) if copies else function


class _Copying(Renaming):
    def __init__(self, copies: dict[Array, Array], warps: int) -> None:
        super().__init__(copies)
        self.warps = warps

    def rewrite(self, op: Op) -> Values:
        if (copies := self.arrays.get(op.array)) is None:
            return super().rewrite(op)
        operands = self.all_new(op.operands)
        if op.attr == "add":
            return self.like(op, ((self.thread_in_block() // WARP).value, *operands), copies)
        cleared = operands if op.name == "load" else (*operands[:-1], zero(copies.dtype))
        each = [
            self.like(op, (Const(I64, k), *(cleared if k else operands)), copies)
            for k in range(self.warps)
        ]
        return [reduce(partial(self.apply, "add"), parts) for parts in zip(*each, strict=True)]


def without_atomics(function: Function) -> Function:
    has_copies = any(x.name == WARP_COPIES for x in function.arrays())
    return _Plain().run(function) if has_copies else function


class _Plain(Rewriter):
    def rewrite(self, op: Op) -> Values:
        if op.attr != "add" or op.array.name != WARP_COPIES:
            return super().rewrite(op)
        *indices, value = self.all_new(op.operands)
        before = self.load(op.array, indices)
        self.store(op.array, indices, self.apply("add", before, value))
        return (before,)
