"""What all persistent kernels share: which thread has which feature, and what a layout tells."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, Protocol

import torch

from refluent.compiler.sizes import ceil_div, round_up
from refluent.recurrent.program import Map, Product, Read, RowReduce, StepProgram, Vector, Write
from refluent.recurrent.schedules.chip import Chip
from refluent.recurrent.schedules.persistent.phases import Phase, is_constant

TYPE_NAMES = {
    torch.bool: "u8",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "float",
}
MOST_REGISTERS = 255


@dataclass(frozen=True)
class Team:
    """`blocks` blocks of `threads` that run `rows` rows. The device holds `count` teams at once.

    Attributes:
        link: How its blocks exchange data. Those of a "grid" must all be resident.
        parts: Into how many slices a row's features are cut. Each has a multiple of `grain`.
        lanes: How many neighbouring threads share a slice.
        replicas: How many neighbouring threads stand for each lane, and hold the same numbers.
        ways: 2 if a launch has teams for both directions of time.
    """

    link: Literal["block", "cluster", "grid"]
    blocks: int
    count: int
    rows: int
    parts: int
    lanes: int
    grain: int
    threads: int = 256
    replicas: int = 1
    ways: int = 1

    def slots(self, *vectors: Vector) -> int:
        """How many features of these vectors each slice holds, padding included."""
        return sum(round_up(ceil_div(vector.width, self.parts), self.grain) for vector in vectors)

    def per_thread(self, *vectors: Vector) -> int:
        """How many registers these vectors take."""
        return sum(ceil_div(self.slots(vector), self.lanes) for vector in vectors)

    def waves(self, batch: int) -> int:
        """How many teams have to run one after another."""
        teams = ceil_div(batch, self.rows)
        if self.link == "grid":
            return ceil_div(teams, self.count // self.ways)
        return ceil_div(teams * self.ways, self.count)


@dataclass
class Exchange:
    """How much each block receives from one phase, and where that ends in the parts of an inbox."""

    received_bytes: int = 0
    common_bytes: int = 0
    own_bytes: int = 0


class PlacedProduct(Protocol):
    """One block's part of a product. `kind` is the C++ class that takes `shape` as its `Shape`."""

    kind: str

    def shape(self) -> list[str]: ...


class Layout(ABC):
    """A program on a team.

    Attributes:
        headers: The `.cuh` files that say how it reads sequences, links threads and multiplies.
        link: The C++ class of the team's link.
        passes_sums: Whether products `multiply` first, and then `receive` their sums from afar.
        reductions_at: Where each reduction's partial results lie in an inbox.
        packed_bytes, pack_blocks: The size of the rearranged weights, and of the launch for that.
        mailbox_bytes: The global memory through which a team exchanges data.
        resident_blocks: How many must fit a processor's registers.
    """

    headers: tuple[str, ...]
    link, passes_sums = "Link", False
    architecture: str | None = None  # If its code is for one kind of chip alone.
    products: Mapping[Product, PlacedProduct]
    shared_bytes = packed_bytes = pack_blocks = mailbox_bytes = 0
    unrolled_steps = resident_blocks = 1

    def __init__(self, program: StepProgram, phases: list[Phase], team: Team) -> None:
        self.program, self.phases, self.team = program, phases, team
        self.exchanges: list[Exchange] = []
        self.reductions_at: dict[RowReduce, int] = {}

    @abstractmethod
    def constants(self) -> dict[str, int]:
        """Those that its own headers need."""

    @abstractmethod
    def cycles(self, chip: Chip, batch: int) -> float:
        """About how long a step of `batch` rows takes, for the directions of one launch."""

    def nanoseconds(self, chip: Chip, batch: int) -> float:
        return self.cycles(chip, batch) / chip.gigahertz * (self.program.ways // self.team.ways)

    def place_reductions(self, phase: Phase, exchange: Exchange) -> None:
        size = round_up(4 * self.team.rows * self.team.parts, 16)
        for operation in phase.sent:
            if isinstance(operation, RowReduce):
                self.reductions_at[operation] = exchange.common_bytes
                exchange.common_bytes += size
                exchange.received_bytes += size

    def row_instructions(self) -> float:
        """About how many each thread issues in a step, apart from the products' own."""
        count, per_thread = 0.0, self.team.per_thread
        for operation in self.program.body:
            if isinstance(operation, Map):
                count += 1.5 * len(operation.function.body.ops) * per_thread(operation.results[0])
            elif isinstance(operation, Read | Write | Product):
                count += 4 * per_thread(*operation.operands, *operation.results)
        return count

    def fetched_vectors(self) -> list[Vector]:
        return [read.result for phase in self.phases for read in phase.reads]

    def lasting_registers(self) -> int:
        """Those of constants, cursors, and the most vectors that live through an exchange."""
        program, team = self.program, self.team
        reads = [x for x in program.body if isinstance(x, Read) and is_constant(x, program)]
        cursors = sum(len({access[1:] for access in phase.accesses()}) for phase in self.phases)
        needed, most = {state.next for state in program.states}, 0
        for phase, before in zip(self.phases[:0:-1], self.phases[-2::-1], strict=True):
            operations = [*phase.urgent, *phase.sent, *phase.deferred, *phase.writes]
            needed.update(operand for operation in operations for operand in operation.operands)
            for operation in (*before.sent, *phase.reads, *phase.urgent, *phase.deferred):
                needed.difference_update(operation.results)
            most = max(most, team.per_thread(*needed))
        return team.per_thread(*[read.result for read in reads]) + 2 * cursors + most


def products_of(program: StepProgram) -> list[Product]:
    return [operation for operation in program.body if isinstance(operation, Product)]


def widest_of(program: StepProgram) -> int:
    vectors = [vector for operation in program.body for vector in operation.results]
    return max((x.width for x in (*vectors, *(x.value for x in program.states))), default=1)


def factor_type(program: StepProgram, product: Product) -> str:
    """What tensor cores multiply."""
    dtype = program.tensors[product.weight].dtype
    return "tf32" if dtype is torch.float32 and program.allow_tf32 else TYPE_NAMES[dtype]


def shape_of(product: Product, side: str, types: dict[str, str], **values: int) -> list[str]:
    """The members of a product's `Shape`. `side` is the template that takes its vectors' widths."""
    for name, vectors in (("Operands", product.operands), ("Results", product.results)):
        types = {**types, name: f"{side}<{', '.join(str(vector.width) for vector in vectors)}>"}
    aliases = [f"using {name} = {type};" for name, type in types.items()]
    return [*aliases, *declared("static constexpr", {"heads": product.blocks, **values}.items())]


def declared(qualifiers: str, values: Iterable[tuple[str, int]]) -> list[str]:
    return [
        f"{qualifiers} {type(value).__name__} {name.upper()} = {str(value).lower()};"
        for name, value in values
    ]
