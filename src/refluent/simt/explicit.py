"""Derivatives without autograd: launches whose active arguments come with their shadows."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from refluent.compiler.errors import DerivativeError, LaunchError
from refluent.compiler.ir import Array
from refluent.simt import readers
from refluent.simt.call import BoundLaunch
from refluent.simt.differentiation import Differentiation
from refluent.simt.executable import Tensors
from refluent.simt.geometry import Request
from refluent.simt.launching import refuse_overlap, round_sums_back, with_sums_widened
from refluent.simt.overlap import repeats_elements, same_view, share_elements
from refluent.simt.planner import Planner


@dataclass(frozen=True, eq=False)
class Duplicated:
    """An argument with its shadow, of the same shape: a cotangent for `vjp`, a tangent for `jvp`.

    >>> kernel.vjp.forall(n)(Duplicated(x, dx), Duplicated(y, dy))  # Adds to dx, consumes dy.
    """

    value: Any
    shadow: Any


def vjp(planner: Planner, request: Request, leaves: list[Any]) -> None:
    """Shadows of what the kernel read are added to; those of what it overwrote are consumed."""
    _launch(planner, request, leaves, is_reverse=True)


def jvp(planner: Planner, request: Request, leaves: list[Any]) -> None:
    """Shadows of what the kernel wrote become its tangents."""
    _launch(planner, request, leaves, is_reverse=False)


def split(leaves: list[Any]) -> tuple[list[Any], dict[int, torch.Tensor]]:
    """The arguments' values, and their shadows by place."""
    shadows = {place: x.shadow for place, x in enumerate(leaves) if isinstance(x, Duplicated)}
    for place, shadow in shadows.items():
        pair = leaves[place].value, shadow
        if not all(isinstance(x, torch.Tensor) and x.is_floating_point() for x in pair):
            raise LaunchError(
                "Duplicated takes two arrays of floats.",
                remedy="Pass integers plainly, and a differentiable number as a 0-d tensor.",
            )
        if len({(x.shape, x.device) for x in pair}) > 1:
            found = " and ".join(f"{tuple(x.shape)} on {x.device}" for x in pair)
            raise LaunchError(
                f"A shadow must have its value's shape and device, but Duplicated got {found}.",
                remedy="torch.zeros_like(value) makes one.",
            )
    return [x.value if isinstance(x, Duplicated) else x for x in leaves], shadows


@torch.no_grad()
def _launch(planner: Planner, request: Request, leaves: list[Any], is_reverse: bool) -> None:
    values, by_place = split(leaves)
    plan = planner.plan(request, values)
    refuse_overlap(plan)
    if plan.translation.half_sums:
        widened = with_sums_widened(plan, values)
        pairs = [Duplicated(x, by_place[k]) if k in by_place else x for k, x in enumerate(widened)]
        _launch(planner, request, pairs, is_reverse)
        return round_sums_back(plan, values, widened)
    for twin, place in plan.same:
        if twin in by_place and not same_view(
            by_place.setdefault(place, by_place[twin]), by_place[twin]
        ):
            raise LaunchError("A tensor that is passed twice and written must have one shadow.")
    shadows: dict[Array, torch.Tensor] = {x: by_place[k] for k, x in plan.arrays if k in by_place}
    tensors = {array: values[place] for place, array in plan.arrays}
    _require_separate(shadows, tensors, plan.outputs)
    launch = Differentiation(BoundLaunch(plan, values), tuple(shadows))
    launch.require_sound()
    written = [tensors[array] for _, array in plan.written]
    readers.prepare_to_overwrite([*written, *shadows.values()])
    before = [x.clone() for x in written] if plan.device.type == "cpu" and launch.may_race else []
    try:
        launch.call.recorded(_run_and_derive, is_reverse, tensors, shadows)
    except DerivativeError:  # Like any other refusal, a race leaves the arguments as they were.
        for tensor, saved in zip(written, before, strict=False):
            tensor.copy_(saved)
        raise


def _run_and_derive(
    call: BoundLaunch, is_reverse: bool, tensors: Tensors, shadows: Tensors
) -> tuple[bool]:
    launch, plan = Differentiation(call, tuple(shadows)), call.plan
    inputs = {
        x: tensors[x].clone() if x in plan.translation.writes else tensors[x]
        for x in launch.needed_inputs
    }
    notes = launch.record(tensors, with_residuals=is_reverse)
    if is_reverse:
        found = launch.derive(
            inputs, notes, {x: shadows[x] for x in plan.outputs if x in shadows}, ()
        )
    else:
        found = launch.derive(inputs, notes, None, (shadows,))
    for array, shadow in shadows.items():
        if array in found:
            shadow.copy_(found[array]) if array in plan.outputs else shadow.add_(found[array])
    return (True,)


def _require_separate(shadows: Tensors, tensors: Tensors, outputs: list[Array]) -> None:
    """Two arrays that are only read may share a shadow: their gradients add up in it."""
    for array, shadow in shadows.items():
        others = list(tensors.values())
        if array in outputs:
            others += [x for owner, x in shadows.items() if owner is not array]
        if repeats_elements(shadow) or any(share_elements(shadow, x) for x in others):
            raise LaunchError(
                f"The shadow of `{array.name}` shares memory with an argument, another shadow, or "
                "itself.",
                remedy="Give it its own, as torch.zeros_like(value) does.",
            )
