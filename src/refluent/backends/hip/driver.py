"""The HIP runtime's names and numbers."""

from __future__ import annotations

from ctypes import POINTER, c_char_p, c_int

from refluent.backends.gpu.driver import ARGUMENTS, Driver
from refluent.backends.gpu.library import Signatures
from refluent.backends.hip.libraries import find_rocm_library
from refluent.compiler.errors import ToolchainError

_NAMES = {
    "initialise": "hipInit",
    "device_attribute": "hipDeviceGetAttribute",
    "load_module": "hipModuleLoadData",
    "unload_module": "hipModuleUnload",
    "get_function": "hipModuleGetFunction",
    "function_attribute": "hipFuncGetAttribute",
    "launch": "hipModuleLaunchKernel",
    "launch_cooperative": "hipModuleLaunchCooperativeKernel",
    "resident_blocks": "hipModuleOccupancyMaxActiveBlocksPerMultiprocessor",
    "allocate": "hipMalloc",
    "allocate_host": "hipHostMalloc",
    "map_host": "hipHostGetDevicePointer",
    "fill": "hipMemsetD32Async",
    "create_stream": "hipStreamCreateWithFlags",
    "wait_for_stream": "hipStreamSynchronize",
    "wait_for_device": "hipDeviceSynchronize",
    "swap_capture_mode": "hipThreadExchangeStreamCaptureMode",
}

SIGNATURES: Signatures = {
    **{ours: (theirs, ARGUMENTS[ours]) for ours, theirs in _NAMES.items()},
    "get_context": ("hipGetDevice", [POINTER(c_int)]),
    "set_context": ("hipSetDevice", [c_int]),
    "device_count": ("hipGetDeviceCount", [POINTER(c_int)]),
    "describe": ("hipGetErrorString", [c_int]),
}

DEVICE_ATTRIBUTES = {
    "block_x": 26,
    "block_y": 27,
    "block_z": 28,
    "grid_x": 29,
    "grid_y": 30,
    "grid_z": 31,
    "threads": 56,
    "processors": 63,
    "shared_bytes": 74,
}
HOST_MEMORY_COHERENT = 0x40000000


class HipDriver(Driver):
    device_attributes = DEVICE_ATTRIBUTES
    launch_end = 3
    host_memory = Driver.host_memory | HOST_MEMORY_COHERENT
    context_type = c_int

    def __init__(self) -> None:
        super().__init__(find_rocm_library("amdhip64"), SIGNATURES)
        self.functions["describe"].restype = c_char_p
        if status := self.functions["device_count"](c_int()):
            raise ToolchainError(
                f"HIP finds no AMD GPU: {self.explain(status)}.",
                remedy="Check that the amdgpu driver is loaded and that you may open /dev/kfd.",
            )
        self("initialise", 0)

    def context_of(self, index: int) -> int:
        return index

    def explain(self, status: int) -> str:
        return f"{self.functions['describe'](status).decode()} ({status})"
