"""Turns a loop in which many threads add to one address into one where each thread has its own.

Take `for j in range(n): atomic.add(a, j, f(thread, j))`, the reverse of every thread reading `a[j]`.
The block's threads share what `f` needs. Each then takes some of the `j`, sums `f` over the threads
in a register, and adds once. This is what a hand-written gradient of a pair sum or a tiled product
does.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, replace

from refluent.compiler.analysis.flow import contains, uses
from refluent.compiler.analysis.memory import WRITES, storage
from refluent.compiler.analysis.uniformity import ACROSS_WARPS, AXES, IN_BLOCK, variations
from refluent.compiler.builder import Term
from refluent.compiler.dtypes import I64
from refluent.compiler.ir import (
    BLOCK_SIZE,
    COLLECTIVES,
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
from refluent.compiler.passes.converge import Convergence
from refluent.compiler.passes.dead_code import remove_dead_code
from refluent.compiler.passes.loops import defined_in
from refluent.compiler.passes.promote import promote, variable
from refluent.compiler.passes.rewrite import Rewriter, Values, zero
from refluent.compiler.passes.sums import plain_sums
from refluent.compiler.primitives import PRIMITIVES

_FEWEST_THREADS = 8  # That add to one address, for this to pay.
_FEWEST_TRIPS = 8
_MOST_SHARED_VALUES = 8192  # For a whole block.


@dataclass(frozen=True)
class _Sums:
    """Atomic adds of one loop whose addresses do not depend on the thread's index along `axes`."""

    axes: tuple[int, ...]
    totals: dict[Op, Array]  # The variable that gathers each one's values.
    body: Block  # Adds one thread's values for one iteration to those variables.
    loop: Op


@dataclass(frozen=True)
class _Exchange:
    """The `attr` of the barrier that stands for the new loops. Its operands are `inputs`."""

    sums: list[_Sums]
    inputs: dict[Value, int]  # What they use from outside the loop, and its variation.


def transpose_sums(function: Function) -> Function:
    low, high = zip(*(function.bounds[size] for size in BLOCK_SIZE), strict=True)
    if low != high or not (sites := plain_sums(function)):
        return function
    planning = _Planning(function, sites, low)
    planned = planning.run(function)
    return promote(_Exchanging(planned, low).run(planned)) if planning.moved else function


class _Planning(Rewriter):
    """Takes the chosen atomics out of their loops, and leaves an exchange after each loop."""

    def __init__(self, function: Function, sites: set[Op], sizes: tuple[int, ...]) -> None:
        super().__init__()
        self.function = function
        self.sites = sites
        self.sizes = sizes
        self.variation = variations(function)
        self.moved: set[Op] = set()

    def rewrite(self, op: Op) -> Values:
        if op in self.moved:
            return (zero(op.result.type),)
        exchange = self.plan(op) if op.name == "loop" else None
        if exchange:
            self.moved.update(site for sums in exchange.sums for site in sums.totals)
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
        for site in _outside_loops(body):
            if site in self.sites and all(_is_formula(x, inner, body) for x in site.indices):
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
            needed += (x for site in sums.totals for x in _ingredients(site.indices, inner))
            inner |= defined_in(sums.body)
        inputs = {
            x: self.variation[x]
            for x in needed
            if x not in inner and not isinstance(x, Const | Builtin)
        }
        fits = len(inputs) * math.prod(self.sizes) <= _MOST_SHARED_VALUES
        return _Exchange(found, inputs) if found and fits else None

    def idle_axes(self, site: Op) -> tuple[int, ...]:
        varies = 0
        for index in site.indices:
            varies |= self.variation[index]
        idle = (k for k, bit in enumerate(AXES) if not varies & (bit | ACROSS_WARPS))
        return tuple(axis for axis in idle if self.sizes[axis] > 1)

    def slice(self, loop: Op, axes: tuple[int, ...], sites: list[Op]) -> _Sums | None:
        """The part of the loop's body that these atomics need, if any thread could compute it."""
        (body,) = loop.blocks
        totals = {site: variable(site.result.type) for site in sites}
        b = _Slicing(totals)
        b.block.params = body.params[:1]
        b.rewrite_all(body.ops)
        b.block.results = tuple(b.load(total, ()) for total in totals.values())
        remove_dead_code(replace(self.function, body=b.block), scratch=self.function.arrays())
        del b.block.ops[-len(totals) :]
        b.block.results = ()
        others = (op for op in b.block.walk() if op.array and op.array not in totals.values())
        if any(op.name in WRITES or op.array.space is Space.LOCAL for op in others):
            return None
        targets = {storage(site.array) for site in sites}
        if any(op.array and storage(op.array) in targets for op in b.block.walk()):
            return None
        return (
            _Sums(axes, totals, b.block, loop)
            if {*body.params[1:]}.isdisjoint(uses(b.block))
            else None
        )


def _outside_loops(block: Block) -> list[Op]:
    branches = (side for op in block.ops if op.name == "if" for side in op.blocks)
    return [*block.ops, *(op for side in branches for op in _outside_loops(side))]


def _is_formula(value: Value, inner: set[Value], body: Block) -> bool:
    """Whether the loop makes it from the iteration number with no control flow and no load."""
    return all(x is body.params[0] or x not in inner for x in _ingredients([value], inner))


def _ingredients(values: Values, inner: set[Value]) -> set[Value]:
    """What `values` are computed from by the primitives and checks in `inner`."""
    found, seen, pending = set(), set(values), list(values)
    while pending:
        value = pending.pop()
        if (
            value in inner
            and value.op
            and (value.op.name in PRIMITIVES or value.op.name == "check")
        ):
            operands = value.op.operands[: 1 if value.op.name == "check" else None]
            pending += {*operands} - seen
            seen.update(operands)
        else:
            found.add(value)
    return found


class _Slicing(Rewriter):
    def __init__(self, totals: dict[Op, Array]) -> None:
        super().__init__()
        self.totals = totals

    def rewrite(self, op: Op) -> Values:
        if total := self.totals.get(op):
            self.store(
                total, (), self.apply("add", self.load(total, ()), self.new(op.operands[-1]))
            )
            return (zero(op.result.type),)
        if op.name == "check":
            op = replace(op, attr=replace(op.attr, required=False))
        return () if op.name in ("print", "fence") else super().rewrite(op)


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
            x for x, old in zip(mine, op.operands, strict=True) if self.variation[old] & IN_BLOCK
        }
        shared = {x: self.share(mine[x]) for x in mine if x in lacking}
        present = None if self.active == TRUE else self.share(self.active)

        def work() -> None:
            for sums in op.attr.sums:
                worker = _Worker(sums, self.sizes, mine, shared, op.attr.inputs, present)
                worker.block, worker.position = self.block, op.position
                worker.write()

        # A thread that a failed check has stopped shared nothing, and the launch is lost anyway.
        (running,) = self.emit("block_count", (TRUE,), (I64,))
        self.branch(self.apply("eq", running, math.prod(self.sizes)), work)
        self.emit("barrier")
        return ()

    def share(self, value: Value) -> Array:
        array = Array("exchange", value.type, (Const(I64, math.prod(self.sizes)),), Space.SHARED)
        self.store(array, (self.thread_in_block().value,), value)
        return array


class _Worker(Rewriter):
    """One thread's part in some sums. Its peers are the threads that differ only along their axes."""

    def __init__(
        self,
        sums: _Sums,
        sizes: tuple[int, ...],
        mine: dict[Value, Value],
        shared: dict[Value, Array],
        variation: dict[Value, int],
        present: Array | None,
    ) -> None:
        super().__init__(mine)
        self.sums = sums
        self.sizes = sizes
        self.present = present
        self.peers = math.prod(sizes[axis] for axis in sums.axes)
        among_peers = sum(AXES[axis] for axis in sums.axes) | ACROSS_WARPS
        self.personal = {x: array for x, array in shared.items() if variation[x] & among_peers}
        self.common = {x: array for x, array in shared.items() if x not in self.personal}

    def write(self) -> None:
        if self.present is None:
            return self.take_iterations()

        def last_present(peer: Value, leader: Value) -> Values:
            is_present = self.load(self.present, self.become(self.term(peer)))
            return TRUE, self.apply("select", is_present, peer, leader)

        def with_leader() -> None:
            place = self.become(self.term(leader))
            self.values |= {x: self.load(array, place) for x, array in self.common.items()}
            self.take_iterations()

        (leader,) = self.loop(Const(I64, self.peers), (Const(I64, -1),), last_present)
        self.branch(self.apply("le", 0, leader), with_leader)

    def become(self, peer: Term) -> tuple[Value]:
        """Takes on a peer's coordinates, and gives its place in the block."""
        for axis in self.sums.axes:
            self.values[THREAD[axis]] = (peer % self.sizes[axis]).value
            peer = peer // self.sizes[axis]
        return (self.flat_index(self.all_new(THREAD[::-1]), BLOCK_SIZE[::-1]).value,)

    def take_iterations(self) -> None:
        """With fewer iterations than peers, the peers form teams that each sum over their own."""
        axes, count = self.sums.axes[::-1], self.term(self.new(self.sums.loop.operands[0]))
        me = self.flat_index([THREAD[k] for k in axes], [BLOCK_SIZE[k] for k in axes])
        width = self.term(Const(I64, self.peers))
        for fewer in (self.peers >> k for k in range(1, self.peers.bit_length())):
            width = (count <= fewer).select(fewer, width)
        seat = me & (width - 1)

        def one_round(turn: Value) -> None:
            iteration = self.term(turn) * width + seat
            self.branch(
                (iteration < count).value, lambda: self.gather(iteration, me - seat, seat, width)
            )

        self.repeat(((count + width - 1) // width).value, one_round)

    def gather(self, iteration: Term, team: Term, seat: Term, width: Term) -> None:
        body = self.sums.body
        # Starting each thread at a different peer keeps their loads from a tile in different banks.
        staggered = any(op.array and op.array.space is Space.SHARED for op in body.walk())

        def add_peer(step: Value) -> None:
            place = self.become(team + ((seat + step) & (width - 1) if staggered else step))
            self.values |= {x: self.load(array, place) for x, array in self.personal.items()}
            is_present = self.load(self.present, place) if self.present else TRUE
            self.branch(is_present, lambda: self.inline(body, iteration.value))

        for total in self.sums.totals.values():
            self.store(total, (), zero(total.dtype))
        self.repeat(width.value, add_peer)
        self.become(team)
        self.values[self.sums.loop.blocks[0].params[0]] = iteration.value
        for site, total in self.sums.totals.items():
            self.flush(site, self.load(total, ()))

    def flush(self, site: Op, total: Value) -> None:
        """A total that is not zero shows that some peer reached the site, and passed its checks."""

        def formula(value: Value) -> Value:
            if value in self.values or value.op is None:
                return self.new(value)
            if value.op.name == "check":
                return formula(value.op.operands[0])
            return self.primitive(value.op.name, tuple(map(formula, value.op.operands)), value.type)

        def add() -> None:
            self.atomic("add", site.array, [formula(index) for index in site.indices], total)

        self.position = site.position
        self.branch(self.apply("ne", total, 0), add)
