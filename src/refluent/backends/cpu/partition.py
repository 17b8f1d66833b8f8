"""Cuts a launch into parts, each a range of blocks, for threads to claim.

An array that is only added to gets a zeroed copy for each part, so that adding needs no atomics.
The copies are summed in order, so the result does not depend on which thread ran which part.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch

from refluent.backends.cpu.usage import Usage
from refluent.compiler.ir import Array
from refluent.compiler.sizes import round_up

# With less work than this, waking the other threads costs more than they save.
PARALLEL_WORK = 300_000

# A few parts for each thread even out the loads. Many keep a long float32 sum accurate.
_PARTS_PER_THREAD = 16
_PARTS_PER_SUMMING_THREAD = 256

# Merging one element of a copy costs about a unit of work, and an atomic add this many.
_ATOMIC_WORK = 32
_MOST_COPIED_BYTES = 2**30
_MOST_KEPT_BYTES = 2**28
_LINE = 64

_spare_zeros: list[np.ndarray] = []


@dataclass(frozen=True)
class WorkSplit:
    threads: int
    parts: int
    copied: dict[Array, int]  # With their sizes.


def partition(usage: Usage, arguments: Sequence[float], blocks: int, block_size: int) -> WorkSplit:
    threads = 1 if usage.prints else min(torch.get_num_threads(), blocks)
    launched = blocks * block_size
    copied, room = {}, _MOST_COPIED_BYTES
    for array, additions in usage.additions.items():
        size = usage.count(array.shape, arguments)
        needed = size * array.dtype.itemsize * (threads - 1)
        atomic_work = launched * usage.total(additions, arguments) * _ATOMIC_WORK
        if size * threads <= atomic_work and needed <= room:
            copied[array] = size
            room -= needed
    if len(copied) < len(usage.atomic_arrays) and torch.are_deterministic_algorithms_enabled():
        threads = 1
    # Parts beyond one for each thread may add about a hundredth to the work. They may add three
    # times that if loops of unknown length turn out to run only once.
    work, elements = launched * usage.total(usage.work, arguments), sum(copied.values())
    affordable = min(work // (100 * elements + PARALLEL_WORK // 8), room // (8 * elements + 1))
    if copied:
        least_work = launched * usage.total(usage.work, arguments, guess=1)
        affordable = min(affordable, least_work // (32 * elements + 1))
    wanted = _PARTS_PER_SUMMING_THREAD if copied else _PARTS_PER_THREAD
    parts = min(blocks, threads * max(1, min(wanted, affordable // threads)))
    return WorkSplit(threads, parts, copied if parts > 1 else {})


@contextmanager
def zeroed_copies(usage: Usage, partition: WorkSplit) -> Iterator[int]:
    """The address of the `rf_copies` of a launch, which must leave them zero again.

    Their memory is kept for the next launch, because fresh pages would cost more than the merge.
    """
    if not partition.copied:
        yield 0
        return
    table, end = [], 0
    for array, size in partition.copied.items():
        bytes_apart = round_up(size * array.dtype.itemsize, _LINE) + _LINE
        kind = array.dtype.is_float, array.dtype.itemsize
        table.append((usage.places[array], *kind, size, bytes_apart, end))
        end += bytes_apart * (partition.parts - 1)
    zeros = _take_zeros(end + _LINE)
    start = round_up(zeros.ctypes.data, _LINE)
    rows = np.array([(*row[:-1], start + row[-1]) for row in table], np.int64)
    yield rows.ctypes.data
    if zeros.size <= _MOST_KEPT_BYTES and not _spare_zeros:
        _spare_zeros.append(zeros)


def _take_zeros(size: int) -> np.ndarray:
    try:
        zeros = _spare_zeros.pop()
    except IndexError:
        return np.zeros(size, np.uint8)
    return zeros if zeros.size >= size else np.zeros(size, np.uint8)
