"""The part of a GPU driver that Refluent uses. HIP's mirrors CUDA's, call for call."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Any

from refluent.backends.gpu.library import Library

# The arguments of the calls that both vendors have. Each binding supplies the names.
ARGUMENTS: Mapping[str, list[Any]] = {
    "initialise": [c_uint],
    "device_attribute": [POINTER(c_int), c_int, c_int],
    "load_module": [POINTER(c_void_p), c_void_p],
    "unload_module": [c_void_p],
    "get_function": [POINTER(c_void_p), c_void_p, c_char_p],
    "function_attribute": [POINTER(c_int), c_int, c_void_p],
    "launch": [c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), POINTER(c_void_p)],
    "launch_cooperative": [c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p)],
    "resident_blocks": [POINTER(c_int), c_void_p, c_int, c_size_t],
    "allocate": [POINTER(c_void_p), c_size_t],
    "allocate_host": [POINTER(c_void_p), c_size_t, c_uint],
    "map_host": [POINTER(c_void_p), c_void_p, c_uint],
    "fill": [c_void_p, c_uint, c_size_t, c_void_p],
    "create_stream": [POINTER(c_void_p), c_uint],
    "wait_for_stream": [c_void_p],
    "wait_for_device": [],
    "swap_capture_mode": [POINTER(c_int)],
}

# The constants on which both agree.
STREAM_NON_BLOCKING = 1
CAPTURE_RELAXED = 2
LAUNCH_BUFFER, LAUNCH_BUFFER_SIZE = 1, 2
FUNCTION_ATTRIBUTES = {"threads": 0, "static_shared_bytes": 1}


class Driver(Library, ABC):
    """Besides `ARGUMENTS`, it has `get_context` and `set_context`, for the thread's current GPU."""

    device_attributes: Mapping[str, int]
    launch_end: int  # Ends the list of a launch's extra options.
    host_memory = 2  # Asks for host memory that kernels can write.
    context_type: Any

    @abstractmethod
    def context_of(self, index: int) -> int:
        """What `set_context` takes to select the GPU that PyTorch knows by `index`."""

    def is_part_of(self, index: int) -> bool:
        """Whether the current context, which is not `context_of(index)`, is on that GPU too."""
        return False

    @contextmanager
    def using(self, context: int) -> Iterator[None]:
        """Selects a GPU for a while. Autograd's threads may start with none."""
        previous = self.get("get_context", self.context_type)
        self("set_context", context)
        try:
            yield
        finally:
            self("set_context", previous)

    @contextmanager
    def beside_capture(self) -> Iterator[None]:
        """Allows calls that have nothing to do with a graph that is being captured."""
        mode = c_int(CAPTURE_RELAXED)
        self("swap_capture_mode", mode)
        try:
            yield
        finally:
            self("swap_capture_mode", mode)
