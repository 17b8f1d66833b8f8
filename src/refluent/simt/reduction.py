"""Numba's `cuda.reduce`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from refluent.compiler.sizes import ceil_div
from refluent.simt import host
from refluent.simt.kernel import jit
from refluent.simt.language import grid

_EACH = 32  # Elements for each thread, in each round.


@jit
def _fold_strides(combine: Any, values: Any, partial: Any) -> None:
    i = grid(1)
    result = values[i]
    for k in range(i + partial.size, values.size, partial.size):
        result = combine(result, values[k])
    partial[i] = result


@jit
def _finish(combine: Any, values: Any, start: Any, result: Any) -> None:
    result[0] = combine(start, values[0]) if values.size else start


class Reduce:
    """Makes a reduction of a vector from a function of two numbers, which may take any order.

    >>> total = simt.reduce(lambda a, b: a + b)(array)
    """

    def __init__(self, functor: Callable[..., Any]) -> None:
        self._combine = functor

    def __call__(
        self, arr: Any, size: int | None = None, res: Any = None, init: Any = 0, stream: Any = 0
    ) -> Any:
        """Gives a number, or writes it to `res[0]`. A tensor gives a tensor, with a gradient."""
        values = host.as_cuda_array(arr)
        if values.ndim != 1:
            raise TypeError(f"A reduction takes a vector, not {values.ndim} axes.")
        values = values[:size]
        while len(values) > 1:
            partial = values.new_empty(ceil_div(len(values), _EACH))
            _fold_strides.forall(len(partial))(self._combine, values, partial)
            values = partial
        result = values.new_empty(1)
        _finish[1, 1](self._combine, values, init, result)
        if res is not None:
            host.as_cuda_array(res)[:1] = result
            return None
        return result[0] if isinstance(arr, torch.Tensor) else host.DeviceArray(result)[0]


reduce = Reduce
