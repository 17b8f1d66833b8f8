"""The fixed C code that runs tasks on PyTorch's own threads, loaded once."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path

import torch

from refluent.backends.cpu import library
from refluent.backends.cpu.toolchain import Toolchain, find_toolchain, load
from refluent.backends.memoisation import memoised

_OPENMP_FUNCTIONS = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
_PYTHON_FUNCTIONS = (
    "PyEval_SaveThread", "PyEval_RestoreThread", "PyErr_CheckSignals", "PyObject_CallFunction",
    "Py_DecRef", "PyThread_get_thread_ident",
)  # fmt: skip

_loaded: list[ctypes.CDLL] = []  # Never unloaded, even if two threads each load one at once.


def runtime_source(lanes: int) -> str:
    source = "\n\n".join(map(library.read, ("call.h", "launch.h", "threads.c", "runtime.c")))
    return memoised(library.link, source, min(lanes, 8))


@functools.cache
def runtime(toolchain: Toolchain) -> ctypes.CDLL:
    """Without PyTorch's pool it starts threads of its own for each call."""
    loaded = load(toolchain.compile(runtime_source(toolchain.lanes), ("-O1",)))
    if functions := _openmp_of_torch():
        (ctypes.c_void_p * len(functions)).in_dll(loaded, "rf_openmp")[:] = [*functions]
    python = (ctypes.c_void_p * (len(_PYTHON_FUNCTIONS) + 1)).in_dll(loaded, "rf_python")
    python[:-1] = [address(getattr(ctypes.pythonapi, name)) for name in _PYTHON_FUNCTIONS]
    python[-1] = threading.main_thread().ident
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=lambda: python.__setitem__(-1, threading.get_ident()))
    _loaded.append(loaded)
    return loaded


def holding_gil(function: object) -> Callable[..., int]:
    """A function of the runtime that lets go of the GIL itself, and may leave an exception set."""
    return ctypes.PYFUNCTYPE(ctypes.c_int)(address(function))


@functools.cache
def interruptibly() -> Callable[[int, int], None]:
    """Takes the addresses of `void job(void *data, rf_call *)` and its data: see `call.h`."""
    function = address(runtime(find_toolchain()).rf_interruptibly)
    return ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(function)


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
