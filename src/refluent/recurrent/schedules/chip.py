"""What the estimates of a step's time know about an NVIDIA GPU.

They count cycles of one processor, and bytes. So their constants, which were fitted on an H200,
carry over to a chip with another clock, more or fewer processors, or slower tensor cores.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

from refluent.backends.cuda import CudaDevice, SourceKernel

# Multiply-adds of float16 into float32 that a processor's tensor cores do in a cycle. Those for
# data centres have a minor number below 6.
_TENSOR_RATES = {7: 512, 8: 1024, 9: 2048, 10: 4096}
_DESKTOP_TENSOR_RATE = 256


@dataclass(frozen=True)
class Chip:
    """`clusters(size)` is how many run at once, a block to a processor. `cache_bytes` is the L2."""

    capability: tuple[int, int]
    processors: int
    gigahertz: float
    shared_bytes: int
    cache_bytes: int
    memory_bytes_per_nanosecond: float
    clusters: Callable[[int], int]

    @property
    def tensor_rate(self) -> int:
        major, minor = self.capability
        if minor >= 6 or major not in _TENSOR_RATES:
            return _DESKTOP_TENSOR_RATE
        return _TENSOR_RATES[major]

    @property
    def float_rate(self) -> int:
        """Multiply-adds of float32 that a processor does in a cycle."""
        return 64 if self.capability <= (8, 0) else 128

    def cycles_to_stream(self, size: int) -> float:
        """How long `size` bytes that are read at every step wait for device memory."""
        missed = max(0, size - self.cache_bytes // 2)
        return missed / self.memory_bytes_per_nanosecond * self.gigahertz


@functools.cache
def chip_of(gpu: CudaDevice) -> Chip:
    shared_bytes = gpu.limits.shared_bytes

    @functools.cache
    def clusters(size: int) -> int:
        # The driver answers only about a kernel. This one takes all of a processor's memory.
        return _empty_kernel(gpu).active_clusters(size, 256, shared_bytes)

    transfers = 2 * gpu.attribute("memory_kilohertz") / 1e6
    return Chip(
        gpu.capability,
        gpu.limits.processors,
        gpu.attribute("kilohertz") / 1e6,
        shared_bytes,
        gpu.attribute("cache_bytes"),
        transfers * gpu.attribute("memory_bus_bits") / 8,
        clusters,
    )


@functools.cache
def _empty_kernel(gpu: CudaDevice) -> SourceKernel:
    compiled = gpu.target.compile_source('extern "C" __global__ void refluent_empty() {}')
    return SourceKernel(gpu, compiled, "refluent_empty", [])
