"""The losses that Flux has and `torch.nn.functional` lacks.

Each takes `(input, target)`, refuses to broadcast them, and computes in at least float32.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

__all__ = ["binary_focal_loss", "contrastive_loss", "dice_loss", "focal_loss", "tversky_loss"]

_ROUNDED_ONE = 1.01
"""Leaves room for a probability that rounding, in bfloat16 at worst, took over 1."""


def dice_loss(input: Tensor, target: Tensor, *, smooth: float = 1.0) -> Tensor:
    """`1 - (2 Σ p y + smooth) / (Σ p² + Σ y² + smooth)`, for probabilities `p` and a mask `y`.

    The sums run over every element, the batch included.

    >>> dice_loss(torch.tensor([1.0, 0.0]), torch.tensor([1.0, 1.0]))
    tensor(0.2500)
    """
    p, y = _operands("dice_loss", input, target)
    return 1 - (2 * (p * y).sum() + smooth) / (p.square().sum() + y.square().sum() + smooth)


def tversky_loss(
    input: Tensor, target: Tensor, *, beta: float = 0.7, smooth: float = 1.0
) -> Tensor:
    """`1 - (TP + smooth) / (TP + (1 - beta) FP + beta FN + smooth)`, with soft counts.

    `input` holds probabilities. A `beta` over 0.5 weighs false negatives above false positives.

    >>> tversky_loss(torch.tensor([1.0, 0.0]), torch.tensor([1.0, 1.0]), beta=0.5)
    tensor(0.2000)
    """
    if not 0 <= beta <= 1:
        raise ValueError(f"tversky_loss expected beta from 0 to 1, got {beta}.")
    p, y = _operands("tversky_loss", input, target)
    hits = (p * y).sum() + smooth
    misses = (1 - beta) * (p * (1 - y)).sum() + beta * ((1 - p) * y).sum()
    return misses / (hits + misses)


def focal_loss(
    input: Tensor,
    target: Tensor,
    *,
    gamma: float = 2.0,
    logits: bool = False,
    reduction: str = "mean",
) -> Tensor:
    """Cross-entropy that discounts easy examples: `-Σ y (1 - p)^gamma log p` over the classes.

    `input` is `(N, C, ...)` or `(C,)`, and holds probabilities, or with `logits=True` raw scores.
    `target` has the same shape, or holds class indices and lacks the class axis.

    >>> focal_loss(torch.tensor([[0.5, 0.5]]), torch.tensor([1]))
    tensor(0.1733)
    """
    _check_tensors("focal_loss", input, target)
    class_axis = min(1, input.ndim - 1)
    if target.ndim == input.ndim - 1 and not target.is_floating_point():
        indices = target.long().unsqueeze(class_axis)
        if indices.shape != input.narrow(class_axis, 0, 1).shape:
            raise _mismatch("focal_loss", input, target)
        try:
            target = torch.zeros_like(input).scatter(class_axis, indices, 1.0)
        except RuntimeError as error:
            error.add_note("focal_loss takes class indices from 0 to C - 1, and ignores none")
            raise
    scores, y = _operands("focal_loss", input, target)
    # A class masked out with a score of -inf must cost nothing, where 0 * -inf would be NaN.
    lowest = torch.finfo(scores.dtype).min
    log_p = scores.log_softmax(class_axis).clamp_min(lowest) if logits else _log(scores)
    return _reduce((y * _focal_term(log_p, gamma)).sum(class_axis), reduction)


def binary_focal_loss(
    input: Tensor,
    target: Tensor,
    *,
    gamma: float = 2.0,
    logits: bool = False,
    reduction: str = "mean",
) -> Tensor:
    """The focal loss of each element, as a choice between class 1 and class 0.

    `input` holds the probabilities of class 1, or with `logits=True` their logits.

    >>> binary_focal_loss(torch.tensor([0.5]), torch.tensor([1.0]))
    tensor(0.1733)
    """
    scores, y = _operands("binary_focal_loss", input, target)
    log_p = F.logsigmoid(scores) if logits else _log(scores)
    log_q = F.logsigmoid(-scores) if logits else _log(1 - scores)
    return _reduce(y * _focal_term(log_p, gamma) + (1 - y) * _focal_term(log_q, gamma), reduction)


def contrastive_loss(
    input: Tensor, target: Tensor, *, margin: float = 1.0, reduction: str = "mean"
) -> Tensor:
    """`(1 - y) d² + y max(0, margin - d)²`, for distances `d`; `y` is 1 for a pair that differs.

    >>> contrastive_loss(torch.tensor([0.5, 2.0]), torch.tensor([0, 1]))
    tensor(0.1250)
    """
    if margin < 0:
        raise ValueError(f"contrastive_loss expected a margin of at least 0, got {margin}.")
    d, y = _operands("contrastive_loss", input, target)
    return _reduce((1 - y) * d.square() + y * (margin - d).relu().square(), reduction)


def _operands(loss: str, input: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    _check_tensors(loss, input, target)
    if input.shape != target.shape:
        raise _mismatch(loss, input, target)
    dtype = torch.promote_types(torch.result_type(input, target), torch.float32)
    return input.to(dtype), target.to(dtype)


def _check_tensors(loss: str, input: Tensor, target: Tensor) -> None:
    if not (isinstance(input, Tensor) and isinstance(target, Tensor)):
        raise TypeError(
            f"{loss} expected two tensors, got {type(input).__name__} and "
            f"{type(target).__name__}. Convert with torch.as_tensor."
        )


def _mismatch(loss: str, input: Tensor, target: Tensor) -> ValueError:
    return ValueError(
        f"{loss} expected a target that matches the input's shape, {tuple(input.shape)}, got "
        f"{tuple(target.shape)}. It does not broadcast: reshape one of them."
    )


def _log(p: Tensor) -> Tensor:
    """Finite, in value and gradient, at a probability of 0. NaN for what is no probability."""
    # Raw scores over 1 would otherwise cost nothing. Raising would make the host wait for a GPU.
    return (p + torch.finfo(p.dtype).eps).log().masked_fill(p > _ROUNDED_ONE, torch.nan)


def _focal_term(log_p: Tensor, gamma: float) -> Tensor:
    if gamma < 0:
        raise ValueError(f"A focal loss expected gamma to be at least 0, got {gamma}.")
    # The floor keeps the derivative of the power finite at p = 1 when gamma is below 1.
    doubt = (-log_p.expm1()).clamp_min(torch.finfo(log_p.dtype).tiny)
    return -doubt.pow(gamma) * log_p


def _reduce(losses: Tensor, reduction: str) -> Tensor:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"Expected reduction 'mean', 'sum' or 'none', got {reduction!r}.")
    if reduction == "none":
        return losses
    return losses.mean() if reduction == "mean" else losses.sum()
