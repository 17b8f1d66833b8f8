"""Many rows to a team, and a tile of each product to a block. `products.cuh` has the method."""

from __future__ import annotations

from dataclasses import replace

import torch

from refluent.compiler.sizes import ceil_div, round_up
from refluent.recurrent.program import Product, StepProgram
from refluent.recurrent.schedules.chip import Chip
from refluent.recurrent.schedules.persistent.phases import Phase, split_into_phases
from refluent.recurrent.schedules.persistent.teams import (
    MOST_REGISTERS,
    Exchange,
    Layout,
    Team,
    factor_type,
    products_of,
    shape_of,
    widest_of,
)

_WARPS, _CHUNK_BYTES, _INPUT_GRAIN, _OUTPUT_GRAIN = 8, 128, 64, 32
_OUTPUTS, _MOST_ROWS, _TEAMS = (128, 256), (32, 64, 128, 192), (1, 2, 3, 4, 6, 8, 12, 16)
_MOST_SPLITS, _MOST_CHUNKS, _MOST_SUMS = 16, 127, 96
_BARRIER_BYTES, _SLOT_ALIGNMENT = 8 * (_MOST_CHUNKS + 1), 1024
_OPERAND_BYTES_IN_FLIGHT = 80 << 10  # Enough to cover the latency of the L2 cache.
_OVERHEAD_REGISTERS, _MOST_SPILLED_REGISTERS = 32, 24

# In cycles, and bytes that a block moves in one.
_EXCHANGE, _FIRST_CHUNK, _SUMS_LATENCY, _ROW_INSTRUCTION = 2400, 1300, 900, 4
_CHUNK_BARRIER, _COPY_RATE, _SUMS_RATE = 200, 34, 30


def tiled_layouts(program: StepProgram, chip: Chip, _: bool, batch: int) -> list[Layout]:
    products, phases = products_of(program), split_into_phases(program)
    if not products or any(factor_type(program, x) == "float" for x in products):
        return []
    shapes = {
        (min(most, round_up(ceil_div(batch, count), 16)), count)
        for count in _TEAMS
        for most in _MOST_ROWS
    }
    layouts = [
        _layout_for(program, phases, chip, rows, count, ways)
        for rows, count in sorted(shapes)
        for ways in range(1, program.ways + 1)
        if rows * (count - 1) < batch
    ]
    return [x for x in layouts if x and x.spare_registers >= -_MOST_SPILLED_REGISTERS]


def _layout_for(
    program: StepProgram, phases: list[Phase], chip: Chip, rows: int, count: int, ways: int
) -> TiledLayout | None:
    """`count` teams for each way share the chip. A warp has a slice of one row."""
    blocks, groups = chip.processors // (count * ways), ceil_div(widest_of(program), 32)
    if not (most_parts := blocks * _WARPS // rows):
        return None
    parts = ceil_div(groups, ceil_div(groups, most_parts))
    team = Team("grid", blocks, count * ways, rows, parts, lanes=32, grain=32, ways=ways)
    layout = TiledLayout(program, phases, team, chip)
    return layout if len(layout.products) == len(products_of(program)) else None


def _has_warpgroups(chip: Chip) -> bool:
    return chip.capability == (9, 0)


class TiledProduct:
    """A block has so many `outputs`, a `splits`-th of the inputs, and `room` in shared memory."""

    kind = "TiledProduct"
    packed_at = operands_at = sums_at = slots_at = barriers_at = 0

    def __init__(
        self,
        product: Product,
        program: StepProgram,
        rows: int,
        outputs: int,
        splits: int,
        room: int,
    ) -> None:
        self.product, self.rows, self.outputs = product, rows, outputs
        self.factor = factor_type(program, product)
        self.dtype: torch.dtype = program.tensors[product.weight].dtype
        inputs = sum(round_up(vector.width, _INPUT_GRAIN) for vector in product.operands)
        all_chunks = inputs * self.dtype.itemsize // _CHUNK_BYTES
        self.chunks = ceil_div(all_chunks, splits)
        self.splits = ceil_div(all_chunks, self.chunks)
        results = sum(round_up(vector.width, _OUTPUT_GRAIN) for vector in product.results)
        self.tiles = ceil_div(results, outputs)
        self.blocks, self.registers = self.tiles * self.splits, outputs * rows // 256

        weight_chunk, operand_chunk = outputs * _CHUNK_BYTES, rows * _CHUNK_BYTES
        most = self.chunks
        wanted = max(2, min(min(_OPERAND_BYTES_IN_FLIGHT, room // 2) // operand_chunk, 8))
        self.weight_slots = min(most, (room - min(most, wanted) * operand_chunk) // weight_chunk)
        self.operand_slots = min(most, (room - self.weight_slots * weight_chunk) // operand_chunk)
        fewest = min(self.weight_slots, self.operand_slots)
        self.fits = fewest >= min(2, most) and most <= _MOST_CHUNKS
        self.slot_bytes = self.weight_slots * weight_chunk + self.operand_slots * operand_chunk
        self.streamed_bytes = (self.chunks - self.weight_slots) * weight_chunk
        self.packed_bytes = self.blocks * self.chunks * weight_chunk
        self.operand_bytes = self.splits * self.chunks * operand_chunk
        self.sum_bytes = 4 * self.blocks * rows * outputs

    def cycles(self, chip: Chip, teams: int) -> float:
        multiplying = self.chunks * self.outputs * 64 * max(self.rows + 16, 48) / chip.tensor_rate
        if not _has_warpgroups(chip):  # Every warp loads all the operands from shared memory.
            loading = self.chunks * (_WARPS * self.rows + self.outputs + _CHUNK_BARRIER)
            multiplying += loading
        copying = (self.operand_bytes / self.splits + self.streamed_bytes) / _COPY_RATE
        streaming = chip.cycles_to_stream(self.streamed_bytes * self.blocks * teams)
        passing_sums = 2 * self.sum_bytes / self.blocks / _SUMS_RATE
        return _FIRST_CHUNK + _SUMS_LATENCY + max(multiplying, copying, streaming) + passing_sums

    def shape(self) -> list[str]:
        names = (
            "outputs", "tiles", "splits", "chunks", "weight_slots", "operand_slots",
            "packed_at", "operands_at", "sums_at", "slots_at", "barriers_at",
        )  # fmt: skip
        values = {name: getattr(self, name) for name in names}
        return [*shape_of(self.product, "Side", {"Factor": self.factor}, **values), self._wgmma()]

    def _wgmma(self) -> str:
        """64 outputs by all rows by 32 bytes of inputs. It names each register of the sums."""
        count, depth, type = self.rows // 2, 32 // self.dtype.itemsize, self.factor
        names = ", ".join(f"%{n}" for n in range(count))
        sums = ", ".join(f'"+f"(sums[{n}])' for n in range(count))
        untransposed = "" if type == "tf32" else ", 0, 0"
        shape = f"m64n{self.rows}k{depth}.f32.{type}.{type}"
        return (
            f"static RF_INLINE void multiply_add(float (&sums)[{count}], u64 left, u64 right) {{\n"
            f'  asm volatile("wgmma.mma_async.sync.aligned.{shape}'
            f' {{{names}}}, %{count}, %{count + 1}, 1, 1, 1{untransposed};"\n'
            f'               : {sums} : "l"(left), "l"(right));\n}}'
        )


class TiledLayout(Layout):
    """It lacks the products that do not fit. The team keeps only the blocks that have work."""

    passes_sums = True
    products: dict[Product, TiledProduct]

    def __init__(self, program: StepProgram, phases: list[Phase], team: Team, chip: Chip) -> None:
        super().__init__(program, phases, team)
        self.architecture = "sm_90a" if _has_warpgroups(chip) else None
        method = "warpgroups" if _has_warpgroups(chip) else "warps"
        own = [f"tiled/{name}" for name in ("fetching", "tile", method, "products")]
        self.headers = ("grid_link", "reductions", *own)
        for phase in phases[:-1]:
            self.exchanges.append(Exchange())
            self.place_reductions(phase, self.exchanges[-1])
        self.common_bytes = round_up(max(x.common_bytes for x in self.exchanges), 128)
        products = products_of(program)
        fixed = round_up(self.common_bytes + _BARRIER_BYTES * len(products), _SLOT_ALIGNMENT)
        room = (chip.shared_bytes - fixed) // len(products)
        self.products = {x: tiled for x in products if (tiled := self._best(x, room, chip))}

        self.shared_bytes, self.mailbox_bytes = fixed, 2 * self.common_bytes
        blocks = ceil_div(team.parts * team.rows, _WARPS)
        for number, product in enumerate(self.products.values()):
            product.barriers_at = self.common_bytes + number * _BARRIER_BYTES
            product.slots_at, product.packed_at = self.shared_bytes, self.packed_bytes
            product.operands_at = self.mailbox_bytes
            product.sums_at = product.operands_at + 2 * product.operand_bytes
            self.shared_bytes += product.slot_bytes
            self.packed_bytes += product.packed_bytes
            self.mailbox_bytes = product.sums_at + product.sum_bytes
            self.pack_blocks = max(self.pack_blocks, product.blocks * product.chunks)
            blocks = max(blocks, product.blocks)
        self.team = replace(team, blocks=blocks)
        sums = max((product.registers for product in self.products.values()), default=0)
        passing = sums + team.per_thread(*self.fetched_vectors())
        used = _OVERHEAD_REGISTERS + self.lasting_registers() + passing
        self.spare_registers = MOST_REGISTERS - used

    def _best(self, product: Product, room: int, chip: Chip) -> TiledProduct | None:
        team, options = self.team, []
        for outputs in (x for x in _OUTPUTS if x * team.rows // 256 <= _MOST_SUMS):
            whole = TiledProduct(product, self.program, team.rows, outputs, 1, room)
            most = min(team.blocks // whole.tiles, _MOST_SPLITS)
            for splits in {most, most // 2} - {0}:
                options.append(
                    TiledProduct(product, self.program, team.rows, outputs, splits, room)
                )
        fitting = [option for option in options if option.fits]
        return min(fitting, key=lambda x: x.cycles(chip, team.ways), default=None)

    def constants(self) -> dict[str, int]:
        return {"inboxes_at": 0, "common_bytes": self.common_bytes, "own_bytes": 0}

    def cycles(self, chip: Chip, batch: int) -> float:
        step = _EXCHANGE * len(self.exchanges) + _ROW_INSTRUCTION * self.row_instructions()
        step += sum(product.cycles(chip, self.team.ways) for product in self.products.values())
        return self.team.waves(batch) * step
