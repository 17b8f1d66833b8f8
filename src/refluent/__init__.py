"""Refluent: write the forward pass, and get it differentiated, fused and fast inside PyTorch."""

import importlib
from typing import Any

_PARTS = ("layers", "losses", "tree", "gradients", "training", "saving", "recurrent")


def __getattr__(name: str) -> Any:
    if name in (*_PARTS, "simt", "compiler", "backends", "errors"):
        return importlib.import_module(f"refluent.{name}")
    for part in _PARTS:
        try:
            module = importlib.import_module(f"refluent.{part}")
        except Exception:
            continue
        if name in getattr(module, "__all__", ()):
            return getattr(module, name)
    raise AttributeError(name)
