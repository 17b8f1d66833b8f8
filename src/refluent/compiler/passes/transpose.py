"""Turns a loop in which many threads add to one address into one where each thread has its own.

Take `for j in range(n): atomic.add(a, j, f(thread, j))`, the reverse of every thread reading
`a[j]`. The block's threads share what `f` needs. Each then takes some of the `j`, sums `f` over the
threads in a register, and adds once, as a hand-written gradient of a pair sum or a tiled product
does. This module finds such loops, and `peers` writes the new ones.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, replace

from refluent.compiler.analysis.flow import contains, defined_in, ingredients, uses
from refluent.compiler.analysis.memory import plain_sums, storage
from refluent.compiler.analysis.uniformity import ACROSS_WARPS, AXES, IN_BLOCK, joint, variations
from refluent.compiler.dtypes import I64
from refluent.compiler.ir import (
    COLLECTIVES,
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
from refluent.compiler.passes.loops import in_branches
from refluent.compiler.passes.peers import Sums, Worker
from refluent.compiler.passes.promote import promote, variable
from refluent.compiler.passes.rewrite import Rewriter, Values, zero
from refluent.compiler.passes.slices import summing_slice

_FEWEST_THREADS = 8  # That add to one address, for this to pay.
_FEWEST_TRIPS = 8
_MOST_SHARED_BYTES = 40 * 1024


@dataclass(frozen=True)
class _Exchange:
    """The `attr` of the barrier that stands for the new loops. Its operands are `inputs`."""

    sums: list[Sums]
    inputs: dict[Value, int]  # What they use from outside the loop, and its variation.


def transpose_sums(function: Function) -> Function:
    block = function.fixed_block()
    if block is None or not (sites := plain_sums(function)):
        return function
    planning = _Planning(function, sites, block)
    planned = planning.run(function)
    if not planning.moved:
        return function
    return promote(_Padding(planning.tiles).run(_Exchanging(planned, block).run(planned)))


class _Planning(Rewriter):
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

    def slice(self, loop: Op, axes: tuple[int, ...], sites: list[Op]) -> Sums | None:
        """The part of the loop's body that these atomics need, if any thread could compute it."""
        (body,) = loop.blocks
        totals = {site: variable(site.result.type) for site in sites}
        part = summing_slice(self.function, body, totals)
        is_free = part and {*body.params[1:]}.isdisjoint(uses(part))
        return Sums(axes, totals, part, loop) if part and is_free else None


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
        workers = [Worker(self, sums, self.sizes, mine) for sums in op.attr.sums]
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


class _Padding(Rewriter):
    """Threads now read down a tile's columns. Rows of odd length put those in different banks."""

    def __init__(self, tiles: set[Array]) -> None:
        super().__init__()
        self.padded = {
            tile: replace(tile, shape=(*tile.shape[:-1], self.apply("or", tile.shape[-1], 1)))
            for tile in tiles
            if tile.ndim > 1
        }

    def rewrite(self, op: Op) -> Values:
        if isinstance(op.attr, frozenset):
            op = replace(op, attr=frozenset(self.padded.get(x, x) for x in op.attr))
        if op.array in self.padded:
            return self.like(op, self.all_new(op.operands), self.padded[op.array])
        return super().rewrite(op)
