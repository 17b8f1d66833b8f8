"""The arrays of a generated kernel, and the discipline that keeps it free of races.

A written array has `width` cells for each thread. Between two barriers it has one `Use`, which
all threads keep to, so that whatever they do in that stretch cannot race.
"""

from dataclasses import dataclass
from typing import NamedTuple


class Use(NamedTuple):
    """What threads may do with an array.

    - "own": anything, to the cells of the owner `detail`, which is different for each thread.
    - "leader": anything, to any cell, if the condition `detail` holds, as it does for one thread.
    - "read": load any cell.
    - "atomic": apply the atomic `detail` to any cell.
    - "agree": store to any cell the formula `detail` of its owner.
    """

    kind: str
    detail: str = ""


@dataclass(frozen=True)
class Buffer:
    """`space` is "local", "shared", "global", or "block": a global array that blocks divide up."""

    name: str
    space: str
    owners: int  # The threads that can reach a given cell, which is how many have cells in reach.
    all_owners: int
    width: int
    layout: str
    is_float: bool
    atomics: tuple[str, ...]
    row: int = 0  # In the layout "tile", the threads in a row of the block.

    @property
    def shape(self):
        match self.layout:
            case "rows" | "row views":
                return self.all_owners, self.width
            case "columns":
                return self.width, self.all_owners
            case "tile":
                return self.all_owners // self.row, self.row
        return (self.all_owners * self.width,)

    def place(self, owner, cell):
        """The array and the indices of one of an owner's cells, as source."""
        if self.space == "local":
            return self.name, cell
        if self.space == "block":
            owner = f"(b * {self.owners} + {owner})"
        match self.layout:
            case "rows":
                return self.name, f"{owner}, {cell}"
            case "row views":
                return f"{self.name}[{owner}]", cell
            case "columns":
                return self.name, f"{cell}, {owner}"
            case "tile" if owner == "t":
                return self.name, "ty, tx"
            case "tile":
                return self.name, f"{owner} // {self.row}, {owner} % {self.row}"
            case "flat rows":
                return self.name, f"{owner} * {self.width} + {cell}"
            case "flat columns":
                return self.name, f"{cell} * {self.all_owners} + {owner}"
        return self.name, owner

    def element(self, owner, cell):
        return "{}[{}]".format(*self.place(owner, cell))

    def draw_use(self, random):
        if self.space == "local":
            return Use("own")
        me, count = "i" if self.space == "global" else "t", self.owners
        owners = [me] * 4 + [f"({count - 1} - {me})", f"(({me} + 3) % {count})"]
        if count % 2 == 0:
            owners.append(f"({me} ^ 1)")
        if self.space != "block" and not self.layout.startswith("flat"):
            owners.append(f"({me} - {count})")
        formula = "math.sin(x[{0} % x.size]) * p" if self.is_float else "{0} * 3"
        uses = {
            Use("own", random.choice(owners)): 6,
            Use("leader", f"{me} == {random.choice((0, count - 1))}"): 0.5,
            Use("read"): 0 if self.space == "global" else 6,
            Use("atomic", random.choice(self.atomics)): 3,
            Use("agree", formula): 0.7,
        }
        return random.choices(list(uses), list(uses.values()))[0]
