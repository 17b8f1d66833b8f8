"""A launch on small parts of large tensors, as when a simulation keeps its history in one.

For each such launch autograd would copy the whole tensor's gradient. Here one buffer passes from
each launch's backward pass to the one before, which changes only its own parts.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from refluent import _torch_private as private
from refluent.simt import readers
from refluent.simt.overlap import repeats_elements

# A smaller tensor is copied sooner than a launch can do without.
FEWEST_BYTES = {"cpu": 2**18, "cuda": 2**22, "meta": 2**62}
SMALLEST_RATIO = 8


def is_large(tensor: Tensor) -> bool:
    return tensor.nbytes >= FEWEST_BYTES[tensor.device.type]


def is_small_part(tensor: Tensor) -> bool:
    base = private.root(tensor)
    return base.numel() >= SMALLEST_RATIO * tensor.numel() and is_large(base) and _is_plain(tensor)


def _is_plain(view: Tensor) -> bool:
    """Whether its gradient is only a part of its base's, and nobody is watching for it."""
    base = private.root(view)
    if base is view:
        return True
    is_alike = base.dtype is view.dtype and base.is_contiguous() and not repeats_elements(view)
    return is_alike and not private.in_place_obstacle(view) and not private.is_watched(view)


def suits(outputs: Sequence[Tensor], others: Sequence[Tensor]) -> bool:
    """`others` are the active tensors that the kernel only reads."""
    gains = any(map(is_small_part, outputs)) or any(map(_is_from_history, others))
    return gains and all(map(_is_plain, outputs))


def _is_from_history(tensor: Tensor) -> bool:
    return private.is_made_by(private.root(tensor), _Node) and is_small_part(tensor)


class _Part(NamedTuple):
    """Where an operand lies in one of the node's bases. A whole base has no layout."""

    base: int
    layout: tuple[Sequence[int], Sequence[int], int] | None

    def of(self, buffers: Sequence[Tensor]) -> Tensor:
        return buffers[self.base].as_strided(*self.layout) if self.layout else buffers[self.base]


def launch(launches: Any, leaves: Sequence[Any]) -> None:
    """As `launches.launch`, which is an `InPlace`."""
    plan = launches.plan
    tensors = {array: leaves[place] for place, array in plan.arrays}
    numbers = [leaves[place] for place, _ in plan.numbers]
    operands, outputs = [tensors[x] for x in launches.operands], len(plan.outputs)
    bases = {id(base): base for base in map(private.root, operands[:outputs])}
    changed, parts = len(bases), list[_Part | None]()
    for k, x in enumerate(operands):
        base = private.root(x)
        if k >= outputs and not ((id(base) in bases and _is_plain(x)) or _is_from_history(x)):
            parts.append(None)
            continue
        layout = x.shape, x.stride(), x.storage_offset() - base.storage_offset()
        bases[id(base)] = base
        parts.append(_Part([*bases].index(id(base)), None if x is base else layout))

    written = [tensors[array] for _, array in plan.written]
    saved = readers.safe_from([tensors[x] for x in launches.needed], (*written, *bases.values()))
    readers.prepare_to_overwrite(written)
    noted, notes = launches.forward.in_any_mode((*tensors.values(), *numbers))
    others = [x for x, part in zip(operands, parts, strict=True) if part is None]
    # A history that is only read joins the node too, for its buffer. Its values stay as they were.
    with private.keeping_versions([*bases.values()][changed:]):
        _apply(
            *bases.values(), *others, (launches, (noted, *numbers), parts, saved, notes, len(bases))
        )


class _Node(torch.autograd.Function):
    """Takes the bases, whose parts are already written, the other active tensors, and the rest."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        ctx.launches, ctx.constants, ctx.parts, inputs, notes, count = arguments[-1]
        bases = arguments[:count]
        ctx.blanks = [(x.shape, x.dtype, x.device) for x in bases]
        ctx.mark_dirty(*bases)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs, *notes)
        readers.register(ctx, inputs)
        return bases

    @staticmethod
    @private.never_compiled
    def backward(ctx: Any, *incoming: Any) -> tuple[Tensor | None, ...]:
        are_ours = private.are_unshared(ctx, incoming)
        launches, buffers = ctx.launches, []
        for x, is_ours, (shape, dtype, device) in zip(incoming, are_ours, ctx.blanks, strict=True):
            if x is None:
                x = torch.zeros(shape, dtype=dtype, device=device)
            elif not is_ours:
                x = x.to_dense().clone(memory_format=torch.contiguous_format)
            buffers.append(x)
        outputs = ctx.parts[: len(launches.plan.outputs)]
        cotangents = [part.of(buffers).clone() for part in outputs]
        found = launches.gradients(ctx, cotangents, {})
        pairs = list(zip(ctx.parts, found, strict=False))
        for part, gradient in pairs[: len(outputs)]:
            part.of(buffers).zero_() if gradient is None else part.of(buffers).copy_(gradient)
        for part, gradient in pairs[len(outputs) :]:
            if part and gradient is not None:
                part.of(buffers).add_(gradient)
        return *buffers, *(gradient for part, gradient in pairs if part is None), None


_apply = private.plain_apply(_Node)
