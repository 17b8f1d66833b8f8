"""Makes the two precisions of a weak float agree where both are used.

In `if d > 0: y[i] = math.sqrt(d)`, a weak `d` is tested as a double and stored as a single. Were
they computed apart, the single could be negative. So where the double is needed, the single is
rounded from it.
"""

from __future__ import annotations

from collections import defaultdict

from refluent.compiler.analysis.flow import reachable
from refluent.compiler.ir import Block, Op, Value
from refluent.compiler.primitives import PRIMITIVES


def reconcile(body: Block, twins: list[tuple[Op, Value]]) -> None:
    """Rewrites in place each float32 operation of `twins` whose double is needed."""
    needed = _needed(body) if twins else set()
    for single, double in twins:
        if double in needed:
            single.name, single.operands = "cast", (double,)


def _needed(body: Block) -> set[Value]:
    """The values that an effect or a decision depends on."""
    sources: defaultdict[Value, list[Value]] = defaultdict(list)
    roots: list[Value] = []
    for op in body.walk():
        if op.name == "if":
            roots += op.operands
            for result, *given in zip(op.results, *(b.results for b in op.blocks), strict=True):
                sources[result] += given
        elif op.name == "loop":
            (block,) = op.blocks
            roots += (op.operands[0], block.results[0])
            for k, result in enumerate(op.results, start=1):
                sources[result] = sources[block.params[k]] = [op.operands[k], block.results[k]]
        elif op.name in PRIMITIVES or op.name == "load":
            sources[op.result] += op.operands
        else:
            roots += op.operands
    return reachable(roots, sources)
