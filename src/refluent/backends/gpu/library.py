"""Finding and calling a vendor's shared libraries."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from refluent.compiler.errors import ToolchainError

# For each of our names: the vendor's name, and the types of its arguments. All give a status.
Signatures = Mapping[str, tuple[str, Sequence[Any]]]


def find_library(folders: Iterable[Path], patterns: Sequence[str]) -> Path | None:
    """The first file that a pattern matches, in the first folder that has one."""
    for folder in folders:
        for pattern in patterns:
            if found := sorted(folder.glob(pattern)):
                return found[0]
    return None


class Library:
    """A C library whose functions give 0 for success.

    `library("name", ...)` raises on any other status, and `library.functions["name"]` gives it.
    """

    def __init__(self, path: Path | str, signatures: Signatures) -> None:
        try:
            self.handle = ctypes.CDLL(str(path))
            self.functions = {name: self.handle[entry[0]] for name, entry in signatures.items()}
        except (OSError, AttributeError) as error:
            raise ToolchainError(
                f"Could not load {path}: {error}",
                remedy="Check that the GPU's driver and PyTorch's build for it are installed.",
            ) from None
        for name, function in self.functions.items():
            function.argtypes = signatures[name][1]

    def __call__(self, name: str, *arguments: Any) -> None:
        self.check(name, self.functions[name](*arguments))

    def get(self, name: str, type: Any, *arguments: Any) -> Any:
        """Calls a function that gives its result through its first argument."""
        result = type()
        self(name, ctypes.byref(result), *arguments)
        return result.value

    def check(self, name: str, status: int) -> None:
        if status:
            raise ToolchainError(f"{self.functions[name].__name__} failed: {self.explain(status)}")

    def explain(self, status: int) -> str:
        return f"status {status}"
