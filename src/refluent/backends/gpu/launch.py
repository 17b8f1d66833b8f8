"""Passing arguments to a kernel. This is the path of every launch, so it does little."""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Sequence
from ctypes import c_size_t, c_void_p

import torch

from refluent._torch_private import raw_stream_getter
from refluent.backends.base import Dim3, Launch
from refluent.backends.gpu.context import GpuContext
from refluent.backends.gpu.driver import LAUNCH_BUFFER, LAUNCH_BUFFER_SIZE
from refluent.backends.gpu.faults import FAULTS_LAYOUT, FaultLog
from refluent.backends.gpu.modules import Modules
from refluent.compiler.c_printer import checks
from refluent.compiler.dtypes import BOOL, F32, F64, I32, I64, U64
from refluent.compiler.ir import Array, Function

_CODES = {BOOL: "?", I32: "i", I64: "q", U64: "Q", F32: "f", F64: "d"}


def layout_of(kernel: Function) -> str:
    """The kernel's arguments as a format of `struct`, which aligns them as the GPU does."""
    codes = ["Q" if isinstance(param, Array) else _CODES[param.type] for param in kernel.params]
    return (FAULTS_LAYOUT if checks(kernel) else "") + "".join(codes)


def offsets_of(parameters: Sequence[str]) -> list[int]:
    """Where each parameter starts. The format of a structure must begin with its widest field."""
    return [
        struct.calcsize("".join(parameters[:n]) + fields[0]) - struct.calcsize(fields[0])
        for n, fields in enumerate(parameters)
    ]


class _Scratch(threading.local):
    """One thread's buffer of arguments, and what it takes to fill it and pass it on."""

    def __init__(self, layout: struct.Struct, leading: Sequence[int], end: int) -> None:
        self.buffer = (ctypes.c_uint64 * (layout.size // 8 + 1))()
        self.size = c_size_t(layout.size)
        buffer, size = ctypes.addressof(self.buffer), ctypes.addressof(self.size)
        extra = (c_void_p * 5)(LAUNCH_BUFFER, buffer, LAUNCH_BUFFER_SIZE, size, end)
        pack = functools.partial(layout.pack_into, self.buffer, 0, *leading)
        context = c_size_t()
        self.parts = pack, extra if layout.size else None, context, ctypes.byref(context)


def make_launch(
    device: GpuContext,
    faults: FaultLog,
    modules: Modules,
    layout: str,
    function_for: Callable[[Dim3, int], c_void_p],
    leading: Sequence[int] = (),
    send: Callable[..., int] | None = None,
) -> Launch:
    """A launch of `function_for(block, shared_bytes)`, with `leading` before the arguments given.

    `send` stands in for the driver's plain launch, and takes the same arguments.
    """
    driver, index, own_context = device.driver, device.index, device.context
    record = faults.record
    scratch = _Scratch(struct.Struct(layout), leading, driver.launch_end)
    function_for = functools.cache(function_for)
    current_stream = raw_stream_getter()
    # Fresh bindings have no `argtypes`, whose conversions take longer than the rest of this path.
    get_context = driver.handle[driver.functions["get_context"].__name__]
    enqueue = send or driver.handle[driver.functions["launch"].__name__]

    def launch(grid: Dim3, block: Dim3, shared: int, arguments: Sequence[int | float]) -> None:
        pack, extra, context, context_address = scratch.parts
        get_context(context_address)
        if context.value != own_context and not device.follow_green_context():
            if context.value or torch.cuda.current_device() != index:
                with driver.using(own_context):
                    return launch(grid, block, shared, arguments)
            driver("set_context", own_context)  # Autograd's thread starts with none.
        if record.kernel:
            faults.raise_recorded()
        function, stream = function_for(block, shared), current_stream(index)
        if stream and torch.cuda.is_current_stream_capturing():  # The default stream never is.
            modules.keep(function)
        pack(*arguments)
        if status := enqueue(function, *grid, *block, shared, c_void_p(stream), None, extra):
            driver.check("launch", status)

    return launch
