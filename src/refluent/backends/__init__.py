"""Back ends print, compile, load and launch. Only they call a vendor's compiler or driver.

A vendor's is imported when it is first asked for, so a missing driver or compiler troubles nobody
else. The rest is imported here, which keeps it out of the time of a first launch.
"""

from __future__ import annotations

import functools
import threading

import torch

from refluent.backends.base import Device, Target
from refluent.backends.cpu import CpuDevice, CpuTarget, toolchain
from refluent.backends.gpu import GpuTarget
from refluent.compiler.errors import LaunchError, ToolchainError

_devices: dict[torch.device, Device] = {}
_opening = threading.Lock()


def device_for(device: torch.device) -> Device:
    """The back end of a PyTorch device: the same object every time."""
    if device in _devices:
        return _devices[device]
    if device.type == "cuda" and device.index is None:
        return device_for(torch.device("cuda", torch.cuda.current_device()))
    with _opening:
        if device not in _devices:
            _devices[device] = _open(device)
        return _devices[device]


def open_devices() -> list[Device]:
    """The devices that have been asked for so far."""
    return list(_devices.values())


@functools.cache
def target_named(name: str) -> Target:
    """`"cpu"`, an NVIDIA architecture such as `"sm_90"`, or an AMD one such as `"gfx942"`."""
    if name == "cpu":
        return CpuTarget()
    if str(name).startswith("sm_"):
        from refluent.backends.cuda import CudaTarget

        return CudaTarget(name)
    if str(name).startswith("gfx"):
        from refluent.backends.hip import HipTarget

        return HipTarget(name)
    raise ToolchainError(
        f"There is no target named {name!r}.",
        remedy='Use "cpu", or a GPU architecture such as "sm_90" (NVIDIA) or "gfx942" (AMD).',
    )


def compiler_of(target: Target) -> str:
    """Names the compiler that a target uses, for people. Raises `ToolchainError` if it has none."""
    if isinstance(target, GpuTarget):
        return f"{target.compiler.name} {target.compiler.version()} ({target.compiler.path})"
    return " ".join(toolchain.find_toolchain().command)


def _open(device: torch.device) -> Device:
    if device.type == "cpu":
        return CpuDevice()
    if device.type == "cuda" and torch.version.hip:
        from refluent.backends.hip import HipDevice

        return HipDevice(device.index)
    if device.type == "cuda":
        from refluent.backends.cuda import CudaDevice

        return CudaDevice(device.index)
    raise LaunchError(
        f"Refluent cannot run code on {device.type} devices.",
        remedy="Move the tensors to the CPU, or to an NVIDIA or AMD GPU.",
    )
