"""Makes atomic sums of floats independent of the threads' order, by adding integers instead.

Each element gets a long accumulator: a fixed-point number with a place for every bit that a float
can have, in *limbs* of 32 bits. Each limb is a 64-bit integer, so 2³¹ adds need no carry. The
element's value is what the array holds, which includes any infinity or NaN, and its accumulator.

    atomic add y[i], v     ->     atomic add limbs[k, i], the low bits of v
                                  atomic add limbs[k + 1, i], its high bits
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from refluent.compiler.analysis.memory import plain_sums, storage
from refluent.compiler.builder import Builder
from refluent.compiler.dtypes import F32, F64, I32, I64, DType
from refluent.compiler.ir import LEAST_SHARED_BYTES, TRUE, Array, Const, Function, Op, Space, Value
from refluent.compiler.passes.rewrite import Rewriter, Values, zero
from refluent.compiler.passes.spill import block_memory, elements_of, place_in, shared_room
from refluent.compiler.passes.warp_copies import WARP_COPIES

_LIMB_BITS = 32
_FRACTION_BITS = {F32: 23, F64: 52}
_LEAST_EXPONENT = {F32: -149, F64: -1074}
LIMBS = {F32: 9, F64: 66}


def exactly_summable(function: Function) -> set[Array]:
    """The arrays that are added to, and have no other atomics but a derivative's exchanges."""
    sums = plain_sums(function)
    found = {op.array for op in sums if op.array.dtype in LIMBS and op.array.name != WARP_COPIES}
    homes = {storage(array): array for array in found}
    for op in function.body.walk():
        if op.array and (home := homes.get(storage(op.array))):
            is_taken = op.attr == "exch" and home.shadow_of is not None
            if op.array is not home or (op.name == "atomic" and op not in sums and not is_taken):
                found -= {home, op.array}
    return found


def sum_exactly(function: Function) -> tuple[Function, dict[Array, Array]]:
    """Also gives the new parameters, each with the array that it holds the limbs of.

    Those of a global array must start at zero, and the launch must then add their `total` to it.
    """
    limbs, summable = {}, exactly_summable(function)
    room = shared_room(function, LEAST_SHARED_BYTES)  # Limbs beyond it go to global memory.
    for array in (x for x in function.arrays() if x in summable):
        shape = Const(I64, LIMBS[array.dtype]), *array.shape
        own = Array(array.name, I64, shape, array.space, large=array.space is Space.GLOBAL)
        if array.space is Space.SHARED:
            size = elements_of(array, 0) * LIMBS[array.dtype] * I64.itemsize
            own, room = (own, room - size) if size < room else (block_memory(array, I64), room)
        limbs[array] = own
    added = {own: x for x, own in limbs.items() if own.space is Space.GLOBAL}
    pitches = [size for own, x in added.items() if x.space is Space.SHARED for size in own.shape]
    params = (*function.params, *added, *pitches)
    return replace(_Exact(limbs).run(function), params=params), added


def total(b: Builder, dtype: DType, limb: Callable[[Value], Value]) -> Value:
    """An accumulator's value, from a function that reads a limb."""

    def add(number: Value, so_far: Value, unit: Value) -> Values:
        part = b.term(limb(number)).cast(F64) * unit
        return TRUE, (part + so_far).value, b.apply("mul", unit, 2.0**_LIMB_BITS)

    start = zero(F64), Const(F64, math.ldexp(1, _LEAST_EXPONENT[dtype]))
    return b.cast(b.loop(Const(I64, LIMBS[dtype]), start, add)[0], dtype)


class _Exact(Rewriter):
    def __init__(self, limbs: dict[Array, Array]) -> None:
        super().__init__()
        self.limbs = limbs

    def place(self, op: Op, number: Value) -> Values:
        indices = self.all_new(op.indices)
        if op.array.space is self.limbs[op.array].space:
            return number, *indices
        block, element = place_in(self, op.array, indices)
        return block, (self.term(element) * LIMBS[op.array.dtype] + number).value

    def rewrite(self, op: Op) -> Values:
        if (limbs := self.limbs.get(op.array)) is None:
            return super().rewrite(op)
        if op.attr == "add":
            value = self.term(self.new(op.operands[-1]))
            is_finite = (value - value).eq(0).value
            self.branch(is_finite, partial(self.add, op), partial(self.as_it_is, op))
            return (zero(op.result.type),)

        def visit(number: Value) -> Value:
            if op.name == "load":
                return self.load(limbs, self.place(op, number))
            if op.name == "atomic":
                return self.atomic("exch", limbs, self.place(op, number), zero(I64))
            self.store(limbs, self.place(op, number), zero(I64))
            return zero(I64)

        plain = op if op.name == "atomic" else replace(op, attr=None)  # No longer in a vector.
        results, rest = (
            self.like(plain, self.all_new(op.operands)),
            total(self, op.array.dtype, visit),
        )
        return [self.apply("add", result, rest) for result in results]

    def as_it_is(self, op: Op) -> None:
        self.like(op, self.all_new(op.operands))

    def add(self, op: Op) -> None:
        value, dtype = self.new(op.operands[-1]), op.array.dtype
        fraction = _FRACTION_BITS[dtype]
        bits = self.term(self.primitive("bitcast", (value,), I32 if dtype is F32 else I64)).cast(
            I64
        )
        exponent = (bits & 2 ** (dtype.bits - 1) - 1) >> fraction
        digits = (bits & 2**fraction - 1) | exponent.ne(0).cast(I64) << fraction
        lowest = (exponent - 1).apply("max", 0)  # The place of the last digit.
        first, shift, mask = lowest // _LIMB_BITS, lowest % _LIMB_BITS, 2**_LIMB_BITS - 1
        higher = digits >> _LIMB_BITS - shift
        parts = [digits << shift & mask, higher & mask, higher >> _LIMB_BITS]

        def add_part(number: Value, part: Value) -> None:
            self.atomic("add", self.limbs[op.array], self.place(op, number), part)

        for number, part in enumerate(parts[: 2 if dtype is F32 else 3]):
            signed = (bits < 0).select(-part, part).value
            self.branch(part.ne(0).value, partial(add_part, (first + number).value, signed))
