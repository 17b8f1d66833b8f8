"""A launch of which all is settled but the tensors' addresses and the user's numbers."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any

import torch

from refluent import _torch_private
from refluent.backends.base import Device
from refluent.compiler.ir import Array, Value
from refluent.simt.executable import Executable, Scalars, add_up, copies_for, no_memory
from refluent.simt.geometry import Geometry

_address = torch.Tensor.data_ptr


def picker(places: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Takes the items at `places`, with no Python code to run."""
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


class Repeat:
    """Takes a tensor for each of `shapes`, and a value for each of `numbers`.

    The executable must need no tapes and no waves. `scalars` has its other parameters. The sums
    in `overwritten` need not start as zeros.
    """

    def __init__(
        self,
        executable: Executable,
        device: Device,
        geometry: Geometry,
        scalars: Scalars,
        shapes: Mapping[Array, Sequence[int]],
        numbers: Sequence[Value],
    ) -> None:
        shared_bytes = executable.shared_bytes(device, geometry, scalars)
        self._shape = geometry.grid, geometry.block, shared_bytes
        self._unordered = executable.unordered
        self._launch = executable.load(device)
        self._arrays = list(shapes)
        self._spread: list[tuple[int, tuple[int, int]]] = []
        slots: dict[Array | Value, int] = {array: slot for slot, array in enumerate(shapes)}
        elements = {array: math.prod(shape) for array, shape in shapes.items()}
        for array, copies in executable.copies.items():
            shape = copies_for(elements[array], geometry)
            scalars.update(zip(copies.shape, shape, strict=True))
            slots[copies] = slots[array]
            elements[copies] = math.prod(shape) if shape[0] > 1 else elements[array]
            if shape[0] > 1:
                self._spread.append((slots[array], shape))
        self.overwritten = [self._arrays[slot] for slot, _ in self._spread]
        lowered = executable.lowered
        scalars.update({length: elements[array] for length, array in lowered.lengths.items()})
        settled = [x for x in lowered.params if isinstance(x, Value) and x not in numbers]
        slots |= {x: slot for slot, x in enumerate([*numbers, *settled], len(shapes))}
        self._settled = [scalars[x] for x in settled]
        self._used = [slots[x] for x in lowered.params if isinstance(x, Array)]
        self._in_order = picker([slots[x] for x in lowered.params])

    def is_watched(self) -> bool:
        """Whether PyTorch's settings ask more of a launch than this does."""
        must_alert = self._unordered is not None and torch.are_deterministic_algorithms_enabled()
        return must_alert or _torch_private.profiling()

    def __call__(self, tensors: Sequence[torch.Tensor], numbers: Sequence[Any]) -> None:
        passed = list(tensors)
        for slot, shape in self._spread:
            passed[slot] = tensors[slot].new_zeros(shape)
        addresses = [*map(_address, passed)]
        if 0 in addresses:
            for slot in self._used:
                addresses[slot] = addresses[slot] or no_memory(self._arrays[slot], passed[slot])
        self._launch(*self._shape, self._in_order([*addresses, *numbers, *self._settled]))
        for slot, _ in self._spread:
            add_up(passed[slot], tensors[slot])
