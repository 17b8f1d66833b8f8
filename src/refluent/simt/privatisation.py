"""Privatised atomics: where many threads add to few elements, blocks add to copies of them."""

from __future__ import annotations

from refluent.backends.base import Target
from refluent.compiler.passes.privatise import MOST_COPIES
from refluent.compiler.sizes import round_up
from refluent.simt.geometry import Geometry

_MOST_ELEMENTS = 2**18  # In all the copies.
_ALIGNMENT = 64  # In elements: copies that share a cache line would still contend.
_FEWEST_COPIES = _BLOCKS_PER_COPY = 8
# Fewer threads wait for each other less long than two more launches take.
_CONTENDING, _CONTENDING_PER_ELEMENT = 2**17, 32


def takes_copies(target: Target) -> bool:
    """The CPU back end makes its own, one for each core."""
    return target.capabilities.contended_atomics


def copies_for(elements: int, geometry: Geometry) -> tuple[int, int]:
    """How many copies, and their pitch. A single one is the array itself."""
    pitch = round_up(max(1, elements), _ALIGNMENT)
    count = min(MOST_COPIES, _MOST_ELEMENTS // pitch, geometry.blocks // _BLOCKS_PER_COPY)
    return (1 << count.bit_length() - 1, pitch) if count >= _FEWEST_COPIES else (1, elements)


def is_contended(elements: int, geometry: Geometry) -> bool:
    """Whether an output of this size is worth copies. A gradient has them wherever it can."""
    threads = geometry.blocks * geometry.threads
    are_many = threads >= max(_CONTENDING, _CONTENDING_PER_ELEMENT * elements)
    return are_many and copies_for(elements, geometry)[0] > 1
