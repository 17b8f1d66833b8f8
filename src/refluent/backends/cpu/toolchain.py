"""Finding a C compiler, and turning generated source into a loaded library."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.util
import itertools
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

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

_loads = itertools.count(1)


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
    lanes = {"AVX512": 16, "AVX2": 8}.get(torch.backends.cpu.get_cpu_capability(), 4)
    return Toolchain(tuple(command), lanes)


def zig_command() -> list[str] | None:
    """The C compiler of the `ziglang` package, if that is installed."""
    package = importlib.util.find_spec("ziglang")
    program = package and package.origin and shutil.which("zig", path=Path(package.origin).parent)
    return [program, "cc"] if program else None


def load(binary: bytes) -> ctypes.CDLL:
    """Loads a copy of its own, so that nothing done to the cache can touch running code.

    Whoever keeps an address in the library must keep the library too.
    """
    failures = []
    # Some systems run no code from the temporary folder, and any disk may be full.
    for copy in (*(_on_disk(binary, folder) for folder in _scratch_folders()), _in_memory(binary)):
        try:
            with copy as path:
                library = ctypes.CDLL(path)
        except OSError as error:
            failures.append(str(error))
            continue
        unload = weakref.finalize(library, _unload, ctypes.c_void_p(library._handle), path)
        unload.atexit = False  # A daemon thread may still be running it.
        return library
    raise ToolchainError(
        f"Compiled code could not be loaded: {'; '.join(failures)}",
        remedy="Set TMPDIR to a folder that may be written to and may hold programs.",
    )


def _unload(handle: ctypes.c_void_p, path: str) -> None:
    if sys.platform == "win32":
        ctypes.windll.kernel32.FreeLibrary(handle)
        cache.delete(path)
    else:
        ctypes.pythonapi.dlclose(handle)


def _scratch_folders() -> list[Path | None]:
    """Where to try to write files: the temporary folder, the cache's, and Linux's in memory."""
    return [None, cache.directory(), Path("/dev/shm")]


@contextlib.contextmanager
def _on_disk(binary: bytes, folder: Path | None) -> Iterator[str]:
    descriptor, path = tempfile.mkstemp(prefix="refluent-", suffix=".so", dir=folder)
    try:
        with open(descriptor, "wb") as file:  # Windows loads no file that is open for writing.
            file.write(binary)
        yield path
    finally:
        cache.delete(path)


@contextlib.contextmanager
def _in_memory(binary: bytes) -> Iterator[str]:
    if not hasattr(os, "memfd_create"):
        raise OSError("This system has no files in memory.")
    with open(os.memfd_create("refluent"), "wb") as file:
        file.write(binary)
        file.flush()
        # Given a path that it has seen, the loader returns the old library, and descriptors are
        # reused. So each load spells its path differently: its number in binary, as `/` and `/.`.
        spelling = f"{next(_loads):b}".replace("0", "/").replace("1", "/.")
        yield f"/proc/self/fd{spelling}/{file.fileno()}"


def _find_compiler() -> list[str]:
    words = os.environ.get("CC", "")
    if chosen := shlex.split(words.replace("\\", "\\\\") if sys.platform == "win32" else words):
        if not shutil.which(chosen[0]):
            reason = f"The C compiler that CC names, {chosen[0]!r}, was not found."
            raise ToolchainError(reason, remedy="Correct CC, or unset it.")
        return chosen
    for name in ("gcc", "clang", "cc"):
        if (program := shutil.which(name)) and not _is_a_stub(program):
            return [program]
    if zig := zig_command():
        return zig
    raise ToolchainError(
        "Running on the CPU needs a C compiler, and none was found.", remedy=_REMEDY
    )


def _is_a_stub(program: str) -> bool:
    """Without Apple's developer tools, the compilers in /usr/bin only offer to install them."""
    if sys.platform != "darwin" or Path(program).parent != Path("/usr/bin"):
        return False
    return subprocess.run(["/usr/bin/xcode-select", "-p"], capture_output=True).returncode != 0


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
    """A failure may be that of a full disk, so each scratch folder is tried."""
    failures = []
    for parent in _scratch_folders():
        try:
            with tempfile.TemporaryDirectory(prefix="refluent-", dir=parent) as folder:
                return _run_in(folder, command, source)
        except subprocess.CalledProcessError as error:
            failures.append(error.stderr.decode(errors="replace")[:4000] or str(error))
        except OSError as error:
            failures.append(str(error))
    raise ToolchainError(
        f"The C compiler failed: {shlex.join(command)}\n{failures[0]}",
        remedy=f"If the disk is full, set TMPDIR to a folder with room. Otherwise: {_REMEDY}",
    )


def _run_in(folder: str, command: tuple[str, ...], source: str) -> bytes:
    code, library = Path(folder, "code.c"), Path(folder, "code.so")
    code.write_text(source, encoding="utf-8")
    own_files = dict.fromkeys(("TMPDIR", "ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), folder)
    if sys.platform != "linux":  # There zig builds a C library, once, in a cache of its own.
        del own_files["ZIG_GLOBAL_CACHE_DIR"]
    subprocess.run(
        [*command, code, "-o", library],
        env=os.environ | own_files, stdin=subprocess.DEVNULL, capture_output=True, check=True,
    )  # fmt: skip
    return library.read_bytes()
