"""The compilers and instruction sets that this machine can run code for."""

import functools
import platform

import numpy as np
import pytest

from refluent.backends.cpu import CpuDevice, CpuTarget
from refluent.backends.cpu.toolchain import Toolchain, find_toolchain, zig_command


@functools.cache
def toolchain(name):
    """`native`, `zig`, or `plain`: x86-64 with no AVX or FMA, which takes the portable paths."""
    native = find_toolchain()
    compiler, processor = native.command[:-1], native.command[-1]
    if name == "zig":
        return Toolchain(
            (*(zig_command() or pytest.skip("needs ziglang")), processor), native.lanes
        )
    if name == "plain":
        if platform.machine() != "x86_64" or "zig" in compiler[0]:
            pytest.skip("needs gcc or clang on x86-64")
        return Toolchain((*compiler, "-march=x86-64"), 4)
    return native


every_toolchain = pytest.mark.parametrize("toolchain_name", ["native", "plain", "zig"])


def launch(toolchain_name, kernel, grid, block, arguments, shared_bytes=0):
    """Runs a lowered kernel on NumPy arrays and numbers."""
    words = [x.ctypes.data if isinstance(x, np.ndarray) else x for x in arguments]
    CpuDevice(CpuTarget(toolchain(toolchain_name))).load(kernel)(grid, block, shared_bytes, words)
