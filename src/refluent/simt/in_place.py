"""A launch as an in-place PyTorch operation on the tensors that the kernel writes.

With small kernels, or a GPU that is waiting, the host's time is all that counts. So what follows
from a plan is worked out once, and what remains is written as a straight-line function: the test
that a call has this plan, and autograd's bookkeeping. The launch and its gradient are `Replayed`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from refluent import _torch_private, runtime
from refluent.compiler.dtypes import U64
from refluent.compiler.ir import Array
from refluent.runtime.codegen import generate
from refluent.runtime.replay import Replayed
from refluent.runtime.script import Attempt, Script, listed
from refluent.simt import accumulation, bridge, history, readers
from refluent.simt.accumulation import Handed, Handover
from refluent.simt.call import BoundLaunch
from refluent.simt.differentiation import Differentiation, run_with_notes
from refluent.simt.members import Multilinear, evaluate
from refluent.simt.plan import LaunchPlan
from refluent.simt.signature import NumberKind

_NOTES = "notes"  # The name of a backward pass's input that lists the arrays of its notes.


class InPlace:
    """The launches of one plan that are differentiated in the `active` arrays, if in any.

    `attempt` takes a call's leaves. If they suit it, it launches and gives True. It copies nothing
    but what the kernel overwrites and the gradient reads.
    """

    def __init__(self, plan: LaunchPlan, leaves: Sequence[Any], active: tuple[Array, ...]) -> None:
        self.plan, self.active = plan, active
        self.operands = [*plan.outputs, *(x for x in active if x not in plan.outputs)]
        self.needed: Sequence[Array] = ()
        self.handover = Handover()
        if active:
            launch = Differentiation(BoundLaunch(plan, leaves), active)
            self.needed, self.handover = launch.needed_inputs, Handover.of(launch, self.operands)
        places = plan.number_places
        # `attempt` has looked at the tensors' layouts already.
        self.forward = Replayed(self._run, places, generate=lambda x, _: generate(x, None))
        self.backward = Replayed(self._gradients, places | {_NOTES: -len(places) - 1})
        self._script = s = Script(len(leaves))
        self._are_alike = s.name(None)
        self.attempt = self._write(leaves)

    def launch(self, leaves: Sequence[Any]) -> Attempt | None:
        """For leaves that have this plan. Gives `attempt`, if that now takes others like them."""
        plan = self.plan
        if _torch_private.in_special_mode() or plan.same or any(x.aliased for x in plan.shapes):
            self.attempt(leaves, self.forward.function)
            return None
        tensors = [leaves[place] for place, _ in plan.arrays]
        self._script.rebind(self._are_alike, _torch_private.likeness(tensors))
        self.attempt(leaves, self.forward)
        return self.attempt

    @torch.no_grad()
    def _run(self, given: Sequence[Any]) -> tuple[Any, ...]:
        """From the tensors and the numbers."""
        plan = self.plan
        call = BoundLaunch.with_numbers(plan, given[len(plan.arrays) :])
        tensors = dict(zip(plan.shapes, given, strict=False))
        return run_with_notes(call, self.active, tensors, with_residuals=True)

    def gradients(
        self, ctx: Any, cotangents: Sequence[Any], handed: Mapping[int, Handed]
    ) -> list[torch.Tensor | None]:
        """Of the `operands`, and a None, for a node that has saved the inputs and the notes.

        What it was `handed` is included.
        """
        totals: list[torch.Tensor | None] = [None] * len(self.operands)
        for place, x in handed.items():
            totals[place] = x.total
        try:
            given = (*ctx.saved_tensors, *cotangents, *totals, *ctx.constants)
        except RuntimeError as error:
            name = self.plan.translation.function.name
            raise RuntimeError(
                f"{error}\nThis concerns a launch of kernel {name}. A tensor that it wrote keeps "
                "that history: to reuse it in another training step, pass tensor.detach(). An "
                "input that PyTorch will overwrite must be passed as a clone."
            ) from None
        backward = self.backward
        found = [*(backward.function if torch.is_grad_enabled() else backward.in_any_mode)(given)]
        for place, x in handed.items():
            own = found[place]
            found[place] = x.total if own is None else own.add_(x.total)
        return found

    def _gradients(self, given: Sequence[Any]) -> tuple[torch.Tensor | None, ...]:
        """From the needed inputs, the notes, the cotangents, any totals so far, the notes' arrays,
        and the numbers. Gives None for a gradient that it has added to its total."""
        plan, end = self.plan, len(given) - len(self.plan.numbers)
        noted, tensors = given[end - 1], iter(given)
        runtime.fix(_NOTES, noted)
        inputs, notes, cotangents, totals = (
            {array: x for array, x in zip(arrays, tensors, strict=False) if x is not None}
            for arrays in (self.needed, noted, plan.outputs, self.operands)
        )
        launch = Differentiation(BoundLaunch.with_numbers(plan, given[end:]), self.active)
        found = evaluate(launch, Multilinear(inputs, notes, cotangents), totals)
        return *map(found.get, self.operands), None

    def _write(self, leaves: Sequence[Any]) -> Attempt:
        s, plan = self._script, self.plan
        tensors = {array: s.given[place] for place, array in plan.arrays}
        numbers = [s.given[place] for place, _ in plan.numbers]
        written = [tensors[array] for _, array in plan.written]
        self._require_same_plan(leaves, [*tensors.values()])
        if self.active:
            for x in (tensors[array] for array in self.operands):
                is_view = s.call(_torch_private.is_view, x)
                s.decline_if(f"not trusted and {is_view} and {s.call(history.is_small_part, x)}")
            outputs = self._writable([tensors[array] for array in plan.outputs])
            saved = self._safe([tensors[array] for array in self.needed], written)
        noted = [f"hasattr({self._storage(x)}, {s.name(readers.READERS)})" for x in written]
        s.do_if(noted, s.call(readers.snapshot, listed(written)))
        s.do(s.call(_torch_private.increment_versions, listed(written)))
        given, forward = s.let(listed([*tensors.values(), *numbers])), s.name(self.forward)
        # `launch` passes, as `trusted`, the function that is to run the kernel.
        notes = s.let(
            f"trusted({given}) if trusted else {forward}.recent({given}) or {forward}({given})"
        )
        if self.active:
            read = [tensors[array] for array in self.operands[len(outputs) :]]
            rest = (
                s.name(self),
                listed([f"{notes}[0]", *numbers]),
                listed(outputs),
                f"{saved}, {notes}[1]",
            )
            s.do(s.call(_apply, *outputs, *read, listed(rest)))
        return s.finish("True")

    def _require_same_plan(self, leaves: Sequence[Any], tensors: Sequence[str]) -> None:
        """What `Planner.plan` would ask, for the one plan."""
        s, plan = self._script, self.plan
        s.decline_if(f"not {self._are_alike}({', '.join(tensors)})")
        s.decline_if(s.call(_torch_private.in_special_mode))
        s.decline_if(f"{s.call(torch.is_grad_enabled)} is not {torch.is_grad_enabled()}")
        for x, leaf, kind in zip(s.given, leaves, plan.kinds, strict=True):
            if isinstance(leaf, torch.Tensor):
                continue
            s.decline_if(f"type({x}) is not {s.name(type(leaf))}")
            if not isinstance(kind, NumberKind):
                s.decline_if(f"{x} != {s.name(leaf)}")
            elif kind.dtype.is_integer:
                low, high = kind.bounds or kind.dtype.limits
                low = 2**63 if kind.dtype is U64 and isinstance(leaf, int) else low
                s.decline_if(f"not {s.name(low)} <= {x} <= {s.name(high)}")
        s.decline_if(s.call(plan.translation.bindings.changed))
        for a, b in plan.pairs:
            distance = " - ".join(s.once(f"{s.given[k]}.data_ptr()") for k in (a, b))
            before, after = s.name(-plan.byte_spans[a]), s.name(plan.byte_spans[b])
            s.decline_if(f"{before} < {distance} < {after}")

    def _writable(self, outputs: Sequence[str]) -> list[str]:
        """Declines where `bridge.can_work_in_place` is false."""
        s, plan = self._script, self.plan
        views = [s.call(_torch_private.is_view, x) for x in outputs]
        s.decline_if(
            " or ".join([s.call(_torch_private.saving_through_hooks), *views * (len(views) > 1)])
        )
        check = s.call(bridge.require_writable, s.name(plan), listed(outputs))
        has_history, writable = not {*self.active}.isdisjoint(plan.outputs), [*map(s.let, outputs)]
        s.do_if(["True"] if has_history else views[:1], check)
        s.do_if(views[:1], f"{writable[0]} = {s.call(bridge.writable, outputs[0])}")
        return writable

    def _safe(self, inputs: Sequence[str], written: Sequence[str]) -> str:
        """`readers.safe_from`, which is called only if it would copy something."""
        s, saved = self._script, self._script.let(listed(inputs))
        risks = [f"{self._storage(x)} is {self._storage(y)}" for x in inputs for y in written]
        risks += [f"hasattr({self._storage(x)}, {s.name(readers.BORROWED)})" for x in inputs]
        s.do_if(risks, f"{saved} = {s.call(readers.safe_from, saved, listed(written))}")
        return saved

    def _storage(self, tensor: str) -> str:
        return self._script.once(f"{tensor}.untyped_storage()")


@_torch_private.noting_hooks
class _Node(torch.autograd.Function):
    """Takes the outputs, which are already written, the other active tensors, and then the rest.

    PyTorch differentiates an in-place operation on a view rightly only if that comes first.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[torch.Tensor, ...]:
        ctx.launches, ctx.constants, outputs, inputs, notes = arguments[-1]
        ctx.handed = {}
        ctx.mark_dirty(*outputs)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs, *notes)
        readers.register(ctx, inputs)
        return outputs

    @staticmethod
    @_torch_private.never_compiled
    def backward(ctx: Any, *incoming: Any) -> tuple[torch.Tensor | None, ...]:
        received = accumulation.receive(ctx)
        gradients = ctx.launches.gradients(ctx, incoming, received)
        if ctx.launches.handover.givers:
            accumulation.hand_on(ctx, gradients, received)
        return tuple(gradients)


_apply = _torch_private.plain_apply(_Node)
