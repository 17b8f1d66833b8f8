"""The states of PyTorch in which a call must take care."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor

from refluent import _torch_private as private
from refluent.runtime import is_capturing


def observer() -> str | None:
    """What is at work, if anything, that must see each operation of each step."""
    if private.transforming():
        return "a torch.func transform or forward-mode autograd is under way"
    return watcher()


def watcher() -> str | None:
    """As `observer`, but for the transforms that a scan has rules for."""
    if private.functionalising():
        return "torch.func.functionalize is under way"
    if private.dispatch_modes_active() or private.function_modes_active() or torch.jit.is_tracing():
        return "PyTorch is tracing or watching operations"
    return "dispatch modes are switched off" if private.are_modes_ignored() else None


def can_read_values(tensor: Tensor) -> bool:
    """Whether Python may look at a tensor's values now."""
    if torch.compiler.is_compiling():
        return False
    return not (tensor.is_meta or observer() or is_capturing(tensor.device))


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """What autocast casts products to on a device, if it is on."""
    if device.type == "meta" or not torch.is_autocast_enabled(device.type):
        return None
    return torch.get_autocast_dtype(device.type)


def settings(device: torch.device) -> tuple[Any, ...]:
    """Those of PyTorch's that a plan depends on."""
    casts = autocast_dtype(device) if private.is_any_autocast_enabled() else None
    return torch.is_grad_enabled(), casts, torch.get_default_dtype()


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if autocast_dtype(device) is None:
        return contextlib.nullcontext()
    return torch.autocast(device.type, enabled=False)
