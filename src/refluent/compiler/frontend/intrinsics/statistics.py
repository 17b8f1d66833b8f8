"""NumPy's running totals, spreads and sorting, written in the kernel language."""

from __future__ import annotations

from typing import Any

import numpy as np

from refluent.compiler.frontend import small
from refluent.compiler.frontend.emitter import Emitter
from refluent.compiler.frontend.intrinsics.registry import intrinsic, routine
from refluent.compiler.frontend.items import Invocation, Item


@routine()
def running(fold: Any, a: Any, axis: Any) -> Any:
    along = 0 if axis is None else axis
    lines = np.swapaxes(np.ravel(np.array(a)) if axis is None else np.array(a), along, 0)
    return np.swapaxes(np.array([fold(lines[: k + 1], 0) for k in range(len(lines))]), 0, along)


@routine("numpy.cumsum", "method.cumsum")
def cumsum(a: Any, axis: Any = None) -> Any:
    return running(np.sum, a, axis)


@routine("numpy.cumprod", "method.cumprod")
def cumprod(a: Any, axis: Any = None) -> Any:
    return running(np.prod, a, axis)


@routine("numpy.var", "method.var")
def var(a: Any, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
    mean = np.mean(a, axis, keepdims=True)
    count = np.array(a).size // mean.size
    return np.sum(np.abs(a - mean) ** 2, axis, keepdims=keepdims) / max(count - ddof, 0)


@routine("numpy.std", "method.std")
def std(a: Any, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
    return np.sqrt(var(a, axis, ddof=ddof, keepdims=keepdims))


@routine()
def rank(a: Any, k: int) -> Any:
    """How many come before element k: the lesser ones and the earlier equals. NaN is greatest."""
    is_nan, own_is_nan = a != a, a[k] != a[k]
    is_equal = (a == a[k]) | (is_nan & own_is_nan)
    return np.sum((a < a[k]) | (~is_nan & own_is_nan) | (is_equal & (np.arange(len(a)) < k)))


@routine()
def order_of(a: Any) -> Any:
    ranks = np.array([rank(a, k) for k in range(len(a))])
    return np.array([np.argmax(ranks == k) for k in range(len(a))])


@routine()
def in_order(a: Any) -> Any:
    return np.array([a[k] for k in tuple(order_of(a))])


def _vector(e: Emitter, a: Item) -> Item:
    if len((values := small.values(e, a)).shape) != 1:
        raise e.error(f"Only a vector can be sorted here, not {values.shape}.", "Sort each row.")
    return values


@intrinsic("numpy.argsort", "method.argsort")
def argsort(e: Emitter, a: Item) -> Item:
    return Invocation(order_of, (_vector(e, a),))


@intrinsic("numpy.sort")
def sort(e: Emitter, a: Item) -> Item:
    return Invocation(in_order, (_vector(e, a),))
