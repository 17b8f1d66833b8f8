"""The reverse of a shuffle: each lane collects the cotangents of the lanes that read it."""

from __future__ import annotations

from refluent.compiler.builder import Builder, Term
from refluent.compiler.dtypes import I64
from refluent.compiler.ir import BLOCK_SIZE, TRUE, WARP, Const, Value

_OPPOSITE = {"up": "down", "down": "up", "xor": "xor"}


class Lanes:
    """This thread's lane, and how many lanes its warp has: the block's last may be short."""

    def __init__(self, b: Builder) -> None:
        self.builder = b
        thread = b.thread_in_block()
        self.lane = thread & (WARP - 1)
        threads = b.product(BLOCK_SIZE)
        short = (threads - (thread - self.lane)).apply("min", WARP)
        self.count = (threads & (WARP - 1)).eq(0).select(WARP, short)

    def named(self, mode: str, n: Value) -> Term:
        """The lane that a shuffle names, which need not exist."""
        if mode == "index":
            return self.builder.term(n) & (WARP - 1)
        return self.lane.apply({"up": "sub", "down": "add", "xor": "xor"}[mode], n)

    def exists(self, lane: Term) -> Term:
        return lane.apply("below", self.count)

    def fetch(self, mode: str, value: Term, n: Value) -> Term:
        """A shuffle that gives zero where the lane it names does not exist."""
        fetched = self.builder.shuffle(mode, value.value, n)
        return self.exists(self.named(mode, n)).select(fetched, 0)

    def sum(self, value: Term) -> Term:
        """The warp's total, in lane 0."""
        for distance in (16, 8, 4, 2, 1):
            value = value + self.fetch("xor", value, Const(I64, distance))
        return value


def unshuffle(b: Builder, mode: str, cotangent: Value, n: Value, uniform: bool) -> Value:
    """`uniform` says that all lanes passed the same `n`."""
    lanes, mine = Lanes(b), b.term(cotangent)
    source = lanes.named(mode, n)
    kept = lanes.exists(source).select(0, mine)  # A lane that named none read itself.
    if uniform and mode == "index":
        everything = b.shuffle("index", lanes.sum(mine).value, Const(I64, 0))
        return (kept + lanes.lane.eq(source).select(everything, 0)).value
    if uniform:
        return (kept + lanes.fetch(_OPPOSITE[mode], mine, n)).value

    def collect(reader: Value, so_far: Value) -> tuple[Value, Value]:
        reads_me = lanes.lane.eq(b.shuffle("index", source.value, reader))
        theirs = b.shuffle("index", cotangent, reader)
        return TRUE, ((reads_me & lanes.exists(b.term(reader))).select(theirs, 0) + so_far).value

    return b.loop(Const(I64, WARP), (kept.value,), collect)[0]
