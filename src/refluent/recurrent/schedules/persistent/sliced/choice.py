"""The layouts of a program that fit a chip."""

from __future__ import annotations

from collections.abc import Iterator

from refluent.compiler.sizes import ceil_div
from refluent.recurrent.program import StepProgram
from refluent.recurrent.schedules.chip import Chip
from refluent.recurrent.schedules.persistent.phases import split_into_phases
from refluent.recurrent.schedules.persistent.sliced.layout import SlicedLayout, sliced_team
from refluent.recurrent.schedules.persistent.teams import Layout, Team, widest_of

_LARGEST_CLUSTER = 16
_SLICES = (8, 16, 24, 32, 48, 64, 96, 128, 256)  # A block's features of the widest vector.
_TILES = (1, 2)  # More rows at once were no faster than another wave of teams.
_MOST_SPILLED_REGISTERS = 64


def cluster_layouts(program: StepProgram, chip: Chip, rounds_shares: bool, _: int) -> list[Layout]:
    return _fitting(program, chip, True, rounds_shares)


def grid_layouts(program: StepProgram, chip: Chip, rounds_shares: bool, _: int) -> list[Layout]:
    return _fitting(program, chip, False, rounds_shares)


def _fitting(
    program: StepProgram, chip: Chip, is_cluster: bool, rounds_shares: bool
) -> list[Layout]:
    phases = split_into_phases(program)
    layouts = (
        SlicedLayout(program, phases, team, chip.shared_bytes, rounds_shares)
        for team in _teams(program, chip, is_cluster)
    )
    return [
        layout
        for layout in layouts
        if layout.shared_bytes <= chip.shared_bytes
        and layout.spare_registers >= -_MOST_SPILLED_REGISTERS
    ]


def _teams(program: StepProgram, chip: Chip, is_cluster: bool) -> Iterator[Team]:
    largest = _LARGEST_CLUSTER if is_cluster else chip.processors
    sizes = {max(2, ceil_div(widest_of(program), features)) for features in _SLICES}
    for blocks in sorted(size for size in sizes if size <= largest):
        if count := chip.clusters(blocks) if is_cluster else chip.processors // blocks:
            ways = min(program.ways, count)
            yield from (sliced_team(is_cluster, blocks, count, tiles, ways) for tiles in _TILES)
