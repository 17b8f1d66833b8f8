"""Cheaper first writes to large, fresh tensors."""

from __future__ import annotations

import ctypes
import functools
import mmap
from collections.abc import Callable

import torch

# Smaller tensors mostly reuse pages that the allocator already holds.
_LEAST_BYTES = 4 << 20


def prefer_huge_pages(tensor: torch.Tensor) -> torch.Tensor:
    """Asks Linux for huge pages behind a CPU tensor that is about to be filled, and gives it back.

    A large allocation is new memory every time. Taking a fault for each of its small pages can cost
    more than the arithmetic that fills them.
    """
    if tensor.nbytes >= _LEAST_BYTES and tensor.is_contiguous() and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        size = (tensor.nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
        _madvise()(tensor.data_ptr() + skipped, size, mmap.MADV_HUGEPAGE)
    return tensor


@functools.cache
def _madvise() -> Callable[[int, int, int], int]:
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return madvise
