"""Counter-based random numbers: pure functions of their arguments, so a derivative replays them.

The generator is Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011). `seed` is its key, and
`index` and `draw` are the halves of its counter.
"""

from __future__ import annotations

import math
from typing import Any

from refluent.compiler.dtypes import DType
from refluent.compiler.frontend.emitter import Emitter
from refluent.compiler.frontend.intrinsics.registry import Intrinsic, intrinsic, routine
from refluent.compiler.frontend.items import Item
from refluent.compiler.frontend.numbers import as_float
from refluent.compiler.frontend.objects import ScalarType
from refluent.compiler.frontend.views import number

LOW = 0xFFFFFFFF
int64, uint64 = ScalarType(DType.I64), ScalarType(DType.U64)


@intrinsic("internal.as_data")
def _as_data(e: Emitter, x: Item) -> Item:
    """A float in the precision of the kernel's tensors."""
    return as_float(e, number(e, x), e.default_float)


as_data = Intrinsic("internal.as_data")


@routine()
def halves(x: int) -> tuple[int, int]:
    word = uint64(x | 0)  # The `|` refuses a float.
    return word & LOW, word >> 32


@routine("simt.random.bits")
def bits(seed: int, index: int, draw: int = 0) -> tuple[int, int, int, int]:
    """`random.bits(seed, index, draw=0)`: four independent integers in `[0, 2**32)`."""
    key0, key1 = halves(seed)
    a, b, c, d = halves(index) + halves(draw)
    for _ in (0,) * 10:
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = second >> 32 ^ b ^ key0, second & LOW, first >> 32 ^ d ^ key1, first & LOW
        key0, key1 = key0 + 0x9E3779B9 & LOW, key1 + 0xBB67AE85 & LOW
    return int64(a), int64(b), int64(c), int64(d)


@routine()
def unit(word: int) -> Any:
    """A multiple of 2**-24 in `[0, 1)`, which is the same number in either precision."""
    return as_data(word >> 8) * 2.0**-24


@routine("simt.random.uniform")
def uniform(seed: int, index: int, draw: int = 0) -> float:
    """`random.uniform(seed, index, draw=0)`: a float in `[0, 1)`."""
    return unit(bits(seed, index, draw)[0])


@routine("simt.random.normal")
def normal(seed: int, index: int, draw: int = 0) -> float:
    """`random.normal(seed, index, draw=0)`: a float with mean 0 and variance 1."""
    _, radius, angle, _ = bits(seed, index, draw)
    return math.sqrt(-2 * math.log(1 - unit(radius))) * math.cos(math.tau * unit(angle))


@routine("simt.random.integer")
def integer(n: int, seed: int, index: int, draw: int = 0) -> int:
    """`random.integer(n, seed, index, draw=0)`: an integer in `[0, n)`."""
    _, _, low, high = bits(seed, index, draw)
    return (high >> 1 << 32 | low) % (n | 0)
