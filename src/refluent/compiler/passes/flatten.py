"""The last pass: every array gets one axis, and only primitives that back ends spell remain.

load x[i, j]     ->     load x[i * width + j]
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

from refluent.compiler.analysis.flow import uses
from refluent.compiler.analysis.magnitudes import is_never_tiny
from refluent.compiler.analysis.memory import storage
from refluent.compiler.dtypes import F32, I32, I64
from refluent.compiler.ir import FOREVER, Array, Const, Function, Hint, Op, Space, Value
from refluent.compiler.operations import COLLECTIVES
from refluent.compiler.passes.dead_code import remove_dead_code
from refluent.compiler.passes.expand import expand
from refluent.compiler.passes.rewrite import Rewriter, Values
from refluent.compiler.passes.spill import ALIGNMENT
from refluent.compiler.sizes import round_up
from refluent.compiler.verify import verify


@dataclass(frozen=True)
class Lowered:
    """A kernel for a back end, and what a launch must know to call it."""

    kernel: Function
    params: tuple[Array | Value, ...]  # What each of the kernel's parameters stands for.
    lengths: dict[Value, Array]  # New parameters: the number of elements in an array.
    static_bytes: int
    dynamic_scales: dict[Value, int]  # New parameters: offsets of shadows of dynamic shared arrays.
    # New parameters from `exact_sums` and `spill`, each with the array that it is for.
    limbs: dict[Array, Array] = field(default_factory=dict)
    spilled: dict[Array, Array] = field(default_factory=dict)
    arrivals: Array | None = None  # The new parameter from `grid_barriers`.

    def shared_layout(self, dynamic_bytes: int) -> tuple[int, dict[Value, int]]:
        """The size of a block's shared buffer, and the values of the offsets into it."""
        end, offsets = self.static_bytes + dynamic_bytes, {}
        for offset, scale in self.dynamic_scales.items():
            offsets[offset] = _aligned(end)
            end = offsets[offset] + scale * dynamic_bytes
        return end, offsets


def flatten(function: Function) -> Lowered:
    flattening = _Flattening(function)
    kernel = lower_scalar(flattening.run(function))
    for op in kernel.body.walk():
        if op.name in ("add", "sub", "mul", "neg") and op.result.type is I32:
            op.attr = Hint.NO_WRAP  # So that a C compiler can fold it into addresses.
        elif op.name == "rsqrt" and op.result.type is F32 and is_never_tiny(op.operands[0]):
            op.attr = Hint.NORMAL  # NVIDIA's one instruction is then enough, in place of four.
    used = {*uses(kernel.body), *kernel.arrays(), *flattening.lengths, *flattening.offsets}
    declared = (*function.params, *flattening.lengths, *flattening.offsets)
    flat = {x: flattening.arrays.get(x, x) if isinstance(x, Array) else x for x in declared}
    params = {x: new for x, new in flat.items() if new in used}
    kernel.params = tuple(params.values())
    verify(kernel)
    return Lowered(
        kernel, tuple(params), flattening.lengths, flattening.static_bytes, flattening.offsets
    )


def lower_scalar(function: Function) -> Function:
    """Leaves only primitives that back ends spell, which is all that a scalar function needs."""
    return remove_dead_code(expand(function))


def _aligned(size: int) -> int:
    return round_up(size, ALIGNMENT)


class _Flattening(Rewriter):
    """Gives every array one axis, and every shared one its place."""

    def __init__(self, function: Function) -> None:
        super().__init__(function.fixed_values())
        self.static_bytes = 0
        self.offsets: dict[Value, int] = {}
        self.lengths: dict[Value, Array] = {}
        self.with_atomics = {op.array for op in function.body.walk() if op.name == "atomic"}
        static_first = sorted(function.arrays(), key=lambda array: array.is_dynamic)
        self.arrays = {array: self.flat(array) for array in static_first}

    def flat(self, array: Array) -> Array:
        sizes = [size.value for size in array.shape if isinstance(size, Const)]
        shape = (Const(I64, math.prod(sizes)),) if len(sizes) == array.ndim else (FOREVER,)
        data = None if array.data is None else array.data.reshape(-1)
        flat = replace(array, shape=shape, strides=None, data=data)
        if array.space is Space.GLOBAL and array in self.with_atomics and array.strides is None:
            # A back end may give each worker its own copy to add to.
            flat.shape = (Value(I64),)
            self.lengths[flat.shape[0]] = array
        if array.space is Space.SHARED:
            flat.offset = Const(I64, self.static_bytes)
            if not array.is_dynamic:
                self.static_bytes += _aligned(math.prod(sizes) * array.dtype.itemsize)
            elif storage(array) is array:
                flat.offset = Value(I64)
                self.offsets[flat.offset] = array.dtype.itemsize // array.original.dtype.itemsize
        return flat

    def rewrite(self, op: Op) -> Values:
        if op.name in COLLECTIVES and isinstance(op.attr, frozenset):
            return self.like(replace(op, attr=None), self.all_new(op.operands))
        if op.array is None:
            return super().rewrite(op)
        array, type = op.array, I64 if op.array.large else I32
        indices = [self.cast(index, type) for index in self.all_new(op.indices)]
        offset = self.term(Const(type, 0))
        for axis, index in enumerate(indices):
            if array.strides is not None:
                offset = offset + self.term(index) * self.cast(array.strides[axis], type)
            else:
                offset = offset * self.cast(self.new(array.shape[axis]), type) + index
        values = self.all_new(op.operands[array.ndim :])
        return self.like(op, (offset.value, *values), self.arrays[array])
