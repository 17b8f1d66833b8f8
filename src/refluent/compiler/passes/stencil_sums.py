"""Where lanes add to their neighbours' elements, as a stencil's gradient does, they swap instead.

Each lane then adds once for a whole row of the stencil. This is for a stencil that is too costly to
turn into a gather (`derivatives.overwriting`), and atomics limit its speed.

    atomic add dx[j, i - 1], a       ->     s = a of the next lane + b of the one before
    atomic add dx[j, i + 1], b              atomic add dx[j, i], s
                                            at the warp's ends: atomic add dx[j, i ± 32], the rest
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from refluent.compiler.analysis.sites import Site, sites_of
from refluent.compiler.dtypes import I64
from refluent.compiler.ir import THREAD, WARP, Array, Const, Function, Op
from refluent.compiler.passes.formulas import are_inside, own_element
from refluent.compiler.passes.promote import promote, variable
from refluent.compiler.passes.rewrite import Rewriter, Values, zero
from refluent.compiler.terms import Operand, Term

FEWEST_ADDS = 3  # In a row, which become two.

Row = tuple[Array, Site]  # With no shift along `x`.


def sum_along_rows(function: Function, shadows: Collection[Array]) -> Function:
    """The kernel must do nothing with `shadows` but add to them."""
    if (function.fixed_block() or [1])[0] % WARP:
        return function
    rows: dict[Row, dict[Op, int]] = defaultdict(dict)
    for array, sites in sites_of(function, shadows).items():
        for op, site in sites.items():
            x, y, z = site.shift
            if 0 in site.axes and not site.free and abs(x) < WARP // 2:
                rows[array, replace(site, shift=(0, y, z))][op] = x
    b = _Rows({k: x for k, x in rows.items() if len(x) >= FEWEST_ADDS and any(x.values())})
    if not b.held:
        return function
    b.inline(function.body)
    for row, addends in b.addends.items():
        b.finish(*row, addends)
    return promote(replace(function, body=b.block))


class _Rows(Rewriter):
    def __init__(self, rows: dict[Row, dict[Op, int]]) -> None:
        super().__init__()
        self.addends = {
            row: {x: variable(row[0].dtype) for x in shifts.values()}
            for row, shifts in rows.items()
        }
        self.held = {op: self.addends[row][x] for row in rows for op, x in rows[row].items()}

    def rewrite(self, op: Op) -> Values:
        if (held := self.held.get(op)) is None:
            return super().rewrite(op)
        self.store(held, (), self.apply("add", self.load(held, ()), self.new(op.operands[-1])))
        return (zero(op.result.type),)

    def finish(self, array: Array, site: Site, addends: dict[int, Array]) -> None:
        """The warp rotates each addend, and what goes round the end belongs to the next warp."""
        lane = self.term(THREAD[0]) & WARP - 1
        own = beyond = self.term(zero(array.dtype))
        for shift, held in addends.items():
            value, source = self.load(held, ()), lane - shift
            value = self.shuffle("index", value, source.value) if shift else value
            is_inside = source.apply("below", WARP)
            own, beyond = own + is_inside.select(value, 0), beyond + is_inside.select(0, value)
        self.add(array, site, self.term(zero(I64)), own)
        self.add(array, site, (lane < WARP // 2).select(Const(I64, WARP), -WARP), beyond)

    def add(self, array: Array, site: Site, along: Term, total: Term) -> None:
        shifts: list[Operand] = [along, *site.shift[1:]]
        places = zip(own_element(self, array, site.axes, site.plane)[0], site.axes, strict=True)
        indices = [(self.term(x) + shifts[k]).value if isinstance(k, int) else x for x, k in places]

        def add() -> None:
            self.atomic("add", array, indices, total.value)

        self.branch((total.ne(0) & are_inside(self, array, indices)).value, add)
