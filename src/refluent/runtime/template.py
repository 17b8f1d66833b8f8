"""An autograd graph without its saved tensors, which can so serve every replay of its call."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from refluent import _torch_private as private
from refluent.runtime.record import Buffer, View
from refluent.runtime.recorder import Recorder

Gradients = Sequence[Tensor | None]


class Template:
    """Compute from its `inputs`, with `pack` and `unpack` as the hooks on saving, then `close` it.

    Attributes:
        outputs: Each output's edge in the graph, or None if it is constant.
    """

    def __init__(self, recorder: Recorder, wanted: Sequence[bool]) -> None:
        assert recorder.record is not None
        self._recorder: Any = recorder
        self._buffers: list[Any] = list(recorder.record.inputs)
        self._saved: dict[Buffer, Tensor] = {}
        self._current = threading.local()
        self.inputs = list(recorder.given)
        if any(wanted):
            anchor = torch.empty(0, device="cpu", requires_grad=True)
            active = iter(
                _Origin.apply(anchor, [x for x, w in zip(self.inputs, wanted, strict=True) if w])
            )
            self.inputs = [
                next(active) if w else x for x, w in zip(self.inputs, wanted, strict=True)
            ]
        self._input_edges = _edges(self.inputs)

    def pack(self, tensor: Tensor) -> View | Tensor:
        if (view := self._recorder.view_of(tensor)) is None:
            return tensor
        self._saved[view.buffer] = _as(tensor, view.buffer.whole, start=view.offset)
        return view

    def unpack(self, packed: View | Tensor) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        return _as(self._current.tensors[packed.buffer], packed)

    def close(self, outputs: Sequence[Tensor]) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        """Gives the outputs without their graph, and what to save besides the inputs.

        Each output must be all of a buffer. One that is saved is in both as the very same tensor.
        """
        self.outputs = _edges(outputs)
        plain = tuple([private.reinterpret(x, x.shape, x.stride(), 0) for x in outputs])
        views = map(self._recorder.view_of, plain)
        saved = self._saved | {view.buffer: x for view, x in zip(views, plain, strict=True) if view}
        self._needed_inputs = [x for x in self._buffers if x in self._saved]
        others = [x for x in self._saved if x not in self._needed_inputs and any(self.outputs)]
        self._buffers += others
        del self.inputs, self._saved, self._recorder
        return plain, tuple([saved[x] for x in others])

    def gradients(self, given: Sequence[Any]) -> tuple[Tensor | None, ...]:
        """From a call's inputs, what else it saved, and its outputs' cotangents."""
        tensors = dict(zip(self._buffers, given, strict=False))
        for buffer in self._needed_inputs:
            _require_unchanged(buffer, tensors[buffer])
        pairs = zip(self.outputs, given[len(self._buffers) :], strict=True)
        seeds = [(edge, cotangent) for edge, cotangent in pairs if edge and cotangent is not None]
        self._current.tensors = tensors
        try:
            with torch.autograd.set_multithreading_enabled(False):
                return tuple(gradients_from(seeds, self._input_edges))
        finally:
            del self._current.tensors


class _Origin(torch.autograd.Function):
    """Makes tensors differentiable. As leaves, they would stay in memory as long as the graph."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        return tuple([private.reinterpret(x, x.shape, x.stride(), 0) for x in tensors])


def _edges(tensors: Sequence[Tensor]) -> list[Any]:
    return [get_gradient_edge(x) if x.requires_grad else None for x in tensors]


def _as(tensor: Tensor, view: View, start: int = 0) -> Tensor:
    """`view`, from a tensor that lies `start` elements into its buffer."""
    return private.reinterpret(tensor, view.shape, view.strides, view.offset - start)


def _require_unchanged(buffer: Buffer, tensor: Tensor) -> None:
    """Assigning to `.data`, as `Module.to` does, escapes PyTorch's version check."""
    before = buffer.shape, buffer.strides, buffer.dtype, buffer.device
    now = tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device
    if now != before or (tensor.numel() and not tensor.data_ptr()):
        raise RuntimeError(
            f"A tensor's shape, strides, dtype and device were {before} in the forward pass. Now "
            f"they are {now}, or its memory has been freed.\n"
            "Run the backward pass before moving the model or assigning to `.data`."
        )


def gradients_from(seeds: Sequence[tuple[Any, Tensor]], inputs: Sequence[Any]) -> Gradients:
    """From outputs paired with their cotangents, to those of the inputs that are not None."""
    wanted = [x for x in inputs if x is not None]
    if not seeds or not wanted:
        return [None] * len(inputs)
    found = iter(private.vector_jacobian_product(seeds, wanted, retain_graph=True))
    return [None if x is None else next(found) for x in inputs]
