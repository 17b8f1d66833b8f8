"""Runs the normal form, as one node of autograd's graph.

Within a chunk, a product would carry a NaN or an infinity to earlier steps, as zero times it. So
where a result is not finite, the steps are taken one by one instead.
"""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from refluent import _torch_private as private
from refluent import runtime
from refluent.backends import device_for
from refluent.runtime.node import gradients_of, saved_by
from refluent.shaped.chunked.coefficients import ChunkOptions, Coefficients
from refluent.shaped.chunked.products import by_products
from refluent.shaped.step import Counts, Preferences, ScanStep

Scan = Callable[[ScanStep, Sequence[Tensor], int], Sequence[Tensor]]

LARGEST_SIZE = 256


@functools.cache
def has_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    """Triton comes with PyTorch's GPU builds for Linux. Its bfloat16 needs Ampere, or AMD."""
    if device.type != "cuda" or dtype != torch.float32 or not importlib.util.find_spec("triton"):
        return False
    return getattr(device_for(device), "capability", (8, 0)) >= (8, 0)


def run_recurrence(given: Coefficients, state: Tensor, options: ChunkOptions, scan: Scan) -> Any:
    """The outputs, and the last state. A state is `(rows, heads, K, V)`."""
    return _Recurrence.apply(options, scan, torch.is_grad_enabled(), state, *given)


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, options: ChunkOptions, scan: Scan, is_recorded: bool, *tensors: Any
    ) -> Any:
        ctx.options, ctx.scan, ctx.inner, saved = options, scan, None, []
        state, given = tensors[0], Coefficients(*tensors[1:])
        needs = [is_recorded and x for x in ctx.needs_input_grad[3:]]
        ctx.on_chip = has_kernels(state.device, state.dtype) and state.size(2) <= LARGEST_SIZE
        if ctx.on_chip:
            from refluent.shaped.chunked import launching  # Late, as Triton is slow to import.

            *results, saved = launching.forward(given, state, options, any(needs))
        else:
            runtime.decline()
            inputs: Any = [
                x if x is None else x.detach().requires_grad_(y)
                for x, y in zip(tensors, needs, strict=True)
            ]
            with torch.enable_grad():
                inner = by_products(Coefficients(*inputs[1:]), inputs[0], options)
            if _are_finite(inner):
                ctx.inner, results = (inputs, inner), [x.detach() for x in inner]
            else:
                results = [*_step_by_step(tensors, options, scan)]
        ctx.save_for_backward(*tensors, *saved)
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    @private.never_compiled
    def backward(ctx: Any, *cotangents: Any) -> Any:
        both, inner, ctx.inner = saved_by(ctx), ctx.inner, None
        tensors, saved, present = both[:6], both[6:], [x for x in cotangents if x is not None]
        is_plain = not (torch.is_grad_enabled() or private.transforming())
        is_plain = is_plain and not any(map(private.is_batched_gradient, present))
        with private.without_autocast():
            if is_plain and ctx.on_chip:
                from refluent.shaped.chunked import launching

                given = Coefficients(*tensors[1:])
                found = launching.backward(given, tensors[0], ctx.options, saved, *cotangents)
                return None, None, None, *found
            if is_plain and inner and _are_finite(present):
                return None, None, None, *_gradients(inner[1], inner[0], cotangents)
            with torch.enable_grad():
                inputs = [x if x is None else x.view_as(x) for x in tensors]
                results = _step_by_step(inputs, ctx.options, ctx.scan, is_plain)
            return None, None, None, *_gradients(results, inputs, cotangents)


def _gradients(results: Sequence[Tensor], inputs: Sequence[Any], cotangents: Any) -> list[Any]:
    found = iter(gradients_of(results, [x for x in inputs if x is not None], cotangents))
    return [None if x is None else next(found) for x in inputs]


def _are_finite(tensors: Sequence[Tensor]) -> bool:
    """While a CUDA graph is captured there is no telling."""
    if any(x.is_cuda for x in tensors) and torch.cuda.is_current_stream_capturing():
        return False
    return all(x.detach().sum().isfinite() for x in tensors)


def _step_by_step(
    tensors: Sequence[Any], options: ChunkOptions, scan: Scan, is_guarded: bool = True
) -> tuple[Tensor, Tensor]:
    state, given = tensors[0], Coefficients(*tensors[1:])
    step = _step(options, given.feedback is not None, given.decay is not None, is_guarded)
    sequences = [x.unflatten(0, (-1, options.together)) for x in given if x is not None]
    final, outputs = scan(step, [state, *sequences], len(sequences[0]))
    return outputs.flatten(0, 1), final


@functools.cache
def _step(options: ChunkOptions, has_feedback: bool, has_decay: bool, is_guarded: bool) -> ScanStep:
    def scaled(factor: Tensor, state: Tensor) -> Tensor:
        """A factor of zero stands for a reset, which no NaN passes either way.

        The guard against that would lose a second derivative there.
        """
        if is_guarded:
            cut_off = torch.where(state.isfinite(), state.detach(), 0)
            state = torch.where(factor[..., None] == 0, cut_off, state)
        return factor[..., None] * state

    def function(tensors: Sequence[Tensor]) -> list[Tensor]:
        state, query, key, value, *others = (x.to(tensors[0].dtype) for x in tensors)
        if has_feedback:
            value = value + scaled(others[0], state).sum(-2)
        if has_decay:
            state = scaled(others[-1][0].exp() if options.logarithm else others[-1][0], state)
        outputs = []
        for q, k, u in zip(query, key, value, strict=True):
            state = state + k[..., None] * u[..., None, :]
            outputs.append(scaled(q, state).sum(-2))
        return [state, torch.stack(outputs)]

    takes = Counts(1, 3 + has_feedback + has_decay, 0)
    return ScanStep(function, takes, Counts(1, 1, 0), Preferences(in_order=True), is_derived=True)
