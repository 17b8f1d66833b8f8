"""Building blocks for code in which the lanes of a warp work together."""

from __future__ import annotations

from refluent.compiler.builder import Builder
from refluent.compiler.dtypes import I64
from refluent.compiler.ir import BLOCK_SIZE, TRUE, WARP, Const, Value
from refluent.compiler.terms import Term

_MOST_VOTES_UNROLLED = 9


class Lanes:
    """This thread's lane, and how many lanes its warp has: the block's last may be short."""

    def __init__(self, b: Builder) -> None:
        self.builder = b
        thread = b.thread_in_block()
        self.lane = thread & (WARP - 1)
        threads = b.product(BLOCK_SIZE)
        short = (threads - (thread - self.lane)).apply("min", WARP)
        self.are_whole = (threads & (WARP - 1)).eq(0)
        self.count = self.are_whole.select(WARP, short)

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

    def reduce(self, name: str, value: Term) -> Term:
        """The warp's sum, or its maximum with 0, in every lane."""
        for distance in (16, 8, 4, 2, 1):
            value = value.apply(name, self.fetch("xor", value, Const(I64, distance)))
        # In a short warp only the first lane has seen them all.
        first = self.builder.shuffle("index", value.value, Const(I64, 0))
        return self.are_whole.select(value, first)

    def greatest(self, value: Value, most: int) -> Term:
        """Of the lanes that have come this way, and 0. Votes show that all lanes get the same."""
        b = self.builder

        def any_reaches(threshold: Term) -> Term:
            (votes,) = b.emit("ballot", ((threshold <= value).value,), (I64,))
            return b.term(votes).ne(0)

        def with_bit(found: Term, bit: Term | int) -> Term:
            return any_reaches(more := found | bit).select(more, found)

        found, one = b.term(Const(value.type, 0)), b.term(Const(value.type, 1))
        if most.bit_length() <= _MOST_VOTES_UNROLLED:
            for bit in reversed(range(most.bit_length())):
                found = with_bit(found, 1 << bit)
            return found

        def widen(place: Value, _: Value) -> tuple[Value, Value]:
            return any_reaches(one << place << 1).value, place

        def narrow(done: Value, found: Value) -> tuple[Value, Value]:
            return TRUE, with_bit(b.term(found), one << top - done).value

        top = b.term(b.loop(Const(value.type, value.type.bits - 2), [found.value], widen)[0])
        return b.term(b.loop((top + 1).value, [found.value], narrow)[0])
