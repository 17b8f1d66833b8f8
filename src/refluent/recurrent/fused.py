"""A fused call: PyTorch's work before the loop, the loop as one autograd node, and the rest."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from refluent import _torch_private as private
from refluent.recurrent import nests
from refluent.recurrent.cache import Scheduled
from refluent.recurrent.diagnosis import describe_shapes
from refluent.recurrent.errors import RecurrenceError
from refluent.recurrent.launch import by_way
from refluent.recurrent.modes import without_autocast
from refluent.recurrent.passes import Passes
from refluent.recurrent.planning.interpreter import interpret
from refluent.recurrent.planning.outside import Values, draw
from refluent.recurrent.planning.plan import Plan
from refluent.recurrent.sequences import Sequences, where_rows
from refluent.runtime.node import gradients_of, saved_by


@dataclass
class _Run:
    """What the autograd node needs besides its tensors."""

    plan: Plan
    passes: Passes
    ways: int
    steps: int
    batch: int
    roots: list[Any]


def gather_roots(plan: Plan, externals: Any, sequences: Sequences) -> list[Tensor]:
    """The tensors of the plan's `roots`. `externals` are the cell's own."""
    supplies: dict[str, Any] = {"external": externals, "input": sequences.inputs}
    for role, _ in plan.roots:
        if role == "reset_state" and sequences.folded:
            supplies[role] = nests.tensors_of(sequences.reset_state)
        elif role in ("state", "reset_state") and role not in supplies:
            supplies[role] = _state_for_each_row(plan, sequences, role)
        elif role not in supplies:
            mask = sequences.blank() if role == "blank" else getattr(sequences, role)
            supplies[role] = [mask]
    return [supplies[role][index] for role, index in plan.roots]


def _state_for_each_row(plan: Plan, sequences: Sequences, role: str) -> list[Tensor]:
    state, x = getattr(sequences, role), sequences.inputs[0]
    tensors, structure = nests.flatten(state)
    shapes = [(x.shape[1], *like.shape[1:]) for like in plan.trace.state]
    if structure != plan.trace.state_structure or not all(
        tensor.shape in (shape, shape[1:], (1, *shape[1:]))
        for tensor, shape in zip(tensors, shapes, strict=True)
    ):
        expected = nests.rebuild(plan.trace.state_structure, shapes)
        raise RecurrenceError(f"{role} has shape {describe_shapes(state)}, not {expected}.")
    for tensor in tensors:
        if tensor.device != x.device:
            raise RecurrenceError(f"{role} is on {tensor.device}, but xs is on {x.device}.")
    return [
        t if t.shape == shape else t.expand(shape) for t, shape in zip(tensors, shapes, strict=True)
    ]


def run_fused(
    scheduled: Scheduled, schedule: str | None, roots: Sequence[Tensor]
) -> tuple[list[Tensor], nests.Structure]:
    """The outputs and the last state, flattened. With two ways, it has a pair of each."""
    plan, ways, (steps, batch) = scheduled.plan, scheduled.ways, roots[0].shape[:2]
    keys, each = [*plan.roots, *plan.noise], []
    for own in by_way(roots, ways):
        noise = [draw(x, steps, batch, plan.signature.device) for x in plan.noise]
        each.append(Values(zip(keys, [*own, *noise], strict=True), steps, batch))
    given = [values[key] for values in each for key in keys]
    with without_autocast(plan.signature.device):
        inputs = [feed(values) for values in each for feed in plan.feeds]
        needs = [torch.is_grad_enabled() and x.requires_grad for x in inputs]
        wanted = tuple(map(any, zip(*by_way(needs, ways), strict=True)))
        passes = scheduled.passes(wanted, schedule)
        if any(wanted):
            results = _Loop.apply(_Run(plan, passes, ways, steps, batch, keys), given, *inputs)
        else:
            results = passes.forward(inputs, steps, batch)[0]
        ends = [_finished(plan, *pair) for pair in zip(each, by_way(results, ways), strict=True)]
    return nests.flatten(ends[0] if ways == 1 else tuple(ends))


def _finished(plan: Plan, values: Values, results: Sequence[Tensor]) -> tuple[Any, Any]:
    ys, state = plan.finish(values, tuple(results))
    if plan.starts_from_parameters and (live := values.get(("live", 0))) is not None:
        state = nests.map_tensors(lambda tensor: where_rows(live[0], tensor, 0), state)
    return ys, state


class _Loop(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: _Run, roots: list[Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
        results, saved = run.passes.forward(inputs, run.steps, run.batch)
        # Second derivatives start again from the roots, which are smaller than the inputs made
        # from them, and mostly alive anyway.
        ctx.save_for_backward(*roots, *saved)
        ctx.set_materialize_grads(False)
        ctx.run = run
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        run, tensors = ctx.run, saved_by(ctx)
        count = len(run.roots) * run.ways
        roots, saved = tensors[:count], tensors[count:]
        with without_autocast(run.plan.signature.device):
            if needs_plain_backward(cotangents):
                return None, None, *_differentiable_gradients(run, roots, cotangents)
            return None, None, *run.passes.backward(cotangents, saved, run.steps, run.batch)


def needs_plain_backward(cotangents: Sequence[Tensor | None]) -> bool:
    """Whether a backward pass is itself differentiated or batched, as no kernel's can be."""
    is_batched = any(x is not None and private.is_batched_gradient(x) for x in cotangents)
    return is_batched or torch.is_grad_enabled() or private.transforming()


def _differentiable_gradients(
    run: _Run, roots: Sequence[Tensor], cotangents: Sequence[Tensor | None]
) -> Sequence[Tensor | None]:
    plan, inputs, outputs = run.plan, [], []
    with torch.enable_grad():
        for way, own in enumerate(by_way(roots, run.ways)):
            values = Values(zip(run.roots, own, strict=True), run.steps, run.batch)
            # Views keep the inputs apart where one was computed from another.
            fed = [x.view_as(x) for x in (feed(values) for feed in plan.feeds)]
            device, reverse = plan.signature.device, plan.step.reverse != way
            outputs += interpret(plan.step, fed, run.steps, run.batch, device, reverse)
            inputs += fed
    return gradients_of(outputs, inputs, cotangents)
