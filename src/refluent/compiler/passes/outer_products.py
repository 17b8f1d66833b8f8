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
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache

from refluent.compiler.analysis.flow import contains, defined_in, nested, producer
from refluent.compiler.analysis.memory import storage
from refluent.compiler.builder import Builder
from refluent.compiler.dtypes import I64
from refluent.compiler.ir import WARP, Array, Block, Const, Function, Hint, Op, Space, Value
from refluent.compiler.operations import COLLECTIVES
from refluent.compiler.passes.rewrite import Values
from refluent.compiler.passes.spill import shared_room
from refluent.compiler.terms import Term

SHORTEST_VECTOR = 8
FEWEST_TRIPS = 8
_MOST_BYTES_HELD = 256  # In a thread's registers, during one loop.
# Of lanes that exchange factors. A smaller one loads fewer of them, and shuffles more sums.
LARGEST_GROUP = 16
_PARTIAL_SUMS = 4  # So that no add waits for the one before.


@dataclass(eq=False)
class OuterProduct:
    """The `sites` add `factor` times each element of `vector`, which does not change in `loop`.

    Their number is a power of two. Lanes work in groups, and each has its share of the columns of
    its group's vectors.
    """

    sites: list[Op]
    factor: Value
    vector: list[Value]
    loop: Op
    exchange: Array
    columns: list[Term] = field(default_factory=list)

    @property
    def group(self) -> int:
        return min(len(self.sites), LARGEST_GROUP)

    def transpose(self, b: Builder, vector: Values, lane: Term) -> None:
        self.columns = found = list(map(b.term, vector))
        for distance in (1 << k for k in range(self.group.bit_length() - 1)):
            for k in (k for k in range(len(found)) if not k & distance):
                found[k], found[k + distance] = _swapped(
                    b, found[k], found[k + distance], lane, distance
                )

    def total(self, b: Builder, factor: Term, lane: Term) -> Term:
        """The warp's sum for the site whose number is the lane's, modulo their count."""
        thread, group = b.thread_in_block(), self.group
        b.emit("warp_barrier")
        b.emit("store", (thread.value, factor.value), attr=Hint.SCRATCH, array=self.exchange)
        b.emit("warp_barrier")
        factors = [b.load(self.exchange, [((thread & -group) + k).value]) for k in range(group)]
        terms = [x.apply("scale", factors[k % group]) for k, x in enumerate(self.columns)]
        chains = max(1, _PARTIAL_SUMS * group // len(terms))
        totals = [
            _sum([_sum(terms[first + k : first + group : chains]) for k in range(chains)])
            for first in range(0, len(terms), group)
        ]
        for distance in (x for x in (16, 8, 4, 2, 1) if x >= group):
            if distance >= len(terms):
                totals = [x + b.shuffle("xor", x.value, Const(I64, distance)) for x in totals]
            else:
                half = len(totals) // 2
                pairs = zip(totals[:half], totals[half:], strict=True)
                totals = [_sum(_swapped(b, *pair, lane, distance)) for pair in pairs]
        return totals[0]


def _sum(terms: Sequence[Term]) -> Term:
    return sum(terms[1:], terms[0])


def _swapped(b: Builder, low: Term, high: Term, lane: Term, distance: int) -> tuple[Term, Term]:
    """Of two lanes `distance` apart, the lower gets both `low`s and the upper both `high`s."""
    is_upper = (lane & distance).ne(0)
    taken = b.shuffle("xor", is_upper.select(low, high).value, Const(I64, distance))
    return is_upper.select(taken, low), is_upper.select(high, taken)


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
                # A derivative that overflows shared memory moves some of it to global memory.
                fits = threads.value * size <= room or next(iter(chosen)).array.shadow_of
                if held[loop] <= _MOST_BYTES_HELD and fits:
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
