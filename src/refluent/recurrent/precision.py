"""Which of PyTorch's TF32 switches a layer follows."""

from __future__ import annotations

import torch


def products_allow_tf32() -> bool:
    """The switch that a user's cell follows, as it would in the loop."""
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def stock_layers_allow_tf32() -> bool:
    """The switch that `torch.nn`'s recurrent layers follow."""
    return torch.backends.cudnn.rnn.fp32_precision == "tf32"  # type: ignore[attr-defined]
