"""Other libraries' arrays and streams, seen as PyTorch's."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

from refluent.compiler.errors import LaunchError
from refluent.simt import readers
from refluent.simt.explicit import Duplicated, split
from refluent.simt.geometry import Request
from refluent.simt.planner import Planner


def is_foreign(value: Any) -> bool:
    if isinstance(value, torch.Tensor | int | float):
        return False
    if isinstance(value, Duplicated):
        return is_foreign(value.value) or is_foreign(value.shadow)
    is_array = hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__")
    return is_array and not isinstance(value, type)


def as_tensor(array: Any) -> torch.Tensor:
    """A tensor on the same memory. Only a NumPy array that runs backwards has to be copied."""
    if isinstance(wrapped := getattr(array, "tensor", array), torch.Tensor):
        return wrapped
    return readers.borrowed(_converted(array))


def _converted(array: Any) -> torch.Tensor:
    try:
        if isinstance(array, np.ndarray):
            with warnings.catch_warnings(action="ignore"):  # `adopted` guards read-only ones.
                return torch.from_numpy(array.copy() if _runs_backwards(array) else array)
        if hasattr(array, "__dlpack__"):
            return torch.from_dlpack(array)
        return torch.as_tensor(array, device="cuda")
    except (TypeError, ValueError, BufferError) as error:
        raise LaunchError(
            f"This {type(array).__name__} cannot be used as a tensor: {error}",
            remedy="Pass an array of floats, integers or booleans in the machine's byte order.",
        ) from None


def _runs_backwards(array: np.ndarray) -> bool:
    return any(stride < 0 for stride in array.strides)


@contextmanager
def adopted(planner: Planner, request: Request, leaves: list[Any]) -> Iterator[list[Any]]:
    """The leaves with tensors for arrays. As in Numba, NumPy arrays among a GPU's arrays are copied
    there, and back if they change."""
    pairs = [(x.value, x.shadow) if isinstance(x, Duplicated) else (x,) for x in leaves]
    everything = {id(x): x for pair in pairs for x in pair}
    tensors = {key: as_tensor(x) if is_foreign(x) else x for key, x in everything.items()}
    devices = [x.device for x in tensors.values() if isinstance(x, torch.Tensor) and not x.is_cpu]
    on_host = {key: x for key, x in everything.items() if isinstance(x, np.ndarray)}
    copied = {key: x for key, x in on_host.items() if devices or _runs_backwards(x)}
    device = devices[0] if devices else "cpu"
    tensors |= {key: tensors[key].to(device) for key in copied}
    converted = [[tensors[id(x)] for x in pair] for pair in pairs]
    leaves = [Duplicated(*pair) if len(pair) == 2 else pair[0] for pair in converted]

    frozen = {key for key, array in on_host.items() if not array.flags.writeable}
    changing = {id(shadow) for pair in pairs for shadow in pair[1:]}
    if frozen or copied:
        written = planner.plan(request, split(leaves)[0]).written
        changing.update(id(pairs[place][0]) for place, _ in written)
    if frozen & changing:
        raise LaunchError("The launch would write a read-only NumPy array.", remedy="Pass a copy.")
    yield leaves
    for key, array in copied.items():
        if key in changing:
            array[...] = tensors[key].numpy(force=True)


def on_stream(stream: Any) -> AbstractContextManager[Any]:
    """Makes a PyTorch, CuPy or Numba stream, or a raw handle, the current one."""
    if not stream or not torch.cuda.is_available():
        return nullcontext()
    if not isinstance(stream, torch.Stream):
        handle = stream.__cuda_stream__()[1] if hasattr(stream, "__cuda_stream__") else stream
        if not isinstance(handle := getattr(handle, "ptr", handle), int) or 2 < handle < 2**16:
            raise LaunchError(
                f"The third item of a launch's configuration must be a stream, not {stream!r}.",
                remedy="The order is kernel[blocks, threads, stream, shared_bytes]; 0 is the "
                "current stream.",
            )
        stream = torch.cuda.ExternalStream(handle)
    return torch.cuda.stream(stream)
