"""Where a warp's lanes add to one address, they sum first, and sum several values together.

The adds wait until the end of the iteration, so the branches around them stay as they are. At each
round of shuffles a lane hands over half of its values, so n sums take about n shuffles, not 5 n.

    if c:                                  if c: (u, v) = (a, b), else zeros
      atomic add total[j, 0], a     ->     if c holds in any lane:
      atomic add total[j, 1], b              s = the sum of u in the lower lanes, and of v above
                                             in lanes 0 and 16: atomic add total[j, lane // 16], s
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

from refluent.compiler.analysis.flow import contains, parts, producer, size
from refluent.compiler.analysis.memory import plain_sums, storage
from refluent.compiler.analysis.uniformity import AXES, IN_WARP, OVER_TIME, joint, variations
from refluent.compiler.dtypes import I32, I64
from refluent.compiler.ir import (
    BLOCK_SIZE,
    TRUE,
    WARP,
    Array,
    Block,
    Const,
    Function,
    Hint,
    Op,
    Value,
)
from refluent.compiler.operations import COLLECTIVES, OBSERVED
from refluent.compiler.passes.formulas import restate
from refluent.compiler.passes.lanes import Lanes
from refluent.compiler.passes.optimise import tidy
from refluent.compiler.passes.promote import promote, variable
from refluent.compiler.passes.rewrite import Rewriter, Values, zero
from refluent.compiler.terms import Term

_ALL_LANES = WARP - 1
_FEWEST_LANES = 8  # That share an address, for this to pay.
_VALUES_AT_ONCE, _MOST_OPS_UNROLLED = 16, 640
_DEEPEST_FORMULA = 16
_UNCROSSABLE = frozenset({"loop", *COLLECTIVES, *OBSERVED})


def sum_within_warps(function: Function) -> Function:
    """It counts on `converge` afterwards, so that absent lanes pass partial sums on."""
    if not (sites := _sites(function)):
        return function
    unrolling = _Unrolling(function, sites)
    unrolled = unrolling.run(function)
    if unrolling.has_unrolled:
        function = tidy(unrolled)
        sites = _sites(function)
    return promote(_WarpSums(function, sites).run(function))


def _sites(function: Function) -> dict[Op, int]:
    """The adds, each with the bits of the lane's number that its address does not depend on."""
    bits, stride = {}, 1  # The bits that each of the thread's indices may depend on.
    for axis, length in zip(AXES, BLOCK_SIZE, strict=True):
        low, high = function.launch_bounds()[length]
        if high == 1 or (stride and stride % WARP == 0):
            bits[axis] = 0
            continue
        after = stride * low if low == high else 0  # Zero if it is not known.
        is_aligned = stride.bit_count() == 1
        below = stride - 1 if is_aligned else 0
        bits[axis] = _ALL_LANES & ~below & (after - 1 if after.bit_count() == 1 else -1)
        stride = after
    variation, found = variations(function), {}
    for op in plain_sums(function):
        free, depends = _ALL_LANES, joint(variation, op.indices)
        for axis in AXES:
            free &= ~bits[axis] if depends & axis else _ALL_LANES
        is_enough = 2 ** free.bit_count() >= _FEWEST_LANES and function.has_whole_warps()
        if is_enough or free == _ALL_LANES:
            found[op] = free
    return found


class _Unrolling(Rewriter):
    """Writes out several iterations of a short loop, so that they have sums to take together."""

    def __init__(self, function: Function, sites: dict[Op, int]) -> None:
        super().__init__()
        self.variation, self.has_unrolled = variations(function), False
        self.sites = sites if function.has_whole_warps() else {}

    def rewrite(self, op: Op) -> Values:
        if op.name != "loop" or (factor := self.factor(op)) < 4:
            return super().rewrite(op)
        self.has_unrolled, (count, *initial) = True, self.all_new(op.operands)
        left, carried = self.term(count).apply("max", 0), tuple(initial)
        done = self.term(Const(count.type, 0))
        # A loop that is shorter than the factor still takes its sums four at a time.
        for width in sorted({factor, 4, 1}, reverse=True):
            turns = left // width
            carried = self.loop(turns.value, carried, partial(self.several, op, done, width))
            done, left = done + turns * width, left - turns * width
        return carried

    def several(self, loop: Op, first: Term, width: int, turn: Value, *carried: Value) -> Values:
        start = first + self.term(turn) * width
        for place in range(width):
            carried = tuple(self.inline(loop.blocks[0], (start + place).value, *carried)[1:])
        return TRUE, *carried

    def factor(self, loop: Op) -> int:
        (body,), count = loop.blocks, loop.operands[0]
        moving = [x for x in body.walk() if x in self.sites]
        if not moving or not all(joint(self.variation, x.indices) & OVER_TIME for x in moving):
            return 1
        is_plain = body.results[0] == TRUE and not any(contains(x, _UNCROSSABLE) for x in body.ops)
        if not is_plain or self.variation[count] & IN_WARP:
            return 1
        most = min(_VALUES_AT_ONCE // len(moving), _MOST_OPS_UNROLLED // size(body))
        most = min(most, count.value) if isinstance(count, Const) else most
        return 1 << max(most, 1).bit_length() - 1


@dataclass(frozen=True, eq=False)
class _Waiting:
    """An add that has left, in variables, its value and whether the lane came this way.

    An index is the old one if any lane can work it out, and else another variable.
    """

    site: Op
    value: Array
    flag: Array
    indices: list[Value | Array]


class _WarpSums(Rewriter):
    def __init__(self, function: Function, sites: dict[Op, int]) -> None:
        super().__init__()
        self.sites, self.are_whole = sites, function.has_whole_warps()
        self.sums = plain_sums(function)
        accesses = (op for op in function.body.walk() if op.array and op not in self.sums)
        self.seen = {storage(op.array) for op in accesses}
        self.carried = {x for op in function.body.walk() for b in op.blocks for x in b.params[1:]}
        self.waiting: list[_Waiting] = []
        self.flag: Array | None = None  # Of the block that is being written.
        self.is_crossing = False  # Whether that is a branch that the waiting adds will outlast.
        self.is_common = cache(self._is_common)

    def _is_common(self, value: Value, depth: int = 0) -> bool:
        """Whether even a lane that only tags along has what it takes to compute this."""
        if value.op is None or value.op.name == "ballot":
            return value not in self.carried
        direct = None if value.op.name == "if" or depth == _DEEPEST_FORMULA else parts(value)
        return direct is not None and all(self.is_common(x, depth + 1) for x in direct)

    def inline(self, block: Block, *arguments: Value) -> Values:
        outer, self.flag = self.flag, None
        self.bind(block.params, arguments)
        for op in block.ops:
            if self.is_crossing:
                self.rewrite_all([op])
                continue
            ops = list(Block(ops=[op]).walk())
            targets = {storage(x.array) for x in ops if x in self.sites}
            targets.update(storage(x.site.array) for x in self.waiting)
            self.is_crossing = not any(
                x.name in _UNCROSSABLE
                or (x.array and x not in self.sums and storage(x.array) in targets)
                for x in ops
            )
            if not self.is_crossing or len(self.waiting) >= WARP:
                self.flush()
            self.rewrite_all([op])
            self.is_crossing = False
        if not self.is_crossing:
            self.flush()
        self.flag = outer
        return self.all_new(block.results)

    def rewrite(self, op: Op) -> Values:
        if op not in self.sites:
            return super().rewrite(op)
        self.flag = self.flag or self.holding(TRUE)
        indices = [x if self.is_common(x) else self.holding(self.new(x)) for x in op.indices]
        self.waiting.append(
            _Waiting(op, self.holding(self.new(op.operands[-1])), self.flag, indices)
        )
        return (zero(op.result.type),)

    def holding(self, value: Value) -> Array:
        held = variable(value.type)
        self.store(held, (), value)
        return held

    def flush(self) -> None:
        """The variables are cleared where the block starts, so that no loop carries them."""
        waiting, self.waiting, self.flag = self.waiting, [], None
        taken: dict[Array, Value] = {}
        groups = defaultdict(list)
        for add in waiting:
            groups[self.sites[add.site], add.value.dtype].append(add)
            for held in (add.flag, add.value, *add.indices):
                if isinstance(held, Array) and held not in taken:
                    taken[held] = self.load(held, ())
                    self.store(held, (), zero(held.dtype))
                    self.block.ops.insert(0, self.block.ops.pop())
        flags = dict.fromkeys(x.flag for x in waiting)
        votes = {x: self.term(self.emit("ballot", (taken[x],), (I64,))[0]) for x in flags}
        for (free, _), adds in groups.items():
            self.position = adds[0].site.position
            anyone = self.term(zero(I64))
            for flag in dict.fromkeys(x.flag for x in adds):
                anyone |= votes[flag]
            with self.inside(Block()) as by_all:
                # A lane may add for another, which sees its own accesses in their order.
                is_seen = any(storage(x.site.array) in self.seen for x in adds)
                self.emit("warp_barrier") if is_seen else None
                _Reduction(self, free, taken, votes).add(adds)
                self.emit("warp_barrier") if is_seen else None
            sides = by_all, Block()
            self.branch(
                anyone.ne(0).value, partial(self.emit, "if", (TRUE,), (), Hint.BY_ALL, None, sides)
            )


class _Reduction:
    """Writes one group's shuffles and atomics. Lanes that differ in `free` bits share addresses."""

    def __init__(
        self, b: _WarpSums, free: int, taken: dict[Array, Value], votes: dict[Array, Term]
    ) -> None:
        self.b, self.free, self.taken, self.lanes = b, free, taken, Lanes(b)
        self.restated: dict[Value, Value] = {}
        lane, group = self.lanes.lane, sum(1 << k for k in range(WARP) if not k & ~free)
        self.is_here = {flag: (mask >> lane & 1).ne(0) for flag, mask in votes.items()}
        mates = b.term(Const(I64, group)) << (lane & ~free & _ALL_LANES)
        self.present = {
            x: mask if free == _ALL_LANES else mask & mates for x, mask in votes.items()
        }

    def add(self, adds: Sequence[_Waiting]) -> None:
        values = [self.is_here[x.flag].select(self.taken[x.value], 0) for x in adds]
        # For each lane, which add each of its values belongs to.
        owners: list[list[_Waiting | None]] = [[*adds] for _ in range(WARP)]
        if not self.b.are_whole:
            values = [self.lanes.reduce("add", value) for value in values]
            owners[1:] = [[None] * len(adds)] * (WARP - 1)
        for distance in (16, 8, 4, 2, 1) if self.b.are_whole else ():
            if distance & self.free:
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
        is_upper = (self.lanes.lane & distance).ne(0)
        for low, high in zip(lower, [*upper, None], strict=False):
            kept = low if high is None else is_upper.select(high, low)
            given = low if high is None else is_upper.select(low, high)
            sums.append(kept + b.shuffle("xor", given.value, n))
        return sums

    def index(self, add: _Waiting, index: Value | Array) -> tuple[Value, int]:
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
        owners: Sequence[_Waiting | None],
        addresses: dict[_Waiting, list[tuple[Value, int]]],
    ) -> None:
        """An address is valid if a lane got to its add, past the checks."""
        b, indices = self.b, []
        for axis in range(array.ndim):
            base = self.by_lane(owners, lambda x: addresses[x][axis][0])  # noqa: B023
            offset = self.by_lane(owners, lambda x: Const(I64, addresses[x][axis][1]))  # noqa: B023
            indices.append((base + offset).value)
        is_due = self.by_lane(owners, lambda x: self.present[x.flag].value).ne(0)
        is_due &= self.is_among([k for k, x in enumerate(owners) if x])

        def add() -> None:
            b.atomic("add", array, indices, total.value)

        b.branch(is_due.value, add)

    def by_lane(self, owners: Sequence[_Waiting | None], of: Callable[[_Waiting], Value]) -> Term:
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
        mask = self.b.term(Const(I64, sum(1 << lane for lane in lanes)))
        return (mask >> self.lanes.lane & 1).ne(0)
