"""An AMD GPU."""

from __future__ import annotations

import dataclasses

import torch

from refluent.backends.gpu import GpuDevice
from refluent.backends.hip.driver import HipDriver
from refluent.backends.hip.target import HipTarget

_DIALECT_SHARED_BYTES = 16  # The counter of `rf_block_count`, and the padding after it.


class HipDevice(GpuDevice):
    def __init__(self, index: int) -> None:
        super().__init__(HipDriver(), index)
        self.target = HipTarget(torch.cuda.get_device_properties(index).gcnArchName)
        shared_bytes = self.limits.shared_bytes - _DIALECT_SHARED_BYTES
        self.limits = dataclasses.replace(self.limits, shared_bytes=shared_bytes)
