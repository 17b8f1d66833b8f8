"""Compiles a step program, shares a run among threads, and calls the loop."""

from __future__ import annotations

import ctypes
import functools
import struct
from array import array
from collections.abc import Callable
from collections.abc import Sequence as Tensors
from typing import NamedTuple

import torch

from refluent import runtime
from refluent.backends.cpu.threads import address, build, parallel_for
from refluent.backends.cpu.toolchain import find_toolchain
from refluent.compiler.errors import ToolchainError
from refluent.compiler.sizes import ceil_div
from refluent.recurrent.program import StepProgram, Write
from refluent.recurrent.schedules.base import Runner, one_way_at_a_time
from refluent.recurrent.schedules.cpu.layout import CpuLayout
from refluent.recurrent.schedules.cpu.source import loop_source, program_source
from refluent.runtime.pages import prefer_huge_pages

# Below this many multiply-adds in a run, waking other threads costs more than it saves.
_LEAST_PARALLEL_WORK = 1 << 18
_ROW_WORK_PER_ELEMENT = 16
_MOST_UNPACKED = 6  # With no more products than this, packing the weights would not pay.

# Weights larger than a core's own cache are read from afar at every step. It takes this many rows
# for the arithmetic to hide that, and more rows than the most would push scratch memory out too.
_OWN_CACHE_BYTES = 512 << 10
_FEWEST_ROWS, _MOST_ROWS = 8, 64


class CpuSchedule:
    name = "cpu"

    def refusal(self, program: StepProgram, device: torch.device) -> str | None:
        if device.type != "cpu":
            return "it runs only on the CPU"
        try:
            find_toolchain()
        except ToolchainError as error:
            return str(error)
        return None

    def prepare(self, program: StepProgram, device: torch.device) -> Runner:
        return one_way_at_a_time(CpuRunner, program)


CPU = CpuSchedule()


def keeps_weights_busy(batch: int, weight_bytes: int) -> bool:
    """Whether each thread has enough rows for a step's products to run as fast as a large one."""
    rows = _FEWEST_ROWS if weight_bytes <= _OWN_CACHE_BYTES else _MOST_ROWS // 2
    return batch >= rows * runtime.assume(torch.get_num_threads)


class Sharing(NamedTuple):
    """How a run is spread: each thread has its own rows, or its own part of every product."""

    threads: int
    shares_products: bool
    rows_at_once: int


class CpuRunner:
    def __init__(self, program: StepProgram) -> None:
        self.program = program
        self.layout = layout = CpuLayout(program, find_toolchain().lanes)
        self.weights = {product.weight for product in layout.products}
        self.written = {x.target.tensor for x in program.body if isinstance(x, Write)}
        self.run_loop = _loop(program.dtype)
        self.library = build(program_source(layout))
        self.panels = array("q", [word for panel in layout.panels for word in panel])
        fixed = (
            parallel_for(),
            address(self.library.row_work),
            len(layout.stages),
            self.panels.buffer_info()[0],
            len(layout.panels),
            layout.row_pitch,
            program.reverse,
        )
        count = len(fixed) + 4 + len(Sharing._fields) + 4 * len(program.tensors)
        self.pack = functools.partial(struct.Struct(f"{count}q").pack, *fixed)

    def __call__(self, tensors: Tensors[torch.Tensor], steps: int, batch: int) -> None:
        layout, dtype = self.layout, self.program.dtype
        tensors = [x.to(dtype) if n in self.weights else x for n, x in enumerate(tensors)]
        for index in self.written:
            prefer_huge_pages(tensors[index])
        sharing = self.share(steps, batch)
        groups = 1 if sharing.shares_products else sharing.threads
        scratch_size = groups * (sharing.rows_at_once + 1) * layout.row_pitch
        is_readable = all(1 in tensors[n].stride()[1:] for n in self.weights)
        packed_size = 0 if is_readable and steps * batch <= _MOST_UNPACKED else layout.packed_size
        memory = torch.empty(packed_size + scratch_size, dtype=dtype, device="cpu")
        scratch = runtime.address(memory, packed_size * dtype.itemsize)
        words = [runtime.address(memory) if packed_size else 0, scratch, steps, batch, *sharing]
        for tensor in tensors:
            words += runtime.address(tensor), *(0, 0, *tensor.stride())[-3:]
        runtime.call(self.run, words)

    def run(self, words: Tensors[int]) -> None:
        self.run_loop(self.pack(*words))

    def share(self, steps: int, batch: int) -> Sharing:
        layout = self.layout
        work = steps * batch * (layout.packed_size + _ROW_WORK_PER_ELEMENT * layout.row_pitch)
        threads = runtime.assume(torch.get_num_threads) if work >= _LEAST_PARALLEL_WORK else 1
        is_large = layout.packed_size * self.program.dtype.itemsize > _OWN_CACHE_BYTES
        # Blocks that overrun into the next must be computed in order.
        if threads > 1 and is_large and batch < _FEWEST_ROWS * threads and not layout.overrun:
            return Sharing(threads, True, min(batch, _MOST_ROWS))
        threads = min(threads, batch)
        return Sharing(threads, False, min(ceil_div(batch, threads), _MOST_ROWS))


@functools.cache
def _loop(dtype: torch.dtype) -> Callable[[bytes], None]:
    run_loop = build(loop_source(dtype)).run_loop
    run_loop.argtypes, run_loop.restype = [ctypes.c_char_p], None
    return run_loop
