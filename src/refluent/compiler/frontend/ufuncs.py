"""Calls of NumPy's elementwise functions, which broadcast and may write to an `out` array."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from refluent.compiler.analysis.memory import storage
from refluent.compiler.frontend import arithmetic, small, views
from refluent.compiler.frontend.emitter import Emitter
from refluent.compiler.frontend.intrinsics import FUNCTIONS
from refluent.compiler.frontend.items import ArrayView, Complex, Item, Small, is_tuple, noun
from refluent.compiler.ir import Value

Scalar = Callable[..., Item]  # Calls an intrinsic, by its name and its entry, on numbers.


def call(
    e: Emitter, of: Scalar, name: str, arguments: Sequence[Item], keywords: dict[str, Item]
) -> Item:
    def of_numbers(*numbers: Item) -> Item:
        given = dict(zip(keywords, numbers[len(arguments) :], strict=True))
        own = (
            name.replace("numpy.", "cmath.")
            if numbers and isinstance(numbers[0], Complex)
            else name
        )
        own = own if own in FUNCTIONS else name
        return of(own, FUNCTIONS[own], numbers[: len(arguments)], given)

    inputs = getattr(getattr(np, name.partition(".")[2], None), "nin", None)
    if "out" in keywords or (inputs and len(arguments) > inputs):  # As in `np.sin(x, y)`.
        if others := sorted(keywords.keys() - {"out"}):
            raise e.error(
                f"A kernel cannot use `{others[0]}` together with `out`.",
                "Assign the result instead, as in y[:] = np.where(mask, new, y).",
            )
        return _call_into(e, of, name, arguments[:inputs], keywords.get("out", arguments[-1]))
    operands = [arithmetic.scalar(e, x) for x in (*arguments, *keywords.values())]
    if any(small.is_array(x) or is_tuple(x) for x in operands):
        return small.elementwise(e, of_numbers, *operands)
    return of_numbers(*operands)


def _call_into(e: Emitter, of: Scalar, name: str, arguments: Sequence[Item], out: Item) -> Item:
    """Arrays in memory may be of any size here."""
    if isinstance(out, Small):
        e.written |= out.origins
    elif not isinstance(out, ArrayView):
        raise e.error(f"A result cannot be written to {noun(out)}.", "Give an array.")
    elif out.shape and all(x == out or _is_apart(x, out) for x in arguments):
        arrays = [x for x in arguments if isinstance(x, ArrayView) and x.ndim == out.ndim]
        for array in arrays:
            views.require_length(e, array.shape[0], out.shape[0])

        def one_row(k: Value) -> None:
            rows = [views.row(e, x, k) if x in arrays else x for x in arguments]  # type: ignore[arg-type]
            _call_into(e, of, name, rows, views.row(e, out, k))

        e.repeat(out.shape[0], one_row)
    else:
        views.store(e, out, call(e, of, name, arguments, {}))
    return out


def _is_apart(item: Item, out: ArrayView) -> bool:
    """Whether it is a number, or an array that writing to `out` cannot change."""
    if not isinstance(item, ArrayView):
        return not isinstance(item, Small) and not is_tuple(item)
    roots = [{storage(window.root) for window in x.windows} for x in (item, out)]
    return roots[0].isdisjoint(roots[1])
