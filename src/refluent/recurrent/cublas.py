"""cuBLAS's float32 product, with TF32 chosen for one call rather than for the whole process."""

from __future__ import annotations

import functools
import sys
from ctypes import POINTER, c_float, c_int, c_int64, c_void_p

import torch
from torch import Tensor

from refluent import runtime
from refluent.backends.gpu.library import Library, Signatures

_HEAD = [c_void_p, c_int, c_int, c_int64, c_int64, c_int64, POINTER(c_float)]
_MATRIX = [c_void_p, c_int64]  # An address and a leading dimension.
_BATCH = [*_MATRIX, c_int64]  # With the distance between matrices.
_SIGNATURES: Signatures = {
    "set_math_mode": ("cublasSetMathMode", [c_void_p, c_int]),
    "mm": ("cublasSgemm_v2_64", [*_HEAD, *_MATRIX, *_MATRIX, POINTER(c_float), *_MATRIX]),
    "bmm": (
        "cublasSgemmStridedBatched_64",
        [*_HEAD, *_BATCH, *_BATCH, POINTER(c_float), *_BATCH, c_int64],
    ),
}
_DEFAULT_MATH, _TF32_MATH = 0, 3
_ONE, _ZERO = c_float(1), c_float(0)


def multiply(left: Tensor, right: Tensor, out: Tensor, tf32: bool) -> None:
    """`out[...] = left @ right`, for two matrices or two equal batches of them, none empty.

    The last axis of `out` must have stride 1.
    """
    left, right = _readable(left), _readable(right)
    name, mode = "mm" if out.ndim == 2 else "bmm", _TF32_MATH if tf32 else _DEFAULT_MATH
    runtime.call(_enqueue, out.device.index, name, mode, _arguments(left, right, out), writes=out)


def _enqueue(device: int, name: str, mode: int, arguments: tuple[object, ...]) -> None:
    if device != torch.cuda.current_device():
        with torch.cuda.device(device):
            return _enqueue(device, name, mode, arguments)
    # The handle belongs to this thread. Whenever PyTorch hands it out, as here and before each of
    # its own products, it sets the handle's stream, workspace and math mode afresh.
    cublas, handle = _library(), torch.cuda.current_blas_handle()
    cublas("set_math_mode", handle, mode)
    cublas(name, handle, *arguments)


def _arguments(left: Tensor, right: Tensor, out: Tensor) -> tuple[object, ...]:
    """cuBLAS reads rows as columns, so it is asked for `out.mT = right.mT @ left.mT`."""
    (turn_right, *of_right), (turn_left, *of_left) = _operand(right), _operand(left)
    sizes = out.shape[-1], out.shape[-2], left.shape[-1]
    factors = _ONE, *of_right, *of_left
    return turn_right, turn_left, *sizes, *factors, _ZERO, *_operand(out)[1:], *out.shape[:-2]


def _readable(matrix: Tensor) -> Tensor:
    return matrix if _row_stride(matrix) or _row_stride(matrix.mT) else matrix.contiguous()


def _operand(matrix: Tensor) -> tuple[int, ...]:
    """Whether it is stored transposed, its address, its leading dimension and any batch stride."""
    stride = _row_stride(matrix)
    leading = stride or _row_stride(matrix.mT)
    return not stride, runtime.address(matrix), leading, *matrix.stride()[:-2]


def _row_stride(matrix: Tensor) -> int:
    """The distance between rows, or 0 unless they are contiguous and do not overlap."""
    (rows, columns), (between, within) = matrix.shape[-2:], matrix.stride()[-2:]
    if columns > 1 and within != 1:
        return 0
    return columns if rows == 1 else between if between >= columns else 0


@functools.cache
def _library() -> Library:
    """The copy that PyTorch has loaded."""
    major = str(torch.version.cuda).split(".")[0]
    name = f"cublas64_{major}.dll" if sys.platform == "win32" else f"libcublas.so.{major}"
    return Library(name, _SIGNATURES)
