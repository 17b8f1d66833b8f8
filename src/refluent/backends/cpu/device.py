"""The CPU as a `Target` and as a `Device`."""

from __future__ import annotations

import functools
import os

from refluent.backends.base import Compiled, Device, Launch, Limits, Target
from refluent.backends.cpu.gangs import MOST_THREADS
from refluent.backends.cpu.kernel_printer import print_kernel
from refluent.backends.cpu.launch import Launcher
from refluent.backends.cpu.runtime import runtime
from refluent.backends.cpu.toolchain import Toolchain, find_toolchain
from refluent.backends.cpu.usage import Usage
from refluent.compiler.ir import Function

# The code is vectors already, so higher levels would mostly cost time to compile.
_OPTIMISATION = ("-O1",)

# Wider gangs would idle more lanes in small blocks and in branches.
_MOST_LANES = 8


class CpuTarget(Target):
    """This machine's processor. The compiler is looked for when it is first needed."""

    name = "cpu"
    is_gpu = False

    def __init__(self, toolchain: Toolchain | None = None) -> None:
        self._toolchain = toolchain

    @property
    def toolchain(self) -> Toolchain:
        return self._toolchain or find_toolchain()

    @property
    def lanes(self) -> int:
        return min(self.toolchain.lanes, _MOST_LANES)

    def compile(self, kernel: Function) -> Compiled:
        """The code for blocks that are long in `x`."""
        usage = Usage(kernel)
        return self.compile_along(usage, None if usage.needs_single_threads else 0)

    def compile_along(self, usage: Usage, axis: int | None) -> Compiled:
        source = print_kernel(usage, axis, self.lanes)
        return Compiled(source, self.toolchain.compile(source, _OPTIMISATION))


class CpuDevice(Device):
    """Runs a launch at once, on PyTorch's threads. It takes the shapes that a GPU does."""

    target: CpuTarget

    def __init__(self, target: CpuTarget | None = None) -> None:
        self.target = target or CpuTarget()
        self.limits = Limits(
            threads=MOST_THREADS,
            block=(MOST_THREADS, MOST_THREADS, 64),
            grid=(2**31 - 1, 2**16 - 1, 2**16 - 1),
            shared_bytes=2**31 - 1,
            processors=os.cpu_count() or 1,
        )

    def load(self, kernel: Function) -> Launch:
        target, usage = self.target, Usage(kernel)
        compile = functools.partial(target.compile_along, usage)
        return Launcher(usage, compile, target.lanes, runtime(target.toolchain))

    def synchronize(self) -> None:
        """Launches have always finished, and raised their faults."""
