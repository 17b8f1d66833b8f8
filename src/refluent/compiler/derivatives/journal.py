"""Makes a launch repeatable, by having it write down what depended on the order of its threads."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property

from refluent.compiler.derivatives.tape import TapeLayout, count_lengths, mark
from refluent.compiler.ir import Array, Function, Op
from refluent.compiler.passes.promote import promote
from refluent.compiler.passes.rewrite import Rewriter, Values


class Journal:
    """`writer` does what the kernel does and fills the tapes of `layout`. `reader` follows them.

    The reader has no effect but on memory, and may lose any check that nothing depends on.
    """

    def __init__(self, function: Function, sites: Collection[Op]) -> None:
        self._marked = marked = mark(function, sites)
        self.layout = TapeLayout(op.attr for op in marked.body.walk() if op.name == "keep")
        self.reader = self.layout.apply(_Reading().run(marked))

    @cached_property
    def writer(self) -> Function:
        return self.layout.apply(Keeping().run(self._marked), drop_overruns=True)

    @cached_property
    def counting_writer(self) -> tuple[Function, Array]:
        """A writer that also reports, in the array, how long its tapes had to be."""
        function, counts = count_lengths(self.writer, self.layout.lengths)
        return promote(function), counts


class Keeping(Rewriter):
    """Stores each kept value on its tape."""

    def rewrite(self, op: Op) -> Values:
        if op.name != "keep":
            return super().rewrite(op)
        value, position = self.all_new(op.operands)
        self.store(op.attr, (position,), value)
        return (value,)


class _Reading(Rewriter):
    def rewrite(self, op: Op) -> Values:
        if op.name == "keep":
            return (self.load(op.attr, (self.new(op.operands[1]),)),)
        if op.name in ("print", "fence"):
            return ()
        if op.name == "check":
            op = replace(op, attr=replace(op.attr, required=False))
        return super().rewrite(op)
