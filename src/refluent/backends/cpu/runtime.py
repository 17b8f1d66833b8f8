"""The fixed C code that runs tasks on PyTorch's own threads, loaded once."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from pathlib import Path

import torch

from refluent.backends.cpu import library
from refluent.backends.cpu.toolchain import Toolchain, find_toolchain, load
from refluent.backends.remembering import remembered

_OPENMP_FUNCTIONS = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")


@functools.cache
def runtime(toolchain: Toolchain) -> ctypes.CDLL:
    """`library/runtime.c`. Without PyTorch's pool it starts threads of its own for each call."""
    source = f"{library.read('launch.h')}\n\n{library.read('runtime.c')}"
    program = remembered(library.link, source, min(toolchain.lanes, 8))
    loaded = load(toolchain.compile(program, ("-O1",)))
    if functions := _openmp_of_torch():
        (ctypes.c_void_p * len(functions)).in_dll(loaded, "rf_openmp")[:] = [*functions]
    return loaded


def build(source: str) -> ctypes.CDLL:
    """Compiles and loads hand-written C. It may use any `rf_` helper, on the widest vectors."""
    toolchain = find_toolchain()
    return load(toolchain.compile(library.link(source, toolchain.lanes)))


def parallel_for() -> int:
    """The address of `void rf_parallel(void (*task)(void *data, i64 i), void *data, i64 count)`.

    Task `i` runs on thread `i`. Tasks may also run one after another, so none may wait for another.
    """
    return address(runtime(find_toolchain()).rf_parallel)


def address(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def _openmp_of_torch() -> list[int]:
    """A second pool would fight PyTorch's for the cores, since both spin while they wait."""
    for path in Path(torch.__file__).parent.glob("lib/libtorch_cpu.*"):
        with contextlib.suppress(OSError, AttributeError):
            loaded = ctypes.CDLL(str(path), mode=os.RTLD_NOLOAD)
            return [address(getattr(loaded, name)) for name in _OPENMP_FUNCTIONS]
    return []
