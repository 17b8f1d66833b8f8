"""Allocates what the Triton kernels need, and launches them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from refluent import _torch_private as private
from refluent import runtime
from refluent.backends import device_for
from refluent.compiler.sizes import ceil_div
from refluent.runtime.record import leaves, map_leaves
from refluent.shaped.chunked import kernels, repairs
from refluent.shaped.chunked.coefficients import ChunkOptions, Coefficients


class Tiles(NamedTuple):
    """The form, the length of a chunk, and the blocks of keys and columns that a program takes."""

    form: Any
    chunk: int
    all_keys: int
    keys: int
    columns: int
    stages: int
    per_key: bool
    stored: torch.dtype


def _padded(size: int) -> int:
    return max(16, 1 << (size - 1).bit_length())


@functools.cache
def _tiles_for(
    keys: int,
    values: int,
    decay: int,
    feedback: bool,
    options: ChunkOptions,
    precision: str,
    shared: int,
) -> Tiles:
    """No left factor has 64 rows, which keeps Triton from Hopper's `wgmma`.

    With that instruction, Triton 3.6 gives wrong gradients at some sizes of these kernels.
    """
    all_keys, itemsize = _padded(keys), 2 if precision == "half" else 4

    def needs(chunk: int) -> int:
        return itemsize * chunk * ((2 + feedback) * all_keys + 2 * chunk + 32)

    chunk = 32 if needs(32) <= shared // 4 else 16
    stages = max(1, min(3, shared // (3 * needs(chunk))))
    fields = keys, values, chunk.bit_length() - 1, decay, options.logarithm, feedback
    # With so few inputs, a state for every chunk would be most of the memory.
    span = 4 if decay < 2 and not feedback else 1
    form = kernels.KernelForm(*fields, options.together.bit_length() - 1, span, precision)
    block = min(all_keys, 64 if precision == "half" else 32)
    stored = torch.bfloat16 if precision == "half" else torch.float32
    columns = min(_padded(values), 32)
    return Tiles(form, chunk, all_keys, block, columns, stages, decay == 2, stored)


def _tiles(given: Coefficients, options: ChunkOptions) -> Tiles:
    precision = "half" if options.half else "ieee" if torch.version.hip else "tf32x3"
    if precision == "tf32x3" and runtime.assume(private.fp32_precision, "cuda", "matmul") == "tf32":
        precision = "tf32"
    decay = 0 if given.decay is None else 1 + (given.decay.size(3) > 1)
    sizes = given.key.size(3), given.value.size(3), decay, given.feedback is not None
    return _tiles_for(*sizes, options, precision, _shared_bytes(given.key.device))


def _shared_bytes(device: torch.device) -> int:
    return device_for(device).limits.shared_bytes


def _adjacent(x: Any) -> Any:
    return x if x is None or x.stride(3) == 1 or x.size(3) == 1 else x.contiguous()


def _launch(kernel: Any, programs: int, *arguments: Any, num_warps: int = 4) -> None:
    """A replay has the same dtypes, strides and numbers, so it passes Triton bare addresses."""
    first = next(k for k, x in enumerate(arguments) if isinstance(x, kernels.KernelForm))
    given, constants = arguments[:first], arguments[first:]
    tensors = [x for x in leaves(given) if isinstance(x, Tensor)]
    device = tensors[0].device.index if tensors[0].is_cuda else -1
    compile_and_run = functools.partial(kernel[programs,], num_warps=num_warps, num_stages=1)
    dtypes = [getattr(x, "dtype", None) for x in leaves(given)]
    unused, compiled = [given], []
    backend: Any = device_for(tensors[0].device)

    def launch(aligned: list[int], *addresses: Any) -> None:
        """The code relies on the addresses that were `aligned` to 16 bytes when it was chosen."""
        if device >= 0:
            backend.follow_green_context()
        if device >= 0 and torch.cuda.current_device() != device:
            with torch.cuda.device(device):
                launch(aligned, *addresses)
        elif unused:
            compiled.append(compile_and_run(*unused.pop(), *constants))
        elif not functools.reduce(operator.or_, aligned, 0) % 16:
            compiled[0][programs, 1, 1](*addresses, *constants)
        else:
            kinds = iter(dtypes)
            typed = map_leaves(lambda x: _typed(x, next(kinds)), addresses)
            compile_and_run(*typed, *constants)

    runtime.call(
        launch,
        [runtime.address(x) for x in tensors if not x.data_ptr() % 16],
        *map_leaves(lambda x: runtime.address(x) if isinstance(x, Tensor) else x, given),
    )


def _typed(leaf: Any, dtype: torch.dtype | None) -> Any:
    """An address as all that Triton asks of a tensor."""
    return leaf if dtype is None else SimpleNamespace(data_ptr=lambda: leaf, dtype=dtype)


def _sequences(*tensors: Any) -> list[Any]:
    """A kernel never reads one that is None, so the first stands in for it."""
    return [(x, *x.stride()[:3]) for x in (tensors[0] if x is None else x for x in tensors)]


def forward(given: Coefficients, state: Tensor, options: ChunkOptions, saves: bool) -> Any:
    """The outputs, the last state, and what `backward` needs."""
    given, state = Coefficients(*map(_adjacent, given)), state.contiguous()
    tiles, (steps, rows, heads, keys) = _tiles(given, options), given.key.shape
    values = state.size(3)
    size, has_feedback = tiles.chunk, given.feedback is not None
    count = rows * heads * ceil_div(steps, size)
    empty = functools.partial(torch.empty, dtype=tiles.stored, device=state.device)
    reads = empty(count, size, size)
    inverses = empty(count, size, size) if has_feedback else reads
    scales = empty(count, keys if tiles.per_key else 3 * size, dtype=torch.float32)
    decayed = empty(count, 2 + has_feedback, size, keys) if tiles.per_key else reads
    spans = rows * heads * ceil_div(steps, size * tiles.form.span)
    states = empty(spans, values, keys) if saves else reads
    output, final = torch.empty_like(given.value, dtype=tiles.stored), torch.empty_like(state)
    update = torch.empty_like(output) if saves and has_feedback else given.value
    spoilt = empty(rows * heads * ceil_div(values, tiles.columns), dtype=torch.bool)
    strong = empty(count, dtype=torch.bool) if tiles.per_key else spoilt
    query, key, value, feedback, decay, ys, us = _sequences(*given, output, update)
    own, sizes = (reads, inverses, scales, decayed), (steps, heads, tiles.form)
    blocks = tiles.all_keys, tiles.columns, saves
    for by_halves in (False, True)[: 1 + tiles.per_key]:
        _launch(
            kernels.within_chunks, count,
            query, key, feedback, decay, *own, strong, *sizes,
            min(tiles.keys, 32 if by_halves else 64), by_halves, num_warps=2,
        )  # fmt: skip
    _launch(
        kernels.across_chunks, len(spoilt),
        query, key, feedback, value, ys, us, *own, state, final, states, spoilt, *sizes, *blocks,
        tiles.stages,
    )  # fmt: skip
    _launch(
        repairs.repair_forward, len(spoilt),
        query, (key, value, feedback, decay), ys, state, final, states, spoilt, *sizes, *blocks,
    )  # fmt: skip
    return output, final, [*own, states, update, spoilt, strong] if saves else []


def backward(
    given: Coefficients,
    state: Tensor,
    options: ChunkOptions,
    saved: Sequence[Tensor],
    dy: Any,
    dfinal: Any,
) -> list[Any]:
    """The gradients of the first state and of the coefficients."""
    given, (*own, states, update, spoilt, strong) = Coefficients(*map(_adjacent, given)), saved
    tiles, (steps, rows, heads, keys) = _tiles(given, options), given.key.shape
    dy = torch.zeros_like(given.value) if dy is None else _adjacent(dy)
    dfinal = None if dfinal is None else dfinal.contiguous()
    parts = ceil_div(keys, tiles.keys)
    gradients: list[Any] = [None if x is None else torch.empty_like(x) for x in given]
    if in_parts := given.decay is not None and not tiles.per_key and parts > 1:
        gradients[4] = state.new_empty(steps, rows, heads, parts)
    # The value's gradient is read again, which float16 has too little range for.
    gradients[2] = torch.empty_like(given.value, dtype=tiles.stored)
    dinitial = torch.empty_like(state, memory_format=torch.contiguous_format)
    dstates, also_spoilt = torch.empty_like(states), torch.empty_like(spoilt)
    query, key, value, feedback, decay, dys, us = _sequences(*given, dy, _adjacent(update))
    dquery, dkey, dvalue, dfeedback, ddecay = _sequences(*gradients)
    sizes, blocks = (steps, heads, tiles.form), (tiles.all_keys, tiles.columns)
    _launch(
        kernels.back_across_chunks, len(spoilt),
        query, key, feedback, dys, dvalue, *own, dfinal, dinitial, dstates, also_spoilt,
        *sizes, *blocks, tiles.stages,
    )  # fmt: skip
    columns = min(_padded(state.size(3)), tiles.keys, 32 if tiles.form.span > 1 else 64)
    for by_halves in (False, True)[: 1 + tiles.per_key]:
        block = min(tiles.keys, 32) if by_halves else tiles.keys
        _launch(
            kernels.back_within_chunks, len(own[0]) * ceil_div(keys, block),
            query, key, feedback, decay, us, dys, dvalue, dquery, dkey, dfeedback, ddecay,
            states, dstates, own[2], strong, *sizes, block, columns,
            by_halves, num_warps=4 if tiles.per_key else 2,
        )  # fmt: skip
    _launch(
        repairs.repair_backward, rows * heads,
        query, (key, value, feedback, decay), dys, dquery, dkey, dvalue, dfeedback, ddecay,
        dfinal, dinitial, states, spoilt, also_spoilt, *sizes, *blocks, parts,
    )  # fmt: skip
    gradients[4] = gradients[4].sum(3, keepdim=True) if in_parts else gradients[4]
    return [dinitial, *gradients]
