"""The large matrix products outside the loop."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from refluent import _torch_private as private
from refluent.backends.cpu.pages import prefer_huge_pages
from refluent.recurrent.precision import tf32_products

# From about this many elements, a result on the CPU is new memory at every call.
_FRESH_MEMORY = 1 << 23


def linear(x: Tensor, weight: Tensor, tf32: bool | None) -> Tensor:
    """`F.linear`. Unless `tf32` is None, both passes follow it rather than PyTorch's switch."""
    if private.dispatch_modes_active():
        return F.linear(x, weight)
    is_large = x.is_cpu and x.numel() // x.shape[-1] * weight.shape[0] >= _FRESH_MEMORY
    if (tf32 is None and not is_large) or private.transforming():
        return F.linear(x, weight)
    return _Linear.apply(x.contiguous(), weight, tf32)


def block_product(operand: Tensor, weight: Tensor) -> Tensor:
    """`(..., blocks * inputs)` by `(blocks, outputs, inputs)`, giving `(..., blocks * outputs)`."""
    blocks = operand.unflatten(-1, (weight.shape[0], -1))
    return torch.einsum("...ni,noi->...no", blocks, weight).flatten(-2)


def with_tf32(allowed: bool | None) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if allowed is None else tf32_products(allowed)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, tf32: bool | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.tf32 = tf32
        result = prefer_huge_pages(x.new_empty(*x.shape[:-1], weight.shape[0]))
        with with_tf32(tf32):
            torch.mm(_rows(x), weight.T, out=_rows(result))
        return result

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        x, weight = ctx.saved_tensors
        with with_tf32(ctx.tf32):
            to_x = cotangent @ weight if ctx.needs_input_grad[0] else None
            to_weight = _rows(cotangent).T @ _rows(x) if ctx.needs_input_grad[1] else None
        return to_x, to_weight, None


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])
