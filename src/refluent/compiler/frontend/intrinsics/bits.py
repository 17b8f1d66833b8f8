"""Counting and reversing bits.

As in Numba, the answer depends on the operand's width. That is 64, unless the operand is an element
of a narrower array or the result of a narrower cast.
"""

from __future__ import annotations

from refluent.compiler.dtypes import I64
from refluent.compiler.frontend.emitter import Emitter
from refluent.compiler.frontend.intrinsics.registry import Intrinsic, intrinsic, routine
from refluent.compiler.frontend.items import Item
from refluent.compiler.frontend.views import integer, number
from refluent.compiler.ir import Const, Value


@intrinsic("internal.width")
def _width(e: Emitter, item: Item) -> Const:
    x = number(e, item)
    if isinstance(x, Value) and x.op and x.op.array:
        return Const(I64, x.op.array.dtype.bits)
    return Const(I64, e.narrowed.get(id(x), (x, 64))[1])


@intrinsic("internal.popcount")
def _popcount(e: Emitter, x: Item) -> Item:
    return e.apply("popcount", integer(e, x, "A number whose bits are counted"))


width, popcount = Intrinsic("internal.width"), Intrinsic("internal.popcount")


@routine()
def low_bits(x: int, count: int) -> int:
    return x & (1 << count) - 1


@routine("simt.popc")
def popc(x: int) -> int:
    """`popc(x)`: the number of bits that are set."""
    return popcount(low_bits(x, width(x)))


@routine("simt.clz")
def clz(x: int) -> int:
    """`clz(x)`: the number of zeros above the highest set bit."""
    smeared = low_bits(x, width(x))
    for shift in (1, 2, 4, 8, 16, 32):
        smeared |= smeared >> shift
    return width(x) - popcount(smeared)


@routine("simt.ffs")
def ffs(x: int) -> int:
    """`ffs(x)`: the place of the lowest set bit, counting from 1, or 0 if there is none."""
    return popcount(x ^ (x - 1)) if x else 0


@routine("simt.brev")
def brev(x: int) -> int:
    """`brev(x)`: the bits in reverse order."""
    count = width(x)
    for shift, mask in (
        (1, 0x5555555555555555),
        (2, 0x3333333333333333),
        (4, 0x0F0F0F0F0F0F0F0F),
        (8, 0x00FF00FF00FF00FF),
        (16, 0x0000FFFF0000FFFF),
        (32, 0x00000000FFFFFFFF),
    ):
        x = (x >> shift & mask) | (x & mask) << shift
    return low_bits(x >> (64 - count), count)


@routine("method.bit_count")
def bit_count(x: int) -> int:
    return popcount(abs(x))


@routine("method.bit_length")
def bit_length(x: int) -> int:
    return 64 - clz(abs(x))
