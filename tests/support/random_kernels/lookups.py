"""Reads of several channels of a row of `bank`, whose gradients are adds to adjacent elements."""

import math

from support.random_kernels.program import Argument
from support.random_kernels.statements import under


class Lookups:
    """A part of the kernel's generator. Its statements are those of a feature grid."""

    def draw_bank(self):
        self.bank_rows, self.channels = self.between(5, 11), self.pick(2, 3, 4, 4, 6, 8)
        self.bank_is_flat = self.chance(0.3)
        shape = self.bank_rows, self.channels
        return [Argument("bank", (math.prod(shape),) if self.bank_is_flat else shape, active=True)]

    def lookup(self, scope):
        if scope.function:
            return None
        row, target = self.fresh("o"), self.pick(*scope.floats)
        lines = [f"{row} = {self.index(scope, self.bank_rows - 1)}"]
        channels = [*range(self.pick(0, 0, 0, 1), self.channels), *[0] * self.chance(0.15)]
        if self.chance(0.4):
            self.random.shuffle(channels)
        for channel in channels:
            for corner in (row, f"({row} + 1)")[: 1 + self.bank_rows % 2]:
                flat = f"{corner} * {self.channels} + {channel}"
                element = f"bank[{flat if self.bank_is_flat else f'{corner}, {channel}'}]"
                update = [f"{target} = 0.8 * {target} + 0.1 * math.sin({element} + {channel})"]
                lines += (
                    under(f"if {self.condition(scope)}:", update) if self.chance(0.04) else update
                )
        return lines
