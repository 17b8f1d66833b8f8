"""What to write in place of the names of `numba.cuda` that `simt` does not have."""

from __future__ import annotations

_REPLACEMENTS = {
    "mapped managed": "Use simt.pinned_array, or any NumPy array: a launch copies it both ways.",
    "In Out": "Pass the NumPy array itself: it is copied back only if the kernel writes it.",
    "current_context require_context defer_cleanup": "Remove it: the context is PyTorch's.",
    "cudadrv": "Use torch.cuda, whose context and streams the launches use.",
    "open_ipc": "Share a tensor through torch.multiprocessing.",
    "profil": "Use torch.profiler, which shows each launch by its kernel's name.",
    "compile": 'Use kernel.compile(*arguments, target="sm_90"), which gives source and binary.',
    "declare_device CUSource PTXSource Cubin Fatbin LTOIR Archive Object LinkableCode": (
        "Foreign code cannot be linked: write the function with @simt.jit."
    ),
    "is_float16 is_bfloat16 is_supported": "Remove the test: every device supports this.",
    "is_fp8": "Kernels take floats of 16 bits or more.",
    "fp16 bf16": "Use the ordinary operators, which compute 16-bit floats in float32.",
    "literal_unroll": "Remove it: a loop over a tuple is always unrolled.",
    "float32x float64x int8x int16x int32x int64x uint8x uint16x uint32x uint64x": (
        "Use a small array, as in np.array([x, y, z])."
    ),
    "BaseCUDAMemory HostOnly GetIpc MemoryPointer set_memory": "PyTorch allocates all memory.",
}


class MissingName(AttributeError):
    """`remedy` is what to write instead, if the name is one of Numba's."""

    remedy: str | None = None


def missing(name: str) -> MissingName:
    found = (x for starts, x in _REPLACEMENTS.items() if name.startswith(tuple(starts.split())))
    remedy = next(found, None)
    advice = remedy or "The manual's page on porting from Numba lists what it has."
    error = MissingName(f"refluent.simt has no `{name}`. {advice}")
    error.remedy = remedy
    return error
