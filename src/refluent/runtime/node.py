"""Runs a differentiable function of tensors from its record, as one node of autograd's graph.

The first call is recorded with autograd on, and its graph is kept as a `Template`. Each later call
replays the record, and saves the buffers that the template needs. A backward pass runs the template
on them, and is recorded in its turn.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from refluent import _torch_private as private
from refluent.compiler.errors import ResidencyError
from refluent.runtime.graphs import generate_with_graphs
from refluent.runtime.recorder import Recorder, assume, can_record, is_capturing
from refluent.runtime.replay import Replayed, finished
from refluent.runtime.script import Attempt
from refluent.runtime.template import Gradients, Template, gradients_from

# Tensors, and anything that is the same whenever the inputs' layouts are.
Results = tuple[Sequence[Tensor], Any]
Function = Callable[[Sequence[Tensor]], Results]

_MOST_FAMILIES, _MOST_SHAPES, _MOST_VARIANTS = 256, 1024, 8
# Recording takes several calls' time. Once this many records of a family have served only once, a
# shape must come twice to get one.
_MOST_UNUSED = 32


class _Family:
    """The records of one function, by the shape of its first tensor. None marks a failure."""

    def __init__(self) -> None:
        self.by_shape: dict[torch.Size, list[_Recorded | None]] = {}
        self.unused = 0


_families: dict[Hashable, _Family] = {}
_lock = threading.Lock()


def replay(key: Hashable, tensors: Sequence[Tensor]) -> Results | None:
    """What `record` would give, if it has a record that serves. `can_replay` must hold."""
    if family := _families.get(key):
        for recorded in family.by_shape.get(tensors[0].shape, ()):
            if recorded and (results := recorded.replay(tensors)):
                if recorded.is_unused:
                    recorded.is_unused, family.unused = False, family.unused - 1
                return recorded.attach(results, tensors)
    return None


def record(key: Hashable, function: Function, tensors: Sequence[Tensor]) -> Results:
    """`function(tensors)`, as one node if it can be recorded. Equal keys mean equal functions."""
    if is_capturing(tensors[0].device):  # The template would be bound to the capture's stream.
        return function(tensors)
    with _lock:
        family = _families.setdefault(key, _Family())
        is_new = tensors[0].shape not in family.by_shape
        variants = family.by_shape.setdefault(tensors[0].shape, [])
        _drop_oldest(_families, _MOST_FAMILIES)
        _drop_oldest(family.by_shape, _MOST_SHAPES)
    must_wait = is_new and family.unused >= _MOST_UNUSED
    if must_wait or None in variants or not all(map(can_record, tensors)):
        return function(tensors)
    recorded = _Recorded(function, [*{x.device for x in tensors if x.is_cuda}])
    if (results := recorded.run_first(tensors)) is None:
        variants.append(None)
        return function(tensors)
    variants[:] = [recorded, *variants[: _MOST_VARIANTS - 1]]
    family.unused += 1
    return recorded.attach(results, tensors)


def _drop_oldest(table: dict[Any, Any], most: int) -> None:
    if len(table) > most:
        del table[next(iter(table))]


def can_replay() -> bool:
    """Whether nothing is at work that must see each operation, or that a record would mislead."""
    if private.in_special_mode() or private.saving_through_hooks():
        return False
    return not (private.function_modes_active() or private.are_modes_ignored())


class _Recorded:
    """One call's records. `attempt` gives the outputs, and the other tensors to save."""

    attempt: Attempt

    def __init__(self, function: Function, gpus: list[torch.device]) -> None:
        self.function, self.gpus, self.is_unused = function, gpus, True

    def run_first(self, tensors: Sequence[Tensor]) -> tuple[Any, ...] | None:
        """Gives what `attempt` will. Gives None, having changed nothing, if there is no record."""
        recorder, state = Recorder(tensors), self._random_state()
        template = Template(
            recorder, [torch.is_grad_enabled() and x.requires_grad for x in tensors]
        )
        with saved_tensors_hooks(template.pack, template.unpack), recorder.active():
            assume(torch.is_grad_enabled)
            outputs, self.constant = self.function(template.inputs)
            results = template.close(_separate(recorder, outputs))
        if (made := finished(recorder, results)) is None:
            if recorder.is_random:
                self._set_random_state(state)
            return None
        self.attempt = generate_with_graphs(made, tensors)
        self.is_differentiable = any(template.outputs)
        self.constants = [k for k, edge in enumerate(template.outputs) if edge is None]
        self.backward = Replayed(template.gradients, generate=generate_with_graphs, patience=1)
        self.notes_random_state = recorder.is_random and self.is_differentiable
        return (*results, state) if self.notes_random_state else results

    def replay(self, tensors: Sequence[Tensor]) -> tuple[Any, ...] | None:
        """None if the record does not serve. In a capture, the backward pass needs one too."""
        is_ready = self.backward.has_record and not self.notes_random_state
        if self.is_differentiable and not is_ready and is_capturing(tensors[0].device):
            return None
        state = self._random_state() if self.notes_random_state else None
        try:
            results = self.attempt(tensors)
        except ResidencyError:  # The stream has only a part of the GPU, so choose afresh.
            self.attempt = lambda _: None
            return None
        return (*results, state) if results and state else results

    def attach(self, results: tuple[Any, ...], tensors: Sequence[Tensor]) -> Results:
        outputs = _apply((self, *results), *tensors) if self.is_differentiable else results[0]
        return outputs, self.constant

    def _random_state(self) -> list[Tensor]:
        return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, self.gpus)]

    def _set_random_state(self, state: list[Tensor]) -> None:
        torch.set_rng_state(state[0])
        for gpu, own in zip(self.gpus, state[1:], strict=True):
            torch.cuda.set_rng_state(own, gpu)

    def differentiable_gradients(
        self, tensors: Sequence[Tensor], cotangents: Gradients, state: list[Tensor] | None = None
    ) -> Gradients:
        """The template has no link to the caller's graph, so the function runs again."""
        with private.outside_transforms(), torch.random.fork_rng(self.gpus, enabled=bool(state)):
            if state:
                self._set_random_state(state)
            # Views keep the inputs apart where one was computed from another.
            inputs = [x.view_as(x) for x in tensors]
            outputs = self.function(inputs)[0]
        return gradients_of(outputs, inputs, cotangents)


def _separate(recorder: Recorder, outputs: Sequence[Tensor]) -> list[Tensor]:
    """Gives each output a whole buffer, so that autograd notices a change to one that is saved."""
    taken: set[Any] = set(recorder.record.inputs if recorder.record else ())
    separate = []
    for output in outputs:
        view = recorder.view_of(output)
        is_own = view and view.buffer not in taken and view.is_all_of_its_buffer
        separate.append(output if is_own else output.clone())
        taken.add(view and view.buffer)
    return separate


class _Node(torch.autograd.Function):
    """Its outputs are computed already. It takes them with their record, and then the inputs."""

    @staticmethod
    def forward(ctx: Any, computed: tuple[Any, ...], *tensors: Tensor) -> tuple[Tensor, ...]:
        recorded, outputs, saved, *ctx.random_state = computed
        ctx.recorded = recorded
        ctx.save_for_backward(*tensors, *saved)
        ctx.set_materialize_grads(False)
        if recorded.constants:
            ctx.mark_non_differentiable(*[outputs[k] for k in recorded.constants])
        return outputs

    @staticmethod
    @private.never_compiled
    def backward(ctx: Any, *cotangents: Tensor | None) -> Gradients:
        recorded, saved = ctx.recorded, saved_by(ctx)
        if torch.is_grad_enabled():
            inputs = saved[: len(ctx.needs_input_grad) - 1]
            return None, *recorded.differentiable_gradients(inputs, cotangents, *ctx.random_state)
        backward, given = recorded.backward, saved + cotangents
        if private.in_special_mode():
            return None, *backward.function(given)
        try:
            if gradients := backward.recent(given) or backward.replay(given):
                return None, *gradients
        except ResidencyError:
            backward.forget()
        if not is_capturing(saved[0].device) or recorded.notes_random_state:
            return None, *backward(given)
        with torch.enable_grad():
            inputs = saved[: len(ctx.needs_input_grad) - 1]
            gradients = recorded.differentiable_gradients(inputs, cotangents)
        return None, *(x if x is None else x.detach() for x in gradients)


_apply = private.plain_apply(_Node)


def saved_by(ctx: Any) -> tuple[Tensor, ...]:
    try:
        return ctx.saved_tensors
    except RuntimeError as error:
        if "second time" in str(error):
            error.add_note("To carry a recurrent state to the next training step, detach it.")
        raise


def gradients_of(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], cotangents: Gradients
) -> Gradients:
    """`autograd.grad` for use within a backward pass, where anything may be constant or unused."""
    pairs = zip(outputs, cotangents, strict=True)
    seeds = [(y, cotangent) for y, cotangent in pairs if cotangent is not None and y.requires_grad]
    return gradients_from(seeds, [x if x.requires_grad else None for x in inputs])
