"""Where ROCm's libraries are."""

from __future__ import annotations

import contextlib
import importlib
import os
from collections.abc import Iterator
from pathlib import Path

import torch

from refluent.backends.gpu.library import find_library
from refluent.compiler.errors import ToolchainError


def find_rocm_library(name: str, beside: Path | None = None) -> Path:
    """PyTorch's copy of a library comes first: a second runtime would not know its streams."""
    patterns = [f"lib{name}.so*", f"{name}[0-9_]*.dll"]
    path = find_library([beside.parent], patterns) if beside else None
    if path := path or find_library(_folders(name), patterns):
        return path
    raise ToolchainError(
        f"ROCm's {name} library, which AMD GPUs need, was not found.",
        remedy="Install a ROCm build of PyTorch, or set ROCM_PATH to a folder that holds ROCm.",
    )


def _folders(name: str) -> Iterator[Path]:
    yield Path(torch.__file__).parent / "lib"
    with contextlib.suppress(ImportError, OSError):  # Newer wheels keep ROCm in this package.
        for path in importlib.import_module("rocm_sdk").find_libraries(name):
            yield Path(path).parent
    root = Path(os.environ.get("ROCM_PATH") or "/opt/rocm")
    yield from (root / "lib", root / "lib64", root / "bin")
