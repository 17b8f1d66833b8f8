"""Kernels that zero a sum, and add up its copies or its limbs.

PyTorch's are as fast on the GPU. But their host code is long and has left the caches, where ours
is the code that every launch runs.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from refluent import runtime
from refluent.backends import device_for
from refluent.backends.base import Device, Dim3, Launch
from refluent.backends.memoisation import memoised
from refluent.compiler.builder import Builder
from refluent.compiler.dtypes import I64, DType
from refluent.compiler.ir import BLOCK, THREAD, TRUE, WARP, Array, Const, Function, Value
from refluent.compiler.passes import exact_sums
from refluent.compiler.passes.lanes import Lanes
from refluent.compiler.passes.rewrite import Values, zero
from refluent.compiler.pipeline import lower
from refluent.compiler.sizes import ceil_div
from refluent.runtime import pages
from refluent.simt.geometry import HUGE, MODEST, ShapeClass
from refluent.simt.signature import TORCH_DTYPES

THREADS = 256
_STORES = 8  # By each thread that zeroes.


class AuxiliaryLaunch(NamedTuple):
    """A launch that takes contiguous tensors, and then `sizes`."""

    launch: Launch
    blocks: int
    sizes: tuple[int, ...]

    @property
    def shape(self) -> tuple[Dim3, Dim3, int]:
        return (self.blocks, 1, 1), (THREADS, 1, 1), 0

    def __call__(self, *tensors: torch.Tensor) -> None:
        if self.blocks:
            runtime.call(self.launch, *self.shape, (*map(runtime.address, tensors), *self.sizes))


def zeros(shape: Sequence[int], dtype: DType, place: torch.device) -> torch.Tensor:
    """Our own kernel is worth compiling only for a launch that is to be repeated."""
    if place.type == "cpu" or not runtime.is_recording():
        return pages.zeros(shape, TORCH_DTYPES[dtype], place)
    tensor = torch.empty(shape, dtype=TORCH_DTYPES[dtype], device=place)
    zeroing(device_for(place), dtype, tensor.numel())(tensor)
    return tensor


def zeroing(device: Device, dtype: DType, size: int) -> AuxiliaryLaunch:
    return AuxiliaryLaunch(
        _loaded(_zeroing, device, dtype), ceil_div(size, THREADS * _STORES), (size,)
    )


def adding_up(
    device: Device, dtype: DType, shape: tuple[int, int], size: int, onto: bool
) -> AuxiliaryLaunch:
    """Takes copies of this `shape`, and a total of this `size` to replace or to add `onto`."""
    launch = _loaded(_adding_up, device, dtype, onto)
    return AuxiliaryLaunch(launch, ceil_div(size, THREADS // WARP), (*shape, size))


def add_limbs(device: Device, dtype: DType, limbs: torch.Tensor, onto: torch.Tensor) -> None:
    """Finishes the sums of `passes.exact_sums`."""
    totals = (
        onto
        if onto.is_contiguous()
        else torch.zeros(onto.shape, dtype=onto.dtype, device=onto.device)
    )
    launch = _loaded(_adding_limbs, device, dtype)
    AuxiliaryLaunch(launch, ceil_div(onto.numel(), THREADS), (onto.numel(),))(limbs, totals)
    if totals is not onto:
        onto.detach().add_(totals)


@functools.cache
def _loaded(build: Callable[..., Function], device: Device, *choices: DType | bool) -> Launch:
    return load(build(*choices), device)


def load(function: Function, device: Device) -> Launch:
    """For blocks of `THREADS`. The function must use all its parameters."""
    function.bounds |= ShapeClass((THREADS, 1, 1), (2 * MODEST, 1, 1)).bounds()
    lowered = memoised(lower, function, device.target.capabilities)
    assert lowered.params == function.params
    return device.load(lowered.kernel)


def _zeroing(dtype: DType) -> Function:
    b, size = Builder(), Value(I64)
    array = Array("zeros", dtype, (size,), large=True)
    for step in range(_STORES):
        place = (b.term(BLOCK[0]) * _STORES + step) * THREADS + THREAD[0]
        store = functools.partial(b.store, array, [place.value], zero(dtype.computed))
        b.branch((place < size).value, store)
    return Function("zero", (array, size), b.block, {size: (0, HUGE)})


def _adding_up(dtype: DType, onto: bool) -> Function:
    """A warp takes each element. It adds `onto` it atomically, as another stream may be doing."""
    b, (count, pitch, size) = Builder(), (Value(I64) for _ in range(3))
    copies = Array("copies", dtype, (count, pitch))
    totals = Array("totals", dtype, (size,), strides=(Const(I64, 1),))
    lanes, element = Lanes(b), b.grid_index(0) // WARP

    def add(turn: Value, total: Value) -> Values:
        copy = b.term(turn) * WARP + lanes.lane
        return TRUE, (b.term(total) + b.load(copies, (copy.value, element.value))).value

    turns = (element < size).select((b.term(count) + (WARP - 1) - lanes.lane) // WARP, 0)
    total = lanes.reduce("add", b.term(b.loop(turns.value, [Const(dtype, 0)], add)[0]))
    is_first = lanes.lane.eq(0) & (element < size)

    if onto:  # Adding zero would change a -0.0 that the kernel left alone.
        is_first = is_first & ~total.eq(0)

    def finish() -> None:
        if onto:
            b.atomic("add", totals, [element.value], total.value)
        else:
            b.store(totals, [element.value], total.value)

    b.branch(is_first.value, finish)
    bounds = dict.fromkeys((count, pitch, size), (0, MODEST))
    return Function("add_up", (copies, totals, count, pitch, size), b.block, bounds)


def _adding_limbs(dtype: DType) -> Function:
    b, size = Builder(), Value(I64)
    limbs = Array("limbs", I64, (Const(I64, exact_sums.LIMBS[dtype]), size), large=True)
    totals, element = Array("totals", dtype, (size,), large=True), b.grid_index(0).value

    def add() -> None:
        total = exact_sums.total(b, dtype, lambda number: b.load(limbs, (number, element)))
        b.store(totals, [element], b.apply("add", b.load(totals, [element]), total))

    b.branch(b.apply("lt", element, size), add)
    return Function("add_limbs", (limbs, totals, size), b.block, {size: (0, HUGE)})
