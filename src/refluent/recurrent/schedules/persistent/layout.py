"""Where everything lies: rows and features over threads, weights over warps, bytes in memory.

The `.cuh` files say what the regions and strides here are for.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from refluent.recurrent.program import Product, Read, RowReduce, StepProgram, Vector
from refluent.recurrent.schedules.persistent.phases import Phase, is_constant

THREADS = 256
WARPS = THREADS // 32
TILE_ROWS = 8  # The columns of a tensor core's right factor.
BAND, CHUNK_BYTES, PIECE_BYTES = 32, 64, 16
FRAGMENT_REGISTERS = 4
FRAGMENT_BYTES = 4 * FRAGMENT_REGISTERS * THREADS
COUNTER_BYTES = 128  # A cache line each.
ZEROS_AT, BARRIERS_AT, INBOXES_AT = 0, PIECE_BYTES, 128  # The start of shared memory.

_REGISTERS = 255
_OVERHEAD_REGISTERS = 28  # Counters, and the temporaries of maps.


@dataclass(frozen=True)
class Team:
    """`blocks` blocks that run `tiles` tiles of rows. The device holds `count` teams at once."""

    is_cluster: bool
    blocks: int
    count: int
    tiles: int = 1

    @property
    def rows(self) -> int:
        return TILE_ROWS * self.tiles

    def slots(self, *vectors: Vector) -> int:
        """How many features of these vectors each block holds, padding included."""
        return sum(round_up(ceil_div(vector.width, self.blocks), 8) for vector in vectors)

    def per_thread(self, *vectors: Vector) -> int:
        """How many registers these vectors take."""
        return sum(ceil_div(self.slots(vector) * self.rows, THREADS) for vector in vectors)


class ProductLayout:
    """One block's part of a product. The layout gives it registers and places in memory."""

    in_registers = mail_at = stored_at = packed_at = 0

    def __init__(
        self, product: Product, program: StepProgram, team: Team, rounds_shares: bool
    ) -> None:
        self.product = product
        self.dtype = program.tensors[product.weight].dtype
        self.splits = self.dtype is torch.float32 and not program.allow_tf32
        size, rows = self.dtype.itemsize, team.rows
        self.share_dtype = self.dtype if rounds_shares else torch.float32
        operands, results = team.slots(*product.operands), team.slots(*product.results)
        self.gathers = operands * size <= results * self.share_dtype.itemsize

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


@dataclass
class Exchange:
    """How much each block receives from one phase, and where that ends in the parts of an inbox."""

    received_bytes: int = 0
    common_bytes: int = 0
    own_bytes: int = 0


class PersistentLayout:
    """A program on a team, within `shared_limit` bytes of shared memory if that can be done.

    With `rounds_shares`, a block rounds its share of a product to the weights' dtype to send it.
    """

    def __init__(
        self,
        program: StepProgram,
        phases: list[Phase],
        team: Team,
        shared_limit: int,
        rounds_shares: bool = False,
    ) -> None:
        self.program, self.phases, self.team = program, phases, team
        self.products = {
            operation: ProductLayout(operation, program, team, rounds_shares)
            for operation in program.body
            if isinstance(operation, Product)
        }
        self.reductions_at: dict[RowReduce, int] = {}
        self._place_mail()
        self._place_buffers()
        self._place_weights(shared_limit)
        self._place_in_workspace()

    def _place_mail(self) -> None:
        """An inbox holds what all blocks get, and then what is for this block alone."""
        self.exchanges: list[Exchange] = []
        for phase in self.phases[:-1]:
            exchange = Exchange()
            if self.team.is_cluster and self.exchanges:  # There, each has a place of its own.
                exchange = replace(self.exchanges[-1], received_bytes=0)
            self.exchanges.append(exchange)
            for operation in phase.sent:
                if isinstance(operation, RowReduce):
                    size = 4 * self.team.rows * self.team.blocks
                    self.reductions_at[operation] = exchange.common_bytes
                    exchange.common_bytes += size
                    exchange.received_bytes += size
                    continue
                product = self.products[operation]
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
        inboxes = 2 if team.is_cluster and len(self.exchanges) == 1 else 1
        self.outbox_stride = max((product.outbox_bytes for product in products), default=0)
        self.scratch_bytes = _aligned(
            max((product.scratch_bytes for product in products), default=0)
        )
        self.outbox_at = INBOXES_AT + inboxes * (self.common_bytes + self.own_bytes)
        self.scratch_at = self.outbox_at + team.rows * self.outbox_stride
        self.shared_bytes = self.scratch_at + 2 * self.scratch_bytes

    def _place_weights(self, shared_limit: int) -> None:
        """They get the registers that the rest can spare, and more if shared memory is full."""
        self.spare_registers = _REGISTERS - self._working_registers()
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
        program, team = self.program, self.team
        reads = [operation for operation in program.body if isinstance(operation, Read)]
        constants = team.per_thread(*[read.result for read in reads if is_constant(read, program)])
        fetched = team.per_thread(*[read.result for phase in self.phases for read in phase.reads])
        cursors = sum(len({access[1:] for access in phase.accesses()}) for phase in self.phases)
        addresses = 2 * cursors + 8 * len(self.products)
        sums = 16 * team.tiles + 16 * any(product.splits for product in self.products.values())
        kept = team.per_thread(*self._kept_vectors())
        return _OVERHEAD_REGISTERS + constants + 2 * fetched + addresses + sums + kept

    def _kept_vectors(self) -> list[Vector]:
        """The vectors that live through an exchange, at the one where they are most."""
        needed = {state.next for state in self.program.states}
        kept = []
        for phase, before in zip(self.phases[:0:-1], self.phases[-2::-1], strict=True):
            operations = [*phase.urgent, *phase.sent, *phase.deferred, *phase.writes]
            needed.update(operand for operation in operations for operand in operation.operands)
            for operation in (*before.sent, *phase.reads, *phase.urgent, *phase.deferred):
                needed.difference_update(operation.results)
            kept.append(list(needed))
        return max(kept, key=lambda vectors: self.team.per_thread(*vectors))

    def _place_in_workspace(self) -> None:
        team = self.team
        self.counters_at = 0
        for product in self.products.values():
            product.packed_at = self.counters_at
            self.counters_at += team.blocks * product.fragments * FRAGMENT_BYTES
        self.counters = 0 if team.is_cluster else team.count
        self.mailboxes_at = self.counters_at + self.counters * COUNTER_BYTES
        mailbox_bytes = self.common_bytes + team.blocks * self.own_bytes
        self.workspace_bytes = self.mailboxes_at + 2 * self.counters * mailbox_bytes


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


def ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple


def _aligned(size: int) -> int:
    return round_up(size, 128)
