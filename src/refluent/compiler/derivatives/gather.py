"""Turns the scatter that reverses a stencil back into a gather.

If every add to a gradient is at the thread's place in the grid plus a constant, each thread can
work out what its neighbours would add to its own element, and store the sum once. That needs no
atomics, and no zeroing first if the grid covers the array.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from refluent.compiler.analysis.flow import size
from refluent.compiler.analysis.sites import Axes, Coverage, Plane, Shift, Site, sites_of
from refluent.compiler.builder import Builder, Term
from refluent.compiler.ir import (
    BLOCK,
    BLOCK_SIZE,
    GRID_SIZE,
    THREAD,
    TRUE,
    Array,
    Block,
    Function,
    Op,
)
from refluent.compiler.passes.formulas import own_element
from refluent.compiler.passes.promote import variable
from refluent.compiler.passes.rewrite import Rewriter, Values, zero
from refluent.compiler.passes.slices import summing_slice

_LARGEST_SLICE = 64
_MOST_NEIGHBOURS = 26


def gather(function: Function, sums: Collection[Array]) -> tuple[Function, dict[Array, Coverage]]:
    """`sums` start at zero, and nothing stores to an element of theirs twice."""
    b, coverages = _Gathering(), {}
    for array, sites in sites_of(function, sums).items():
        axes = next(iter(sites.values())).axes
        is_stencil = not any(site.free or op.name == "load" for op, site in sites.items())
        if is_stencil and b.plan(function, array, sites):
            coverages[array] = Coverage(axes, frozenset(x.plane for x in sites.values()))
    if not coverages:
        return function, {}
    b.inline(function.body)
    b.finish(coverages)
    return replace(function, body=b.block), coverages


class _Gathering(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.sites: dict[Op, Site] = {}
        self.totals: dict[tuple[Array, Plane], Array] = {}  # For each array and plane.
        self.neighbours: list[tuple[Shift, Block]] = []

    def plan(self, function: Function, array: Array, sites: dict[Op, Site]) -> bool:
        """Whether each neighbour's share is cheap to compute again. If so, takes the array on."""
        totals = {(array, site.plane): variable(array.dtype) for site in sites.values()}
        shifted: dict[Shift, dict[Op, Array]] = defaultdict(dict)
        for op, site in sites.items():
            if any(site.shift):
                shifted[site.shift][op] = totals[array, site.plane]
        neighbours = []
        for shift, targets in shifted.items():
            part = len(shifted) <= _MOST_NEIGHBOURS and summing_slice(
                function, function.body, targets
            )
            if (
                not part
                or size(part) > _LARGEST_SLICE
                or any(x.name == "loop" for x in part.walk())
            ):
                return False
            neighbours.append((shift, part))
        self.sites |= sites
        self.totals |= totals
        self.neighbours += neighbours
        return True

    def rewrite(self, op: Op) -> Values:
        if op not in self.sites:
            return super().rewrite(op)
        site, value = self.sites[op], self.new(op.operands[-1])

        def beyond_the_grid() -> None:
            self.atomic("add", op.array, self.all_new(op.indices), value)

        if any(site.shift):
            self.branch((~_has_thread(self, site.shift)).value, beyond_the_grid)
        else:
            total = self.totals[op.array, site.plane]
            self.store(total, (), self.apply("add", self.load(total, ()), value))
        return [zero(result.type) for result in op.results]

    def finish(self, coverages: dict[Array, Coverage]) -> None:
        for shift, part in self.neighbours:
            self.add_share(tuple(-step for step in shift), part)
        for (array, plane), total in self.totals.items():
            self.store_total(array, coverages[array].axes, plane, total)

    def add_share(self, shift: Sequence[int], part: Block) -> None:
        def as_neighbour() -> None:
            for axis, step in enumerate(shift):
                place = self.grid_index(axis) + step
                self.values[THREAD[axis]] = (
                    (place % BLOCK_SIZE[axis]).value if step else THREAD[axis]
                )
                self.values[BLOCK[axis]] = (
                    (place // BLOCK_SIZE[axis]).value if step else BLOCK[axis]
                )
            self.inline(part)

        self.branch(_has_thread(self, shift).value, as_neighbour)

    def store_total(self, array: Array, axes: Axes, plane: Plane, total: Array) -> None:
        indices, inside = own_element(self, array, axes, plane)
        self.branch(inside.value, lambda: self.store(array, indices, self.load(total, ())))


def _has_thread(b: Builder, shift: Sequence[int]) -> Term:
    """Whether the launch has a thread at this distance from this one."""
    exists = b.term(TRUE)
    for axis, step in enumerate(shift):
        place = b.grid_index(axis) + step
        if step:
            exists = exists & (
                place >= 0 if step < 0 else place < b.term(GRID_SIZE[axis]) * BLOCK_SIZE[axis]
            )
    return exists
