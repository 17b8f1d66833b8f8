"""One launch on plain tensors, outside autograd."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from refluent import runtime
from refluent.compiler.derivatives import Derived
from refluent.compiler.ir import Function
from refluent.runtime.replay import Replayed
from refluent.simt.debugging import run_interpreted
from refluent.simt.executable import Choices, Executable, Scalars, Tensors
from refluent.simt.plan import LaunchPlan

Work = Callable[..., tuple[Any, ...]]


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

    def recorded(self, work: Work, setting: Hashable, *groups: Tensors) -> tuple[Any, ...]:
        """`work(self, setting, *groups)`, or a replay of an earlier call that was like this one."""
        plan, keys = self.plan, tuple([tuple(group) for group in groups])
        if (replayed := plan.records.get((work, setting, keys))) is None:
            function = partial(_from_leaves, plan, work, setting, keys)
            replayed = plan.records[work, setting, keys] = Replayed(function, plan.number_places)
        tensors = [x for group in groups for x in group.values()]
        return replayed.in_any_mode([*tensors, *[self.scalars[x] for _, x in plan.numbers]])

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
        if not (plan.backend and plan.geometry.blocks):
            return None
        executable = self._built(code, is_exact=False)
        if executable.adds_floats and runtime.assume(torch.are_deterministic_algorithms_enabled):
            return self._built(code, is_exact=True)
        return executable

    def _built(self, code: Function | Derived, is_exact: bool) -> Executable:
        plan, geometry = self.plan, self.plan.geometry
        if (code, is_exact) not in plan.executables:
            assert plan.backend is not None
            build = partial(plan.variant.executable, code, plan.backend.target)
            compact, room = geometry.corner != geometry.block, plan.backend.limits.shared_bytes
            choices = Choices(
                plan.any_grid, plan.contended, compact, plan.has_few_threads, is_exact
            )
            made = build(choices)
            overflows = made.lowered.shared_layout(geometry.shared_bytes)[0] > room
            if overflows and code not in (plan.variant.function, plan.variant.repeatable):
                made = build(choices._replace(room=(room, geometry.shared_bytes)))
            plan.executables[code, is_exact] = made
        return plan.executables[code, is_exact]

    def launch(self, code: Function | Derived, scalars: Scalars, tensors: Tensors) -> None:
        plan = self.plan
        if (executable := self.executable(code)) and plan.backend:
            executable.launch(plan.backend, plan.geometry, scalars, tensors)


def _from_leaves(
    plan: LaunchPlan, work: Work, setting: Hashable, keys: Sequence[Any], given: Sequence[Any]
) -> tuple[Any, ...]:
    remaining = iter(given)
    groups = [dict(zip(arrays, remaining, strict=False)) for arrays in keys]
    return work(BoundLaunch.with_numbers(plan, [*remaining]), setting, *groups)
