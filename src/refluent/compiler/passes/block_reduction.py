"""Block reduction: where many threads add to one address in a loop, each gets addresses of its own.

This is the reverse of every thread reading `a[j]`. The threads put what `f` needs in shared memory.
Each then takes some of the `j`, sums `f` over its group in a register, and adds once, as a
hand-written gradient of a pair sum or a tiled product does.

    loop j < n:                        shared[me] = v; barrier
      atomic add a[j], f(v, j)   ->    loop j = me, me + threads, ... < n:
                                         total = sum of f(shared[k], j) over the threads k
                                         atomic add a[j], total
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, replace

from refluent.compiler.analysis.flow import contains, defined_in, ingredients, uses
from refluent.compiler.analysis.memory import plain_sums, storage
from refluent.compiler.analysis.uniformity import ACROSS_WARPS, AXES, IN_BLOCK, joint, variations
from refluent.compiler.builder import Builder
from refluent.compiler.dtypes import I64
from refluent.compiler.ir import (
    BLOCK_SIZE,
    THREAD,
    TRUE,
    Array,
    Block,
    Builtin,
    Const,
    Function,
    Op,
    Space,
    Value,
)
from refluent.compiler.operations import COLLECTIVES
from refluent.compiler.passes.converge import Convergence
from refluent.compiler.passes.formulas import restate
from refluent.compiler.passes.loops import in_branches
from refluent.compiler.passes.promote import promote, variable
from refluent.compiler.passes.rewrite import Renaming, Rewriter, Values, zero
from refluent.compiler.passes.slicing import summing_slice
from refluent.compiler.terms import Term, bare

_FEWEST_THREADS = 8  # That add to one address, for this to pay.
_FEWEST_TRIPS = 8
_MOST_SHARED_BYTES = 40 * 1024

Field = tuple[Array, Const]  # A column of an array that has a row for each thread.

_WIDEST_LOAD = 16  # In bytes.


@dataclass(frozen=True)
class _Exchange:
    """The `attr` of the barrier that stands for the new loops. Its operands are `inputs`."""

    sums: list[_Sums]
    inputs: dict[Value, int]  # What they use from outside the loop, and its variation.


def reduce_within_blocks(function: Function) -> Function:
    block = function.fixed_block()
    if block is None or not (sites := plain_sums(function)):
        return function
    choosing = _Choosing(function, sites, block)
    planned = choosing.run(function)
    if not choosing.moved:
        return function
    return promote(_Padding(choosing.tiles).run(_Exchanging(planned, block).run(planned)))


class _Choosing(Rewriter):
    """Takes the chosen atomics out of their loops, and leaves an exchange after each loop."""

    def __init__(self, function: Function, sites: set[Op], sizes: tuple[int, ...]) -> None:
        super().__init__()
        self.function = function
        self.sites = sites
        self.sizes = sizes
        self.variation = variations(function)
        self.moved: set[Op] = set()
        self.tiles: set[Array] = set()  # Shared arrays that the new loops read.

    def rewrite(self, op: Op) -> Values:
        if op in self.moved:
            return (zero(op.result.type),)
        exchange = self.plan(op) if op.name == "loop" else None
        if exchange:
            self.moved.update(site for sums in exchange.sums for site in sums.totals)
            read = (x.array for sums in exchange.sums for x in sums.body.walk() if x.array)
            self.tiles.update(array for array in read if array.space is Space.SHARED)
        results = super().rewrite(op)
        if exchange:
            self.emit("barrier", self.all_new(exchange.inputs), attr=exchange)
        return results

    def plan(self, loop: Op) -> _Exchange | None:
        (body,), count = loop.blocks, loop.operands[0]
        if (
            body.results[0] != TRUE
            or self.variation[count] & IN_BLOCK
            or contains(loop, COLLECTIVES)
        ):
            return None
        if isinstance(count, Const) and count.value < _FEWEST_TRIPS:
            return None
        inner, groups = defined_in(body), defaultdict(list)
        # An add cannot wait for the loop's end if anything else in the loop might notice.
        noticed = {storage(x.array) for x in body.walk() if x.array and x not in self.sites}
        for site in (*body.ops, *in_branches(body)):
            may_wait = site in self.sites and storage(site.array) not in noticed
            if may_wait and all(_is_formula(x, inner, body) for x in site.indices):
                groups[self.idle_axes(site)].append(site)
        found = [
            sums
            for axes, sites in groups.items()
            if math.prod(self.sizes[axis] for axis in axes) >= _FEWEST_THREADS
            if (sums := self.slice(loop, axes, sites))
        ]
        needed = [count]
        for sums in found:
            needed += uses(sums.body)
            needed += (x for site in sums.totals for x in ingredients(site.indices, inner))
            inner |= defined_in(sums.body)
        inputs = {
            x: self.variation[x]
            for x in needed
            if x not in inner and not isinstance(x, Const | Builtin)
        }
        each = sum(x.type.itemsize for x in inputs.keys() - self.function.params)
        fits = each * math.prod(self.sizes) <= _MOST_SHARED_BYTES
        return _Exchange(found, inputs) if found and fits else None

    def idle_axes(self, site: Op) -> tuple[int, ...]:
        varies = joint(self.variation, site.indices)
        idle = (k for k, bit in enumerate(AXES) if not varies & (bit | ACROSS_WARPS))
        return tuple(axis for axis in idle if self.sizes[axis] > 1)

    def slice(self, loop: Op, axes: tuple[int, ...], sites: list[Op]) -> _Sums | None:
        """The part of the loop's body that these atomics need, if any thread could compute it."""
        (body,) = loop.blocks
        totals = {site: variable(site.result.type) for site in sites}
        part = summing_slice(self.function, body, totals)
        is_free = part and {*body.params[1:]}.isdisjoint(uses(part))
        return _Sums(axes, totals, part, loop) if part and is_free else None


def _is_formula(value: Value, inner: set[Value], body: Block) -> bool:
    """Whether the loop makes it from the iteration number with no control flow and no load."""
    return all(x is body.params[0] or x not in inner for x in ingredients([value], inner))


class _Exchanging(Convergence):
    """Writes the new loops. Threads that only tag along do their share of them too."""

    def __init__(self, function: Function, sizes: tuple[int, ...]) -> None:
        super().__init__(function, whole_block=False)
        self.sizes = sizes

    def rewrite(self, op: Op) -> Values:
        if not isinstance(op.attr, _Exchange):
            return super().rewrite(op)
        mine = dict(zip(op.attr.inputs, self.all_new(op.operands), strict=True))
        # What all threads agree on need not be shared, unless some only tag along and lack it.
        lacking = {
            x: variation
            for (x, variation), old in zip(op.attr.inputs.items(), op.operands, strict=True)
            if self.variation[old] & IN_BLOCK
        }
        workers = [_Reducer(self, sums, self.sizes, mine) for sums in op.attr.sums]
        for worker in workers:
            worker.share(lacking, self.active)

        def work() -> None:
            for worker in workers:
                worker.block = self.block
                worker.work()

        # A thread that a failed check has stopped shared nothing, and the launch is lost anyway.
        (running,) = self.emit("block_count", (TRUE,), (I64,))
        self.branch(self.apply("eq", running, math.prod(self.sizes)), work)
        self.emit("barrier")
        return ()


class _Padding(Renaming):
    """Threads now read down a tile's columns. Rows of odd length put those in different banks."""

    def __init__(self, tiles: set[Array]) -> None:
        super().__init__({})
        self.arrays = {
            tile: replace(tile, shape=(*tile.shape[:-1], self.apply("or", tile.shape[-1], 1)))
            for tile in tiles
            if tile.ndim > 1
        }


@dataclass(frozen=True)
class _Sums:
    """Atomic adds of one loop whose addresses do not depend on the thread's index along `axes`.

    Threads that differ only along those axes form a group, and are its members.
    """

    axes: tuple[int, ...]
    totals: dict[Op, Array]  # The variable that gathers each one's values.
    body: Block  # Adds one thread's values for one iteration to those variables.
    loop: Op


class _Reducer(Rewriter):
    """Writes one thread's part, into the block that `at` is writing."""

    def __init__(
        self, at: Builder, sums: _Sums, sizes: tuple[int, ...], inputs: dict[Value, Value]
    ) -> None:
        super().__init__(inputs)
        self.block, self.position = at.block, at.position
        self.sums = sums
        self.sizes = sizes
        self.members = math.prod(sizes[axis] for axis in sums.axes)
        self.me = self.index_along(sums.axes)
        self.group = self.index_along(tuple({0, 1, 2} - {*sums.axes}))
        self.personal: dict[Value, Field] = {}  # Where each member has left its own,
        self.common: dict[Value, Field] = {}  # and what is the same for all that are present.
        self.present: Value = Const(I64, self.members)  # How many are.

    def index_along(self, axes: tuple[int, ...]) -> Term:
        slowest_first = sorted(axes, reverse=True)
        return self.flat_index(*([kind[k] for k in slowest_first] for kind in (THREAD, BLOCK_SIZE)))

    def place(self, field: Field, member: Term | Value | int) -> tuple[Array, Values]:
        """Groups take turns, so that a warp's groups read from different banks."""
        groups = math.prod(self.sizes) // self.members
        row = self.group + self.apply("mul", Const(I64, groups), bare(member))
        return field[0], (row.value, field[1])

    def fields(self, values: list[Value]) -> dict[Value, Field]:
        """Values of one type lie side by side, so that one instruction loads several."""
        fields: dict[Value, Field] = {}
        rows = Const(I64, math.prod(self.sizes))
        for type in dict.fromkeys(x.type for x in values):
            alike, most = [x for x in values if x.type is type], _WIDEST_LOAD // type.itemsize
            for group in (alike[k : k + most] for k in range(0, len(alike), most)):
                width = Const(I64, 1 << (len(group) - 1).bit_length())
                array = Array("exchange", type, (rows, width), Space.SHARED)
                fields |= {x: (array, Const(I64, k)) for k, x in enumerate(group)}
        return fields

    def share(self, variations: dict[Value, int], active: Value) -> None:
        """Puts these values in shared memory: those of the active members first, with no gaps."""
        within_group = sum(AXES[axis] for axis in self.sums.axes) | ACROSS_WARPS
        seat = self.me.value
        if active != TRUE:
            variations = variations | {THREAD[axis]: within_group for axis in self.sums.axes}
            seat, self.present = self.count_off(active)
            self.common = self.fields([x for x in variations if not variations[x] & within_group])
        self.personal = self.fields([x for x in variations if variations[x] & within_group])

        def store() -> None:
            for value, field in (self.personal | self.common).items():
                self.store(*self.place(field, seat), self.new(value))

        self.branch(active, store)

    def count_off(self, active: Value) -> Values:
        """How many active members come before this thread, and how many there are."""
        flags, members = self.fields([active])[active], Const(I64, self.members)
        self.store(*self.place(flags, self.me), active)
        (in_block,) = self.emit("block_count", (active,), (I64,))

        def count(member: Value, before: Value, total: Value) -> Values:
            one = self.term(self.load(*self.place(flags, member))).cast(I64)
            return TRUE, ((self.me > member).select(one, 0) + before).value, (one + total).value

        found = self.branch(
            self.apply("eq", in_block, math.prod(self.sizes)),
            lambda: (self.me.value, members),
            lambda: self.loop(members, (zero(I64), zero(I64)), count),
        )
        return [self.term(x).apply("max", 0).apply("min", members).value for x in found]

    def work(self) -> None:
        self.branch(self.apply("lt", 0, self.present), self.take_iterations)

    def take_iterations(self) -> None:
        """With fewer iterations than members, they form teams that each sum over their own."""
        self.values |= {x: self.load(*self.place(field, 0)) for x, field in self.common.items()}
        count = self.term(self.new(self.sums.loop.operands[0]))
        width = self.term(Const(I64, self.members))
        for fewer in (self.members >> k for k in range(1, self.members.bit_length())):
            width = (count <= fewer).select(fewer, width)
        seat = self.me & (width - 1)

        def one_round(turn: Value) -> None:
            iteration = self.term(turn) * width + seat
            self.branch((iteration < count).value, lambda: self.gather(iteration, seat, width))

        self.repeat(((count + width - 1) // width).value, one_round)

    def gather(self, iteration: Term, seat: Term, width: Term) -> None:
        body, team = self.sums.body, self.me - seat
        everyone = isinstance(self.present, Const)
        members = width if everyone else width.apply("min", -team + self.present)

        def add_member(place: Value) -> None:
            self.become(team + place)
            self.inline(body, iteration.value)

        for total in self.sums.totals.values():
            self.store(total, (), zero(total.dtype))
        self.repeat(members.value, add_member)
        self.values[self.sums.loop.blocks[0].params[0]] = iteration.value
        for site, total in self.sums.totals.items():
            self.flush(site, self.load(total, ()))

    def become(self, member: Term) -> None:
        """Takes on the values of a member. If some threads are inactive, its place in the group
        differs from its thread index, so it has shared that index too."""
        rest = member
        for axis in self.sums.axes:
            self.values[THREAD[axis]] = (rest % self.sizes[axis]).value
            rest = rest // self.sizes[axis]
        self.values |= {x: self.load(*self.place(at, member)) for x, at in self.personal.items()}

    def flush(self, site: Op, total: Value) -> None:
        """A total that is not zero shows that a member reached the site, and passed its checks."""

        def given(value: Value) -> Value | None:
            return self.new(value) if value in self.values or value.op is None else None

        def add() -> None:
            self.atomic("add", site.array, [restate(self, x, given) for x in site.indices], total)

        self.position = site.position
        self.branch(self.apply("ne", total, 0), add)
