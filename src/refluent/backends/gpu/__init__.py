"""All that NVIDIA and AMD share. Each vendor adds a dialect, a compiler and a driver binding."""

from refluent.backends.gpu.device import GpuDevice
from refluent.backends.gpu.target import GpuTarget

__all__ = ["GpuDevice", "GpuTarget"]
