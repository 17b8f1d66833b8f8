"""Finding a C compiler, and turning generated source into a loaded library."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from refluent.backends import cache
from refluent.compiler.errors import ToolchainError

_REMEDY = 'Install gcc or clang, name a compiler in CC, or `pip install "refluent[ziglang]"`.'

# Arithmetic is done as written, integers wrap, and the C library's maths is never folded, so that
# every kernel computes the same value from the same operands.
_MEANING = (
    "-std=gnu11", "-ffp-contract=off", "-fwrapv", "-fno-builtin", "-fno-strict-aliasing",
    "-fno-math-errno", "-fno-trapping-math",
)  # fmt: skip

# The last makes gcc clear the upper halves of registers for libm, which else runs far slower.
_OUTPUT = (
    "-shared", "-fPIC", "-pipe", "-g0", "-w", "-fvisibility=hidden", "-fno-stack-protector",
    "-fno-asynchronous-unwind-tables", "-fexpensive-optimizations",
)  # fmt: skip


@dataclass(frozen=True)
class Toolchain:
    """A compiler's `command`, with the options that choose a processor, and the float32 `lanes`
    of that processor's widest vectors."""

    command: tuple[str, ...]
    lanes: int

    def compile(self, source: str, optimisation: tuple[str, ...] = ("-O2",)) -> bytes:
        """A shared library. Finding it in the disk cache starts no process."""
        command = (*self.command, *optimisation, *_MEANING, *_OUTPUT, *_platform_options())
        key = (source, *command, self._fingerprint, _processor())
        return cache.cached(key, lambda: _run(command, source))

    @functools.cached_property
    def is_gcc(self) -> bool:
        """Judged by name, since asking would start a process. On macOS, `gcc` is clang."""
        return sys.platform == "linux" and any("gcc" in path.name for path in self._programs)

    @functools.cached_property
    def _programs(self) -> list[Path]:
        """There can be several, as in `ccache gcc`."""
        words = [word for word in self.command if not word.startswith("-")]
        words = words[:1] if Path(words[0]).name == "zig" else words
        return [Path(path).resolve() for path in map(shutil.which, words) if path]

    @functools.cached_property
    def _fingerprint(self) -> str:
        return repr([(str(x), x.stat().st_size, x.stat().st_mtime_ns) for x in self._programs])


@functools.cache
def find_toolchain() -> Toolchain:
    """The compiler in `CC`, else gcc, clang or the `ziglang` package's, set for this processor."""
    command = _find_compiler()
    if not any(word.startswith(("-march=", "-mcpu=")) for word in command):
        command.append("-march=native" if _is_x86() else "-mcpu=native")
    features = _processor().split()
    lanes = 16 if "avx512f" in features else 8 if "avx2" in features else 4
    return Toolchain(tuple(command), lanes)


def zig_command() -> list[str] | None:
    """The C compiler of the `ziglang` package, if that is installed."""
    package = importlib.util.find_spec("ziglang")
    program = package and package.origin and shutil.which("zig", path=Path(package.origin).parent)
    return [program, "cc"] if program else None


def load(binary: bytes) -> ctypes.CDLL:
    """Loads a copy of its own, so that nothing done to the cache can touch running code."""
    failures = []
    for folder in (None, cache.directory()):  # Some systems run no code from the temporary folder.
        try:
            with tempfile.NamedTemporaryFile(prefix="refluent-", suffix=".so", dir=folder) as file:
                file.write(binary)
                file.flush()
                return ctypes.CDLL(file.name)
        except OSError as error:
            failures.append(str(error))
    raise ToolchainError(
        f"Compiled code could not be loaded: {'; '.join(failures)}",
        remedy="Set TMPDIR to a folder that may be written to and may hold programs.",
    )


def _find_compiler() -> list[str]:
    if chosen := shlex.split(os.environ.get("CC", "")):
        if not shutil.which(chosen[0]):
            reason = f"The C compiler that CC names, {chosen[0]!r}, was not found."
            raise ToolchainError(reason, remedy="Correct CC, or unset it.")
        return chosen
    for name in ("gcc", "clang", "cc"):
        if program := shutil.which(name):
            return [program]
    if zig := zig_command():
        return zig
    raise ToolchainError(
        "Running on the CPU needs a C compiler, and none was found.", remedy=_REMEDY
    )


def _is_x86() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64")


def _platform_options() -> tuple[str, ...]:
    """On Linux nothing is linked: the process has the C library, and zig would build another."""
    if sys.platform != "linux":
        return ()
    return ("-nostdlib",) if _is_x86() else ("-nostdlib", "-mno-outline-atomics")


@functools.cache
def _processor() -> str:
    """The model and its instruction sets; or the machine's name, where they cannot be read."""
    wanted = (
        "vendor_id",
        "cpu family",
        "model",
        "flags",
        "Features",
        "CPU implementer",
        "CPU part",
    )
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as file:
        first_core = file.read(8192).split("\n\n")[0].splitlines()
        return " ".join([platform.machine(), *(x for x in first_core if x.startswith(wanted))])
    return f"{platform.machine()} {platform.node()}"


def _run(command: tuple[str, ...], source: str) -> bytes:
    with tempfile.TemporaryDirectory(prefix="refluent-") as folder:
        Path(folder, "code.c").write_text(source, encoding="utf-8")
        environment = {**os.environ, "ZIG_GLOBAL_CACHE_DIR": folder, "ZIG_LOCAL_CACHE_DIR": folder}
        library = Path(folder, "code.so")
        try:
            subprocess.run(
                [*command, os.path.join(folder, "code.c"), "-o", library],
                env=environment, stdin=subprocess.DEVNULL, capture_output=True, check=True,
            )  # fmt: skip
            return library.read_bytes()
        except (OSError, subprocess.CalledProcessError) as error:
            output = getattr(error, "stderr", b"").decode(errors="replace")[:4000] or error
            reason = f"The C compiler failed: {shlex.join(command)}\n{output}"
            raise ToolchainError(reason, remedy=_REMEDY) from None
