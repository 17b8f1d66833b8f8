"""The table in device memory through which kernels find a run's tensors.

A graph fixes its kernels' arguments when it is captured, and every call brings other tensors. So
the kernels see all memory as one array that starts at address 0, and look their offsets up.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence as Tensors

import torch

from refluent.backends.base import Device, Launch
from refluent.compiler.builder import Builder, launch_bounds
from refluent.compiler.dtypes import I64
from refluent.compiler.ir import Array, Const, Function, Value
from refluent.compiler.pipeline import lower
from refluent.compiler.sizes import round_up
from refluent.recurrent.program import StepProgram

# Each tensor has three entries, all in elements: its address, and the strides of a step and a row.
ENTRIES = 3
_ENTRIES_PER_LAUNCH = 96


def table_size(program: StepProgram) -> int:
    return round_up(ENTRIES * len(program.tensors), _ENTRIES_PER_LAUNCH)


def table_array(size: int) -> Array:
    return Array("table", I64, (Const(I64, size),))


def write_table(backend: Device, table: torch.Tensor, entries: Tensors[int]) -> None:
    """They go as a kernel's arguments, which, unlike a copy from the host, any graph can hold."""
    launch, size = _loaded_writer(backend), _ENTRIES_PER_LAUNCH
    for start in range(0, len(entries), size):
        part = entries[start : start + size]
        address = table.data_ptr() + start * table.itemsize
        launch((1, 1, 1), (1, 1, 1), 0, (address, *part, *[0] * (size - len(part))))


def writer_kernel() -> Function:
    builder, table = Builder(), table_array(_ENTRIES_PER_LAUNCH)
    entries = [Value(I64) for _ in range(_ENTRIES_PER_LAUNCH)]
    for index, entry in enumerate(entries):
        builder.store(table, [Const(I64, index)], entry)
    return Function("write_addresses", (table, *entries), builder.block, launch_bounds(1, 1))


@functools.cache
def _loaded_writer(backend: Device) -> Launch:
    return backend.load(lower(writer_kernel(), backend.target.capabilities).kernel)
