"""Refuses arguments of `train` that would fail late, or quietly do the wrong thing."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from refluent.tree.nest import all_modules

_MODULES_OF_LOSSES = ("torch.nn.functional", "torch.nn.modules.loss", "refluent.losses")


def check_arguments(
    loss: Any,
    data: Any,
    optimizer: Any,
    epochs: int,
    checkpoint_every: int | None,
    clip_norm: float | None,
    precision: torch.dtype | None,
) -> None:
    if not callable(loss) or not isinstance(optimizer, Optimizer):
        raise TypeError(
            "train expected (loss, model, data, optimizer): a function first and a torch.optim "
            f"optimiser last. Got {type(loss).__name__} and {type(optimizer).__name__}."
        )
    if getattr(loss, "__module__", None) in _MODULES_OF_LOSSES:
        raise TypeError(
            "train calls loss(model, *batch), but this loss takes (input, target). Wrap it: "
            "lambda model, x, y: loss(model(x), y)."
        )
    if not isinstance(epochs, int) or epochs < 0:
        raise ValueError(f"train expected epochs to be an int of 0 or more, got {epochs!r}.")
    if epochs > 1 and isinstance(data, Iterator):
        raise TypeError(
            f"train cannot make {epochs} passes over a {type(data).__name__}, which one pass uses "
            "up. Pass a list or a DataLoader."
        )
    for name, value in (("checkpoint_every", checkpoint_every), ("clip_norm", clip_norm)):
        if value is not None and not value > 0:
            raise ValueError(f"train expected {name} to be positive or None, got {value!r}.")
    if precision not in (None, torch.float16, torch.bfloat16, torch.float32):
        raise ValueError(
            f"train expected precision to be torch.bfloat16 or torch.float16, got {precision!r}."
        )


def check_schedulers(
    optimizer: Optimizer, scheduler: LRScheduler | None, epoch_scheduler: LRScheduler | None
) -> None:
    if isinstance(scheduler, ReduceLROnPlateau):
        raise ValueError("ReduceLROnPlateau follows each epoch's loss: pass it as epoch_scheduler.")
    for given in (scheduler, epoch_scheduler):
        if given is not None and given.optimizer is not optimizer:
            raise ValueError(
                f"The {type(given).__name__} belongs to another optimiser. Move them together: "
                "`model, optimizer, scheduler = rf.gpu((model, optimizer, scheduler))`."
            )


def check_not_sharded(model: Any) -> None:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    sharded = (fsdp.FSDPModule, fsdp.FullyShardedDataParallel) if fsdp else ()
    if any(isinstance(module, sharded) for module in all_modules(model)):
        raise TypeError(
            "train keeps a whole copy of the model in each process. Train an FSDP model with a "
            "loop of your own."
        )
