"""Aligns the loops of a gang's lanes that count down."""

from __future__ import annotations

from collections.abc import Mapping

from refluent.backends.cpu.strides import UNIFORM, Stride, Strides
from refluent.compiler.ir import Function, Value
from refluent.compiler.passes import countdowns


def align_countdowns(kernel: Function, given: Mapping[Value, Stride]) -> Function:
    """The new operation `gang_max` gives the greatest value in any running lane."""
    if not countdowns.has_countdowns(kernel):
        return kernel
    strides = Strides(kernel.body, given)
    return countdowns.align_countdowns(
        kernel,
        lambda count: strides[count] != UNIFORM,
        lambda b, count, _: b.emit("gang_max", (count,), (count.type,))[0],
    )
