"""A GPU: its limits, and loading kernels onto it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from ctypes import c_int, c_void_p
from typing import Any

from refluent.backends.base import Compiled, Device, Dim3, Launch, Limits
from refluent.backends.gpu.context import GpuContext
from refluent.backends.gpu.driver import FUNCTION_ATTRIBUTES, Driver
from refluent.backends.gpu.faults import FAULTS_LAYOUT, FaultLog
from refluent.backends.gpu.lanes import map_to_hardware
from refluent.backends.gpu.launch import layout_of, make_launch, offsets_of
from refluent.backends.gpu.modules import Modules
from refluent.backends.gpu.target import GpuTarget, symbol_of
from refluent.compiler.c_printer import checks
from refluent.compiler.errors import ResidencyError
from refluent.compiler.ir import Function
from refluent.compiler.passes.grid_barriers import ARRIVALS


class GpuDevice(GpuContext, Device):
    target: GpuTarget

    def __init__(self, driver: Driver, index: int) -> None:
        super().__init__(driver, index)
        self.limits = Limits(
            threads=self.attribute("threads"),
            block=self._per_axis("block"),
            grid=self._per_axis("grid"),
            shared_bytes=self.attribute("shared_bytes"),
            processors=self.attribute("processors"),
        )
        self.faults = FaultLog(self)
        self.modules = Modules(self)

    def load(self, kernel: Function) -> Launch:
        symbol = symbol_of(kernel)

        @functools.cache
        def variant(threads: int | None) -> c_void_p:
            return self.load_function(self.target.compile(kernel, threads), symbol)

        most_threads = self.function_attribute(variant(None), "threads")  # Registers limit this.

        def function_for(block: Dim3, shared_bytes: int) -> c_void_p:
            threads = math.prod(block)
            function = variant(threads if threads > most_threads else None)
            self.allow_shared_bytes(function, shared_bytes)
            return function

        printed = map_to_hardware(kernel, self.target.lanes)
        waits_for_grid = any(array.name == ARRIVALS for array in kernel.arrays())
        return make_launch(
            self,
            self.faults,
            self.modules,
            layout_of(printed),
            function_for,
            self.faults.register(printed),
            self._cooperatively(printed) if waits_for_grid else None,
        )

    def _cooperatively(self, kernel: Function) -> Callable[..., int]:
        """Stands for the driver's launch, for a kernel whose blocks must all be resident."""
        leading = [FAULTS_LAYOUT] if checks(kernel) else []
        offsets = offsets_of([*leading, *layout_of(kernel).removeprefix("".join(leading))])

        def send(function: c_void_p, *arguments: Any) -> int:
            blocks, threads, shared = (
                math.prod(arguments[:3]),
                math.prod(arguments[3:6]),
                arguments[6],
            )
            each = self.driver.get("resident_blocks", c_int, function, threads, shared)
            if blocks > (most := each * self.limits.processors):
                raise ResidencyError(
                    f"Kernel {kernel.name} syncs its grid, so all {blocks:,} blocks must be "
                    f"resident at once, and this GPU holds at most {most:,} of them.",
                    remedy="Launch fewer blocks, and give each thread several elements. A "
                    "derivative can need more registers, and so fit fewer blocks.",
                )
            addresses = (c_void_p * len(offsets))(*(arguments[9][1] + x for x in offsets))
            return self.driver.functions["launch_cooperative"](function, *arguments[:8], addresses)

        return send

    def synchronize(self) -> None:
        self.wait()
        self.faults.raise_recorded()

    def load_function(self, compiled: Compiled, symbol: str) -> c_void_p:
        """The code stays loaded for as long as this handle is kept."""
        return self.modules.load(compiled, symbol)

    def allow_shared_bytes(self, function: c_void_p, shared_bytes: int) -> None:
        """Lets `function` be launched with that much shared memory, where a driver must be told."""

    def function_attribute(self, function: c_void_p, name: str) -> int:
        with self.current():
            return self.driver.get("function_attribute", c_int, FUNCTION_ATTRIBUTES[name], function)

    def attribute(self, name: str) -> int:
        number = self.driver.device_attributes[name]
        return self.driver.get("device_attribute", c_int, number, self.index)

    def _per_axis(self, name: str) -> Dim3:
        x, y, z = (self.attribute(f"{name}_{axis}") for axis in "xyz")
        return x, y, z
