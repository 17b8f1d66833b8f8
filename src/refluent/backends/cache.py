"""The on-disk cache of compiled code, shared by every back end and every process of one user.

An entry appears whole, by a rename, and carries a checksum, so processes need no lock and a damaged
entry is simply built again. Entries are code that will run: they are written for their user's eyes
only, and one that somebody else could have written is ignored.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

_ENTRY, _UNFINISHED = ".refluent", ".refluent-part"
_CHECKSUM_BYTES = hashlib.sha256().digest_size


@dataclass(frozen=True)
class Usage:
    """How much the cache holds."""

    entries: int
    bytes: int


def cached(key: Sequence[str], build: Callable[[], bytes]) -> bytes:
    """What `build` gives, from disk if it has run before under this `key`.

    The key must name all that the result depends on: source, options, compiler and processor.

    >>> cached((source, *options, "nvrtc 13.0", "sm_90"), lambda: compile(source, options))
    """
    name = hashlib.sha256(repr(tuple(key)).encode()).hexdigest() + _ENTRY
    for folder in _folders():
        if (binary := _read(folder / name)) is not None:
            return binary
    binary = build()
    for folder in _folders():
        with contextlib.suppress(OSError):
            _write(folder / name, binary)
            break
    return binary


def directory() -> Path:
    """Where entries go: `REFLUENT_CACHE_DIR`, or else `refluent` in the user's cache folder."""
    if chosen := os.environ.get("REFLUENT_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "refluent")


def usage() -> Usage:
    sizes = []
    for path in _files(_ENTRY):
        with contextlib.suppress(OSError):
            sizes.append(path.stat().st_size)
    return Usage(len(sizes), sum(sizes))


def clear() -> None:
    """Deletes every entry that it may, and nothing else that shares their folder."""
    for path in (*_files(_ENTRY), *_files(_UNFINISHED)):
        with contextlib.suppress(OSError):
            path.unlink()


def _folders() -> Iterator[Path]:
    """The cache's folder, and then a temporary one if that cannot be written."""
    preferred = directory()
    yield preferred
    if not _is_writable(preferred):
        with contextlib.suppress(OSError):
            yield Path(tempfile.gettempdir(), f"refluent-cache-{os.geteuid()}")


def _is_writable(folder: Path) -> bool:
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)


def _files(suffix: str) -> list[Path]:
    return [path for folder in _folders() for path in folder.glob(f"*{suffix}")]


def _checksum(path: Path, binary: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + binary).digest()


def _is_trusted(status: os.stat_result) -> bool:
    others_may_write = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return status.st_uid in (os.geteuid(), 0) and not others_may_write


def _read(path: Path) -> bytes | None:
    try:
        with path.open("rb") as file:
            contents = file.read() if _is_trusted(os.fstat(file.fileno())) else b""
    except OSError:
        return None
    checksum, binary = contents[:_CHECKSUM_BYTES], contents[_CHECKSUM_BYTES:]
    return binary if checksum == _checksum(path, binary) else None


def _write(path: Path, binary: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, unfinished = tempfile.mkstemp(suffix=_UNFINISHED, dir=path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(_checksum(path, binary) + binary)
        os.replace(unfinished, path)
    finally:
        Path(unfinished).unlink(missing_ok=True)
