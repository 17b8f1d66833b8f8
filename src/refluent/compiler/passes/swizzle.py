"""Block swizzling: a GPU runs a grid's blocks in bands of 32 rows, and not row by row.

In a matrix product all the blocks of a column read the same data. Row by row, few of them run at
once, and a large operand leaves the cache before the next row asks for it.

    x, y = blockIdx     ->     place = the block's number within its band
                               x, y = place // 32, the band's top + place % 32
"""

from __future__ import annotations

from refluent.compiler.analysis.flow import nested
from refluent.compiler.analysis.uniformity import BLOCK_AXES, OVER_TIME, joint, variations
from refluent.compiler.analysis.waiting import may_spin
from refluent.compiler.ir import BLOCK, GRID_SIZE, Function, Space
from refluent.compiler.passes.rewrite import Rewriter

ROWS = 32  # A large GPU holds about a thousand blocks, which then form a square.


def swizzle_blocks(function: Function) -> Function:
    bounds = function.launch_bounds()
    has_rows = bounds[BLOCK[1]][1] > 0
    if not has_rows or may_spin(function) or not _columns_share_loads(function):
        return function
    b = Rewriter()
    row_in_band = b.term(BLOCK[1]) % ROWS
    top = b.term(BLOCK[1]) - row_in_band
    height = (b.term(GRID_SIZE[1]) - top).apply("min", ROWS).apply("max", 1)
    place = row_in_band * GRID_SIZE[0] + BLOCK[0]
    for index, new in zip(BLOCK, (place // height, top + place % height), strict=False):
        # The clamp changes nothing, but shows later passes how small the number is.
        b.values[index] = new.apply("min", bounds[index][1]).value
    return b.run(function)


def _columns_share_loads(function: Function) -> bool:
    variation, (across, down, _) = variations(function), BLOCK_AXES
    for op, loops in nested(function.body):
        if loops and op.name == "load" and op.array.space is Space.GLOBAL:
            varies = joint(variation, op.indices)
            if varies & across and varies & OVER_TIME and not varies & down:
                return True
    return False
