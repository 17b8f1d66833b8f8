"""The CPU back end: a kernel's threads become the lanes of vectors, in C, on PyTorch's threads."""

from refluent.backends.cpu.device import CpuDevice, CpuTarget

__all__ = ["CpuDevice", "CpuTarget"]
