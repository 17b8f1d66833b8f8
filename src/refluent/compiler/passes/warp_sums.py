"""Where a warp's lanes add to one address, they sum first, and sum several values together.

The adds wait until the end of the iteration, so the branches around them stay as they are.
`butterfly` then writes the sums.

    if c:                                  if c: (u, v) = (a, b), else zeros
      atomic add total[j, 0], a     ->     if c holds in any lane:
      atomic add total[j, 1], b              s = the sum of u in the lower lanes, and of v above
                                             in lanes 0 and 16: atomic add total[j, lane // 16], s
"""

from __future__ import annotations

from collections import defaultdict
from functools import cache, partial

from refluent.compiler.analysis.flow import contains, parts, size
from refluent.compiler.analysis.memory import plain_sums, storage
from refluent.compiler.analysis.uniformity import AXES, IN_WARP, OVER_TIME, joint, variations
from refluent.compiler.dtypes import I64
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
from refluent.compiler.passes.butterfly import ALL_LANES, Butterfly, LaneTables, Waiting
from refluent.compiler.passes.lanes import Lanes
from refluent.compiler.passes.optimise import tidy
from refluent.compiler.passes.outer_products import OuterProduct, outer_products
from refluent.compiler.passes.promote import promote, variable
from refluent.compiler.passes.rewrite import Rewriter, Values, zero
from refluent.compiler.passes.warp_copies import copy_for_warps
from refluent.compiler.terms import Term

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
    sums = _WarpSums(function, sites)
    function = sums.run(function)
    function.body.ops[:0] = sums.tables.prologue.block.ops
    return promote(copy_for_warps(function, sums.apart))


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
        bits[axis] = ALL_LANES & ~below & (after - 1 if after.bit_count() == 1 else -1)
        stride = after
    variation, found = variations(function), {}
    for op in plain_sums(function):
        free, depends = ALL_LANES, joint(variation, op.indices)
        for axis in AXES:
            free &= ~bits[axis] if depends & axis else ALL_LANES
        is_enough = 2 ** free.bit_count() >= _FEWEST_LANES and function.has_whole_warps()
        if is_enough or free == ALL_LANES:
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


class _WarpSums(Rewriter):
    def __init__(self, function: Function, sites: dict[Op, int]) -> None:
        super().__init__()
        self.sites, self.tables = sites, LaneTables(function.has_whole_warps())
        by_all = {
            op for op, free in sites.items() if free == ALL_LANES and function.has_whole_warps()
        }
        self.products = list(outer_products(function, by_all))
        self.product_of = {site: x for x in self.products for site in x.sites}
        self.sums = plain_sums(function)
        accesses = (op for op in function.body.walk() if op.array and op not in self.sums)
        self.seen = {storage(op.array) for op in accesses}
        self.carried = {x for op in function.body.walk() for b in op.blocks for x in b.params[1:]}
        self.waiting: list[Waiting] = []
        self.apart: set[Op] = set()  # See `Butterfly`.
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
        for lasting in (x for x in self.products if x.loop is op):
            lasting.transpose(self, self.all_new(lasting.vector), Lanes(self).lane)
        if op not in self.sites:
            return super().rewrite(op)
        if (product := self.product_of.get(op)) is None:
            self.put_off([op], op.operands[-1], None)
        elif op is product.sites[-1]:
            self.put_off(product.sites, product.factor, product)
        return (zero(op.result.type),)

    def put_off(self, sites: list[Op], value: Value, product: OuterProduct | None) -> None:
        self.flag = self.flag or self.holding(TRUE)
        held = self.holding(self.new(value))
        for op in sites:
            indices = [x if self.is_common(x) else self.holding(self.new(x)) for x in op.indices]
            self.waiting.append(Waiting(op, held, self.flag, indices, product))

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
            groups[self.sites[add.site], add.value.dtype, add.product].append(add)
            for held in (add.flag, add.value, *add.indices):
                if isinstance(held, Array) and held not in taken:
                    taken[held] = self.load(held, ())
                    self.store(held, (), zero(held.dtype))
                    self.block.ops.insert(0, self.block.ops.pop())
        flags = dict.fromkeys(x.flag for x in waiting)
        votes = {x: self.term(self.emit("ballot", (taken[x],), (I64,))[0]) for x in flags}
        for (free, *_), adds in groups.items():
            self.position = adds[0].site.position
            anyone = self.term(zero(I64))
            for flag in dict.fromkeys(x.flag for x in adds):
                anyone |= votes[flag]
            with self.inside(Block()) as by_all:
                # A lane may add for another, which sees its own accesses in their order.
                is_seen = any(storage(x.site.array) in self.seen for x in adds)
                self.emit("warp_barrier") if is_seen else None
                butterfly = Butterfly(self, self.tables, free, taken, votes)
                butterfly.add(adds)
                self.apart.update(butterfly.apart)
                self.emit("warp_barrier") if is_seen else None
            sides = by_all, Block()
            self.branch(
                anyone.ne(0).value, partial(self.emit, "if", (TRUE,), (), Hint.BY_ALL, None, sides)
            )
