"""Compiles a step's forward and backward loops, and decides what the one keeps for the other."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from refluent import _torch_private as private
from refluent import runtime
from refluent.backends import compiler_of, device_for
from refluent.compiler.errors import LaunchError, ToolchainError
from refluent.compiler.garbage import collecting_rarely
from refluent.shaped import graph
from refluent.shaped.capture import capture
from refluent.shaped.graph import CallResult, Dot, Reduction, Shaped, Unsupported
from refluent.shaped.kernels import Placement
from refluent.shaped.phases import LoopRunner, StepGraph
from refluent.shaped.resident import Resident, checkpoint_of, resident_phases
from refluent.shaped.segments import Segmented
from refluent.shaped.step import Mask, ScanStep
from refluent.shaped.stepwise import StepByStep

Form = tuple[tuple[int, ...], torch.dtype]


def arguments_of(step: ScanStep, forms: Sequence[Form]) -> list[Shaped]:
    roles = ["state"] * step.takes.states + ["sequence"] * step.takes.sequences
    roles += ["shared"] * step.takes.shared
    return [graph.argument(x, k, *forms[k]) for k, x in enumerate(roles)]


class Backward(NamedTuple):
    """A backward loop, with the node of each result's cotangent and each argument's gradient."""

    runner: LoopRunner
    cotangents: list[Shaped | None]
    gradients: list[Shaped | None]


class CompiledStep:
    """For arguments of some `forms`, and the gradients of those that are `wanted`.

    Attributes:
        arguments, results: The step's nodes.
        forward: Runs the loop, and keeps the `residuals`.
    """

    @collecting_rarely()
    def __init__(
        self, step: ScanStep, forms: Sequence[Form], wanted: Mask, device: torch.device
    ) -> None:
        self.step, self.wanted = step, wanted
        self.placement = Placement(device, step.preferences.varying)
        try:
            compiler_of(device_for(device).target)
        except (ToolchainError, LaunchError) as error:
            raise Unsupported(str(error).splitlines()[0].rstrip(".")) from None
        if step.preferences.schedule == "cpu" and device.type != "cpu":
            raise Unsupported(f"the cpu schedule refuses it: its tensors are on {device}")
        self.arguments = arguments_of(step, forms)
        self.results: list[Shaped] = capture(step.function, self.arguments, device)
        states, sequences, shared = step.takes.split(self.arguments)
        following, outputs, totals = step.gives.split(self.results)
        self._states = dict(zip(states, following, strict=True))
        self.graph = StepGraph("forward", self._states, outputs, totals, sequences, shared)
        self._used: list[Shaped] = []
        self._backwards: dict[Mask, Backward] = {}
        self._group: int | None = None
        self._is_resident = step.preferences.schedule != "stepwise" and self._may_be_resident()
        if not any(wanted):
            self.forward = self._runner(self.graph, is_forward=True)
            return
        self.differentiable = tuple([x.dtype.is_floating_point for x in self.results])
        backward, *nodes = self._differentiated(self.differentiable)
        runner = None
        if self._is_resident and self.placement.warps:
            with contextlib.suppress(Unsupported):
                runner = self._with_checkpoints(backward)
        if runner is None:
            self._group = None
            self._used = self._needed(backward.roots)
            self.forward = self._runner(self._keeping(self._used), is_forward=True)
            runner = self._backward_runner(backward)
        self._backwards[self.differentiable] = Backward(runner, *nodes)

    def _resident(self, step: StepGraph, **options: Any) -> Resident:
        preferences = self.step.preferences
        if preferences.in_order or preferences.schedule not in (None, "scan"):
            return Resident(step, self.placement, **options)
        runner = Segmented(step, self.placement, forced=preferences.schedule == "scan", **options)
        if runner.refusal and preferences.schedule and not runner.descending:
            raise runner.refusal
        return runner

    @functools.cached_property
    def residuals(self) -> list[Shaped]:
        """What the forward pass keeps for the backward pass."""
        replayed = () if self._group is None else self._states
        return [checkpoint_of(x) if x in replayed else x for x in self._used]

    @property
    def library_calls(self) -> tuple[str, ...]:
        runners = [self.forward, *(x.runner for x in self._backwards.values())]
        return tuple(dict.fromkeys(name for x in runners for name in x.library_calls))

    def _may_be_resident(self) -> bool:
        try:
            if not self._states:
                raise Unsupported("it has no state")
            resident_phases(self.graph, self.placement)
        except Unsupported:
            if self.step.preferences.schedule in ("resident", "scan"):
                raise
            return False
        return True

    def _runner(self, step: StepGraph, is_forward: bool) -> LoopRunner:
        if self._is_resident and step.states:
            try:
                return self._resident(step, descending=not is_forward)
            except Unsupported:
                if is_forward and self.step.preferences.schedule in ("resident", "scan"):
                    raise
        return StepByStep(step, self.placement)

    def _keeping(self, residuals: list[Shaped]) -> StepGraph:
        return replace(self.graph, stacked=[*self.graph.stacked, *residuals])

    def _needed(self, roots: list[Shaped]) -> list[Shaped]:
        """The states and the costly results that `roots` use. The rest is recomputed."""
        order = graph.in_order(self.results)
        timed = graph.downstream(order, [*self._states, *self.graph.sequences])
        costly = (Dot, CallResult) if self._is_resident else (Dot, CallResult, Reduction)
        kept = {x for x in order if isinstance(x, costly) and x in timed} | {*self._states}
        return [x for x in graph.in_order(roots, kept) if x in kept]

    def _with_checkpoints(self, backward: StepGraph) -> LoopRunner:
        """Both loops as one kernel each, with only the first state of each group in memory."""
        needed, known = self._needed(backward.roots), -1
        while known < (known := len(needed)):
            following = [self._states[x] for x in needed if x in self._states]
            needed = self._needed([*backward.roots, *following])
        self._used, saved = needed, [x for x in needed if x in self._states]
        if not saved:
            raise Unsupported("no state is needed")
        self._group = 0
        runner = self._backward_runner(backward)
        assert isinstance(runner, Resident)
        self._group = runner.group
        forward = self._keeping([x for x in needed if x not in saved])
        self.forward = self._resident(forward, saved=saved, group=runner.group)
        return runner

    def _backward_runner(self, step: StepGraph) -> LoopRunner:
        if self._group is None:
            return self._runner(replace(step, sequences=[*step.sequences, *self._used]), False)
        replayed = {x: self._states[x] for x in self._used if x in self._states}
        sequences = [*step.sequences, *(x for x in self._used if x not in replayed)]
        step = replace(step, sequences=sequences, replayed=replayed)
        return self._resident(step, group=self._group or None, descending=True)

    def backward(self, present: Mask) -> Backward:
        """For a call in which only the results that are `present` have cotangents."""
        if present not in self._backwards:
            try:
                with runtime.paused():
                    step, *nodes = self._differentiated(present)
                    self._backwards[present] = Backward(self._backward_runner(step), *nodes)
            except Unsupported:  # Zeros stand in for the others.
                self._backwards[present] = self._backwards[self.differentiable]
        return self._backwards[present]

    def _differentiated(self, present: Mask) -> tuple[StepGraph, list[Any], list[Any]]:
        step, count = self.step, len(self.arguments)
        cotangents = [
            graph.argument("cotangent", k, x.shape, x.dtype) if present[k] else None
            for k, x in enumerate(self.results)
        ]
        wanted = (*self.differentiable[: step.takes.states], *self.wanted[step.takes.states :])

        def gradients(tensors: list[Tensor]) -> list[Tensor | None]:
            inputs = [x.requires_grad_() for x in itertools.compress(tensors, wanted)]
            results = itertools.compress(step.function(tensors[:count]), present)
            seeds = [
                (y, dy) for y, dy in zip(results, tensors[count:], strict=True) if y.requires_grad
            ]
            found = iter(private.vector_jacobian_product(seeds, inputs, False) if seeds else ())
            return [next(found, None) if is_wanted else None for is_wanted in wanted]

        given = [*self.arguments, *filter(None, cotangents)]
        nodes = capture(gradients, given, self.placement.device)
        of_states, of_sequences, of_shared = step.takes.split(nodes)
        carried, sequences, shared = step.gives.split(cotangents)
        states = {
            cotangent: node or graph.fill(0, cotangent.shape, cotangent.dtype)
            for cotangent, node in zip(carried, of_states, strict=True)
            if cotangent
        }
        backward = StepGraph(
            "backward",
            states,
            [*filter(None, of_sequences)],
            [*filter(None, of_shared)],
            [*self.graph.sequences, *filter(None, sequences)],
            [*self.graph.constants, *filter(None, shared)],
        )
        return backward, cotangents, nodes
