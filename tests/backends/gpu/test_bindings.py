"""The ctypes bindings against the vendors' own headers, as judged by a C++ compiler."""

import ctypes
import importlib.util
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from support.gpu_toolchains import missing

from refluent.backends.cuda import driver as cuda
from refluent.backends.gpu import driver as shared
from refluent.backends.hip import driver as hip

SHAPES = """
#include <cstddef>
#include <cstdio>
#include <type_traits>
// A negative size asks for a pointer to something of that size.
template <int wanted, class T> constexpr bool fits() {
  using Pointee = std::remove_pointer_t<T>;
  if constexpr (wanted < 0) return std::is_pointer_v<T> && sizeof(Pointee) == -wanted;
  else return sizeof(T) == wanted && !std::is_floating_point_v<T>;
}
template <int... wanted, class Result, class... Ts> constexpr bool takes(Result (*)(Ts...)) {
  return (fits<wanted, Ts>() && ...);
}
"""


def shape(argument):
    pointee = argument._type_
    return -ctypes.sizeof(pointee) if isinstance(pointee, type) else ctypes.sizeof(argument)


def claims_about(signatures):
    return [
        f"takes<{', '.join(str(shape(type)) for type in types)}>((decltype(&{name}))nullptr)"
        for name, types in signatures.values()
    ]


def include_folder(header, packages):
    folders = [Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "include")]
    for package, pattern in packages.items():
        spec = importlib.util.find_spec(package)
        for root in spec.submodule_search_locations if spec else ():
            folders += Path(root).glob(pattern)
    found = [folder for folder in folders if (folder / header).exists()]
    return found[0] if found else missing(f"needs {header}")


def assert_true_of(header, folder, claims):
    """Compiles and runs a program that prints each claim that is false."""
    compiler = shutil.which("c++") or missing("needs a C++ compiler")
    lines = [f'if (!({claim})) puts("{claim}");' for claim in claims]
    source = "\n".join([f"#include <{header}>", SHAPES, "int main() {", *lines, "}"])
    options = ["-std=c++17", "-D__HIP_PLATFORM_AMD__", "-D__HIP_DISABLE_CPP_FUNCTIONS__"]
    with tempfile.TemporaryDirectory() as scratch:
        program = Path(scratch, "claims")
        command = [compiler, *options, f"-I{folder}", "-xc++", "-", "-o", program]
        subprocess.run(command, input=source, text=True, check=True)
        assert subprocess.check_output([program], text=True) == ""


def test_cuda_driver():
    folder = include_folder("cuda.h", {"nvidia": "*/include"})
    attributes = {
        "threads": "MAX_THREADS_PER_BLOCK",
        "processors": "MULTIPROCESSOR_COUNT",
        "major": "COMPUTE_CAPABILITY_MAJOR",
        "minor": "COMPUTE_CAPABILITY_MINOR",
        "shared_bytes": "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
        "kilohertz": "CLOCK_RATE",
        "memory_kilohertz": "MEMORY_CLOCK_RATE",
        "memory_bus_bits": "GLOBAL_MEMORY_BUS_WIDTH",
        "cache_bytes": "L2_CACHE_SIZE",
    } | {f"{x}_{a}": f"MAX_{x}_DIM_{a}".upper() for x in ("block", "grid") for a in "xyz"}
    constants = {
        **{f"CU_DEVICE_ATTRIBUTE_{attributes[k]}": n for k, n in cuda.DEVICE_ATTRIBUTES.items()},
        **function_attributes("CU"),
        "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES": cuda.FUNCTION_DYNAMIC_SHARED_BYTES,
        "CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED": cuda.FUNCTION_ALLOW_LARGE_CLUSTERS,
        "CU_LAUNCH_ATTRIBUTE_COOPERATIVE": cuda.LAUNCH_COOPERATIVE,
        "CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION": cuda.LAUNCH_CLUSTER,
        "CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION": cuda.LAUNCH_OVERLAPPING,
        "CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE": cuda.TOO_MANY_RESIDENT[0],
        "CUDA_ERROR_INVALID_CLUSTER_SIZE": cuda.TOO_MANY_RESIDENT[1],
        "CU_MEMHOSTALLOC_DEVICEMAP": cuda.CudaDriver.host_memory,
        "CU_STREAM_NON_BLOCKING": shared.STREAM_NON_BLOCKING,
        "CU_STREAM_CAPTURE_MODE_RELAXED": shared.CAPTURE_RELAXED,
        "CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT": shared.LAUNCH_BUFFER,
        "CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT": shared.LAUNCH_BUFFER_SIZE,
        "CU_LAUNCH_PARAM_END_AS_INT": cuda.CudaDriver.launch_end,
        "sizeof(CUlaunchAttribute)": ctypes.sizeof(cuda.LaunchAttribute),
        "offsetof(CUlaunchAttribute, value)": cuda.LaunchAttribute.value.offset,
        "sizeof(CUlaunchConfig)": ctypes.sizeof(cuda.LaunchConfig),
        "offsetof(CUlaunchConfig, hStream)": cuda.LaunchConfig.stream.offset,
        "offsetof(CUlaunchConfig, numAttrs)": cuda.LaunchConfig.attribute_count.offset,
    }
    assert_true_of("cuda.h", folder, claims_about(cuda.SIGNATURES) + equalities(constants))


def test_hip_runtime():
    header = "hip/hip_runtime_api.h"
    folder = include_folder(header, {"triton": "backends/amd/include"})
    attributes = {
        "threads": "MaxThreadsPerBlock",
        "processors": "MultiprocessorCount",
        "shared_bytes": "MaxSharedMemoryPerBlock",
    } | {f"{x.lower()}_{a.lower()}": f"Max{x}Dim{a}" for x in ("Block", "Grid") for a in "XYZ"}
    constants = {
        **{f"hipDeviceAttribute{attributes[k]}": n for k, n in hip.DEVICE_ATTRIBUTES.items()},
        **function_attributes("HIP"),
        "hipHostMallocMapped | hipHostMallocCoherent": hip.HipDriver.host_memory,
        "hipStreamNonBlocking": shared.STREAM_NON_BLOCKING,
        "hipStreamCaptureModeRelaxed": shared.CAPTURE_RELAXED,
        "HIP_LAUNCH_PARAM_BUFFER_POINTER": shared.LAUNCH_BUFFER,
        "HIP_LAUNCH_PARAM_BUFFER_SIZE": shared.LAUNCH_BUFFER_SIZE,
        "HIP_LAUNCH_PARAM_END": hip.HipDriver.launch_end,
    }
    assert_true_of(header, folder, claims_about(hip.SIGNATURES) + equalities(constants))


def test_a_wrong_binding_would_be_noticed():
    folder = include_folder("cuda.h", {"nvidia": "*/include"})
    wrong = {"allocate": ("cuMemAlloc", [ctypes.POINTER(ctypes.c_int), ctypes.c_size_t])}
    with pytest.raises(AssertionError, match="cuMemAlloc"):
        assert_true_of("cuda.h", folder, claims_about(wrong))


def function_attributes(prefix):
    names = {
        "threads": "MAX_THREADS_PER_BLOCK",
        "static_shared_bytes": "SHARED_SIZE_BYTES",
    }
    return {f"{prefix}_FUNC_ATTRIBUTE_{names[k]}": n for k, n in shared.FUNCTION_ATTRIBUTES.items()}


def equalities(constants):
    return [f"(size_t)({name}) == {number}" for name, number in constants.items()]
