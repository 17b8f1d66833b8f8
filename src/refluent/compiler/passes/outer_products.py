"""Sums a warp's outer products as a matrix product, where each lane's vector outlasts a loop.

This is the reverse of a dot product of a thread's own vector with a row that all threads read, as
in attention or a small dense layer. The warp transposes its vectors once. After that the lanes
need exchange only one number each, where a reduction would shuffle the whole vector.

    loop j < n:                             t0, t1, ... = the `v` of my number, in each lane
      atomic add a[j, 0], s * v0     ->     loop j < n:
      atomic add a[j, 1], s * v1              shared[lane] = s
      ...                                     atomic add a[j, lane], shared[0] * t0 + ...
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import cache

from refluent.compiler.analysis.flow import contains, defined_in, nested, producer
from refluent.compiler.analysis.memory import storage
from refluent.compiler.builder import Builder
from refluent.compiler.dtypes import I64
from refluent.compiler.ir import WARP, Array, Block, Const, Function, Hint, Op, Space, Value
from refluent.compiler.operations import COLLECTIVES
from refluent.compiler.passes.rewrite import Values
from refluent.compiler.passes.staging import shared_room
from refluent.compiler.terms import Term

SHORTEST_VECTOR = 8
FEWEST_TRIPS = 8
_MOST_BYTES_HELD = 256  # In a thread's registers, during one loop.
_PARTIAL_SUMS = 4  # So that no add waits for the one before.


@dataclass(eq=False)
class OuterProduct:
    """The `sites` add `factor` times each element of `vector`, which does not change in `loop`.

    Their number is a power of two, and the lanes work in groups of that many.
    """

    sites: list[Op]
    factor: Value
    vector: list[Value]
    loop: Op
    exchange: Array
    column: list[Term] = field(default_factory=list)  # The lane's, of its group's vectors.

    def transpose(self, b: Builder, vector: Values, lane: Term) -> None:
        column = list(map(b.term, vector))
        for distance in (1 << k for k in range(len(column).bit_length() - 1)):
            is_upper = (lane & distance).ne(0)
            for k in (k for k in range(len(column)) if not k & distance):
                low, high = column[k], column[k + distance]
                taken = b.shuffle("xor", is_upper.select(low, high).value, Const(I64, distance))
                column[k], column[k + distance] = (
                    is_upper.select(taken, low),
                    is_upper.select(high, taken),
                )
        self.column = column

    def total(self, b: Builder, factor: Term) -> Term:
        """The warp's sum for the site whose number is the lane's, modulo their count."""
        thread, length = b.thread_in_block(), len(self.column)
        b.emit("warp_barrier")
        b.emit("store", (thread.value, factor.value), attr=Hint.SCRATCH, array=self.exchange)
        b.emit("warp_barrier")
        first = thread & -length
        terms = [
            x.apply("scale", b.load(self.exchange, [(first + k).value]))
            for k, x in enumerate(self.column)
        ]
        parts = [terms[k::_PARTIAL_SUMS] for k in range(min(length, _PARTIAL_SUMS))]
        total, *others = (sum(part[1:], part[0]) for part in parts)
        total = sum(others, total)
        for distance in (x for x in (16, 8, 4, 2, 1) if x >= length):
            total += b.shuffle("xor", total.value, Const(I64, distance))
        return total


def outer_products(function: Function, sites: Collection[Op]) -> Iterator[OuterProduct]:
    """Among `sites`, at each of which all of a warp's lanes add to one address."""
    around, inside = dict(nested(function.body)), cache(lambda loop: defined_in(loop.blocks[0]))
    held, room = Counter[Op](), shared_room(function)
    threads = Const(I64, math.prod(function.fixed_block() or [0]))
    for block in (block for op in around for block in op.blocks):
        for (factor, loop), members in _sharing_factors(block, sites, around, inside).items():
            size, is_long = factor.type.itemsize, _trips(loop) >= FEWEST_TRIPS
            while is_long and len(members) >= SHORTEST_VECTOR:
                length = min(WARP, 1 << len(members).bit_length() - 1)
                chosen, members = dict(members[:length]), members[length:]
                held[loop] += length * size
                if held[loop] <= _MOST_BYTES_HELD and threads.value * size <= room:
                    room -= threads.value * size
                    vector = list(chosen.values())
                    loops = around[next(iter(chosen))]
                    outermost = next(x for x in loops if inside(x).isdisjoint(vector))
                    exchange = Array("factors", factor.type, (threads,), Space.SHARED)
                    yield OuterProduct(list(chosen), factor, vector, outermost, exchange)


def _trips(loop: Op) -> float:
    count = loop.operands[0]
    return count.value if isinstance(count, Const) else math.inf


def _sharing_factors(
    block: Block,
    sites: Collection[Op],
    around: dict[Op, tuple[Op, ...]],
    inside: Callable[[Op], set[Value]],
) -> dict[tuple[Value, Op], list[tuple[Op, Value]]]:
    """The block's sites and their lasting factors, by their other factor and innermost loop.

    Each group's adds can all wait for its last.
    """
    groups: dict[tuple[Value, Op], list[tuple[Op, Value]]] = defaultdict(list)
    if any(contains(op, {"loop", "fence", *COLLECTIVES}) for op in block.ops):
        return groups
    seen = {storage(op.array) for op in block.walk() if op.array and op not in sites}
    for op in block.ops:
        if op in sites and around[op] and storage(op.array) not in seen:
            loop, factors = around[op][-1], producer(op.operands[-1], "scale")
            for changing, lasting in (factors, factors[::-1]) if factors else ():
                if changing in inside(loop) and lasting not in inside(loop):
                    groups[changing, loop].append((op, lasting))
    return groups
