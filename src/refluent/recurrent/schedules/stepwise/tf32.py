"""Choosing the precision of PyTorch's float32 products, for which it has only a global switch."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_switching = threading.RLock()


@contextmanager
def tf32_products(allowed: bool) -> Iterator[None]:
    """Within this, float32 products on a GPU may round their factors to TF32, or may not."""
    matmul = torch.backends.cuda.matmul
    with _switching:
        before = matmul.fp32_precision
        if (before == "tf32") == allowed:
            yield
            return
        matmul.fp32_precision = "tf32" if allowed else "ieee"
        try:
            yield
        finally:
            matmul.fp32_precision = before
