"""Arithmetic on the sizes of things, in plain integers."""

from collections.abc import Sequence


def ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The number of elements from a view's first to just past its last."""
    return 0 if 0 in shape else 1 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))
