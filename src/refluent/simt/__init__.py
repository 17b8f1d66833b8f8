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

from refluent import backends
from refluent.simt import language
from refluent.simt.explicit import Duplicated
from refluent.simt.kernel import Kernel, jit
from refluent.simt.language import *  # noqa: F403

__all__ = ["Duplicated", "Kernel", "jit", "synchronize"]
__all__ += language.__all__


def synchronize() -> None:
    """Waits for every launch, and raises the error that one of them met, if any."""
    for device in backends.open_devices():
        device.synchronize()
