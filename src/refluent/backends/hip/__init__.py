"""AMD GPUs, through hiprtc and the HIP runtime that PyTorch's ROCm builds bring."""

from refluent.backends.hip.device import HipDevice
from refluent.backends.hip.target import HipTarget

__all__ = ["HipDevice", "HipTarget"]
