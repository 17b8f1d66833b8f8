"""The schedules that run all steps in one launch, with the state kept in registers.

A *team* of blocks takes some rows through time. `phases` cuts a step at the points where its
threads exchange data, and `source` writes what the `.cuh` files leave open. The schedules differ in
how a team shares a product:

| Package | Schedules | A block has |
|---|---|---|
| `block` | `block` | a row of its own, and all the weights in registers |
| `sliced` | `cluster`, `grid` | a slice of the features of 8 or 16 rows, and their weights |
| `tiled` | `tiled` | a tile of the weights, which it multiplies with up to 192 rows |

`wavefront` runs the layers of a stack at once, each on one of the first two.
"""

from refluent.recurrent.schedules.persistent.schedule import BLOCK, CLUSTER, GRID, TILED
from refluent.recurrent.schedules.persistent.wavefront import WAVEFRONT

__all__ = ["BLOCK", "CLUSTER", "GRID", "TILED", "WAVEFRONT"]
