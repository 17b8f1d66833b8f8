"""Whether tensors share elements."""

from __future__ import annotations

import functools
from types import SimpleNamespace

import numpy as np
import torch

from refluent.compiler.sizes import extent

Layout = tuple[int, int, tuple[int, ...], tuple[int, ...]]  # Address, item size, shape and strides.
_MOST_WORK = 100_000


def same_view(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.data_ptr() != b.data_ptr() or a.dtype != b.dtype or a.shape != b.shape:
        return False
    return all(n == 1 or s == t for n, s, t in zip(a.shape, a.stride(), b.stride(), strict=True))


def share_elements(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Exact, so interleaved columns of one buffer do not; true if it is too hard to tell."""
    return layouts_meet(*((x.data_ptr(), x.element_size(), x.shape, x.stride()) for x in (a, b)))


def layouts_meet(a: Layout, b: Layout) -> bool:
    (start, size, shape, strides), (later, *rest) = sorted((a, b))
    if later >= start + extent(shape, strides) * size:
        return False
    return _share((0, size, shape, strides), (later - start, *rest))


def repeats_elements(tensor: torch.Tensor) -> bool:
    """Whether two indices may lead to one element, as after `expand` or `unfold`."""
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return tensor.numel() > 0
        reach += (size - 1) * stride
    return False


@functools.lru_cache(maxsize=1024)
def _share(a: Layout, b: Layout) -> bool:
    try:
        return bool(np.shares_memory(_outline(*a), _outline(*b), max_work=_MOST_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _outline(
    offset: int, size: int, shape: tuple[int, ...], strides: tuple[int, ...]
) -> np.ndarray:
    """An array with this layout at a made-up address. It is never read."""
    interface = {
        "version": 3,
        "typestr": f"|V{size}",
        "data": (4096 + offset, True),
        "shape": tuple(shape),
        "strides": tuple(stride * size for stride in strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
