"""Copies the factors of a large product into layouts for which a GPU's library has fast kernels.

Those need every row in memory to start on a multiple of 16 bytes, and are twice as fast. In TF32,
Hopper's also need one factor whose summed axis is contiguous, which a weight's gradient lacks.
"""

from __future__ import annotations

import torch
from torch import Tensor

_ALIGNMENT = 16
_WORTH_COPIES = 1 << 30  # Multiply-adds in float32. In 16 bits, a quarter as many.
_WORTH_TRANSPOSING = 3000  # How often each element of the copy must be used.


def is_worth_copies(left: Tensor, columns: int) -> bool:
    return left.numel() * columns * 16 // left.itemsize**2 >= _WORTH_COPIES


def suited_to_library(left: Tensor, right: Tensor, tf32: bool) -> tuple[Tensor, Tensor]:
    """Matrices whose product is `left @ right`, perhaps with more rows and columns after it."""
    if not is_worth_copies(left, right.shape[1]):
        return left, right
    unit = _ALIGNMENT // left.itemsize
    rows, inner, columns = (-size % unit for size in (*left.shape, right.shape[1]))
    if _is_by_columns(left) and not _is_by_columns(right):
        if not (tf32 and len(left) >= _WORTH_TRANSPOSING and not inner and _is_hopper(left)):
            return _padded(left, rows, 0), _padded(right, 0, columns)
        transposed = right.new_empty(right.shape[1] + columns, len(right))
        transposed[: right.shape[1]] = right.T
        return _padded(left, rows, 0), transposed.T
    return _padded(left, rows * _is_by_columns(left), inner), _padded(right, inner, columns)


def _is_by_columns(matrix: Tensor) -> bool:
    return matrix.stride(0) == 1 and matrix.stride(1) != 1


def _is_hopper(tensor: Tensor) -> bool:
    return not torch.version.hip and torch.cuda.get_device_capability(tensor.device) == (9, 0)


def _padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """With zeros, and in the same order in memory. `cat` takes half the time of `pad`."""
    if _is_by_columns(matrix):
        return _padded(matrix.T, columns, rows).T
    if columns:
        matrix = torch.cat([matrix, matrix.new_zeros(len(matrix), columns)], 1)
    return torch.cat([matrix, matrix.new_zeros(rows, matrix.shape[1])]) if rows else matrix
