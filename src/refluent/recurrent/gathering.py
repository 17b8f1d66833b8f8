"""Gathers rows. On a GPU, PyTorch gives each a block, which for short rows is far from the best."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from refluent import runtime
from refluent.backends import device_for
from refluent.backends.base import Device, Launch
from refluent.compiler.builder import Builder, launch_bounds
from refluent.compiler.dtypes import I64, DType
from refluent.compiler.ir import BLOCK, FOREVER, THREAD, Array, Function, Value
from refluent.compiler.passes.optimise import optimise
from refluent.compiler.pipeline import lower
from refluent.compiler.sizes import ceil_div
from refluent.runtime.recorder import can_record

_THREADS, _WORDS_EACH, _WIDEST_WORD = 256, 4, 8


def gather_rows(rows: Tensor, indices: Tensor, shape: tuple[int, ...]) -> Tensor:
    """`rows[indices]` as a new tensor whose leading axes have `shape`. It has no derivative."""
    result = rows.new_empty(*shape, *rows.shape[1:])
    if rows.is_cuda and can_record(rows) and rows.is_contiguous() and result.numel():
        addresses = [runtime.address(x) for x in (rows, indices, result)]
        sizes = len(indices), rows.shape[1:].numel() * rows.itemsize
        runtime.call(copy_rows, device_for(rows.device), addresses, *sizes, writes=result)
    else:
        torch.index_select(rows, 0, indices, out=result.flatten(0, len(shape) - 1))
    return result


def copy_rows(backend: Device, addresses: list[int], count: int, row_bytes: int) -> None:
    """From the first address to the last, in the widest words that are aligned."""
    word = math.gcd(_WIDEST_WORD, addresses[0], row_bytes)
    words = row_bytes // word
    grid = ceil_div(count * words, _THREADS * _WORDS_EACH), 1, 1
    _loaded(backend, word, words)(grid, (_THREADS, 1, 1), 0, (*addresses, count * words))


@functools.cache
def _loaded(backend: Device, word: int, words: int) -> Launch:
    builder, count, dtype = Builder(), Value(I64), DType(f"int{8 * word}")
    source, indices, target = (
        Array("rows", x, (FOREVER,), large=True) for x in (dtype, I64, dtype)
    )
    first = builder.term(BLOCK[0]) * (_THREADS * _WORDS_EACH) + THREAD[0]
    # Threads past the end copy the last word again, so that all loads can start at once.
    places = [
        (first + n * _THREADS).apply("min", builder.term(count) - 1) for n in range(_WORDS_EACH)
    ]
    found = [builder.term(builder.load(indices, [(x // words).value])) for x in places]
    loaded = [
        builder.load(source, [(row * words + x % words).value])
        for row, x in zip(found, places, strict=True)
    ]
    for place, value in zip(places, loaded, strict=True):
        builder.store(target, [place.value], value)
    params, bounds = (source, indices, target, count), launch_bounds(_THREADS, 1)
    function = optimise(Function("gather_rows", params, builder.block, bounds))
    return backend.load(lower(function, backend.target.capabilities).kernel)
