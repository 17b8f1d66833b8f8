"""Numba's devices, streams and events, as thin layers over PyTorch's."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from refluent import backends
from refluent.simt.foreign import on_stream


def is_available() -> bool:
    """Whether kernels can be launched. They always can: with no GPU, they run on the CPU."""
    return True


def synchronize() -> None:
    """Waits for every launch, and raises the error that one of them met, if any.

    >>> synchronize()
    """
    for device in backends.open_devices():
        device.synchronize()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


class Processor:
    """A GPU, or the CPU where there is none. Within `with`, new arrays are made on it."""

    def __init__(self, index: int) -> None:
        self.id, self._selections = index, list[AbstractContextManager[Any]]()
        self._is_gpu = torch.cuda.is_available()
        device = backends.device_for(torch.device("cuda" if self._is_gpu else "cpu", index))
        self.name = torch.cuda.get_device_name(index) if self._is_gpu else "CPU"
        self.compute_capability = (
            torch.cuda.get_device_capability(index) if self._is_gpu else (0, 0)
        )
        self.WARP_SIZE, self.MULTIPROCESSOR_COUNT = 32, device.limits.processors
        self.MAX_THREADS_PER_BLOCK = device.limits.threads
        self.MAX_SHARED_MEMORY_PER_BLOCK = device.limits.shared_bytes

    def __enter__(self) -> None:
        self._selections.append(torch.cuda.device(self.id) if self._is_gpu else nullcontext())
        self._selections[-1].__enter__()

    def __exit__(self, *error: Any) -> None:
        self._selections.pop().__exit__(*error)


class _Processors(Sequence[Processor]):
    def __len__(self) -> int:
        return max(torch.cuda.device_count(), 1)

    def __getitem__(self, index: Any) -> Any:
        return Processor(range(len(self))[index])

    @property
    def current(self) -> Processor:
        return get_current_device()


gpus = _Processors()


def list_devices() -> Sequence[Processor]:
    """Each GPU, or the CPU if there is none."""
    return gpus


def get_current_device() -> Processor:
    """PyTorch's current GPU, or the CPU if there is none."""
    return Processor(torch.cuda.current_device() if torch.cuda.is_available() else 0)


def select_device(device_id: int | None) -> Processor:
    """As `torch.cuda.set_device`. A CPU tensor's index is None, which changes nothing."""
    if device_id is not None and (device := gpus[device_id]) and torch.cuda.is_available():
        torch.cuda.set_device(device.id)
    return get_current_device()


def detect() -> bool:
    """Prints the devices."""
    print("\n".join(f"id {device.id}: {device.name}" for device in gpus))
    return True


def close() -> None:
    """Waits for the device. Its context is PyTorch's, and stays."""
    synchronize()


class Stream:
    """A stream by its handle. Without one it is PyTorch's current stream, which keeps order."""

    def __init__(self, ptr: int = 0) -> None:
        self.ptr = ptr

    def __bool__(self) -> bool:
        return bool(self.ptr)

    def synchronize(self) -> None:
        synchronize()

    @contextmanager
    def auto_synchronize(self) -> Iterator[Stream]:
        yield self
        self.synchronize()


def stream() -> Stream:
    """PyTorch's current stream. For launches that really overlap, pass a `torch.cuda.Stream`.

    >>> simt.stream().synchronize()
    """
    return Stream()


default_stream = legacy_default_stream = per_thread_default_stream = stream


def external_stream(ptr: int) -> Stream:
    """The stream with this handle, such as `torch.cuda.current_stream().cuda_stream`."""
    return Stream(ptr)


class Event:
    """A point in a stream's work. On the CPU, where a launch ends before it returns, a time.

    >>> start, end = event(), event()
    >>> start.record()
    >>> end.record()
    >>> end.synchronize()
    >>> milliseconds = start.elapsed_time(end)
    """

    def __init__(self, timing: bool = True) -> None:
        self._event: Any = torch.cuda.Event(timing) if torch.cuda.is_available() else None
        self._time = time.perf_counter()

    def record(self, stream: Any = 0) -> None:
        self._time = time.perf_counter()
        if self._event is not None:
            with on_stream(stream):
                self._event.record()

    def wait(self, stream: Any = 0) -> None:
        if self._event is not None:
            with on_stream(stream):
                self._event.wait()

    def query(self) -> bool:
        return self._event is None or self._event.query()

    def synchronize(self) -> None:
        if self._event is not None:
            self._event.synchronize()

    def elapsed_time(self, evtend: Event) -> float:
        """In milliseconds."""
        if self._event is None:
            return 1e3 * (evtend._time - self._time)
        return self._event.elapsed_time(evtend._event)


event, event_elapsed_time = Event, Event.elapsed_time
