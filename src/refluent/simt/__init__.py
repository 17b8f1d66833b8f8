"""Kernels in Numba's CUDA dialect that run on any device and take part in autograd.

>>> from refluent import simt
>>> @simt.jit
... def square(x, y):
...     i = simt.grid(1)
...     if i < x.size:
...         y[i] = x[i] ** 2
>>> square.forall(len(x))(x, y)
>>> y.sum().backward()
"""

from refluent.simt import language
from refluent.simt.explicit import Duplicated
from refluent.simt.host import (
    as_cuda_array,
    device_array,
    device_array_like,
    is_available,
    stream,
    synchronize,
    to_device,
)
from refluent.simt.kernel import Kernel, jit
from refluent.simt.language import *  # noqa: F403

__all__ = [
    "Duplicated",
    "Kernel",
    "as_cuda_array",
    "device_array",
    "device_array_like",
    "is_available",
    "jit",
    "stream",
    "synchronize",
    "to_device",
]
__all__ += language.__all__
