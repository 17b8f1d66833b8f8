"""Run-time compilation. NVRTC and hiprtc have one interface under two sets of names."""

from __future__ import annotations

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from functools import cached_property
from pathlib import Path

from refluent.backends import cache
from refluent.backends.gpu.library import Library, Signatures
from refluent.compiler.errors import ToolchainError


def compiler_signatures(prefix: str, binary: str) -> Signatures:
    texts = POINTER(c_char_p)
    return {
        "version": (f"{prefix}Version", [POINTER(c_int), POINTER(c_int)]),
        "create": (
            f"{prefix}CreateProgram",
            [POINTER(c_void_p), c_char_p, c_char_p, c_int, texts, texts],
        ),
        "compile": (f"{prefix}CompileProgram", [c_void_p, c_int, texts]),
        "log_size": (f"{prefix}GetProgramLogSize", [c_void_p, POINTER(c_size_t)]),
        "log": (f"{prefix}GetProgramLog", [c_void_p, c_char_p]),
        "binary_size": (f"{prefix}Get{binary}Size", [c_void_p, POINTER(c_size_t)]),
        "binary": (f"{prefix}Get{binary}", [c_void_p, c_char_p]),
        "destroy": (f"{prefix}DestroyProgram", [POINTER(c_void_p)]),
    }


class RuntimeCompiler(ABC):
    """A compiler's library, which is loaded only when the disk cache lacks something."""

    name: str
    signatures: Signatures

    def __init__(self, path: Path) -> None:
        self.path = path
        status = path.stat()
        self._identity = f"{path.resolve()} {status.st_size} {status.st_mtime_ns}"

    @abstractmethod
    def architectures(self) -> list[str]:
        """The processors that it can compile for."""

    @cached_property
    def library(self) -> Library:
        return Library(self.path, self.signatures)

    def version(self) -> str:
        minor = c_int()
        return f"{self.library.get('version', c_int, byref(minor))}.{minor.value}"

    def compile(self, source: str, architecture: str, options: Sequence[str]) -> bytes:
        """Machine code. The `options` must select `architecture`."""
        key = (source, self._identity, *options)
        return cache.cached(key, lambda: self._build(source, architecture, options))

    def _build(
        self, source: str, architecture: str, options: Sequence[str], product: str = "binary"
    ) -> bytes:
        if architecture not in (known := self.architectures()):  # hiprtc would crash on it.
            raise ToolchainError(
                f"{self.name} ({self.path}) does not know the architecture {architecture!r}.",
                remedy=f"It knows {', '.join(known)}. For a newer GPU, install a newer PyTorch.",
            )
        library = self.library
        program = c_void_p(library.get("create", c_void_p, source.encode(), b"rf", 0, None, None))
        try:
            words = (c_char_p * len(options))(*map(str.encode, options))
            if library.functions["compile"](program, len(words), words):
                log = self._output(program, "log").decode(errors="replace").strip("\0\n")
                raise ToolchainError(f"{self.name} could not compile for {architecture}:\n{log}")
            return self._output(program, product)
        finally:
            library("destroy", byref(program))

    def _output(self, program: c_void_p, what: str) -> bytes:
        size = c_size_t()
        self.library(f"{what}_size", program, byref(size))
        buffer = ctypes.create_string_buffer(size.value + 1)
        self.library(what, program, buffer)
        return buffer.raw[: size.value]
