"""Writes the shuffles and atomics with which a warp makes several adds at once.

At each round a lane hands over half of its values, so n sums take about n shuffles, not 5 n. In the
end each sum is in a lane of its own, and one atomic instruction adds them all.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from refluent.compiler.analysis.flow import producer
from refluent.compiler.builder import Builder
from refluent.compiler.dtypes import I32, I64
from refluent.compiler.ir import WARP, Array, Const, Op, Value
from refluent.compiler.passes.formulas import restate
from refluent.compiler.passes.lanes import Lanes
from refluent.compiler.passes.outer_products import OuterProduct
from refluent.compiler.passes.rewrite import Rewriter, zero
from refluent.compiler.terms import Term

ALL_LANES = WARP - 1


@dataclass(frozen=True, eq=False)
class Waiting:
    """An add that has left, in variables, its value and whether the lane came this way.

    An index is the old one if any lane can work it out, and else another variable. The value of
    one in a `product` is only the factor that they share.
    """

    site: Op
    value: Array
    flag: Array
    indices: list[Value | Array]
    product: OuterProduct | None


class LaneTables:
    """Numbers that depend on the lane alone. They are found once, in a `prologue` of the kernel."""

    def __init__(self, are_warps_whole: bool) -> None:
        self.prologue, self.are_warps_whole = Builder(), are_warps_whole
        self.lane = Lanes(self.prologue).lane
        self.bit = self._pinned((self.prologue.term(Const(I64, 1)) << self.lane).cast(I32))
        self._tables: dict[Hashable, Value] = {}

    def _pinned(self, value: Term) -> Value:
        """A vendor's compiler would compute it again at each use, but cannot move a shuffle."""
        if not self.are_warps_whole:
            return value.value
        return self.prologue.shuffle("index", value.value, self.lane.value)

    def table(self, numbers: dict[int, int]) -> Value:
        """The lane's one of these, by its number. Other lanes get anything."""
        first, last = min(numbers), max(numbers)
        start, end = numbers[first], numbers[last]
        for shift in range(ALL_LANES.bit_length()):
            step = (end - start) // max(1, (last >> shift) - (first >> shift))
            origin = start - step * (first >> shift)
            if all(x == origin + step * (lane >> shift) for lane, x in numbers.items()):
                return ((self.lane >> shift) * step + origin).value
        if (key := tuple(numbers.items())) not in self._tables:
            self._tables[key] = self._bit_by_bit(numbers)
        return self._tables[key]

    def _bit_by_bit(self, numbers: dict[int, int]) -> Value:
        b, least = self.prologue, min(numbers.values())
        found, bits = b.term(zero(I64)), (max(numbers.values()) - least).bit_length()
        for place in range(bits):
            mask = sum((x - least >> place & 1) << lane for lane, x in numbers.items())
            found |= (b.term(Const(I64, mask)) >> self.lane & 1) << place
        if bits < I32.bits:
            found = b.term(self._pinned(found.cast(I32))).cast(I64) & 2**bits - 1
        return (found + least).value


class Butterfly:
    """Writes one group's shuffles and atomics. Lanes that differ in `free` bits share addresses."""

    def __init__(
        self,
        b: Rewriter,
        tables: LaneTables,
        free: int,
        taken: dict[Array, Value],
        votes: dict[Array, Term],
    ) -> None:
        self.b, self.tables, self.free, self.taken, self.lanes = b, tables, free, taken, Lanes(b)
        self.restated: dict[Value, Value] = {}
        self.apart: list[Op] = []  # Atomics among which no two lanes can add to one element.
        lane, group = self.lanes.lane, sum(1 << k for k in range(WARP) if not k & ~free)
        self.is_here = {flag: self.is_in(mask) for flag, mask in votes.items()}
        mates = b.term(Const(I64, group)) << (lane & ~free & ALL_LANES)
        self.present = {x: mask if free == ALL_LANES else mask & mates for x, mask in votes.items()}

    def add(self, adds: Sequence[Waiting]) -> None:
        values = [self.is_here[x.flag].select(self.taken[x.value], 0) for x in adds]
        # For each lane, which add each of its values belongs to.
        owners: list[list[Waiting | None]] = [[*adds] for _ in range(WARP)]
        if product := adds[0].product:
            values = [product.total(self.b, values[0], self.lanes.lane)]
            owners = [[adds[lane] if lane < len(adds) else None] for lane in range(WARP)]
        elif not self.tables.are_warps_whole:
            values = [self.lanes.reduce("add", value) for value in values]
            owners[1:] = [[None] * len(adds)] * (WARP - 1)
        else:
            for distance in (x for x in (16, 8, 4, 2, 1) if x & self.free):
                half = (len(values) + 1) // 2
                values = self.exchange(values[:half], values[half:], distance)
                owners = [
                    [*own[half:], None][:half] if lane & distance else own[:half]
                    for lane, own in enumerate(owners)
                ]
        addresses = {x: [self.index(x, index) for index in x.indices] for x in adds}
        for place, total in enumerate(values):
            for array in dict.fromkeys(x.site.array for x in adds):
                mine = [
                    x if x and x.site.array is array else None for x in (y[place] for y in owners)
                ]
                if any(mine):
                    self.finish(array, total, mine, addresses)

    def exchange(self, lower: list[Term], upper: list[Term], distance: int) -> list[Term]:
        b, n, sums = self.b, Const(I64, distance), []
        is_upper = self.is_among([k for k in range(WARP) if k & distance])
        for low, high in zip(lower, [*upper, None], strict=False):
            kept = low if high is None else is_upper.select(high, low)
            given = low if high is None else is_upper.select(low, high)
            sums.append(kept + b.shuffle("xor", given.value, n))
        return sums

    def index(self, add: Waiting, index: Value | Array) -> tuple[Value, int]:
        """As a value and a constant to add, since neighbours often differ only by that."""
        b = self.b
        if isinstance(index, Array):
            present = self.present[add.flag]
            source = ((present & -present) - 1).apply("popcount").cast(I64)
            value = b.cast(self.taken[index], I64 if add.site.array.large else I32)
            return b.cast(b.shuffle("index", value, source.value), I64), 0
        offset = 0
        while (terms := producer(index, "check")[:1] or producer(index, "add")) and all(
            isinstance(x, Const) for x in terms[1:]
        ):
            index, offset = terms[0], offset + sum(x.value for x in terms[1:])  # type: ignore[attr-defined]
        if isinstance(index, Const):
            return zero(I64), offset + index.value
        if index not in self.restated:
            self.restated[index] = b.cast(restate(b, index, self.given), I64)
        return self.restated[index], offset

    def given(self, value: Value) -> Value | None:
        return self.b.new(value) if value.op is None or value.op.name == "ballot" else None

    def finish(
        self,
        array: Array,
        total: Term,
        owners: Sequence[Waiting | None],
        addresses: dict[Waiting, list[tuple[Value, int]]],
    ) -> None:
        """An address is valid if a lane got to its add, past the checks."""
        b, indices = self.b, []
        for axis in range(array.ndim):
            base = self.by_lane(owners, lambda x: addresses[x][axis][0])  # noqa: B023
            offsets = {lane: addresses[x][axis][1] for lane, x in enumerate(owners) if x}
            indices.append((base + self.tables.table(offsets)).value)
        is_due = self.by_lane(owners, lambda x: self.present[x.flag].value).cast(I32).ne(0)
        is_due &= self.is_among([k for k, x in enumerate(owners) if x])

        places = [tuple(place) for x, place in addresses.items() if x.site.array is array]
        bases = {tuple(base for base, _ in place) for place in places}

        def add() -> None:
            b.atomic("add", array, indices, total.value)
            if self.free == ALL_LANES and len(bases) == 1 and len({*places}) == len(places):
                self.apart.append(b.block.ops[-1])

        b.branch(is_due.value, add)

    def by_lane(self, owners: Sequence[Waiting | None], of: Callable[[Waiting], Value]) -> Term:
        lanes = defaultdict(list)
        for lane, owner in enumerate(owners):
            if owner:
                lanes[of(owner)].append(lane)
        first, *others = lanes
        chosen = self.b.term(first)
        for value in others:
            chosen = self.is_among(lanes[value]).select(value, chosen)
        return chosen

    def is_among(self, lanes: list[int]) -> Term:
        return self.is_in(self.b.term(Const(I64, sum(1 << lane for lane in lanes))))

    def is_in(self, mask: Term) -> Term:
        """It is written so that no test is left if the mask turns out to be of all lanes."""
        return (~mask.cast(I32) & self.tables.bit).eq(0)
