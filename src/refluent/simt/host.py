"""The arrays that Numba programs make on the host and the device. Tensors need none of this."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from refluent.compiler.dtypes import F32
from refluent.compiler.errors import LaunchError
from refluent.compiler.frontend import as_dtype
from refluent.compiler.frontend.objects import is_complex_type
from refluent.simt.devices import synchronize
from refluent.simt.foreign import as_tensor, is_foreign, runs_backwards
from refluent.simt.signature import TORCH_DTYPES


class DeviceArray:
    """A tensor with the interface of Numba's device arrays. `tensor` is the tensor."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self.shape = tuple(tensor.shape)
        self.size = tensor.numel()
        self.ndim = tensor.ndim
        self.nbytes = tensor.nbytes

    @property
    def dtype(self) -> np.dtype:
        return self.tensor.new_empty(0, device="cpu").numpy().dtype

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(stride * self.tensor.element_size() for stride in self.tensor.stride())

    @property
    def T(self) -> DeviceArray:
        return DeviceArray(self.tensor.permute(tuple(reversed(range(self.ndim)))))

    def copy_to_host(self, ary: np.ndarray | None = None, stream: Any = 0) -> np.ndarray:
        """A new NumPy array, or `ary` filled. Raises an error that an earlier launch met."""
        synchronize()
        values = self.tensor.numpy(force=True)
        if ary is None:
            return values.copy() if self.tensor.is_cpu else values
        np.copyto(ary, values)
        return ary

    def copy_to_device(self, ary: Any, stream: Any = 0) -> None:
        self[...] = ary

    def reshape(self, *shape: Any) -> DeviceArray:
        return DeviceArray(self.tensor.view(*shape))

    def ravel(self) -> DeviceArray:
        return self.reshape(-1)

    def view(self, dtype: Any) -> DeviceArray:
        return DeviceArray(self.tensor.view(_torch_dtype(dtype)))

    def squeeze(self, axis: Any = None, stream: Any = 0) -> DeviceArray:
        return DeviceArray(self.tensor.squeeze() if axis is None else self.tensor.squeeze(axis))

    def transpose(self, axes: Any = None) -> DeviceArray:
        return self.T if axes is None else DeviceArray(self.tensor.permute(tuple(axes)))

    def split(self, section: int, stream: Any = 0) -> Iterator[DeviceArray]:
        return map(DeviceArray, self.tensor.split(section))

    def is_c_contiguous(self) -> bool:
        return self.tensor.is_contiguous()

    def is_f_contiguous(self) -> bool:
        return self.T.is_c_contiguous()

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return self.tensor.detach().__cuda_array_interface__

    def __len__(self) -> int:
        return len(self.tensor)

    def __getitem__(self, index: Any) -> Any:
        part = DeviceArray(self.tensor[index])
        return part if part.ndim else part.copy_to_host()[()]

    def __setitem__(self, index: Any, value: Any) -> None:
        self.tensor[index] = _as_tensor(value)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.copy_to_host(), dtype)

    def __dlpack__(self, **options: Any) -> Any:
        return self.tensor.detach().__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.tensor.__dlpack_device__()


def as_cuda_array(array: Any, sync: bool = True) -> torch.Tensor:
    """A tensor as it is, with its graph, or another library's array as a tensor.

    With `sync`, work on the current stream waits for that on the array's own.

    >>> x = torch.ones(3)
    >>> as_cuda_array(x) is x
    True
    """
    if runs_backwards(array):
        raise LaunchError(
            "A tensor cannot share the memory of a NumPy view that runs backwards.",
            remedy="Pass the view to the kernel itself, or use to_device() for a copy.",
        )
    return as_tensor(array, sync)


def to_device(obj: Any, stream: Any = 0, copy: bool = True, to: Any = None) -> DeviceArray:
    """A copy on the GPU, or on the CPU if there is none.

    >>> to_device(np.arange(3.0)).copy_to_host()
    array([0., 1., 2.])
    """
    source = _as_tensor(obj)
    if to is None:
        to = DeviceArray(torch.empty_like(source, device=_device()))
    if copy:
        to.copy_to_device(source)
    return to


def device_array(
    shape: Any, dtype: Any = np.float64, *, order: str = "C", stream: Any = 0
) -> DeviceArray:
    """An array that is not yet filled, on the GPU, or on the CPU if there is none.

    >>> tuple(device_array((4, 3), np.float32).shape)
    (4, 3)
    """
    sizes = np.atleast_1d(shape).tolist()
    axes = list(range(len(sizes)))[:: -1 if order == "F" else 1]
    memory = torch.empty_permuted(sizes, axes, dtype=_torch_dtype(dtype), device=_device())
    return DeviceArray(memory)


def device_array_like(ary: Any, stream: Any = 0) -> DeviceArray:
    """An array of that shape and dtype on the device, with arbitrary contents.

    >>> tuple(device_array_like(np.ones((4, 3))).shape)
    (4, 3)
    """
    return to_device(ary, copy=False)


def pinned_array(shape: Any, dtype: Any = np.float64, **options: Any) -> np.ndarray:
    """A NumPy array that is not yet filled, in memory from which a GPU copies quickly.

    >>> pinned_array((4, 3), np.float32).shape
    (4, 3)
    """
    flip = -1 if options.get("order") == "F" else 1
    sizes, is_pinned = np.atleast_1d(shape).tolist()[::flip], torch.cuda.is_available()
    array = torch.empty(
        sizes, dtype=_torch_dtype(dtype), device="cpu", pin_memory=is_pinned
    ).numpy()
    return array if flip == 1 else array.T


def pinned_array_like(ary: Any, **options: Any) -> np.ndarray:
    """`pinned_array`, with another array's shape and dtype.

    >>> pinned_array_like(np.ones((4, 3))).shape
    (4, 3)
    """
    return pinned_array(ary.shape, ary.dtype)


@contextmanager
def pinned(*arrays: Any) -> Iterator[None]:
    """Changes nothing: PyTorch stages copies through pinned memory of its own."""
    yield


def is_cuda_array(obj: Any) -> bool:
    """Whether it has the CUDA Array Interface, or is a device array of this package's.

    >>> is_cuda_array(to_device(np.ones(3))), is_cuda_array(np.ones(3))
    (True, False)
    """
    return isinstance(obj, DeviceArray) or hasattr(obj, "__cuda_array_interface__")


def from_cuda_array_interface(desc: Any, owner: Any = None, sync: bool = True) -> DeviceArray:
    """An array on the memory that the dict describes. It keeps `owner` alive."""
    return DeviceArray(as_tensor(SimpleNamespace(__cuda_array_interface__=desc, owner=owner), sync))


def _torch_dtype(dtype: Any) -> torch.dtype:
    is_builtin = dtype is float or dtype is int or dtype is bool
    if real := is_complex_type(dtype):
        return torch.complex64 if real is F32 else torch.complex128
    if (element := as_dtype(np.dtype(dtype) if is_builtin else dtype)) is None:
        raise LaunchError(f"An array cannot hold {dtype!r}.", remedy="Use a dtype like np.float32.")
    return TORCH_DTYPES[element]


def _as_tensor(obj: Any) -> torch.Tensor:
    """Python's numbers go through NumPy, because PyTorch would round them to float32."""
    return as_tensor(obj if isinstance(obj, torch.Tensor) or is_foreign(obj) else np.asarray(obj))


def _device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"
