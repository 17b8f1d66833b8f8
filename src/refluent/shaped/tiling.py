"""Shares the values of one kernel among its blocks and threads.

Most nodes are computed on demand, by the thread that needs an element. The others are *anchors*:
states, reductions, and whatever is stored or is costly to repeat. Each element of an anchor is
computed once, and stays in a register, or goes to shared memory if another thread needs it.

A *grid axis* is an axis along which no anchor reads another's other elements, such as the batch.
The grid axes cut the work into *slices* that need nothing of each other. A block takes one or more
slices, and the bits of a thread's number pick its slice and its elements in that.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from refluent.shaped import graph
from refluent.shaped.elementwise import CHEAP
from refluent.shaped.graph import Concat, Elementwise, Gather, Reduction, Reindex, Shaped
from refluent.shaped.indices import Index, Indices, axes, variable

Access = tuple[Shaped, Indices]

_WIDE_BROADCAST, _MOST_REPEATS = 8, 6


@dataclass(eq=False)
class Anchor:
    """`node` is `body` at each point of the `domain`, reduced over the axes that it lacks.

    It `reads` other anchors, and `loads` from memory, at indices in the axes of the domain.
    Its `cost` is how many nodes one point takes.
    """

    node: Shaped
    body: Shaped
    reads: list[Access] = field(default_factory=list)
    loads: list[Access] = field(default_factory=list)
    cost: int = 0

    @property
    def domain(self) -> graph.Shape:
        return self.body.shape

    @property
    def kept(self) -> int:
        return len(self.node.shape)


def worth_keeping(order: list[Shaped], given: Collection[Shaped]) -> list[Shaped]:
    """The elementwise nodes that would else be computed many times over."""
    costs: dict[Shaped, int] = {}
    views: dict[Shaped, list[Shaped]] = {}
    for node in order:
        if isinstance(node, Reindex) and node not in given:
            views.setdefault(node.operands[0], []).append(node)
    kept: list[Shaped] = []
    for node in order:
        if node in given or not isinstance(node, Elementwise | Reindex | Concat):
            continue
        cost = sum(costs.get(x, 0) for x in dict.fromkeys(node.operands))
        if isinstance(node, Elementwise):
            cost += 1 if node.attr.name in CHEAP else _MOST_REPEATS
            repeats = sum(x.size for x in views.get(node, ())) / max(node.size, 1)
            if cost >= _MOST_REPEATS and (
                repeats >= _WIDE_BROADCAST or _is_shifted(views.get(node))
            ):
                kept.append(node)
                continue
        costs[node] = min(cost, _MOST_REPEATS)
    return kept


def _is_shifted(views: list[Shaped] | None) -> bool:
    """Whether three or more views overlap, as a stencil's do."""
    if not views or len(views) < 3:
        return False
    whole = views[0].operands[0].size
    return sum(min(x.size, whole) for x in views) > 2 * whole


def make_anchor(
    node: Shaped, body: Shaped, anchored: Collection[Shaped], given: Collection[Shaped]
) -> Anchor:
    anchor, seen = Anchor(node, body), set()
    at = axes(body.shape)
    pending = _sources(node, at) if isinstance(node, Elementwise | Gather) else [(body, at)]
    while pending:
        if (access := pending.pop()) in seen:
            continue
        seen.add(access)
        if access[0] in anchored:
            anchor.reads.append(access)
        elif access[0] in given:
            anchor.loads.append(access)
        else:
            pending += _sources(*access)
    anchor.cost = len(seen)
    return anchor


def _sources(node: Shaped, at: Indices) -> list[Access]:
    if not isinstance(node, Gather):
        return graph.reads(node, at)
    indices, _, sizes = node.attr
    unknown = [variable((node, k, at), size) for k, size in enumerate(sizes)]
    source = node.operands[0], tuple([x.at((*at, *unknown)) for x in indices])
    return [source, *[(x, at) for x in node.operands[1:]]]


def body_of(node: Shaped) -> Shaped:
    return node.operands[0] if isinstance(node, Reduction) else node


class GridAxis(NamedTuple):
    """For each anchor that varies along it, which of its domain's axes it is."""

    size: int
    places: dict[Shaped, int]


class Slicing:
    """The `grid` axes of some anchors. The sums that `may_split` can also sum along those."""

    def __init__(
        self, anchors: Iterable[Anchor], warps: bool, may_split: Collection[Shaped] = ()
    ) -> None:
        self.anchors = {x.node: x for x in anchors}
        self.loaded = {node for x in self.anchors.values() for node, _ in x.loads}
        self.warps, self._may_split = warps, may_split
        self._edges: dict[Shaped, list[tuple[Shaped, Shaped, Indices]]] = {
            x: [] for x in self.anchors
        }
        for reader, anchor in self.anchors.items():
            for source, at in anchor.reads:
                if source in self.anchors:
                    self._edges[reader].append((reader, source, at))
                    self._edges[source].append((reader, source, at))
        self.by_size = sorted(self.anchors.values(), key=lambda x: -x.body.size)
        self.largest = self.by_size[0]
        self.grid: list[GridAxis] = []
        for place, size in enumerate(self.largest.domain):
            if size > 1 and (places := self._grid_axis(place, size)):
                self.grid.append(GridAxis(size, places))

    @property
    def slices(self) -> int:
        return math.prod(axis.size for axis in self.grid)

    def inner_axes(self, anchor: Anchor) -> list[int]:
        outer = [axis.places.get(anchor.node) for axis in self.grid]
        return [k for k, size in enumerate(anchor.domain) if size > 1 and k not in outer]

    def inner_size(self, anchor: Anchor, kept_only: bool = False) -> int:
        end = anchor.kept if kept_only else len(anchor.domain)
        return math.prod(anchor.domain[k] for k in self.inner_axes(anchor) if k < end)

    @property
    def slice_size(self) -> int:
        return max(map(self.inner_size, self.by_size))

    def split_axes(self, anchor: Anchor) -> list[GridAxis]:
        return [axis for axis in self.grid if axis.places.get(anchor.node, -1) >= anchor.kept]

    def is_read(self, node: Shaped) -> bool:
        return any(source is node for _, source, _ in self._edges[node])

    def neighbours(self, node: Shaped) -> list[tuple[Shaped, int, int]]:
        """`(other, its axis, this one's axis)`, wherever one reads the other in step."""
        found = []
        for reader, source, at in self._edges[node]:
            for place, index in enumerate(at):
                if isinstance(index.name, int) and index.high + 1 == source.shape[place]:
                    own = reader is node
                    found.append(
                        (source, place, index.name) if own else (reader, index.name, place)
                    )
        return found

    def _grid_axis(self, place: int, size: int) -> dict[Shaped, int] | None:
        if not (places := self._spread({}, self.largest.node, place)):
            return None
        for anchor in self.by_size:
            if anchor.node in places:
                continue
            free = [k for k in self.inner_axes(anchor) if anchor.domain[k] == size]
            tries = (self._spread(places, anchor.node, k) for k in free)
            places = next(filter(None, tries), places)
        # An anchor that does not vary along it is computed again for each slice.
        grid = [*self.grid, GridAxis(size, places)]
        once = [(x.cost + 1) * x.body.size for x in self.by_size]
        repeats = [math.prod(y.size for y in grid if x.node not in y.places) for x in self.by_size]
        most = sum(once) * (8 if self.warps else 1.25)
        return places if sum(map(operator.mul, once, repeats)) <= most else None

    def _spread(self, known: dict[Shaped, int], node: Shaped, place: int) -> Any:
        """`known` with a place in one more anchor, and all that follows. None on a conflict."""
        places, pending = dict(known), [(node, place)]
        while pending:
            node, place = pending.pop()
            if node in places:
                if places[node] != place:
                    return None
                continue
            anchor, places[node] = self.anchors[node], place
            if place not in self.inner_axes(anchor):
                return None
            if place >= anchor.kept and node not in self._may_split:
                return None
            for reader, source, at in self._edges[node]:
                if reader is node:
                    uses = [k for k, index in enumerate(at) if place in index.names]
                    if uses and (len(uses) > 1 or not _is_whole(at[uses[0]], source, uses[0])):
                        return None
                    pending += [(source, k) for k in uses]
                if source is node:
                    if place >= len(at) or not _is_whole(at[place], source, place):
                        return None
                    pending.append((reader, at[place].name))
        return places


def _is_whole(index: Index, source: Shaped, place: int) -> bool:
    return isinstance(index.name, int) and index.high + 1 == source.shape[place]


class Bits(NamedTuple):
    """`width` bits of a thread's number, from the bit `first` up."""

    first: int
    width: int

    @property
    def mask(self) -> int:
        return (1 << self.width) - 1 << self.first


def _floor_log(size: int) -> int:
    return size.bit_length() - 1


def fastest_axis(anchor: Anchor) -> int | None:
    """The axis of its domain along which its largest load, or else its result, is consecutive."""
    for node, at in sorted(anchor.loads, key=lambda load: -load[0].size):
        if 2 * node.size >= anchor.body.size:
            last = next((index for index in reversed(at) if index.terms), None)
            for atom, factor in last.terms.items() if last else ():
                if factor == 1 and isinstance(atom.of, int):
                    return atom.of
    return max((k for k, size in enumerate(anchor.node.shape) if size > 1), default=None)


class Tiling:
    """The bits that each grid axis takes, and those of each anchor's other axes.

    An axis with `n` bits is taken `2 ** n` elements at a time, in as many turns as it needs.
    """

    def __init__(
        self, slicing: Slicing, *, resident: bool, busy: bool, most_slot_bits: int = 10
    ) -> None:
        """`busy` is for a kernel that takes many steps at once, and so has blocks enough.

        A block takes at most `2 ** most_slot_bits` slices.
        """
        self.slicing, self.warps, self._resident = slicing, slicing.warps, resident
        largest = slicing.largest
        self._fastest = fastest_axis(largest)
        outer = sorted(slicing.grid, key=lambda axis: -axis.places[largest.node])
        fast = [axis for axis in outer if axis.places[largest.node] == self._fastest]
        split = [axis for x in slicing.by_size for axis in slicing.split_axes(x)]
        outer = split[:1] or fast + [axis for axis in outer if axis not in fast]
        if self.warps:
            inner, total, is_across = self._for_warps(bool(fast), bool(split), busy)
        else:
            outer = (fast if fast and fast[0].size >= 8 else sorted(outer, key=lambda x: -x.size))[
                :1
            ]
            inner, total = self._for_vectors(bool(outer) and outer[0].size >= 8 and outer == fast)
            is_across = False
        counts, left = [], min(total - inner, most_slot_bits)
        for axis in outer:
            counts.append(min(left, _floor_log(axis.size)))
            left -= counts[-1]
        self.inner = Bits(sum(counts) if is_across else 0, inner)
        self.slots = Bits(0 if is_across else inner, sum(counts))
        self.threads = 1 << inner + sum(counts)
        self.everyone = Bits(0, inner + sum(counts))
        self.grid_bits = [Bits(0, 0)] * len(slicing.grid)
        for k, axis in enumerate(outer):
            place = next(n for n, other in enumerate(slicing.grid) if other is axis)
            self.grid_bits[place] = Bits(self.slots.first + sum(counts[:k]), counts[k])
        self.layouts: dict[Shaped, dict[int, Bits]] = {}
        pending = list(slicing.by_size)
        while pending:  # Neighbours first, so that they can follow those already laid out.
            near = (
                x for x in pending if any(y[0] in self.layouts for y in slicing.neighbours(x.node))
            )
            pending.remove(anchor := next(near, pending[0]))
            self.layouts[anchor.node] = self._layout(anchor)

    def _for_warps(self, is_fast: bool, is_split: bool, busy: bool) -> tuple[int, int, bool]:
        """The bits for a slice and for a block, and whether neighbours take different slices."""
        size, slices = self.slicing.slice_size, self.slicing.slices
        is_full = busy or size * slices >= 1 << 16
        each = 8 if is_split and size > 32 else 4 if self._resident or is_full else 2
        inner = 0 if size <= 4 else _floor_log(2 * size // each - 1) if size > each else 0
        if self._resident:
            inner = min(inner, 8 if size <= 4096 else 9)
            return inner, max(inner, 7 if is_split or slices << inner >= 1 << 16 else 5), False
        if is_fast and inner:
            return min(inner, 4 if not is_full or size > 256 else 3), min(inner, 4) + 5, True
        inner = min(inner, 9 if not is_full else 8 if slices < 1024 and not busy else 5)
        return inner, max(inner, 8 if is_full else 7), False

    def _for_vectors(self, is_fast: bool) -> tuple[int, int]:
        """A CPU's lanes go along one axis: across slices if those are adjacent or small."""
        slicing = self.slicing
        longest = max(
            (x.domain[k] for x in slicing.by_size for k in slicing.inner_axes(x)), default=1
        )
        if (
            longest < 8
            or self.slicing.slice_size <= 16
            or (is_fast and self.slicing.slice_size <= 1024)
        ):
            return 0, 5 if self._resident else 8
        return 3, 3

    def _layout(self, anchor: Anchor) -> dict[int, Bits]:
        inner, free = self.slicing.inner_axes(anchor), self.inner.mask
        layout: dict[int, Bits] = {}
        for other, theirs, own in self.slicing.neighbours(anchor.node):
            bits = self.layouts.get(other, {}).get(theirs)
            if bits is not None and own in inner and own not in layout and not bits.mask & ~free:
                layout[own], free = bits, free & ~bits.mask
        rest = sorted(set(inner) - set(layout), key=lambda k: (k >= anchor.kept, -k))
        fastest = fastest_axis(anchor)
        if not self.warps:
            rest.sort(key=lambda k: (anchor.domain[k] < 8 or k != fastest, -anchor.domain[k]))
        elif not self._resident:
            rest.sort(key=lambda k: k != fastest)
        for axis in rest:
            first = max(_floor_log(free & -free), 0)
            run = _floor_log((free >> first) + 1 & ~(free >> first))
            layout[axis] = Bits(first, min(run, _floor_log(anchor.domain[axis])))
            free &= ~layout[axis].mask
        return layout


def shared_bytes(slicing: Slicing) -> int:
    """The most that one slice may need."""
    read = [x for x in slicing.by_size if slicing.is_read(x.node)]
    return sum(slicing.inner_size(x, True) * graph.widened(x.node.dtype).itemsize for x in read)
