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

from typing import NoReturn

from refluent.simt import language, random
from refluent.simt.devices import (
    close,
    default_stream,
    detect,
    event,
    event_elapsed_time,
    external_stream,
    get_current_device,
    gpus,
    is_available,
    legacy_default_stream,
    list_devices,
    per_thread_default_stream,
    select_device,
    stream,
    synchronize,
)
from refluent.simt.explicit import Duplicated
from refluent.simt.host import (
    as_cuda_array,
    device_array,
    device_array_like,
    from_cuda_array_interface,
    is_cuda_array,
    pinned,
    pinned_array,
    pinned_array_like,
    to_device,
)
from refluent.simt.kernel import Kernel, jit
from refluent.simt.language import *  # noqa: F403
from refluent.simt.porting import missing
from refluent.simt.reduction import Reduce, reduce

__all__ = [
    "Duplicated",
    "Kernel",
    "Reduce",
    "as_cuda_array",
    "close",
    "default_stream",
    "detect",
    "device_array",
    "device_array_like",
    "event",
    "event_elapsed_time",
    "external_stream",
    "from_cuda_array_interface",
    "get_current_device",
    "gpus",
    "is_available",
    "is_cuda_array",
    "jit",
    "legacy_default_stream",
    "list_devices",
    "per_thread_default_stream",
    "pinned",
    "pinned_array",
    "pinned_array_like",
    "random",
    "reduce",
    "select_device",
    "stream",
    "synchronize",
    "to_device",
]
__all__ += language.__all__


def __getattr__(name: str) -> NoReturn:
    raise missing(name)
