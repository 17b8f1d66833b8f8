"""The `wavefront` schedule: the layers of a stack run at once, each a few steps behind the last.

Each layer is a launch of its own, which may start as soon as all blocks of the one before have. So
whatever it waits for is already under way. It reads what the layers below pass on from a relay, as
the numbers arrive: see `relayed` in `vectors.cuh`.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from refluent import runtime
from refluent.backends import device_for
from refluent.recurrent.program import StepProgram
from refluent.recurrent.schedules.base import Runner
from refluent.recurrent.schedules.chip import Chip, chip_of
from refluent.recurrent.schedules.persistent.launching import launch_all
from refluent.recurrent.schedules.persistent.schedule import BLOCK, CLUSTER, layout_loader
from refluent.recurrent.schedules.persistent.teams import Layout


class WavefrontSchedule:
    name = "wavefront"

    def refusal(self, program: StepProgram, device: torch.device) -> str | None:
        if program.ways > 1:
            return "it runs in one direction"
        for layer in program.layers or (program,):
            if reason := CLUSTER.refusal(layer, device):
                return reason
        return None

    def nanoseconds(self, program: StepProgram, device: torch.device, batch: int) -> float:
        """That of the slowest layer, which shares the chip with the others."""
        chip, layers = chip_of(device_for(device)), program.layers or (program,)
        rows = batch * len(layers)
        return max(fastest_layer(x, chip, rows).nanoseconds(chip, rows) for x in layers)

    def nanoseconds_in_turn(self, program: StepProgram, device: torch.device, batch: int) -> float:
        """If each layer had the chip to itself, and ran when the one below had ended."""
        chip, layers = chip_of(device_for(device)), program.layers or (program,)
        return sum(fastest_layer(x, chip, batch).nanoseconds(chip, batch) for x in layers)

    def prepare(self, program: StepProgram, device: torch.device) -> Runner:
        layers = program.layers or (program,)
        loaders = [layout_loader(device, functools.partial(fastest_layer, x)) for x in layers]

        def run(tensors: Sequence[torch.Tensor], steps: int, batch: int) -> None:
            if program.layers:
                shape = steps, batch, program.relay_width
                tensors = [*tensors, torch.full(shape, -1, dtype=torch.int32, device=device)]
            parts = [x(batch * len(layers)).launches(tensors, steps, batch) for x in loaders]
            for pack in (x for packs, _, _ in parts for x in packs):
                runtime.call(launch_all, [pack])
            # As one call, so that nothing comes between the launches that overlap.
            runtime.call(launch_all, [x for _, loops, _ in parts for x in loops])

        return run


def fastest_layer(layer: StepProgram, chip: Chip, batch: int) -> Layout:
    layouts = [
        x.fastest(layer, chip, batch) for x in (BLOCK, CLUSTER) if not x.refusal_on(layer, chip)
    ]
    return min(layouts, key=lambda layout: layout.nanoseconds(chip, batch))


WAVEFRONT = WavefrontSchedule()
