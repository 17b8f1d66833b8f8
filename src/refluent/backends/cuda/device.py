"""An NVIDIA GPU, and the launches that only it has: in clusters, and cooperative."""

from __future__ import annotations

from ctypes import byref, c_int, c_void_p
from struct import calcsize
from typing import Any

from refluent.backends.base import Compiled, Dim3, Launch
from refluent.backends.cuda.driver import (
    FUNCTION_ALLOW_LARGE_CLUSTERS,
    FUNCTION_DYNAMIC_SHARED_BYTES,
    LAUNCH_CLUSTER,
    LAUNCH_COOPERATIVE,
    CudaDriver,
    LaunchAttribute,
    LaunchConfig,
)
from refluent.backends.cuda.target import CudaTarget
from refluent.backends.gpu import GpuDevice
from refluent.backends.gpu.launch import make_launch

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
    """An `extern "C"` kernel from `compile_source`. `layout` gives its parameters, as for `struct`.

    >>> kernel = SourceKernel(device, device.target.compile_source(text), "scan", "PPii")
    >>> launch = kernel.launcher(cluster=8)
    >>> launch((64, 1, 1), (256, 1, 1), 0, (x.data_ptr(), y.data_ptr(), steps, batch))
    """

    def __init__(self, device: CudaDevice, compiled: Compiled, name: str, layout: str) -> None:
        self._device = device
        self._layout = layout
        self._function = device.load_function(compiled, name)
        device.allow_shared_bytes(self._function, device.limits.shared_bytes)
        if device.has_clusters:
            device.set_function_attribute(self._function, FUNCTION_ALLOW_LARGE_CLUSTERS, 1)

    def launcher(self, *, cluster: int | None = None, cooperative: bool = False) -> Launch:
        """Launches with `cluster` blocks to a cluster along x, or with all blocks resident."""
        attributes = _attributes(cluster, cooperative)
        launch_configured = self._device.driver.functions["launch_configured"]
        layout = self._layout
        offsets = [calcsize(layout[: k + 1]) - calcsize(code) for k, code in enumerate(layout)]

        def send(function: c_void_p, *arguments: Any) -> int:
            grid, block, (shared, stream, _, extra) = arguments[:3], arguments[3:6], arguments[6:]
            config = LaunchConfig(grid, block, shared, stream, attributes, len(attributes))
            if not cooperative:
                return launch_configured(byref(config), function, None, extra)
            # A cooperative launch must pass its arguments one by one, or a graph refuses it.
            addresses = (c_void_p * len(offsets))(*(extra[1] + offset for offset in offsets))
            return launch_configured(byref(config), function, addresses, None)

        return make_launch(self._device, self._layout, lambda *_: self._function, send=send)

    def active_blocks(self, threads: int, shared_bytes: int = 0) -> int:
        """How many blocks one processor can hold at once."""
        with self._device.current():
            driver = self._device.driver
            return driver.get("active_blocks", c_int, self._function, threads, shared_bytes)

    def active_clusters(self, cluster: int, threads: int, shared_bytes: int = 0) -> int:
        """How many clusters the whole device can hold at once: 0 if it cannot launch them."""
        grid: Dim3 = (cluster, 1, 1)
        attributes = _attributes(cluster, cooperative=False)
        config = LaunchConfig(grid, (threads, 1, 1), shared_bytes, None, attributes, 1)
        count = c_int()
        with self._device.current():
            query = self._device.driver.functions["active_clusters"]
            return 0 if query(count, self._function, byref(config)) else count.value


def _attributes(cluster: int | None, cooperative: bool) -> Any:
    attributes = [LaunchAttribute(LAUNCH_CLUSTER, 0, (cluster, 1, 1))] if cluster else []
    if cooperative:
        attributes.append(LaunchAttribute(LAUNCH_COOPERATIVE, 0, (1,)))
    return (LaunchAttribute * len(attributes))(*attributes)
