"""NVIDIA GPUs, through NVRTC and the driver. Neither needs a CUDA toolkit."""

from refluent.backends.cuda.device import CudaDevice, SourceKernel
from refluent.backends.cuda.target import CudaTarget

__all__ = ["CudaDevice", "CudaTarget", "SourceKernel"]
