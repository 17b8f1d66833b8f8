"""One launch on plain tensors, outside autograd."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from refluent import runtime
from refluent.compiler.derivatives import Derived
from refluent.compiler.ir import Function
from refluent.simt.debugging import run_interpreted
from refluent.simt.executable import Executable, Scalars, Tensors
from refluent.simt.plan import LaunchPlan


class BoundLaunch:
    """A plan with the values of the numbers passed. It holds no tensor."""

    __slots__ = ("plan", "scalars")

    def __init__(self, plan: LaunchPlan, leaves: Sequence[Any] | Mapping[int, Any]) -> None:
        self.plan = plan
        self.scalars = plan.scalars(leaves)

    @classmethod
    def with_numbers(cls, plan: LaunchPlan, numbers: Sequence[Any]) -> BoundLaunch:
        """From the values of `plan.numbers` alone."""
        return cls(plan, {place: x for (place, _), x in zip(plan.numbers, numbers, strict=True)})

    def run(self, tensors: Tensors, repeatably: bool = False) -> None:
        plan = self.plan
        if plan.translation.debug and plan.backend:
            runtime.decline()
            run_interpreted(plan.variant.as_written, plan.geometry, self.scalars, tensors)
        else:
            code = plan.variant.repeatable if repeatably else plan.variant.function
            self.launch(code, self.scalars, tensors)

    def executable(self, code: Function | Derived) -> Executable | None:
        """`None` if there is nothing to run: no thread, or no memory."""
        plan = self.plan
        if code not in plan.executables and plan.backend and plan.geometry.blocks:
            compact = plan.geometry.corner != plan.geometry.block
            choices = plan.backend.target, plan.any_grid, plan.contended, compact
            plan.executables[code] = plan.variant.executable(code, *choices)
        return plan.executables.get(code)

    def launch(self, code: Function | Derived, scalars: Scalars, tensors: Tensors) -> None:
        plan = self.plan
        if (executable := plan.executables.get(code) or self.executable(code)) and plan.backend:
            executable.launch(plan.backend, plan.geometry, scalars, tensors)
