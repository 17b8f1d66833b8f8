"""The large matrix products outside the loop.

With `follows_cudnn`, they are a float32 stock layer's on a GPU, and use TF32 where cuDNN would.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear as plain_linear  # A later patch is no part of a cell.

from refluent import _torch_private as private
from refluent.recurrent import precision
from refluent.runtime.pages import prefer_huge_pages

# From about this many elements, a result on the CPU is new memory at every call.
_FRESH_MEMORY = 1 << 23
# A GPU's library is half as fast unless each row of a matrix starts on a multiple of 16 bytes. From
# about this many multiply-adds in float32, or a quarter as many in 16 bits, that costs more than
# padded copies.
_ALIGNMENT, _WORTH_PADDING = 16, 1 << 30


def linear(x: Tensor, weight: Tensor, follows_cudnn: bool) -> Tensor:
    """`F.linear`, with no bias."""
    rows, (outputs, inputs) = x.numel() // max(1, x.shape[-1]), weight.shape
    if any(extra := _padding(x, rows, outputs, inputs)[1:]):
        x, weight = _padded(x, 0, extra[1]), _padded(weight, *extra)
        return linear(x, weight, follows_cudnn)[..., :outputs]
    is_eager_on_cpu = x.is_cpu and not private.dispatch_modes_active()
    is_large = is_eager_on_cpu and x.numel() // x.shape[-1] * weight.shape[0] >= _FRESH_MEMORY
    if not (follows_cudnn or is_large) or private.transforming():
        return plain_linear(x, weight)
    return _Linear.apply(x.contiguous(), weight, follows_cudnn)


def product(left: Tensor, right: Tensor, follows_cudnn: bool) -> Tensor:
    """`left @ right` within a backward pass. With `follows_cudnn`, both are matrices.

    A pass that is itself differentiated or batched, as cuDNN's cannot be, is left to PyTorch.
    """
    if left.ndim == 2:
        (rows, inner), columns = left.shape, right.shape[1]
        more_rows, _, more_columns = _padding(left, rows, inner, columns)
        if left.stride(0) == 1 and (more_rows or more_columns):  # As for a weight's gradient.
            left, right = _padded(left.T, 0, more_rows).T, _padded(right, 0, more_columns)
            return product(left, right, follows_cudnn)[:rows, :columns].contiguous()
    if not follows_cudnn or torch.is_grad_enabled() or private.transforming():
        return left @ right
    if private.is_batched_gradient(left):
        return left @ right
    return _stock_product(left, right)


def block_product(operand: Tensor, weight: Tensor) -> Tensor:
    """`(..., blocks * inputs)` by `(blocks, outputs, inputs)`, giving `(..., blocks * outputs)`."""
    blocks = operand.unflatten(-1, (weight.shape[0], -1))
    return torch.einsum("...ni,noi->...no", blocks, weight).flatten(-2)


def _padding(like: Tensor, *sizes: int) -> list[int]:
    """What to add to each of a product's three sizes. A compiler does that by itself."""
    is_eager_on_gpu = like.is_cuda and not private.dispatch_modes_active()
    if not is_eager_on_gpu or math.prod(sizes) * 16 // like.itemsize**2 < _WORTH_PADDING:
        return [0, 0, 0]
    return [-size % (_ALIGNMENT // like.itemsize) for size in sizes]


def _padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    return torch.constant_pad_nd(matrix, (0, columns, 0, rows)) if rows or columns else matrix


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, follows_cudnn: bool) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.follows_cudnn = follows_cudnn
        if follows_cudnn:
            return _stock_product(x, weight.T)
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


def _stock_product(left: Tensor, right: Tensor) -> Tensor:
    return (_operator() if private.dispatch_modes_active() else _multiply_as_cudnn)(left, right)


def _multiply_as_cudnn(left: Tensor, right: Tensor) -> Tensor:
    result = _allocate(left, right)
    precision.multiply(_rows(left), right, _rows(result), precision.allows_tf32(is_stock=True))
    return result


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
