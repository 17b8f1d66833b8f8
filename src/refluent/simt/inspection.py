"""Compiling a kernel for any target, to look at rather than to launch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from refluent import backends
from refluent.compiler.derivatives import Derived
from refluent.compiler.errors import DerivativeError, LaunchError
from refluent.compiler.ir import Function
from refluent.compiler.printer import format_function
from refluent.simt.executable import Choices
from refluent.simt.explicit import split
from refluent.simt.geometry import ANY_LAUNCH
from refluent.simt.planner import Planner


@dataclass(frozen=True, repr=False)
class CompiledKernel:
    """A kernel or a derivative as optimised IR, as generated source, and as machine code."""

    ir: str
    source: str
    binary: bytes


def compile_kernel(planner: Planner, leaves: list[Any], target: str, mode: str) -> CompiledKernel:
    if mode not in ("primal", "vjp", "jvp"):
        raise LaunchError(f'The mode must be "primal", "vjp" or "jvp", not {mode!r}.')
    values, shadows = split(leaves)
    translation = planner.translation_for(planner.kinds(values, dense=False), values)
    variant = translation.variant(ANY_LAUNCH)
    code: Function | Derived = variant.function
    if mode != "primal":
        if not shadows:
            raise LaunchError(
                f"Mode {mode!r} needs to know which arguments to differentiate in.",
                remedy="Mark them as Duplicated(x, x).",
            )
        family = variant.family(tuple(translation.parameters.arrays[place] for place in shadows))
        if isinstance(family, DerivativeError):
            raise family
        code = family.gradient() if mode == "vjp" else family.tangent()
    processor = backends.target_named(target)
    compiled = processor.compile(variant.executable(code, processor, Choices()).lowered.kernel)
    text = format_function(code.function if isinstance(code, Derived) else code)
    return CompiledKernel(text, compiled.source, compiled.binary)
