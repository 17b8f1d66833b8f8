"""From a call's arguments to a launch: finding its plan quickly, and choosing its way."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from refluent import _torch_private
from refluent.compiler.errors import DerivativeError
from refluent.compiler.garbage import collecting_rarely
from refluent.compiler.ir import Array
from refluent.runtime.script import Attempt
from refluent.simt import bridge, history
from refluent.simt.call import BoundLaunch
from refluent.simt.differentiation import Differentiation
from refluent.simt.geometry import Request
from refluent.simt.in_place import InPlace
from refluent.simt.plan import LaunchPlan
from refluent.simt.planner import Planner
from refluent.simt.windows import Footprint, WindowedPlanner, find_windows

_MOST_RECENT = 4


@collecting_rarely()
def launch(
    planner: Planner, request: Request, leaves: Sequence[Any], recent: list[Attempt] | None = None
) -> None:
    """`leaves` are the arguments with tuples flattened, and every array a tensor.

    What can launch other such calls with less work is added to `recent`.
    """
    transformed = _torch_private.transforming()
    plan = planner.plan(request, leaves, dense=transformed)
    if plan.translation.half_sums:
        return _launch_summing_in_float32(planner, request, leaves, plan)
    active, outputs = (
        _active(plan, leaves, transformed),
        [leaves[k] for k, x in plan.written if x in plan.outputs],
    )
    if active and torch.is_grad_enabled():
        bridge.require_writable(plan, outputs)
    if active or transformed:
        refuse_overlap(plan)
    is_eager = active and not (transformed or plan.same)
    if is_eager and not _torch_private.saving_through_hooks():
        if windows := _windows(planner, plan, leaves, active):
            recent = None  # Other numbers may give narrow windows, if these do not.
            if narrowed := _narrowed(planner, plan, leaves, windows):
                return launch(narrowed[0], request, narrowed[1])
        others = [leaves[k] for k, x in plan.arrays if x in active and x not in plan.outputs]
        if history.suits(outputs, others) and not any(x.aliased for x in plan.shapes):
            return history.launch(_in_place(plan, leaves, active), leaves)
    if not transformed and (not active or bridge.can_work_in_place(outputs)):
        attempt = _in_place(plan, leaves, active).launch(leaves)
        if attempt and recent is not None and attempt not in recent:
            recent[:] = [attempt, *recent[: _MOST_RECENT - 1]]
        return None
    plan = planner.plan(request, leaves, dense=True)
    tensors = {array: leaves[place] for place, array in plan.arrays}
    differentiation = Differentiation(BoundLaunch(plan, leaves), _active(plan, leaves, transformed))
    return bridge.launch_through_copies(differentiation, tensors)


def _in_place(plan: LaunchPlan, leaves: Sequence[Any], active: tuple[Array, ...]) -> InPlace:
    key = active, tuple([leaves[k].requires_grad for k, _ in plan.arrays]), torch.is_grad_enabled()
    if key not in plan.in_place:
        plan.in_place[key] = InPlace(plan, leaves, active)
    return plan.in_place[key]


def _windows(
    planner: Planner, plan: LaunchPlan, leaves: Sequence[Any], active: Sequence[Array]
) -> dict[int, Footprint]:
    """By the place of each large leaf that has a gradient or is written."""
    if plan.windows is None:
        is_final = isinstance(planner, WindowedPlanner) or plan.translation.debug
        large = {} if is_final else {x: k for k, x in plan.arrays if history.is_large(leaves[k])}
        found = (
            find_windows(plan.translation.function, [x for _, x in plan.numbers]) if large else {}
        )
        plan.windows = {large[x]: window for x, window in found.items() if x in large}
    arrays = dict(plan.arrays)
    return {k: x for k, x in plan.windows.items() if arrays[k] in (*active, *plan.outputs)}


def _narrowed(
    planner: Planner, plan: LaunchPlan, leaves: Sequence[Any], windows: dict[int, Footprint]
) -> tuple[Planner, list[Any]] | None:
    """The same launch on the windows that are small parts of their tensors, if there are any."""
    scalars, narrowed, axes = plan.scalars(leaves), list(leaves), {}
    for place, window in windows.items():
        length = leaves[place].size(window.axis)
        if history.SMALLEST_RATIO * len(rows := window.rows(scalars, length)) <= length:
            narrowed[place] = leaves[place].narrow(window.axis, rows.start, len(rows))
            narrowed += rows.start, length
            axes[place] = window.axis
    if not axes:
        return None
    if (key := tuple(axes.items())) not in planner.windowed:
        planner.windowed[key] = WindowedPlanner(planner, axes)
    return planner.windowed[key], narrowed


def refuse_overlap(plan: LaunchPlan) -> None:
    for _, array in plan.written:
        if array.aliased:
            raise DerivativeError(
                f"Cannot differentiate kernel {plan.translation.function.name}: it writes "
                f"`{array.name}`, which partly overlaps another argument.",
                plan.translation.writes[array],
                "Pass a clone of one of them, or the very same view for both.",
            )


def _active(plan: LaunchPlan, leaves: Sequence[Any], transformed: bool) -> tuple[Array, ...]:
    """The arrays that something is being differentiated in."""
    if not plan.outputs or not (transformed or torch.is_grad_enabled()):
        return ()
    tracked = _torch_private.is_differentiated if transformed else _requires_grad
    for twin, place in plan.same:
        a, b = leaves[twin], leaves[place]
        if (tracked(a) or tracked(b)) and _torch_private.root(a) is not _torch_private.root(b):
            array = plan.translation.parameters.arrays[place]
            raise DerivativeError(
                f"Cannot differentiate kernel {plan.translation.function.name}: it writes "
                f"`{array.name}`, whose memory is also passed as a tensor with another history.",
                plan.translation.writes[array],
                "Pass a clone in place of the detached one.",
            )
    return tuple([array for place, array in plan.arrays if tracked(leaves[place])])


def _requires_grad(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad


def _launch_summing_in_float32(
    planner: Planner, request: Request, leaves: Sequence[Any], plan: LaunchPlan
) -> None:
    """Atomics on a half-precision tensor work on a float32 copy, which is rounded once."""
    widened = with_sums_widened(plan, leaves)
    launch(planner, request, widened)
    round_sums_back(plan, leaves, widened)


def with_sums_widened(plan: LaunchPlan, leaves: Sequence[Any]) -> list[Any]:
    widened = list(leaves)
    for place, array in plan.written:
        if array in plan.translation.half_sums:
            widened[place] = leaves[place].float()
    for twin, place in plan.same:
        widened[twin] = widened[place]
    return widened


def round_sums_back(plan: LaunchPlan, leaves: Sequence[Any], widened: Sequence[Any]) -> None:
    places = [place for place, _ in plan.written if widened[place] is not leaves[place]]
    bridge.copy_back([leaves[place] for place in places], [widened[place] for place in places])
