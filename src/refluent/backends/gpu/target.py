"""From IR or source text to a GPU's machine code."""

from __future__ import annotations

import re
from abc import abstractmethod
from functools import cached_property
from pathlib import Path

from refluent.backends.base import Compiled, Target
from refluent.backends.gpu.compiler import RuntimeCompiler
from refluent.backends.gpu.lanes import map_to_hardware
from refluent.compiler.analysis.flow import defined_in, nested, uses
from refluent.compiler.analysis.waiting import may_wait
from refluent.compiler.c_printer import KERNEL_NAME, print_kernel
from refluent.compiler.capabilities import GPU
from refluent.compiler.ir import MOST_THREADS, Const, Function, Hint, Op, Residents, Vectorised

_FEW_FLOATS = 24
_LARGE_BODY = 400


def _roomy_block(kernel: Function) -> int | None:
    """Asked to fit just one block this large, a compiler spends registers on loads in flight."""
    marks = [op.attr for op in kernel.body.walk()]
    if residents := [mark.threads for mark in marks if isinstance(mark, Residents)]:
        return residents[0]
    names = {op.name for op, loops in nested(kernel.body) if loops}
    if "prefetch" in names:
        return MOST_THREADS // 4
    is_summing = not names.isdisjoint({"ballot", "warp_barrier"})
    loops = [op for op in kernel.body.walk() if op.name == "loop"]
    if is_summing:  # What outer loops hold can wait in local memory, and a copy is brief.
        loops = [x for x in loops if _does_its_own_work(x)]
        working = (x for x in loops if any(result.type.is_float for result in x.results))
        marks = [op.attr for x in working for op in x.blocks[0].walk()]
    has_vectors = any(isinstance(mark, Vectorised) for mark in marks)
    if not (has_vectors or Hint.STREAMING in marks or is_summing):
        return None
    if max(map(_floats_held, loops), default=0) > _FEW_FLOATS:
        return MOST_THREADS // 4
    return MOST_THREADS // 2 if has_vectors else MOST_THREADS


def _does_its_own_work(loop: Op) -> bool:
    """Whether it has no inner loop, or is large and has most of its code outside them."""
    inner = [bool(around) for _, around in nested(loop.blocks[0])]
    return not any(inner) or len(inner) - sum(inner) > max(_LARGE_BODY, sum(inner))


def _floats_held(loop: Op) -> int:
    """How many stay in registers throughout a loop."""
    (body,) = loop.blocks
    held = {*uses(body)} - defined_in(body) | {*body.params}
    return sum(x.type.is_float and not isinstance(x, Const) for x in held)


def symbol_of(kernel: Function) -> str:
    """The kernel's name in its machine code, which is what profilers show."""
    return "refluent_" + re.sub("[^A-Za-z0-9]+", "_", kernel.name)[:100]


class GpuTarget(Target):
    """One GPU architecture."""

    capabilities = GPU
    lanes: int  # How many threads the hardware runs in step.
    dialect: Path

    @property
    @abstractmethod
    def compiler(self) -> RuntimeCompiler:
        """The installed compiler. Raises `ToolchainError` if there is none."""

    @abstractmethod
    def options(self, contract: bool) -> list[str]:
        """Options that select this architecture, and allow or forbid forming new `fma`s."""

    @cached_property
    def prelude(self) -> str:
        """The definitions that printed code relies on."""
        here = Path(__file__).parent
        shared = [here / name for name in ("scalars.cuh", "atomics.cuh", "threads.cuh", "runs.cuh")]
        return "\n".join(path.read_text() for path in (here / "types.cuh", self.dialect, *shared))

    def compile(self, kernel: Function, threads: int | None = None) -> Compiled:
        """With `threads`, it uses few enough registers for blocks of that size."""
        options = [*self.options(contract=False), f"-D{KERNEL_NAME}={symbol_of(kernel)}"]
        if threads := threads or _roomy_block(kernel):
            options.append(f"-DRF_MAX_THREADS={threads}")
        source = print_kernel(map_to_hardware(kernel, self.lanes))
        if may_wait(kernel):
            return self._compile(source, [*options, "-DRF_MAY_WAIT"])
        return self.never_waiting(self._compile(source, options))

    def never_waiting(self, compiled: Compiled) -> Compiled:
        """The code to run, given that no thread waits in a loop for another."""
        return compiled

    def compile_source(self, source: str, *, contract: bool = True) -> Compiled:
        """Compiles C++ that was not printed from a kernel. It can use the `prelude`."""
        return self._compile(source, self.options(contract))

    def _compile(self, source: str, options: list[str]) -> Compiled:
        source = f"{self.prelude}\n{source}"
        return Compiled(source, self.compiler.compile(source, self.name, ["-std=c++17", *options]))
