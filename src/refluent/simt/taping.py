"""Decides, for a launch, which loops keep checkpoints, how many, and if it leaves residuals."""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

from refluent.compiler.analysis.flow import contains
from refluent.compiler.analysis.intervals import Interval
from refluent.compiler.derivatives import Derived, Family
from refluent.compiler.derivatives.checkpoints import FEWEST_SLOTS, MOST_LOCAL_BYTES, Checkpointing
from refluent.compiler.derivatives.tape import TapeLayout, bound_lengths, width_of
from refluent.compiler.ir import Value
from refluent.compiler.operations import BLOCK_COLLECTIVES
from refluent.compiler.sizes import ceil_div
from refluent.simt.call import BoundLaunch
from refluent.simt.executable import MOST_TAPE_ELEMENTS, Scalars, bytes_per_thread

# A loop keeps checkpoints if its tapes would take more bytes than this: in the whole launch on a
# GPU, and on the CPU in one block, where they should stay in a cache.
MOST_BYTES = {"cuda": 2**28, "cpu": 2**20}
SHORT_LOOP, LONGEST_SPAN = 32, 16
USUAL_SLOTS = 6, 64  # For a loop whose length depends on data.
# A launch leaves residuals if its threads run this many iterations in all, and the residuals are at
# most this many times as large as its tensors. They are held until the backward pass.
FEWEST_ITERATIONS, MOST_RESIDUALS = {"cuda": 2**20, "cpu": 2**16}, 1


class LongLoops(NamedTuple):
    """Both go by the `Lengths.run` of each loop's label."""

    checkpointing: dict[Value, Checkpointing]
    slots: dict[Value, int]


def launch_bounds(call: BoundLaunch, family: Family) -> dict[Value, Interval]:
    """What each label's lengths lie within, as far as sizes and integers tell."""
    known = {x: (int(n), int(n)) for x, n in call.scalars.items() if x.type.is_integer}
    return bound_lengths(family.kernel, known | call.plan.geometry.bounds())


def long_loops(call: BoundLaunch, family: Family, plain: Derived) -> LongLoops:
    """`plain` is the derivative with no checkpoints."""
    geometry, place, found = call.plan.geometry, call.plan.device.type, LongLoops({}, {})
    threads = math.prod(geometry.corner) * (geometry.blocks if place == "cuda" else 1)
    bounds = launch_bounds(call, family)
    state_bytes: Counter[Value] = Counter()
    for array in plain.tapes:
        state_bytes[array.shape[0]] += width_of(array) * array.dtype.itemsize
    for loop in (op for op in family.kernel.body.walk() if op.name == "loop"):
        (fewest, most), size = bounds[run := loop.attr.run], state_bytes[run]
        if most <= SHORT_LOOP or most * size * threads <= MOST_BYTES[place]:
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
        slots = max(
            slots, math.isqrt(2 * fewest // span) + 2, min(4 * affordable, fewest // span + 1)
        )
        found.checkpointing[run] = Checkpointing(span, None, slots < ceil_div(most, span))
        found.slots[run] = max(FEWEST_SLOTS, min(slots, ceil_div(most, span)))
    return found


def is_slow_to_repeat(call: BoundLaunch, family: Family) -> bool:
    """Whether running the launch again would take longer than saving its residuals."""
    geometry, bounds = call.plan.geometry, launch_bounds(call, family)
    loops = (op for op in family.kernel.body.walk() if op.name == "loop")
    trips = max((bounds[op.attr.overall][1] for op in loops), default=0)
    iterations = trips * geometry.blocks * geometry.threads
    return trips > SHORT_LOOP and iterations >= FEWEST_ITERATIONS[call.plan.device.type]


def may_hold(call: BoundLaunch, layout: TapeLayout, lengths: Scalars) -> bool:
    plan = call.plan
    threads = plan.geometry.blocks * math.prod(plan.geometry.corner)
    given = sum(shape.numel() * array.dtype.itemsize for array, shape in plan.shapes.items())
    size = threads * bytes_per_thread(layout, lengths)
    return size <= min(MOST_RESIDUALS * given, MOST_TAPE_ELEMENTS)
