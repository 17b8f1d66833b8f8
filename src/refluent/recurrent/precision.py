"""PyTorch's global TF32 switches: which one a layer follows, and setting one for a while."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_switching = threading.RLock()


def products_allow_tf32() -> bool:
    """The switch that a user's cell follows, as it would in the loop."""
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def stock_layers_allow_tf32() -> bool:
    """The switch that `torch.nn`'s recurrent layers follow."""
    return torch.backends.cudnn.rnn.fp32_precision == "tf32"  # type: ignore[attr-defined]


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
