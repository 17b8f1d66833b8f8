"""A launch for each sample of a `vmap`, as one launch with a further axis in its grid."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from refluent.compiler.dtypes import I64
from refluent.compiler.ir import BLOCK, BLOCK_SIZE, GRID_SIZE, THREAD, Array, Const, Op, Value
from refluent.compiler.passes.rewrite import Rewriter, Values, zero
from refluent.simt.call import BoundLaunch
from refluent.simt.geometry import HUGE, MODEST, Request
from refluent.simt.plan import LaunchPlan
from refluent.simt.signature import TORCH_DTYPES, Parameters
from refluent.simt.variants import Translation

_MOST_PLANS = 64


class Mapped(NamedTuple):
    """A launch over all samples, and its array for each of those of a launch for one."""

    call: BoundLaunch
    arrays: dict[Array, Array]


def over_samples(call: BoundLaunch, batched: Collection[Array], samples: int) -> Mapped:
    """The `batched` arrays get a first axis. They must include all that the kernel writes."""
    plan, geometry = call.plan, call.plan.geometry
    numbers = [call.scalars[value] for _, value in plan.numbers]
    shapes = {x: (samples, *shape) if x in batched else shape for x, shape in plan.shapes.items()}
    large = frozenset(x for x, shape in shapes.items() if max(math.prod(shape), *shape, 0) > MODEST)
    # Threads that know nothing of their blocks can share one with those of other samples.
    rank = len(geometry.counts)
    if packs := 0 < rank < 3 and plan.translation.memory_order is not None:
        assert geometry.axes is not None
        counts = [geometry.counts[geometry.axes.index(axis)] for axis in range(rank)]
        request = Request((*counts, samples), (0,), geometry.shared_bytes, forall=True)
    else:
        x, y, z = geometry.grid
        request = Request((x, y, z * samples), geometry.block, geometry.shared_bytes, forall=False)
        numbers += (*geometry.counts, z)
    key = frozenset(batched), large, packs, geometry.grid[2] == 1
    known = plan.variant.mapped
    if key not in known:
        known[key] = _translation(plan, batched, large, rank if packs else None)
    translation, arrays = known[key]
    if (key, samples) not in plan.mapped:
        if len(plan.mapped) >= _MOST_PLANS:
            plan.mapped.clear()
        leaves = [
            torch.empty(shape, dtype=TORCH_DTYPES[x.dtype], device="meta")
            for x, shape in shapes.items()
        ]
        request = Request.checked(*request)
        plan.mapped[key, samples] = LaunchPlan(translation, [], request, leaves, plan.device)
    return Mapped(BoundLaunch.with_numbers(plan.mapped[key, samples], numbers), arrays)


def _translation(
    plan: LaunchPlan, batched: Collection[Array], large: Collection[Array], axis: int | None
) -> tuple[Translation, dict[Array, Array]]:
    """With no free `axis` for the samples, they multiply the blocks along z."""
    old, samples, depth = plan.translation, Value(I64), Value(I64)
    arrays = {
        x: replace(x, shape=(samples,) * (x in batched) + x.shape, strides=None, large=x in large)
        for x in plan.shapes
    }
    b = _Sampling(arrays)
    numbers, bounds = (
        [value for _, value in plan.numbers],
        {samples: (0, HUGE if large else MODEST)},
    )
    if axis is not None:
        b.sample, function = b.grid_index(axis).value, old.function
        b.values |= dict.fromkeys((THREAD[axis], BLOCK[axis]), Const(I64, 0))
        b.values |= dict.fromkeys((BLOCK_SIZE[axis], GRID_SIZE[axis]), Const(I64, 1))
    else:
        function, z = plan.variant.as_written, b.term(BLOCK[2])
        numbers += (*plan.variant.counts, depth)
        bounds |= {x: function.bounds[x] for x in plan.variant.counts} | {depth: (1, MODEST)}
        if plan.geometry.grid[2] == 1:
            b.sample, own = z.value, (zero(I64), Const(I64, 1))
        else:
            b.sample, own = (z // depth).value, ((z % depth).value, depth)  # type: ignore[assignment]
        b.bind((BLOCK[2], GRID_SIZE[2]), own)
    b.inline(function.body)
    places: Any = dict(enumerate(numbers, len(arrays)))
    parameters = Parameters(
        dict(enumerate(arrays.values())), places, old.parameters.bounds | bounds
    )
    return Translation(old.function.name, parameters, b.block, old.bindings, old.debug), arrays


class _Sampling(Rewriter):
    def __init__(self, arrays: dict[Array, Array]) -> None:
        super().__init__()
        self.arrays, self.sample = arrays, Value(I64)

    def rewrite(self, op: Op) -> Values:
        if (array := self.arrays.get(op.array)) is None:
            return super().rewrite(op)
        first = (self.sample,) * (array.ndim - op.array.ndim)
        return self.like(op, (*first, *self.all_new(op.operands)), array)
