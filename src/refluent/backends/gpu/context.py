"""Driver calls about one GPU."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_void_p

import torch

from refluent.backends.gpu.driver import STREAM_NON_BLOCKING, Driver


class GpuContext:
    """A GPU, by the index that PyTorch gives it."""

    def __init__(self, driver: Driver, index: int) -> None:
        self.driver = driver
        self.index = index
        self.context = driver.context_of(index)

    def follow_green_context(self) -> bool:
        """Whether this thread is in one on this GPU. If so, its backward passes will run there too.

        A green context is a part of the GPU, with a default stream of its own. Autograd's thread is
        outside it, so a backward pass on that thread would overtake its forward pass.
        """
        context = self.driver.get("get_context", self.driver.context_type)
        if not context or context == self.context or not self.driver.is_part_of(self.index):
            return False
        torch.autograd.set_multithreading_enabled(False)  # For this thread alone.
        return True

    def wait(self) -> None:
        with self.driver.using(self.context):
            self.driver("wait_for_device")

    def create_stream(self) -> int:
        """A new stream that does not wait for the default one. It lasts as long as the process."""
        with self.current():
            return self.driver.get("create_stream", c_void_p, STREAM_NON_BLOCKING)

    @contextmanager
    def current(self) -> Iterator[None]:
        """The setting for a driver call about this GPU, from any thread and at any time."""
        with self.driver.using(self.context), self.driver.beside_capture():
            yield
