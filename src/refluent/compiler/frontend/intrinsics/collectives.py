"""Barriers, votes and shuffles. A `mask` has a bit for each lane whose vote counts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from refluent.compiler.dtypes import BOOL, F64, I32, I64, DType
from refluent.compiler.frontend.arithmetic import truth
from refluent.compiler.frontend.emitter import Emitter
from refluent.compiler.frontend.intrinsics.bits import ffs
from refluent.compiler.frontend.intrinsics.registry import FUNCTIONS, Intrinsic, intrinsic, routine
from refluent.compiler.frontend.intrinsics.threads import warp_mask
from refluent.compiler.frontend.items import NONE, Item, Member, Narrow, Static, WeakFloat, Whole
from refluent.compiler.frontend.numbers import (
    as_bool,
    as_float,
    as_integer,
    float_type,
    is_real,
    number_kind,
)
from refluent.compiler.frontend.views import integer, number
from refluent.compiler.ir import TRUE, Hint, Value
from refluent.compiler.terms import Term


@intrinsic("simt.syncthreads")
def syncthreads(e: Emitter) -> None:
    """`syncthreads()`: waits for the threads of the block that have not returned."""
    e.emit("barrier")


@intrinsic("simt.cg.this_grid")
def this_grid(e: Emitter) -> Item:
    """`cg.this_grid()`: all the launch's threads. Its `sync()` waits for them."""
    return Static(Intrinsic("internal.grid"))


@intrinsic("internal.grid.sync")
def sync_grid(e: Emitter) -> None:
    e.emit("grid_barrier")


def _count(e: Emitter, condition: Value) -> Term:
    return e.term(e.emit("block_count", (condition,), (I64,))[0])


@intrinsic("simt.syncthreads_count")
def syncthreads_count(e: Emitter, predicate: Item) -> Item:
    """`syncthreads_count(predicate)`: a barrier that counts the threads where it is true."""
    return _count(e, truth(e, predicate)).value


@intrinsic("simt.syncthreads_or")
def syncthreads_or(e: Emitter, predicate: Item) -> Item:
    """`syncthreads_or(predicate)`: a barrier that gives 1 if it is true for any thread."""
    return _count(e, truth(e, predicate)).ne(0).cast(I64).value


@intrinsic("simt.syncthreads_and")
def syncthreads_and(e: Emitter, predicate: Item) -> Item:
    """`syncthreads_and(predicate)`: a barrier that gives 1 if it is true for every thread."""
    return _count(e, e.apply("not", truth(e, predicate))).eq(0).cast(I64).value


@intrinsic("simt.syncwarp")
def syncwarp(e: Emitter, mask: Item = NONE) -> None:
    """`syncwarp(mask=None)`: waits for the threads of the warp."""
    e.emit("warp_barrier")


@intrinsic("simt.threadfence", "simt.threadfence_block")
def threadfence(e: Emitter) -> None:
    """`threadfence()`: makes this thread's writes so far visible before its later ones."""
    e.emit("fence")


@intrinsic("simt.threadfence_system")
def threadfence_system(e: Emitter) -> None:
    """`threadfence_system()`: a `threadfence()` for the host and other devices too."""
    e.emit("fence", attr=Hint.SYSTEM)


def _ballot(e: Emitter, mask: Item, condition: Value) -> Term:
    return e.term(e.emit("ballot", (condition,), (I64,))[0]) & integer(e, mask, "A mask")


@intrinsic("simt.ballot_sync")
def ballot_sync(e: Emitter, mask: Item, predicate: Item) -> Item:
    """`ballot_sync(mask, predicate)`: a bit for each lane where it is true, as an int32."""
    return warp_mask(e, _ballot(e, mask, truth(e, predicate)).value, I32)


@intrinsic("simt.any_sync")
def any_sync(e: Emitter, mask: Item, predicate: Item) -> Item:
    """`any_sync(mask, predicate)`: whether it is true in any lane."""
    return _ballot(e, mask, truth(e, predicate)).ne(0).value


@intrinsic("simt.all_sync")
def all_sync(e: Emitter, mask: Item, predicate: Item) -> Item:
    """`all_sync(mask, predicate)`: whether it is true in every lane."""
    return _ballot(e, mask, e.apply("not", truth(e, predicate))).eq(0).value


@intrinsic("simt.eq_sync")
def eq_sync(e: Emitter, mask: Item, predicate: Item) -> Item:
    """`eq_sync(mask, predicate)`: whether it is the same in every lane."""
    holds = truth(e, predicate)
    return (_ballot(e, mask, holds).eq(0) | _ballot(e, mask, e.apply("not", holds)).eq(0)).value


@intrinsic("simt.activemask")
def activemask(e: Emitter) -> Item:
    """`activemask()`: a bit for each lane that has come here, as a uint32."""
    return warp_mask(e, e.emit("ballot", (TRUE,), (I64,))[0], DType.U32)


def _shuffle(mode: str, doc: str) -> Callable[..., Item]:
    def shuffle(e: Emitter, mask: Item, value: Item, n: Item) -> Item:
        integer(e, mask, "A mask")
        x, distance = number(e, value), integer(e, n, "A lane")
        if isinstance(x, WeakFloat):
            return e.shuffle(mode, as_float(e, x, e.default_float), distance)
        if isinstance(x, Whole | Member):
            return e.shuffle(mode, as_integer(e, x), distance)
        if isinstance(x, Narrow):
            return Narrow(e.shuffle(mode, x.value, distance), x.kind)
        if x.type is BOOL:
            return as_bool(e, e.shuffle(mode, as_integer(e, x), distance))
        return e.shuffle(mode, x, distance)

    shuffle.__doc__ = doc
    return shuffle


for _name, _mode, _source in (
    ("shfl_sync", "index", "n"),
    ("shfl_up_sync", "up", "laneid - n"),
    ("shfl_down_sync", "down", "laneid + n"),
    ("shfl_xor_sync", "xor", "laneid ^ n"),
):
    _doc = f"`{_name}(mask, value, n)`: the value in lane `{_source}`, or else this lane's own."
    FUNCTIONS[f"simt.{_name}"] = _shuffle(_mode, _doc)


@intrinsic("internal.bit_pattern")
def _bit_pattern(e: Emitter, value: Item) -> Item:
    x = number(e, value)
    if not is_real(number_kind(x)):
        return as_integer(e, x)
    real = e.apply("detach", as_float(e, x, float_type(e, x)))
    return e.cast(e.primitive("bitcast", (real,), I64 if real.type is F64 else I32), I64)


@intrinsic("internal.as_mask")
def _as_mask(e: Emitter, lanes: Item) -> Item:
    return warp_mask(e, integer(e, lanes, "A mask"), I32)


ballot, shfl_sync = Intrinsic("simt.ballot_sync"), Intrinsic("simt.shfl_sync")
bit_pattern, as_mask = Intrinsic("internal.bit_pattern"), Intrinsic("internal.as_mask")


@routine("simt.match_any_sync")
def match_any_sync(mask: int, value: Any) -> int:
    """`match_any_sync(mask, value)`: a bit for each lane whose value has the same bits as this."""
    bits, same = bit_pattern(value), 0
    for lane in range(32):
        same |= int(shfl_sync(mask, bits, lane) == bits) << lane
    return as_mask(same & ballot(mask, True))


@routine("simt.match_all_sync")
def match_all_sync(mask: int, value: Any) -> tuple[int, bool]:
    """`match_all_sync(mask, value)`: `(mask, True)` if all have the same bits, or `(0, False)`."""
    bits, present = bit_pattern(value), ballot(mask, True)
    agree = ballot(mask, shfl_sync(mask, bits, ffs(present) - 1) != bits) == 0
    return as_mask(mask if agree else 0), agree
