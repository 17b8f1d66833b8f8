"""One kernel or derivative, lowered for one target, with the scratch memory that it needs."""

from __future__ import annotations

import math
import warnings
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch

from refluent import _torch_private, runtime
from refluent.backends.base import Device, Launch, Target
from refluent.backends.memoisation import memoised
from refluent.compiler.analysis.flow import uses
from refluent.compiler.analysis.memory import written_arrays
from refluent.compiler.derivatives.forward import LOCKS
from refluent.compiler.derivatives.race_check import CLAIMS, TAGS
from refluent.compiler.derivatives.tape import TapeLayout, is_tape
from refluent.compiler.errors import DerivativeError, LaunchError, Position, describe
from refluent.compiler.ir import Array, Const, Function, Space, Value
from refluent.compiler.passes.exact_sums import LIMBS, exactly_summable
from refluent.compiler.passes.launches import MOST_BLOCKS_IN_A_WAVE
from refluent.compiler.passes.spill import elements_of
from refluent.compiler.pipeline import for_launch, lower
from refluent.compiler.sizes import ceil_div
from refluent.runtime.pages import prefer_huge_pages
from refluent.simt import privatisation
from refluent.simt.auxiliary import add_limbs, adding_up, zeros
from refluent.simt.geometry import Geometry
from refluent.simt.signature import TORCH_DTYPES

Scalars = dict[Value, Any]
Tensors = dict[Array, torch.Tensor]

# Blocks that need tapes run in waves that reuse this much memory: on the CPU, what a cache holds.
WAVE_BYTES = {"cpu": 2**24, "cuda": 2**30}
MOST_TAPE_ELEMENTS = 2**31 - 1


class Choices(NamedTuple):
    """What a launch asks of the code, besides its shape.

    Attributes:
        any_grid: No grid is too large for it.
        contended: Small outputs, with any contents, that many threads add to.
        compact: See `TapeLayout`.
        few_threads: There are too few to hide the wait for a load.
        is_exact: Atomic sums do not depend on the threads' order.
        room: If its shared arrays may not fit: the bytes that a block can have, and the user's
            dynamic bytes.
    """

    any_grid: bool = False
    contended: tuple[Array, ...] = ()
    compact: bool = False
    few_threads: bool = False
    is_exact: bool = False
    room: tuple[int, int] | None = None


class Executable:
    """The arrays in `sums` start at zero."""

    def __init__(
        self, function: Function, target: Target, sums: Collection[Array], choices: Choices
    ) -> None:
        self.name = function.name
        self.contended, can = choices.contended, target.capabilities
        summable = exactly_summable(function) if privatisation.takes_copies(target) else set()
        self.adds_floats = bool(summable)
        self.unordered = _unordered(function, summable) if can.contended_atomics else None
        self.tape_position = next(
            (op.position for op in function.body.walk() if op.array and is_tape(op.array)), None
        )
        on_host = () if can.own_memory else written_arrays(function.body)
        function, self.tapes, self.wave, self.shared_size, self.copies = for_launch(
            function,
            sums=(*sums, *self.contended) if privatisation.takes_copies(target) else (),
            any_grid=choices.any_grid or choices.is_exact or choices.room is not None,
            compact=choices.compact,
        )
        options = choices.few_threads, choices.is_exact, choices.room
        self.lowered = memoised(lower, function, can, *options)
        self._params: list[tuple[Any, bool]] = [
            (x, isinstance(x, Array)) for x in self.lowered.params
        ]
        # The caller's arrays that may be fresh pages of the host's memory.
        self.filled = [x for x, is_array in self._params if is_array and x in on_host]
        self._loaded: dict[Device, Launch] = {}

    def launch(
        self,
        device: Device,
        geometry: Geometry,
        scalars: Scalars,
        tensors: Tensors,
        named: bool = False,
    ) -> None:
        """Adds to `scalars`, which must hold the tapes' lengths already."""
        if _torch_private.profiling() and not named:
            with torch.profiler.record_function(self.name):
                return self.launch(device, geometry, scalars, tensors, named=True)
        if self.unordered and runtime.assume(torch.are_deterministic_algorithms_enabled):
            runtime.decline()
            _alert_not_deterministic(self.name, self.unordered)
        shared_bytes = self.shared_bytes(device, geometry, scalars)
        launch = self.load(device)
        for array in self.filled:
            prefer_huge_pages(tensors[array])
        privatised, tensors = [], dict(tensors)
        for array, copies in self.copies.items():
            total = tensors[copies] = tensors[array]
            shape = privatisation.copies_for(total.numel(), geometry)
            scalars.update(zip(copies.shape, shape, strict=True))
            if shape[0] > 1:
                tensors[copies] = zeros(shape, array.dtype, total.device)
                auxiliary_launch = adding_up(
                    device, array.dtype, shape, total.numel(), array in self.contended
                )
                privatised.append((auxiliary_launch, tensors[copies], total))
        limbs = {x: of for x, of in self.lowered.limbs.items() if of.space is Space.GLOBAL}
        for array, of in limbs.items():
            sizes = (LIMBS[of.dtype], *tensors[of].shape)
            tensors[array] = zeros(sizes, array.dtype, tensors[of].device)
        if arrivals := self.lowered.arrivals:
            tensors[arrivals] = zeros([1], arrivals.dtype, next(iter(tensors.values())).device)
        if self.wave:
            self._launch_in_waves(launch, geometry, shared_bytes, scalars, tensors)
        else:
            arguments = self._arguments(scalars, tensors)
            runtime.call(launch, geometry.grid, geometry.block, shared_bytes, arguments)
        for array, of in limbs.items():
            add_limbs(device, of.dtype, tensors[array], tensors[of])
        for auxiliary_launch, addends, total in privatised:
            auxiliary_launch(addends, total)

    def replaces(self, array: Array, elements: int, geometry: Geometry) -> bool:
        """Whether one of the `sums` is overwritten with the total of its copies."""
        return array in self.copies and privatisation.copies_for(elements, geometry)[0] > 1

    def shared_bytes(self, device: Device, geometry: Geometry, scalars: Scalars) -> int:
        """What a block needs. Adds the layout to `scalars`."""
        shared_bytes = self.lowered.static_bytes
        scalars[self.shared_size] = geometry.shared_bytes
        if geometry.shared_bytes or self.lowered.dynamic_scales:
            shared_bytes, offsets = self.lowered.shared_layout(geometry.shared_bytes)
            scalars.update(offsets)
        if shared_bytes > device.limits.shared_bytes:
            raise LaunchError(
                f"Kernel {self.name} needs {shared_bytes:,} bytes of shared memory in each block, "
                f"and the device has {device.limits.shared_bytes:,}.",
                remedy="Use smaller shared arrays.",
            )
        return shared_bytes

    def load(self, device: Device) -> Launch:
        if device not in self._loaded:
            self._loaded.setdefault(device, device.load(self.lowered.kernel))
        return self._loaded[device]

    def _arguments(self, scalars: Scalars, tensors: Tensors) -> list[int | float]:
        for length, array in self.lowered.lengths.items():
            scalars[length] = tensors[array].numel()
        return [
            _address(x, tensors[x]) if is_array else runtime.variable(x, scalars[x])
            for x, is_array in self._params
        ]

    def _rows(self, geometry: Geometry) -> dict[Array, int]:
        """The global arrays that have a row for each block, and the row's length."""
        lowered, dynamic = self.lowered, geometry.shared_bytes
        return {x: elements_of(of, dynamic) for x, of in lowered.spilled.items()} | {
            x: elements_of(of, dynamic) * LIMBS[of.dtype]
            for x, of in lowered.limbs.items()
            if of.space is Space.SHARED
        }

    def _launch_in_waves(
        self, launch: Launch, geometry: Geometry, shared: int, scalars: Scalars, tensors: Tensors
    ) -> None:
        wave = min(geometry.blocks, MOST_BLOCKS_IN_A_WAVE)
        rows = self._rows(geometry)
        if self.tapes.arrays or rows:
            place = next(iter(tensors.values())).device
            each = math.prod(geometry.corner) * bytes_per_thread(self.tapes, scalars)
            each += sum(length * array.dtype.itemsize for array, length in rows.items())
            at_least = torch.get_num_threads() if place.type == "cpu" else 1
            wave = min(
                wave, max(WAVE_BYTES[place.type] // max(1, each), at_least if each < 2**28 else 1)
            )
            wave = ceil_div(geometry.blocks, ceil_div(geometry.blocks, wave))  # Of equal sizes.
            wave = geometry.blocks if self.lowered.arrivals else wave
            tensors |= allocate_tapes(
                self.tapes, wave, geometry, scalars, place, self.tape_position
            )
            for array, length in rows.items():
                scalars.update(zip(array.shape, (wave, length), strict=True))
                dtype = TORCH_DTYPES[array.dtype]
                tensors[array] = torch.empty(wave, length, dtype=dtype, device=place)
        first, *sizes = self.wave
        scalars.update(zip(sizes, geometry.grid, strict=True))
        for start in range(0, geometry.blocks, wave):
            scalars[first] = start
            grid = (min(wave, geometry.blocks - start), 1, 1)
            runtime.call(launch, grid, geometry.block, shared, self._arguments(scalars, tensors))


def _address(array: Array, tensor: torch.Tensor) -> int:
    if not tensor.data_ptr() and tensor.numel():
        raise LaunchError(
            f"`{array.name}` has no memory: it is one of autograd's implicit zeros, or its storage "
            "has been freed.",
            remedy="Pass a clone of a gradient. Use a sharded parameter in its module's forward.",
        )
    return runtime.address(tensor)


def _size(value: Value, scalars: Mapping[Value, int]) -> int:
    return value.value if isinstance(value, Const) else scalars[value]


def bytes_per_thread(layout: TapeLayout, lengths: Mapping[Value, int]) -> int:
    return sum(
        math.prod(_size(x, lengths) for x in array.shape[1:3]) * array.dtype.itemsize
        for array in layout.arrays
    )


def tape_shapes(
    layout: TapeLayout, blocks: int, geometry: Geometry, scalars: Scalars
) -> dict[Array, tuple[int, ...]]:
    scalars[layout.blocks], scalars[layout.threads] = blocks, math.prod(geometry.corner)
    scalars.update(zip(layout.corner, geometry.corner, strict=False))
    return {x: tuple(_size(n, scalars) for n in x.shape) for x in layout.arrays}


def allocate_tapes(
    layout: TapeLayout,
    blocks: int,
    geometry: Geometry,
    scalars: Scalars,
    device: torch.device,
    position: Position | None = None,
) -> Tensors:
    shapes = tape_shapes(layout, blocks, geometry, scalars)
    if all(math.prod(shape) <= MOST_TAPE_ELEMENTS for shape in shapes.values()):
        try:
            return {
                array: torch.empty(shape, dtype=TORCH_DTYPES[array.dtype], device=device)
                for array, shape in shapes.items()
            }
        except RuntimeError as error:
            if "memory" not in str(error):
                raise
    each, threads = bytes_per_thread(layout, scalars), scalars[layout.threads] * blocks
    raise DerivativeError(
        f"This derivative would need {each * threads / 2**30:,.1f} GiB of memory "
        f"for the values that its loops overwrite: {each:,} bytes for each of "
        f"{threads:,} threads at once.",
        position,
        "Use smaller blocks, or split the loop across several launches.",
    )


def _unordered(function: Function, summable: Collection[Array]) -> Position | None:
    """Where the result depends on the order of atomics, even with exact sums."""
    used = set(uses(function.body))
    for op in function.body.walk():
        if op.name == "atomic" and op.array.space is not Space.LOCAL:
            if op.array.name in (TAGS, CLAIMS):
                continue
            is_sum = op.attr == "add" and op.array.dtype.is_float and op.array not in summable
            is_internal = op.attr == "exch" and (op.array.shadow_of or op.array.name == LOCKS)
            if is_sum or (not is_internal and (op.result in used or op.attr in ("exch", "cas"))):
                return op.position
    return None


def _alert_not_deterministic(kernel: str, position: Position) -> None:
    message = describe(
        f"Kernel {kernel} does not have a deterministic implementation on a GPU, but you set "
        "'torch.use_deterministic_algorithms(True)'. The result of the atomic on this line depends "
        "on the threads' order.",
        position,
        "Run it on the CPU, or pass warn_only=True.",
    )
    if not torch.is_deterministic_algorithms_warn_only_enabled():
        raise RuntimeError(message)
    warnings.warn(message, stacklevel=2)
