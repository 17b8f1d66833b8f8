"""Has the launch itself fill the tapes of a gradient's first run, which the gradient then skips.

What it leaves are *residuals*: its outermost loops' trip counts, results and checkpoints, and what
it loaded from memory that it also writes.
"""

from __future__ import annotations

from typing import NamedTuple

from refluent.compiler.derivatives.journal import without_effects
from refluent.compiler.derivatives.tape import TapeLayout
from refluent.compiler.ir import TAPE, Function
from refluent.compiler.passes.optimise import optimise, tidy


class Residuals(NamedTuple):
    """`writer` does what the kernel does, and fills the tapes of `layout`."""

    writer: Function
    layout: TapeLayout


def split(first_run: Function, sweep: Function) -> tuple[Residuals, Function]:
    """Also gives the sweep, which now reads those tapes."""
    sweep = tidy(without_effects(sweep))
    filled = {array for array in first_run.arrays() if array.name == TAPE}
    layout = TapeLayout((array for array in sweep.arrays() if array in filled), compact=True)
    return Residuals(optimise(layout.apply(first_run)), layout), layout.apply(sweep)
