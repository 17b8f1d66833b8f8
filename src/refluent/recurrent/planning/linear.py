"""The large matrix products outside the loop.

With `follows_cudnn`, they are a float32 stock layer's on a GPU, and use TF32 where cuDNN would.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear as plain_linear  # A later patch is no part of a cell.

from refluent import _torch_private as private
from refluent.recurrent import precision
from refluent.recurrent.planning.factors import is_worth_copies, suited_to_library
from refluent.runtime.pages import prefer_huge_pages

# From about this many elements, a result on the CPU is new memory at every call.
_FRESH_MEMORY = 1 << 23


def linear(x: Tensor, weight: Tensor, follows_cudnn: bool) -> Tensor:
    """`F.linear`, with no bias."""
    is_large = False
    if not private.dispatch_modes_active():  # A compiler arranges products by itself.
        results = x.shape[:-1].numel() * weight.shape[0]
        is_large = results >= _FRESH_MEMORY if x.is_cpu else is_worth_copies(x, weight.shape[0])
    if not (follows_cudnn or is_large) or private.transforming():
        return plain_linear(x, weight)
    return _Linear.apply(x.contiguous(), weight, follows_cudnn)


def product(left: Tensor, right: Tensor, follows_cudnn: bool) -> Tensor:
    """`left @ right` within a backward pass. With `follows_cudnn`, both are matrices.

    A pass that is itself differentiated or batched, as cuDNN's cannot be, is left to PyTorch.
    """
    if left.is_cpu or left.ndim > 2 or torch.is_grad_enabled() or private.transforming():
        return left @ right
    if private.is_batched_gradient(left) or private.is_batched_gradient(right):
        return left @ right
    result = _on_gpu(left, right, follows_cudnn)
    # A weight's gradient is to have the weight's layout. A sequence's may keep its padding.
    return result.contiguous() if left.stride(0) == 1 else result


def block_product(operand: Tensor, weight: Tensor) -> Tensor:
    """`(..., blocks * inputs)` by `(blocks, outputs, inputs)`, giving `(..., blocks * outputs)`."""
    blocks = operand.unflatten(-1, (weight.shape[0], -1))
    return torch.einsum("...ni,noi->...no", blocks, weight).flatten(-2)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, follows_cudnn: bool) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.follows_cudnn = follows_cudnn
        if not x.is_cpu:
            return _on_gpu(x, weight.T, follows_cudnn)
        result = prefer_huge_pages(_allocate(x, weight.T))
        torch.mm(_rows(x), weight.T, out=_rows(result))
        return result

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        x, weight = ctx.saved_tensors
        rows, to_x, to_weight = _rows(cotangent), None, None
        if ctx.needs_input_grad[0]:
            to_x = product(rows, weight, ctx.follows_cudnn).reshape(x.shape)
        if ctx.needs_input_grad[1]:
            to_weight = product(rows.T, _rows(x), ctx.follows_cudnn)
        return to_x, to_weight, None


def _on_gpu(left: Tensor, right: Tensor, follows_cudnn: bool) -> Tensor:
    if private.dispatch_modes_active():
        return _operator()(left, right) if follows_cudnn else left @ right
    tf32 = left.dtype == torch.float32 and precision.allows_tf32(is_stock=follows_cudnn)
    rows, columns = suited_to_library(_rows(left), right, tf32)
    result = _allocate(rows if left.ndim == 2 else left, columns)
    if follows_cudnn:
        precision.multiply(rows, columns, _rows(result), tf32)
    else:
        torch.mm(rows, columns, out=_rows(result))
    is_padded = result.shape[0] != left.shape[0] or result.shape[-1] != right.shape[1]
    return result[: len(left), ..., : right.shape[1]] if is_padded else result


def _multiply_as_cudnn(left: Tensor, right: Tensor) -> Tensor:
    with private.outside_tracing():
        return _on_gpu(left, right, follows_cudnn=True).contiguous()


@functools.cache
def _operator() -> torch.library.CustomOpDef:
    """A compiler would give an ordinary product the precision of `torch.matmul`."""
    operator = torch.library.custom_op(
        "refluent::multiply_as_cudnn", _multiply_as_cudnn, mutates_args=()
    )
    operator.register_fake(_allocate)
    return operator


def _allocate(left: Tensor, right: Tensor) -> Tensor:
    return left.new_empty(*left.shape[:-1], right.shape[1])


def _rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim == 2 else tensor.reshape(-1, tensor.shape[-1])
