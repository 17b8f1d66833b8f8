"""An NVIDIA GPU, and the launches that only it has: in clusters, and cooperative."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from ctypes import byref, c_int, c_void_p
from typing import Any

from refluent.backends.base import Compiled, Dim3, Launch
from refluent.backends.cuda.driver import (
    FUNCTION_ALLOW_LARGE_CLUSTERS,
    FUNCTION_DYNAMIC_SHARED_BYTES,
    LAUNCH_CLUSTER,
    LAUNCH_COOPERATIVE,
    LAUNCH_OVERLAPPING,
    TOO_MANY_RESIDENT,
    CudaDriver,
    LaunchAttribute,
    LaunchConfig,
)
from refluent.backends.cuda.target import CudaTarget
from refluent.backends.gpu import GpuDevice
from refluent.backends.gpu.launch import make_launch, offsets_of
from refluent.compiler.errors import ResidencyError

_FIRST_WITH_CLUSTERS = (9, 0)
_SHARED_BYTES_BY_DEFAULT = 48 * 1024


class CudaDevice(GpuDevice):
    """`capability` is the compute capability, such as `(9, 0)`."""

    def __init__(self, index: int) -> None:
        super().__init__(CudaDriver(), index)
        self.capability = self.attribute("major"), self.attribute("minor")
        self.has_clusters = self.capability >= _FIRST_WITH_CLUSTERS
        self.target = CudaTarget("sm_{}{}".format(*self.capability))

    def allow_shared_bytes(self, function: c_void_p, shared_bytes: int) -> None:
        static = self.function_attribute(function, "static_shared_bytes")
        if static + shared_bytes > _SHARED_BYTES_BY_DEFAULT:
            most = self.limits.shared_bytes - static
            self.set_function_attribute(function, FUNCTION_DYNAMIC_SHARED_BYTES, most)

    def set_function_attribute(self, function: c_void_p, attribute: int, value: int) -> None:
        with self.current():
            self.driver("set_function_attribute", function, attribute, value)


class SourceKernel:
    """An `extern "C"` kernel from `compile_source`.

    Each of `parameters` is a format of `struct`, with all the fields if it is a structure.

    >>> kernel = SourceKernel(device, device.target.compile_source(text), "scan", ["P", "P", "ii"])
    >>> launch = kernel.launcher(cluster=8)
    >>> launch((64, 1, 1), (256, 1, 1), 0, (x.data_ptr(), y.data_ptr(), steps, batch))
    """

    def __init__(
        self, device: CudaDevice, compiled: Compiled, name: str, parameters: Sequence[str]
    ) -> None:
        self._device = device
        self._formats = parameters
        self._function = device.load_function(compiled, name)
        device.allow_shared_bytes(self._function, device.limits.shared_bytes)
        if device.has_clusters:
            device.set_function_attribute(self._function, FUNCTION_ALLOW_LARGE_CLUSTERS, 1)

    def launcher(
        self, *, cluster: int | None = None, cooperative: bool = False, overlapping: bool = False
    ) -> Launch:
        """Launches with `cluster` blocks to a cluster along x, or with all blocks resident.

        An `overlapping` launch may start before the one before it has ended, if that one allows.
        """
        attributes = _attributes(cluster, cooperative, overlapping)
        enqueue = self._device.driver.functions["launch_configured"]
        offsets = offsets_of(self._formats)

        @functools.lru_cache(maxsize=256)
        def described(sizes: tuple[int, ...], stream: int | None, buffer: int) -> tuple[Any, Any]:
            config = LaunchConfig(
                sizes[:3], sizes[3:6], sizes[6], stream, attributes, len(attributes)
            )
            # A graph refuses a cooperative launch unless its arguments are passed one by one.
            return byref(config), (c_void_p * len(offsets))(*(buffer + x for x in offsets))

        def send(function: c_void_p, *arguments: Any) -> int:
            config, addresses = described(arguments[:7], arguments[7].value, arguments[9][1])
            if (status := enqueue(config, function, addresses, None)) in TOO_MANY_RESIDENT:
                raise ResidencyError(
                    "The blocks of a launch must be resident together, and do not fit the part of "
                    "the GPU that this process or stream may use."
                )
            return status

        layout, function = "".join(self._formats), self._function
        return make_launch(
            self._device,
            self._device.faults,
            self._device.modules,
            layout,
            lambda *_: function,
            (),
            send if attributes else None,
        )

    def active_clusters(self, cluster: int, threads: int, shared_bytes: int = 0) -> int:
        """How many clusters the whole device can hold at once: 0 if it cannot launch them."""
        grid: Dim3 = (cluster, 1, 1)
        attributes = _attributes(cluster, cooperative=False)
        config = LaunchConfig(grid, (threads, 1, 1), shared_bytes, None, attributes, 1)
        count = c_int()
        with self._device.current():
            query = self._device.driver.functions["active_clusters"]
            return 0 if query(count, self._function, byref(config)) else count.value


def _attributes(cluster: int | None, cooperative: bool, overlapping: bool = False) -> Any:
    attributes = [LaunchAttribute(LAUNCH_CLUSTER, 0, (cluster, 1, 1))] if cluster else []
    if cooperative:
        attributes.append(LaunchAttribute(LAUNCH_COOPERATIVE, 0, (1,)))
    if overlapping:
        attributes.append(LaunchAttribute(LAUNCH_OVERLAPPING, 0, (1,)))
    return (LaunchAttribute * len(attributes))(*attributes)
