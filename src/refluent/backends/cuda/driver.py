"""The CUDA driver's names and numbers."""

from __future__ import annotations

import ctypes
import sys
from ctypes import POINTER, c_char_p, c_int, c_uint, c_void_p

from refluent.backends.gpu.driver import ARGUMENTS, Driver
from refluent.backends.gpu.library import Signatures

_NAMES = {
    "initialise": "cuInit",
    "device_attribute": "cuDeviceGetAttribute",
    "load_module": "cuModuleLoadData",
    "unload_module": "cuModuleUnload",
    "get_function": "cuModuleGetFunction",
    "function_attribute": "cuFuncGetAttribute",
    "launch": "cuLaunchKernel",
    "launch_cooperative": "cuLaunchCooperativeKernel",
    "resident_blocks": "cuOccupancyMaxActiveBlocksPerMultiprocessor",
    "allocate": "cuMemAlloc_v2",
    "allocate_host": "cuMemHostAlloc",
    "map_host": "cuMemHostGetDevicePointer_v2",
    "fill": "cuMemsetD32Async",
    "create_stream": "cuStreamCreate",
    "wait_for_stream": "cuStreamSynchronize",
    "wait_for_device": "cuCtxSynchronize",
    "swap_capture_mode": "cuThreadExchangeStreamCaptureMode",
}

SIGNATURES: Signatures = {
    **{ours: (theirs, ARGUMENTS[ours]) for ours, theirs in _NAMES.items()},
    "get_context": ("cuCtxGetCurrent", [POINTER(c_void_p)]),
    "set_context": ("cuCtxSetCurrent", [c_void_p]),
    "context_device": ("cuCtxGetDevice", [POINTER(c_int)]),
    "primary_context": ("cuDevicePrimaryCtxRetain", [POINTER(c_void_p), c_int]),
    "describe": ("cuGetErrorString", [c_int, POINTER(c_char_p)]),
    "set_function_attribute": ("cuFuncSetAttribute", [c_void_p, c_int, c_int]),
    "launch_configured": ("cuLaunchKernelEx", [c_void_p] * 4),
    "active_clusters": ("cuOccupancyMaxActiveClusters", [POINTER(c_int), c_void_p, c_void_p]),
}

DEVICE_ATTRIBUTES = {
    "threads": 1,
    "block_x": 2,
    "block_y": 3,
    "block_z": 4,
    "grid_x": 5,
    "grid_y": 6,
    "grid_z": 7,
    "kilohertz": 13,
    "processors": 16,
    "memory_kilohertz": 36,
    "memory_bus_bits": 37,
    "cache_bytes": 38,
    "major": 75,
    "minor": 76,
    "shared_bytes": 97,
}
FUNCTION_DYNAMIC_SHARED_BYTES, FUNCTION_ALLOW_LARGE_CLUSTERS = 8, 14
LAUNCH_COOPERATIVE, LAUNCH_CLUSTER, LAUNCH_OVERLAPPING = 2, 4, 6
TOO_MANY_RESIDENT = (720, 912)  # The statuses for a cooperative grid, and a cluster.


class LaunchAttribute(ctypes.Structure):
    _fields_ = (("kind", c_int), ("padding", c_int), ("value", c_uint * 16))


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", POINTER(LaunchAttribute)),
        ("attribute_count", c_uint),
    )


class CudaDriver(Driver):
    device_attributes = DEVICE_ATTRIBUTES
    launch_end = 0
    context_type = c_void_p

    def __init__(self) -> None:
        super().__init__("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1", SIGNATURES)
        self("initialise", 0)

    def context_of(self, index: int) -> int:
        return self.get("primary_context", c_void_p, index)

    def is_part_of(self, index: int) -> bool:
        return self.get("context_device", c_int) == index

    def explain(self, status: int) -> str:
        text = c_char_p()
        self.functions["describe"](status, text)
        return f"{(text.value or b'unknown error').decode()} ({status})"
