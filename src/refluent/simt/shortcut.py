"""The short way for the commonest launch, which fills fresh outputs and needs no scratch memory.

With small kernels, or a GPU that is waiting, the host's time is all that counts. So all that
follows from a plan is worked out once, and whatever is unusual is left to `bridge`.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any

import torch

from refluent import _torch_private
from refluent.compiler.derivatives import Derived, Kind
from refluent.compiler.ir import Array, Function
from refluent.simt import bridge, readers
from refluent.simt.call import Call
from refluent.simt.differentiation import Differentiation, conform
from refluent.simt.members import Form, evaluate, is_plain_gradient
from refluent.simt.plan import Plan
from refluent.simt.repeat import Repeat, picker
from refluent.simt.signature import TORCH_DTYPES

Sequenced = Sequence[torch.Tensor]

_requires_grad = attrgetter("requires_grad")


def took_shortcut(plan: Plan, leaves: Sequence[Any]) -> bool:
    """Launches, unless the call needs more care."""
    tensors = plan.tensors_in(leaves)
    wanted = tuple(map(_requires_grad, tensors)) if torch.is_grad_enabled() else ()
    try:
        shortcut = plan.shortcuts[wanted]
    except KeyError:
        shortcut = plan.shortcuts[wanted] = _find_shortcut(plan, leaves, wanted)
    return shortcut is not None and shortcut(tensors, plan.numbers_in(leaves))


def _find_shortcut(plan: Plan, leaves: Sequence[Any], wanted: Sequence[bool]) -> _Shortcut | None:
    translation, arrays = plan.translation, [array for _, array in plan.arrays]
    active = tuple(x for x, wants in zip(arrays, wanted, strict=False) if wants and plan.outputs)
    if translation.debug or translation.half_sums or plan.same or any(x.aliased for x in arrays):
        return None
    if not translation.writes.keys().isdisjoint(active):
        return None
    call = Call(plan, leaves)
    if active and not Differentiation(call, active).needs_only_inputs:
        return None
    kernel = _repeat(call, plan.variant.function, {x: plan.shapes[x] for x in arrays})
    return None if kernel is None else _Shortcut(call, active, kernel)


def _repeat(call: Call, code: Function | Derived, shapes: dict[Array, Any]) -> Repeat | None:
    plan, executable = call.plan, call.executable(code)
    if executable is None or plan.backend is None or executable.wave:
        return None
    numbers = [value for _, value in plan.numbers]
    return Repeat(executable, plan.backend, plan.geometry, call.scalars.copy(), shapes, numbers)


class _Shortcut:
    """For one plan and one set of `active` arrays. `tensors` are always in the plan's order."""

    def __init__(self, call: Call, active: tuple[Array, ...], kernel: Repeat) -> None:
        plan, arrays = call.plan, [array for _, array in call.plan.arrays]
        self.call, self.active, self.kernel = call, active, kernel
        self.needed = Differentiation(call, active).needed_inputs if active else ()
        groups = [array for _, array in plan.written], plan.outputs, active, self.needed
        self.written_in, self.outputs_in, self.active_in, self.saved_in = (
            picker([arrays.index(array) for array in group]) for group in groups
        )

    def __call__(self, tensors: Sequenced, numbers: Sequence[Any]) -> bool:
        written = self.written_in(tensors)
        if self.kernel.is_watched():
            return False
        if not self.active:
            readers.prepare_to_overwrite(written)
            self.kernel(tensors, numbers)
            return True
        outputs, saved = self.outputs_in(tensors), self.saved_in(tensors)
        if _torch_private.any_is_view(outputs) or _torch_private.saving_through_hooks():
            return False
        if any(readers.may_change(saved, written)):
            return False
        readers.prepare_to_overwrite(written)
        _apply_direct(*outputs, *self.active_in(tensors), (self, tensors, numbers, outputs, saved))
        return True

    @cached_property
    def reverse(self) -> _Reverse | None:
        launch = Differentiation(self.call, self.active)
        derived = launch.family.gradient()
        if any(x.strides for x in derived.roles) or not derived.outputs.keys() >= {*self.active}:
            return None
        shapes = {x: launch.shape_of(x, role.of) for x, role in derived.roles.items()}
        repeat = _repeat(self.call, derived, shapes)
        return None if repeat is None else _Reverse(launch, derived, repeat)

    def gradients_with_care(
        self, saved: Sequenced, incoming: Sequence[Any], numbers: Sequence[Any]
    ) -> Sequence[torch.Tensor]:
        plan = self.call.plan
        leaves = {place: x for (place, _), x in zip(plan.numbers, numbers, strict=True)}
        given = {array: x for array, x in zip(plan.outputs, incoming, strict=True) if x is not None}
        form = Form(dict(zip(self.needed, saved, strict=True)), {}, given)
        return [*evaluate(Differentiation(Call(plan, leaves), self.active), form).values()]


class _Reverse:
    """The first gradient, from the saved inputs followed by the outputs' cotangents."""

    def __init__(self, launch: Differentiation, derived: Derived, repeat: Repeat) -> None:
        sources = [(Kind.INPUT, x) for x in launch.needed_inputs]
        sources += [(Kind.COTANGENT, x) for x in launch.call.plan.outputs]
        slots = {source: slot for slot, source in enumerate(sources)}
        self.repeat = repeat
        self.provisions = []
        for array, role, copy, blank in launch.provisions(derived):
            if array in repeat.overwritten:
                blank = launch.maker(torch.empty, array, role.of)
            self.provisions.append((array, slots.get((role.kind, role.of)), copy, blank))
        self.results = [
            (list(derived.roles).index(derived.outputs[x]), TORCH_DTYPES[x.dtype])
            for x in launch.active
        ]

    def __call__(self, given: Sequenced, numbers: Sequence[Any]) -> Sequenced:
        tensors = [
            blank() if slot is None else conform(given[slot], array, copy)
            for array, slot, copy, blank in self.provisions
        ]
        self.repeat(tensors, numbers)
        return [
            tensors[slot] if tensors[slot].dtype is dtype else tensors[slot].to(dtype)
            for slot, dtype in self.results
        ]


class _Direct(torch.autograd.Function):
    """Takes the outputs, the active tensors, and then the rest in one tuple."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[torch.Tensor, ...]:
        shortcut, tensors, numbers, outputs, saved = arguments[-1]
        shortcut.kernel(tensors, numbers)
        ctx.call = shortcut, numbers
        ctx.mark_dirty(*outputs)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        readers.register(ctx, saved)
        return tuple(outputs)

    @staticmethod
    @_torch_private.never_compiled
    def backward(ctx: Any, *incoming: Any) -> tuple[torch.Tensor | None, ...]:
        shortcut, numbers = ctx.call
        saved = bridge.saved_by(ctx, shortcut.call.plan)
        reverse = is_plain_gradient(incoming) and shortcut.reverse
        if reverse and not reverse.repeat.is_watched():
            gradients = reverse(saved + incoming, numbers)
        else:
            gradients = shortcut.gradients_with_care(saved, incoming, numbers)
        return (*[None] * len(incoming), *gradients, None)


_apply_direct = _torch_private.plain_apply(_Direct)
