"""The on-disk cache of compiled code, shared by every back end and every process of one user.

An entry appears whole, by a rename, and carries a checksum, so processes need no lock and a damaged
entry is simply built again. Entries are code that will run: they are written for their user's eyes
only, and one that somebody else could have written is ignored.

Past the size limit, the entries that were used longest ago are deleted. That needs no lock either:
a process that has opened an entry can still read it, and one that finds it gone builds it again.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import hmac
import os
import re
import secrets
import stat
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from refluent._torch_private import user_cache_folder

_ENTRY, _UNFINISHED = ".refluent", ".refluent-part"
_CHECKSUM_BYTES = hashlib.sha256().digest_size

_DEFAULT_LIMIT = "512M"
_SIZE = re.compile(r"(\d+\.?\d*) *([KMGT]?)(?:I?B)?")
_ABANDONED_SECONDS = 3600  # An unfinished entry this old was left by a process that was killed.

# Listing a folder of many entries is slow. So there a process deletes enough to leave this share of
# the limit free, and lists it again only when it has written that much.
_MANY_ENTRIES, _HEADROOM = 500, 1 / 32
_room: dict[tuple[Path, int], int] = {}  # What it may write until then, by folder and limit.


@dataclass(frozen=True)
class DiskUsage:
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
    most, binary = limit(), build()
    for folder in _folders():
        with contextlib.suppress(OSError):
            if (size := _CHECKSUM_BYTES + len(binary)) <= most:
                _write(folder / name, _checksum(folder / name, binary) + binary)
            _evict(folder, most, size)
            break
    return binary


def directory() -> Path:
    """Where entries go: `REFLUENT_CACHE_DIR`, or else `refluent` in the user's cache folder."""
    if chosen := os.environ.get("REFLUENT_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    # An empty `XDG_CACHE_HOME` gives a relative path. An absolute one replaces the first part.
    return Path(os.path.expanduser("~/.cache"), user_cache_folder("refluent"))


def limit() -> int:
    """The most bytes that the entries may take: `REFLUENT_CACHE_SIZE`, such as `500M` or `2G`."""
    chosen = os.environ.get("REFLUENT_CACHE_SIZE") or _DEFAULT_LIMIT
    if not (size := _SIZE.fullmatch(chosen.strip().upper())):
        raise ValueError(
            f"REFLUENT_CACHE_SIZE is {chosen!r}, which is not a size.\n"
            "Give a number of bytes, or one such as 500M or 2G. With 0 nothing is kept."
        )
    return int(float(size[1]) * 1024 ** " KMGT".index(size[2] or " "))


def usage() -> DiskUsage:
    sizes = [status.st_size for folder in _folders() for _, status in _listing(folder, _ENTRY)]
    return DiskUsage(len(sizes), sum(sizes))


def clear() -> None:
    """Deletes every entry that it may, and nothing else that shares their folder."""
    for folder in _folders():
        for path, _ in (*_listing(folder, _ENTRY), *_listing(folder, _UNFINISHED)):
            delete(path)


def _evict(folder: Path, most: int, written: int) -> None:
    """Deletes the entries that were used longest ago, until at most `most` bytes are left."""
    _room[folder, most] = _room.get((folder, most), 0) - written
    if _room[folder, most] > 0:
        return
    entries = sorted(_listing(folder, _ENTRY), key=lambda entry: -entry[1].st_mtime_ns)
    total = _room[folder, most] = int(most * _HEADROOM) if len(entries) > _MANY_ENTRIES else 0
    for path, status in entries:
        total += status.st_size
        if total > most:
            delete(path)
    for path, status in _listing(folder, _UNFINISHED):
        if status.st_mtime < time.time() - _ABANDONED_SECONDS:
            delete(path)


def delete(path: str) -> None:
    """If it can: the file may be gone, or on Windows be that of a loaded library."""
    with contextlib.suppress(OSError):
        os.unlink(path)


def _folders() -> Iterator[Path]:
    """The cache's folder, and then a temporary one if that cannot be written."""
    preferred = directory()
    yield preferred
    if not _is_writable(preferred):
        with contextlib.suppress(OSError):
            yield Path(tempfile.gettempdir(), f"refluent-cache-{_user()}")


def _is_writable(folder: Path) -> bool:
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)


def _listing(folder: Path, suffix: str) -> list[tuple[str, os.stat_result]]:
    found = []
    with contextlib.suppress(OSError), os.scandir(folder) as files:
        for file in files:
            if file.name.endswith(suffix):
                with contextlib.suppress(OSError):  # Another process may have just deleted it.
                    found.append((file.path, file.stat()))
    return found


def _checksum(path: Path, binary: bytes) -> bytes:
    key = _secret(user_cache_folder("refluent")) if sys.platform == "win32" else b""
    return hmac.digest(key, path.name.encode() + binary, "sha256")


@functools.cache
def _secret(own_folder: str) -> bytes:
    """Windows reports no file's owner. So checksums have a key, which is in the user's profile."""
    path, fresh = Path(own_folder, "key"), secrets.token_bytes(_CHECKSUM_BYTES)
    with contextlib.suppress(OSError):
        if not path.exists():
            _write(path, fresh)
        return path.read_bytes()
    return fresh


def _user() -> int:
    return 0 if sys.platform == "win32" else os.geteuid()


def _is_trusted(status: os.stat_result) -> bool:
    if sys.platform == "win32":  # See `_secret`.
        return True
    others_may_write = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return status.st_uid in (_user(), 0) and not others_may_write


def _read(path: Path) -> bytes | None:
    try:
        with path.open("rb") as file:
            contents = file.read() if _is_trusted(os.fstat(file.fileno())) else b""
    except OSError:
        return None
    checksum, binary = contents[:_CHECKSUM_BYTES], contents[_CHECKSUM_BYTES:]
    if checksum != _checksum(path, binary):
        return None
    _mark_used(path)
    return binary


def _mark_used(path: Path) -> None:
    """Many file systems record no reads, and their own clocks tick too slowly to order writes."""
    with contextlib.suppress(OSError):
        os.utime(path, ns=(time.time_ns(),) * 2)


def _write(path: Path, contents: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, unfinished = tempfile.mkstemp(suffix=_UNFINISHED, dir=path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(contents)
        os.replace(unfinished, path)
        _mark_used(path)
    finally:
        Path(unfinished).unlink(missing_ok=True)
