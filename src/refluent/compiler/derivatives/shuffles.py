"""The reverse of a shuffle: each lane collects the cotangents of the lanes that read it."""

from __future__ import annotations

from refluent.compiler.builder import Builder
from refluent.compiler.dtypes import I64
from refluent.compiler.ir import TRUE, WARP, Const, Value
from refluent.compiler.passes.lanes import Lanes

_OPPOSITE = {"up": "down", "down": "up", "xor": "xor"}


def unshuffle(b: Builder, mode: str, cotangent: Value, n: Value, uniform: bool) -> Value:
    """`uniform` says that all lanes passed the same `n`."""
    lanes, mine = Lanes(b), b.term(cotangent)
    source = lanes.named(mode, n)
    kept = lanes.exists(source).select(0, mine)  # A lane that named none read itself.
    if uniform and mode == "index":
        return (kept + lanes.lane.eq(source).select(lanes.reduce("add", mine), 0)).value
    if uniform:
        return (kept + lanes.fetch(_OPPOSITE[mode], mine, n)).value

    def collect(reader: Value, so_far: Value) -> tuple[Value, Value]:
        reads_me = lanes.lane.eq(b.shuffle("index", source.value, reader))
        theirs = b.shuffle("index", cotangent, reader)
        return TRUE, ((reads_me & lanes.exists(b.term(reader))).select(theirs, 0) + so_far).value

    return b.loop(Const(I64, WARP), (kept.value,), collect)[0]
