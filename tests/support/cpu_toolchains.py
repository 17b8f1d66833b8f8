"""The compilers and instruction sets that this machine can run code for."""

import functools
import platform

import pytest
import torch

from refluent import backends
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


def use_toolchain(monkeypatch, name):
    """Makes the CPU's back end compile with that toolchain for the rest of a test."""
    monkeypatch.setitem(backends._devices, torch.device("cpu"), cpu_device(name))


def cpu_device(name):
    return CpuDevice(CpuTarget(toolchain(name)))
