"""Picks the layout that should run a batch soonest, by a rough count of a step's clock cycles."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from refluent.recurrent.program import Map, Product, Read, StepProgram, Write
from refluent.recurrent.schedules.persistent.layout import (
    FRAGMENT_BYTES,
    Layout,
    ProductLayout,
    Team,
    ceil_div,
)
from refluent.recurrent.schedules.persistent.phases import split_into_phases

LARGEST_CLUSTER = 16

# The tiles and slabs that a team may have. Each is a compilation, so there are few.
_CLUSTER_ROWS = ((1, 1), (1, 2), (1, 3), (1, 5), (2, 2))
_GRID_ROWS = ((1, 1), (2, 1), (4, 1), (2, 2))


@dataclass(frozen=True)
class Chip:
    """What a layout must fit. `clusters(size)` is how many run at once, a block to a processor."""

    processors: int
    shared_bytes: int
    clusters: Callable[[int], int]


def fitting_layouts(program: StepProgram, chip: Chip, is_cluster: bool) -> list[Layout]:
    """The layouts to choose from, which are none if the program is too large."""
    phases = split_into_phases(program)
    layouts = (Layout(program, phases, team) for team in _teams(program, chip, is_cluster))
    return [
        layout
        for layout in layouts
        if layout.shared_bytes <= chip.shared_bytes and layout.spare_registers >= 0
    ]


def cycles(layout: Layout, batch: int) -> float:
    """About how long one step of `batch` rows takes."""
    team = layout.team
    latency, bytes_per_cycle = (500, 24) if team.is_cluster else (2200, 28)
    exchanges = [exchange for exchange in layout.exchanges if exchange.received_bytes]
    transfer = sum(exchange.received_bytes for exchange in exchanges) / bytes_per_cycle
    work = _row_cycles(layout) + sum(_product_cycles(p, team) for p in layout.products.values())
    alone = work + transfer + latency * len(exchanges)
    step = max(alone, team.slabs * max(work, transfer)) if team.is_cluster else team.slabs * alone
    return step * ceil_div(batch, team.rows * team.count)


def _teams(program: StepProgram, chip: Chip, is_cluster: bool) -> Iterator[Team]:
    vectors = [vector for operation in program.body for vector in operation.results]
    widest = max((vector.width for vector in vectors), default=1)
    largest = LARGEST_CLUSTER if is_cluster else chip.processors
    slices = (8, 16, 24, 32, 48, 64, 96, 128, 256)
    sizes = {max(2, ceil_div(widest, size)) for size in slices}
    for blocks in sorted(size for size in sizes if size <= largest):
        if count := chip.clusters(blocks) if is_cluster else chip.processors // blocks:
            for tiles, slabs in _CLUSTER_ROWS if is_cluster else _GRID_ROWS:
                yield Team(is_cluster, blocks, count, tiles, slabs)


def _row_cycles(layout: Layout) -> float:
    instructions = 0
    for operation in layout.program.body:
        if isinstance(operation, Map):
            each = 1.5 * len(operation.function.body.ops)
            instructions += layout.team.per_thread(operation.results[0]) * each
        elif isinstance(operation, Read | Write | Product):
            instructions += 4 * layout.team.per_thread(*operation.operands, *operation.results)
    return 150 + 2 * instructions


def _product_cycles(product: ProductLayout, team: Team) -> float:
    multiplying = 13 * product.fragments * team.tiles * (3 if product.splits else 1)
    loading = (product.fragments - product.in_registers) * FRAGMENT_BYTES / 128
    return 100 + max(multiplying, loading)
