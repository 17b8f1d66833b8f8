"""Which of PyTorch's TF32 switches a layer follows, and products that follow it too."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from refluent.recurrent.schedules.stepwise.tf32 import tf32_products


def products_allow_tf32() -> bool:
    """The switch that a user's cell follows, as it would in the loop."""
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def stock_layers_allow_tf32() -> bool:
    """The switch that `torch.nn`'s recurrent layers follow."""
    return torch.backends.cudnn.rnn.fp32_precision == "tf32"  # type: ignore[attr-defined]


def linear_with_tf32(allowed: bool) -> Callable[[Tensor, Tensor], Tensor]:
    """`F.linear`, with TF32 allowed or not in both passes, whatever PyTorch's switch says."""
    return lambda x, weight: _Linear.apply(x.contiguous(), weight, allowed)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, allowed: bool) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.allowed = allowed
        with tf32_products(allowed):
            return F.linear(x, weight)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        x, weight = ctx.saved_tensors
        with tf32_products(ctx.allowed):
            to_x = cotangent @ weight if ctx.needs_input_grad[0] else None
            if not ctx.needs_input_grad[1]:
                return to_x, None, None
            rows = cotangent.reshape(-1, len(weight))
            return to_x, rows.T @ x.reshape(len(rows), -1), None
