"""One block for each row, with a lane for each feature. It needs no tensor cores."""

from __future__ import annotations

from dataclasses import replace

from refluent.compiler.sizes import ceil_div, round_up
from refluent.recurrent.program import Product, StepProgram
from refluent.recurrent.schedules.chip import Chip
from refluent.recurrent.schedules.persistent.phases import Phase, split_into_phases
from refluent.recurrent.schedules.persistent.teams import (
    MOST_REGISTERS,
    Exchange,
    Layout,
    Team,
    products_of,
    shape_of,
    widest_of,
)

_REPLICAS = (1, 2, 4)
_MOST_THREADS, _MOST_RESIDENT = 512, 16
_PROCESSOR_REGISTERS, _SCHEDULERS = 1 << 16, 4
_OVERHEAD_REGISTERS = 36

# In cycles.
_STEP, _BARRIER, _SHUFFLE, _QUAD = 120, 50, 28, 4


def block_layouts(program: StepProgram, chip: Chip, *_: object) -> list[Layout]:
    phases, layouts = split_into_phases(program), []
    for replicas in _REPLICAS:
        lanes = 32 // replicas
        warps = ceil_div(widest_of(program), lanes)
        if 32 * warps <= _MOST_THREADS:
            team = Team("block", 1, 1, 1, warps, lanes, lanes, 32 * warps, replicas, program.ways)
            layouts.append(BlockLayout(program, phases, team, chip))
    return [layout for layout in layouts if layout.team.count]


class RowProduct:
    """`group` threads share the results of `features` lanes, and each takes `quads` quads."""

    kind, mail_at, packed_at = "RowProduct", 0, 0

    def __init__(self, product: Product, team: Team, group: int) -> None:
        self.product, self.group, self.features = product, group, max(1, group // team.replicas)
        inputs = sum(vector.width for vector in product.operands)
        self.quads = ceil_div(inputs, 4 * group)
        self.mail_bytes = 16 * group * self.quads
        self.terms = min(4, inputs)  # Of each quad.
        sums = len(product.results) * self.features
        self.chains = min(self.terms, 4 // min(4, 1 << (sums - 1).bit_length()))
        self.weights, self.all_quads = sums * self.quads * self.terms, sums * self.quads
        self.stages = group.bit_length() - 1
        halvings = self.features.bit_length() - 1
        shuffles = len(product.results) * (self.features - 1 + self.stages - halvings)
        self.instructions = self.weights + self.quads + 2 * shuffles
        self.loads = _QUAD * self.quads + shuffles  # Cycles of the path to shared memory.

    def cycles(self, team: Team) -> float:
        warps = team.threads // 32
        busy = max(self.instructions * ceil_div(warps, _SCHEDULERS), self.loads * warps)
        return busy + _SHUFFLE * self.stages

    def shape(self) -> list[str]:
        return shape_of(
            self.product,
            "Side",
            {},
            results=len(self.product.results),
            group=self.group,
            features=self.features,
            quads=self.quads,
            terms=self.terms,
            packed_at=self.packed_at,
            chains=self.chains,
            mail_at=self.mail_at,
        )


class BlockLayout(Layout):
    """Its team's `count` is 0 if it does not fit the chip."""

    headers = ("block/fetching", "block/link", "reductions", "block/products")
    products: dict[Product, RowProduct]

    def __init__(self, program: StepProgram, phases: list[Phase], team: Team, chip: Chip) -> None:
        super().__init__(program, phases, team)
        self.products = {product: _shared_best(product, team) for product in products_of(program)}
        for phase in phases[:-1]:
            exchange = replace(self.exchanges[-1]) if self.exchanges else Exchange()
            self.exchanges.append(exchange)
            self.place_reductions(phase, exchange)
            for product in (self.products[x] for x in phase.sent if isinstance(x, Product)):
                product.mail_at = exchange.common_bytes
                exchange.common_bytes += product.mail_bytes
        for product in self.products.values():
            product.packed_at = self.packed_bytes
            self.packed_bytes += 16 * product.all_quads * team.threads
            self.pack_blocks = max(self.pack_blocks, product.all_quads)
        # A layer of a wavefront lags by twice as many steps.
        self.fetched_steps = 4 if program.reads_relayed else 8
        # Its layers share processors, whose instruction caches would not hold them all unrolled.
        is_layer = program.reads_relayed or program.writes_relayed
        self.unrolled_steps = 2 if is_layer else self.fetched_steps
        fetched = len(self.fetched_vectors())
        self.landed_at = 2 * self.exchanges[-1].common_bytes
        landed = 4 * fetched * self.fetched_steps * team.threads // team.replicas
        self.shared_bytes = self.landed_at + landed

        registers = _OVERHEAD_REGISTERS + self.lasting_registers()
        registers += fetched * (1 + self.fetched_steps // team.replicas)
        registers += sum(product.weights for product in self.products.values())
        each_scheduler = _PROCESSOR_REGISTERS // _SCHEDULERS // (32 * round_up(registers, 8))
        resident = min(
            _SCHEDULERS * each_scheduler // (team.threads // 32) * (registers <= MOST_REGISTERS),
            chip.shared_bytes // max(1, self.shared_bytes),
            _MOST_RESIDENT,
        )
        self.team, self.resident_blocks = replace(team, count=resident * chip.processors), resident

    def constants(self) -> dict[str, int]:
        return {
            "common_bytes": self.exchanges[-1].common_bytes,
            "landed_at": self.landed_at,
            "fetched_steps": self.fetched_steps,
        }

    def cycles(self, chip: Chip, batch: int) -> float:
        team, products = self.team, self.products.values()
        waves = team.waves(batch)
        warps = team.threads // 32 * ceil_div(batch * team.ways, waves * chip.processors)
        multiplying = sum(product.instructions for product in products) * 128 / chip.float_rate
        issuing = (self.row_instructions() + multiplying) * ceil_div(warps, _SCHEDULERS)
        loading = warps * sum(product.loads for product in products)
        waiting = _STEP + sum(self._latency(phase) for phase in self.phases if phase.sent)
        return waves * (waiting + max(issuing, loading))

    def _latency(self, phase: Phase) -> int:
        stages = [self.products[x].stages if isinstance(x, Product) else 5 for x in phase.sent]
        return _BARRIER + _SHUFFLE * max(stages)


def _shared_best(product: Product, team: Team) -> RowProduct:
    options = [RowProduct(product, team, 1 << stages) for stages in range(6)]
    fewest = min(option.weights for option in options)
    lean = [option for option in options if option.weights <= max(16, 1.25 * fewest)]
    return min(lean, key=lambda option: option.cycles(team))
