"""Decides, for a launch, how long its tapes are, which keep checkpoints, and which it leaves."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from typing import NamedTuple

from refluent import runtime
from refluent.compiler.analysis.flow import contains, nested
from refluent.compiler.analysis.intervals import Interval
from refluent.compiler.analysis.trip_counts import TripCounts
from refluent.compiler.analysis.uniformity import IN_WARP, variations
from refluent.compiler.derivatives import Derived, Family
from refluent.compiler.derivatives.checkpoints import FEWEST_SLOTS, MOST_LOCAL_BYTES, Checkpointing
from refluent.compiler.derivatives.family import Long
from refluent.compiler.derivatives.residuals import Residuals
from refluent.compiler.derivatives.tape import TapeLayout, bound_lengths, width_of
from refluent.compiler.ir import Op, Space, Value
from refluent.compiler.operations import BLOCK_COLLECTIVES
from refluent.compiler.primitives import cost_of
from refluent.compiler.sizes import ceil_div
from refluent.simt.call import BoundLaunch
from refluent.simt.executable import (
    MOST_TAPE_ELEMENTS,
    Scalars,
    Tensors,
    allocate_tapes,
    bytes_per_thread,
)

# A loop keeps checkpoints if its tapes would take more bytes than this: in the whole launch on a
# GPU, and on the CPU in one block, where they should stay in a cache.
MOST_BYTES = {"cuda": 2**28, "cpu": 2**20}
# Nor does it if they are at most this share of the launch's own tensors. A whole tape is faster.
SMALL_SHARE = {"cuda": 0.5, "cpu": 0.0}
SHORT_LOOP, LONGEST_SPAN = 32, 16
USUAL_SLOTS = 6, 64  # For a loop whose length depends on data.
# A launch leaves residuals if its threads run this many iterations in all, and the residuals are at
# most this many times as large as its tensors. They are held until the backward pass.
FEWEST_ITERATIONS, MOST_RESIDUALS = {"cuda": 2**20, "cpu": 2**16}, 1
# They must also spare this many operations for each of their bytes. On the CPU a gradient's own
# tapes stay in a cache, and residuals do not.
FEWEST_SPARED = {"cuda": 0, "cpu": 5}
_NEW_CACHE_LINE = 16  # What a load counts as, where a thread goes down a column.
# Up to this many bytes for each thread, a bound on the tapes is used without counting. One
# that rests on the arrays' lengths may be far too large, and is held to a multiple of their bytes.
_MOST_BYTES_UNCOUNTED, _MOST_TIMES_GIVEN = 2**16, 2
_MOST_REMEMBERED = 1024


class Taping:
    """For one call. Ask which loops are `long` first, since that settles their tapes' `slots`."""

    __slots__ = ("call", "family", "slots")

    def __init__(self, call: BoundLaunch, family: Family) -> None:
        self.call, self.family = call, family
        self.slots: Scalars = {}

    def long(self, plain: Derived) -> Long:
        """`plain` is the derivative with no checkpoints."""
        if not plain.tapes:
            return ()
        known, key = self._remembered(plain, tuple({x.shape[0]: 0 for x in plain.tapes}))
        if key not in known:
            found = _long_loops(self.call, self.family, plain)
            may_keep = self.family.can_keep_checkpoints(tuple(found.checkpointing.items()))
            known[key] = found if may_keep else _LongLoops({}, {})
        self.slots = known[key].slots
        return tuple(known[key].checkpointing.items())

    def lengths(
        self, layout: TapeLayout, count: Callable[[Derived], list[int]] | None = None
    ) -> Scalars | None:
        """Bounded from the launch's sizes if that is good enough, or else by a `count`."""
        slots = {x: self.slots[x] for x in layout.lengths if x in self.slots}
        if not (unknown := tuple(x for x in layout.lengths if x not in slots)):
            return slots
        known, key = self._remembered(layout, unknown)
        if key not in known:
            # Each of a few loops may have taken all the room, in place of keeping checkpoints.
            known[key] = self.bounded(layout, slots, 4 * _room(self.call) / _sharing(self.call))
        if (lengths := known[key]) is None and count:
            counting = self.family.counting(unknown)
            lengths = dict(zip(unknown, count(counting), strict=True))
            if counting.function.arrays() == [*counting.outputs]:  # It read no data.
                known[key] = lengths
        return None if lengths is None else lengths | slots

    def bounded(self, layout: TapeLayout, slots: Scalars, spare: float = 0) -> Scalars | None:
        """Lengths for the tapes that follow from sizes and integers alone, and waste little.

        Each thread may have `spare` bytes in any case.
        """
        call, unknown = self.call, [x for x in layout.lengths if x not in slots]

        def size(bounds: dict[Value, Interval]) -> int:
            lengths = {x: bounds[x][1] for x in unknown}
            return bytes_per_thread(layout, lengths | dict.fromkeys(slots, 0))

        bounds = _launch_bounds(call, self.family)
        is_modest = (
            all(bounds[x][0] == bounds[x][1] for x in unknown)
            or size(bounds) <= max(spare, _MOST_TIMES_GIVEN * _bytes_given(call) / _launched(call))
            or size(_launch_bounds(call, self.family, by_checks=False)) <= _MOST_BYTES_UNCOUNTED
        )
        return {x: bounds[x][1] for x in unknown} if is_modest else None

    def residual_launch(self) -> Callable[[Tensors], Tensors] | None:
        """What runs the kernel and gives its residuals, if they are worth their memory."""
        plan, family = self.call.plan, self.family
        if family not in plan.work_to_repeat:
            runs = plan.backend is not None and not plan.translation.debug
            plan.work_to_repeat[family] = work_to_repeat(self.call, family) if runs else 0
        work = plan.work_to_repeat[family]
        resumed = work and family.resumed(self.long(family.gradient()))
        if not (resumed and resumed.residuals):
            return None
        if (lengths := self.lengths(layout := resumed.residuals.layout)) is None:
            return None
        room = min(MOST_RESIDUALS * _bytes_given(self.call), MOST_TAPE_ELEMENTS)
        size = bytes_per_thread(layout, lengths)
        if _launched(self.call) * size > room or work < size * FEWEST_SPARED[plan.device.type]:
            return None
        return partial(self._leave, resumed.residuals, lengths)

    def _leave(self, residuals: Residuals, lengths: Scalars, tensors: Tensors) -> Tensors:
        plan, scalars = self.call.plan, self.call.scalars | lengths
        geometry = plan.geometry
        left = allocate_tapes(residuals.layout, geometry.blocks, geometry, scalars, plan.device)
        self.call.launch(residuals.writer, scalars, tensors | left)
        return left

    def _remembered(self, subject: object, lengths: tuple[Value, ...]) -> tuple[dict, Hashable]:
        """A table, and a key in it for the launches whose loops have these same lengths."""
        deciding, scalars = self.family.counting(lengths).scalars, self.call.scalars
        for number in deciding:
            runtime.fix(number, scalars.get(number))
        known, plan = self.call.plan.variant.tape_lengths, self.call.plan
        if len(known) >= _MOST_REMEMBERED:
            known.clear()
        shapes = plan.shapes.values()  # They bound a loop whose length is data.
        return known, (subject, plan.geometry, plan.device, *shapes, *map(scalars.get, deciding))


class _LongLoops(NamedTuple):
    """Both go by the `Lengths.run` of each loop's label."""

    checkpointing: dict[Value, Checkpointing]
    slots: dict[Value, int]


def _bytes_given(call: BoundLaunch) -> int:
    return sum(shape.numel() * array.dtype.itemsize for array, shape in call.plan.shapes.items())


def _room(call: BoundLaunch) -> float:
    """The bytes that whole tapes may take."""
    place = call.plan.device.type
    return max(MOST_BYTES[place], SMALL_SHARE[place] * _bytes_given(call))


def _sharing(call: BoundLaunch) -> int:
    """How many threads share that room."""
    blocks = 1 if call.plan.device.type == "cuda" else call.plan.geometry.blocks
    return _launched(call) // max(1, blocks)


def _launched(call: BoundLaunch) -> int:
    return max(1, call.plan.geometry.blocks * math.prod(call.plan.geometry.corner))


def _launch_bounds(
    call: BoundLaunch, family: Family, by_checks: bool = True
) -> dict[Value, Interval]:
    """What each label's lengths lie within, as far as sizes and integers tell."""
    known = {x: (int(n), int(n)) for x, n in call.scalars.items() if x.type.is_integer}
    known |= call.plan.geometry.bounds()
    return bound_lengths(
        family.kernel, known, TripCounts(family.kernel, known) if by_checks else None
    )


def _long_loops(call: BoundLaunch, family: Family, plain: Derived) -> _LongLoops:
    place, found = call.plan.device.type, _LongLoops({}, {})
    threads, room, bounds = _sharing(call), _room(call), _launch_bounds(call, family)
    state_bytes: Counter[Value] = Counter()
    for array in plain.tapes:
        state_bytes[array.shape[0]] += width_of(array) * array.dtype.itemsize
    for loop in (op for op in family.kernel.body.walk() if op.name == "loop"):
        (fewest, most), size = bounds[run := loop.attr.run], state_bytes[run]
        if most <= SHORT_LOOP or most * size * threads <= room:
            continue
        is_light = not any(contains(op, {"loop", *BLOCK_COLLECTIVES}) for op in loop.blocks[0].ops)
        span = LONGEST_SPAN if is_light else 1
        while span > 1 and (span * size > MOST_LOCAL_BYTES or 2 * span > most):
            span //= 2
        spans = ceil_div(bound_lengths(family.kernel, {})[run][1], span)  # In any launch.
        if span > 1 and 2 * (spans + span) * size <= MOST_LOCAL_BYTES:
            found.checkpointing[run] = Checkpointing(span, spans)
            continue
        affordable = MOST_BYTES[place] // (4 * (size + 4) * threads)
        slots = max(USUAL_SLOTS[0], min(affordable, USUAL_SLOTS[1]))
        # With the root of twice the spans, none is run more than twice to reach it.
        likely = most if most // span * size * _launched(call) <= _bytes_given(call) else fewest
        slots = max(
            slots, math.isqrt(2 * likely // span) + 2, min(4 * affordable, likely // span + 1)
        )
        found.checkpointing[run] = Checkpointing(span, None, slots < ceil_div(most, span))
        found.slots[run] = max(FEWEST_SLOTS, min(slots, ceil_div(most, span)))
    return found


def work_to_repeat(call: BoundLaunch, family: Family) -> int:
    """The most operations that a thread runs, or 0 if the launch is too short for residuals."""
    geometry, bounds = call.plan.geometry, _launch_bounds(call, family)
    runs = [
        (op, bounds[around[-1].attr.overall][1] if around else 1)
        for op, around in nested(family.kernel.body)
    ]
    trips = max((count for _, count in runs), default=0)
    iterations = trips * geometry.blocks * geometry.threads
    if trips <= SHORT_LOOP or iterations < FEWEST_ITERATIONS[call.plan.device.type]:
        return 0
    variation = variations(family.kernel)

    def cost(op: Op) -> int:
        is_global = op.name == "load" and op.array.space is Space.GLOBAL
        walks_a_column = is_global and any(variation[x] & IN_WARP for x in op.indices[-1:])
        return _NEW_CACHE_LINE if walks_a_column else cost_of(op.name)

    return sum(count * cost(op) for op, count in runs)
