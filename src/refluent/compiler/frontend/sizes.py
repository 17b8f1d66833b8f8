"""Sizes that must be known while compiling. An argument's short axis is compiled in on demand."""

from __future__ import annotations

from refluent.compiler.analysis.flow import sources
from refluent.compiler.frontend.emitter import Emitter
from refluent.compiler.ir import Const, Value

MOST_ELEMENTS = 256


class SizesNeeded(Exception):
    """Asks the caller to translate the kernel again, with these sizes of its arguments fixed."""

    def __init__(self, sizes: set[Value]) -> None:
        self.sizes = sizes


def ask_for(e: Emitter, value: Value) -> None:
    """Raises `SizesNeeded` if the value is a formula of the arguments' sizes."""

    found = {x for x in sources(value) if not isinstance(x, Const)}
    if found and found <= e.sizes:
        raise SizesNeeded(found)
