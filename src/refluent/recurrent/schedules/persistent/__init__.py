"""The `cluster` and `grid` schedules: all steps in one launch, with the weights kept on the chip.

Both come from one generator, and differ only in how the blocks that share some rows exchange
data. `phases` cuts a step at those exchanges, `layout` spreads it over blocks, warps and memory,
`choice` picks a layout, and `source` writes what the `.cuh` files leave open.
"""

from refluent.recurrent.schedules.persistent.schedule import CLUSTER, GRID

__all__ = ["CLUSTER", "GRID"]
