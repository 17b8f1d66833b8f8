"""Lets a launch save its inputs without copying them.

It leaves a note on their storage, and a later launch that is about to overwrite that storage first
gives each such reader a copy. If a PyTorch operation overwrites it, the version check raises.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from refluent import _torch_private

_READERS = "_refluent_readers"
_BORROWED = "_refluent_borrowed"


def register(node: Any, saved: Iterable[torch.Tensor]) -> None:
    """`saved` are the first of the tensors that this autograd node saved."""
    for slot, tensor in enumerate(saved):
        readers = vars(tensor.untyped_storage()).setdefault(_READERS, [])
        if len(readers) >= 8 and len(readers).bit_count() == 1:
            readers[:] = [reader for reader in readers if reader[0]() is not None]
        readers.append((weakref.ref(node), slot))


def snapshot(written: Iterable[torch.Tensor]) -> None:
    for tensor in written:
        for reader, slot in vars(tensor.untyped_storage()).pop(_READERS, ()):
            if (node := reader()) is not None:
                _torch_private.replace_saved_by_copy(node, slot)


def prepare_to_overwrite(written: Sequence[torch.Tensor]) -> None:
    """Also tells PyTorch, so that its own operations notice if they saved one of these."""
    snapshot(written)
    torch.autograd.graph.increment_version(written)


def borrowed(tensor: torch.Tensor) -> torch.Tensor:
    """Marks memory that another library can change unnoticed, so that a reader must copy it."""
    vars(tensor.untyped_storage())[_BORROWED] = True
    return tensor


def may_change(inputs: Iterable[torch.Tensor], written: Iterable[torch.Tensor]) -> list[bool]:
    """Which inputs must be saved as copies: a launch that writes `written` changes them, or another
    library can."""
    changing = [tensor.untyped_storage() for tensor in written]
    storages = [tensor.untyped_storage() for tensor in inputs]
    return [storage in changing or _BORROWED in vars(storage) for storage in storages]
