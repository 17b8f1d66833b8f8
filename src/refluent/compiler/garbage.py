"""Keeps Python's collector of cycles out of the compiler's way.

Building IR makes many objects, and every few hundred start a collection. Some of those search all
of PyTorch's objects too, which takes several times as long as a first launch from the cache.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_NEW_OBJECTS = 100_000  # Between two collections. They take some tens of MB.


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """Where calls nest or overlap, only the one that raised the threshold puts it back."""
    usual = gc.get_threshold()[0]
    if not 0 < usual < _NEW_OBJECTS:
        yield
        return
    gc.set_threshold(_NEW_OBJECTS)
    try:
        yield
    finally:
        if gc.get_threshold()[0] == _NEW_OBJECTS:
            gc.set_threshold(usual)
