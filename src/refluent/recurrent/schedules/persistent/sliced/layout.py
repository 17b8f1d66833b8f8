"""Where everything lies: rows and features over threads, weights over warps, bytes in memory.

The `.cuh` files say what the regions and strides here are for.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from refluent.compiler.sizes import ceil_div, round_up
from refluent.recurrent.program import Product, StepProgram
from refluent.recurrent.schedules.chip import Chip
from refluent.recurrent.schedules.persistent.phases import Phase
from refluent.recurrent.schedules.persistent.teams import (
    MOST_REGISTERS,
    TYPE_NAMES,
    Exchange,
    Layout,
    Team,
    factor_type,
    products_of,
    shape_of,
)

THREADS = 256
WARPS = THREADS // 32
TILE_ROWS = 8  # The columns of a tensor core's right factor.
BAND, CHUNK_BYTES, PIECE_BYTES = 32, 64, 16
FRAGMENT_REGISTERS = 4
FRAGMENT_BYTES = 4 * FRAGMENT_REGISTERS * THREADS
ZEROS_AT, BARRIERS_AT, INBOXES_AT = 0, PIECE_BYTES, 128  # The start of shared memory.

_OVERHEAD_REGISTERS = 28  # Counters, and the temporaries of maps.

# In cycles. The parts of a step hardly overlap, so their times add up.
_CLUSTER_EXCHANGE, _CLUSTER_BLOCK, _GRID_EXCHANGE = 400, 30, 2400
_ROW_INSTRUCTION, _SPILLED_REGISTER = 3.2, 30
_FRAGMENT, _SPLIT_FRAGMENT, _STORED_FRAGMENT = 18, 65, 20
_FRAGMENT_MULTIPLY_ADDS = WARPS * 16 * 16 * TILE_ROWS
_CLUSTER_KILOBYTE, _GRID_COMMON_KILOBYTE, _GRID_OWN_KILOBYTE = 4.2, 2.6, 5.1
_GROUP_PROCESSORS = 16.5  # They share their bandwidth. A cluster lies in one group.


def sliced_team(is_cluster: bool, blocks: int, count: int, tiles: int, ways: int = 1) -> Team:
    """It runs `tiles` tiles of rows, and each block has one slice of all of them."""
    rows, link = TILE_ROWS * tiles, "cluster" if is_cluster else "grid"
    return Team(link, blocks, count, rows, blocks, THREADS // rows, grain=8, ways=ways)  # type: ignore[arg-type]


class ProductLayout:
    """One block's part of a product. The layout gives it registers and places in memory."""

    in_registers = mail_at = stored_at = packed_at = 0

    def __init__(
        self, product: Product, program: StepProgram, team: Team, rounds_shares: bool
    ) -> None:
        self.product, self.factor = product, factor_type(program, product)
        self.dtype = program.tensors[product.weight].dtype
        self.splits = self.dtype is torch.float32 and not program.allow_tf32
        size, rows = self.dtype.itemsize, team.rows
        self.share_dtype = self.dtype if rounds_shares else torch.float32
        operands, results = team.slots(*product.operands), team.slots(*product.results)
        self.gathers = operands * size <= results * self.share_dtype.itemsize
        self.kind = "GatheringProduct" if self.gathers else "ScatteringProduct"

        self.inputs = operands * (team.blocks if self.gathers else 1)
        self.outputs = results * (1 if self.gathers else team.blocks)
        bands, chunks = ceil_div(self.outputs, BAND), ceil_div(self.inputs * size, CHUNK_BYTES)
        self.output_warps, self.input_warps = _warp_grid(bands, chunks, self.gathers)
        self.bands = ceil_div(bands, self.output_warps)
        self.chunks = ceil_div(chunks, self.input_warps)
        self.fragments = 4 * self.bands * self.chunks

        # Strides of an odd number of pieces keep the rows in different banks.
        self.operand_stride = self.inputs * size | PIECE_BYTES
        self.sum_stride = results + PIECE_BYTES // 4
        if self.gathers:
            self.received_bytes = rows * self.inputs * size
            self.mail_bytes = rows * self.operand_stride
            self.scratch_bytes = self.input_warps * rows * self.sum_stride * 4
            self.outbox_bytes = operands * size
        else:
            self.received_bytes = self.mail_bytes = rows * self.outputs * self.share_dtype.itemsize
            self.scratch_bytes = rows * self.operand_stride
            self.outbox_bytes = 0

    def cycles(self, team: Team, chip: Chip, neighbours: float) -> float:
        """`neighbours` is how many blocks share this one's bandwidth."""
        slowdown = max(1, _FRAGMENT_MULTIPLY_ADDS / chip.tensor_rate / _FRAGMENT)
        each = slowdown * (_SPLIT_FRAGMENT if self.splits else _FRAGMENT) * team.rows / TILE_ROWS
        loading = _STORED_FRAGMENT * (self.fragments - self.in_registers)
        through_memory = _GRID_COMMON_KILOBYTE if self.gathers else _GRID_OWN_KILOBYTE
        kilobyte = _CLUSTER_KILOBYTE if team.link == "cluster" else through_memory
        return each * self.fragments + loading + kilobyte * neighbours * self.received_bytes / 1024

    def shape(self) -> list[str]:
        names = (
            "gathers", "splits", "outputs", "inputs", "output_warps", "input_warps", "bands",
            "chunks", "operand_stride", "sum_stride", "in_registers", "mail_at", "stored_at",
            "packed_at",
        )  # fmt: skip
        types = {"Factor": self.factor, "Share": TYPE_NAMES[self.share_dtype]}
        return shape_of(self.product, "Slots", types, **{x: getattr(self, x) for x in names})


class SlicedLayout(Layout):
    """A program on a team, within `shared_limit` bytes of shared memory if that can be done.

    With `rounds_shares`, a block rounds its share of a product to the weights' dtype to send it.
    """

    link = "LinkWithScratch"
    products: dict[Product, ProductLayout]

    def __init__(
        self,
        program: StepProgram,
        phases: list[Phase],
        team: Team,
        shared_limit: int,
        rounds_shares: bool = False,
    ) -> None:
        super().__init__(program, phases, team)
        self.is_cluster = team.link == "cluster"
        link = "sliced/cluster_link" if self.is_cluster else "grid_link"
        own = [f"sliced/{name}" for name in ("fetching", "matrices", "products", "packing")]
        self.headers = (link, "reductions", *own)
        self.products = {
            x: ProductLayout(x, program, team, rounds_shares) for x in products_of(program)
        }
        self._place_mail()
        self._place_buffers()
        self._place_weights(shared_limit)
        self._place_in_workspace()

    def constants(self) -> dict[str, int]:
        names = (
            "common_bytes", "own_bytes", "outbox_at", "outbox_stride", "scratch_at", "scratch_bytes"
        )  # fmt: skip
        fixed = {"zeros_at": ZEROS_AT, "barriers_at": BARRIERS_AT, "inboxes_at": INBOXES_AT}
        return fixed | {name: getattr(self, name) for name in names}

    def cycles(self, chip: Chip, batch: int) -> float:
        team = self.team
        blocks = min(ceil_div(batch, team.rows) * team.ways, team.count) * team.blocks
        neighbours = max(
            blocks / chip.processors * _GROUP_PROCESSORS, team.blocks * self.is_cluster
        )
        exchanges = sum(exchange.received_bytes > 0 for exchange in self.exchanges)
        in_cluster = _CLUSTER_EXCHANGE + _CLUSTER_BLOCK * team.blocks
        step: float = exchanges * (in_cluster if self.is_cluster else _GRID_EXCHANGE)
        step += _ROW_INSTRUCTION * self.row_instructions()
        step += _SPILLED_REGISTER * max(0, -self.spare_registers)
        step += sum(product.cycles(team, chip, neighbours) for product in self.products.values())
        return step * team.waves(batch)

    def _place_mail(self) -> None:
        """An inbox holds what all blocks get, and then what is for this block alone."""
        for phase in self.phases[:-1]:
            exchange = Exchange()
            if self.is_cluster and self.exchanges:  # There, each has a place of its own.
                exchange = replace(self.exchanges[-1], received_bytes=0)
            self.exchanges.append(exchange)
            self.place_reductions(phase, exchange)
            for product in (self.products[x] for x in phase.sent if isinstance(x, Product)):
                exchange.received_bytes += product.received_bytes
                if product.gathers:
                    product.mail_at = exchange.common_bytes
                    exchange.common_bytes += product.mail_bytes
                else:
                    product.mail_at = exchange.own_bytes
                    exchange.own_bytes += product.mail_bytes
        self.common_bytes = _aligned(max(exchange.common_bytes for exchange in self.exchanges))
        self.own_bytes = _aligned(max(exchange.own_bytes for exchange in self.exchanges))
        for product in self.products.values():
            product.mail_at += 0 if product.gathers else self.common_bytes

    def _place_buffers(self) -> None:
        team, products = self.team, self.products.values()
        inboxes = 2 if self.is_cluster and len(self.exchanges) == 1 else 1
        self.outbox_stride = max((product.outbox_bytes for product in products), default=0)
        self.scratch_bytes = _aligned(
            max((product.scratch_bytes for product in products), default=0)
        )
        self.outbox_at = INBOXES_AT + inboxes * (self.common_bytes + self.own_bytes)
        self.scratch_at = self.outbox_at + team.rows * self.outbox_stride
        self.shared_bytes = self.scratch_at + 2 * self.scratch_bytes

    def _place_weights(self, shared_limit: int) -> None:
        """They get the registers that the rest can spare, and more if shared memory is full."""
        self.spare_registers = MOST_REGISTERS - self._working_registers()
        fragments = sum(product.fragments for product in self.products.values())
        storable = max(0, shared_limit - self.shared_bytes) // FRAGMENT_BYTES
        to_hold = max(0, self.spare_registers // FRAGMENT_REGISTERS, fragments - storable)
        for product in self.products.values():
            product.in_registers = min(product.fragments, to_hold)
            product.stored_at = self.shared_bytes
            to_hold -= product.in_registers
            self.spare_registers -= product.in_registers * FRAGMENT_REGISTERS
            self.shared_bytes += (product.fragments - product.in_registers) * FRAGMENT_BYTES

    def _working_registers(self) -> int:
        team, products = self.team, self.products.values()
        fetched = 2 * team.per_thread(*self.fetched_vectors())
        sums = 2 * team.rows + 16 * any(product.splits for product in products)
        return _OVERHEAD_REGISTERS + self.lasting_registers() + fetched + 8 * len(products) + sums

    def _place_in_workspace(self) -> None:
        blocks = self.team.blocks
        for product in self.products.values():
            product.packed_at = self.packed_bytes
            self.packed_bytes += blocks * product.fragments * FRAGMENT_BYTES
            self.pack_blocks = max(self.pack_blocks, blocks * product.fragments)
        if not self.is_cluster:
            self.mailbox_bytes = 2 * (self.common_bytes + blocks * self.own_bytes)


def _warp_grid(bands: int, chunks: int, may_split_inputs: bool) -> tuple[int, int]:
    """The warps along the outputs and the inputs that leave the busiest with the least to do."""
    grids = [
        (output_warps, input_warps)
        for output_warps in range(1, WARPS + 1)
        for input_warps in range(1, WARPS // output_warps + 1 if may_split_inputs else 2)
    ]

    def work(grid: tuple[int, int]) -> float:
        adding_up = grid[1] * bands / 8
        return ceil_div(bands, grid[0]) * ceil_div(chunks, grid[1]) + adding_up

    return min(grids, key=work)


def _aligned(size: int) -> int:
    return round_up(size, 128)
