"""Writes the C++ of a layout: its constants, its maps, and the `Step` that `loop.cuh` runs."""

from __future__ import annotations

import functools
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path

from refluent.backends import cuda
from refluent.compiler.c_printer import APPROXIMATIONS, print_function
from refluent.compiler.passes.flatten import lower_scalar
from refluent.recurrent.program import Map, Product, Read, Relay, Segment, Vector, Weight, Write
from refluent.recurrent.schedules.persistent.phases import Phase, is_constant
from refluent.recurrent.schedules.persistent.teams import TYPE_NAMES, Layout, declared

PACK_KERNEL, RUN_KERNEL = "refluent_pack_weights", "refluent_run_steps"
COUNTER_BYTES = 128  # A cache line for each team's.

_HERE = Path(__file__).parent


def write_source(layout: Layout) -> str:
    """Both kernels of `loop.cuh`, to be compiled after a GPU target's prelude."""
    writer = _Writer(layout)
    parts = [
        _read(Path(cuda.__file__).with_name("instructions.cuh")),
        *writer.constants(),
        *map(_header, ("vectors", "weights", *layout.headers)),
        *writer.map_functions(),
        *writer.shapes(),
        writer.tensors(),
        writer.step(),
        _header("loop"),
    ]
    return "\n".join(parts)


class _Writer:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.program = program = layout.program
        self.numbers = {operation: number for number, operation in enumerate(program.body)}
        self.cursors: dict[str, tuple[int, int]] = {}
        self.cursor_of: dict[Read | Write, str] = {}
        for number, phase in enumerate(layout.phases):
            for access, tensor, width in phase.accesses():
                name = f"{type(access).__name__.lower()}_t{tensor}_width{width}_phase{number}"
                self.cursors[name], self.cursor_of[access] = (tensor, width), name

    # What comes before the step

    def constants(self) -> list[str]:
        layout, team = self.layout, self.layout.team
        names = "threads", "blocks", "rows", "parts", "lanes", "grain", "replicas", "ways"
        values = {name: getattr(team, name) for name in names} | {
            "last_phase": len(layout.phases) - 1,
            "picks_late": layout.passes_sums,
            "unrolled_steps": layout.unrolled_steps,
            "resident_blocks": layout.resident_blocks,
            "packed_bytes": layout.packed_bytes,
            "mailbox_bytes": layout.mailbox_bytes,
            "counter_bytes": COUNTER_BYTES,
            "reads_relayed": self.program.reads_relayed,
            "writes_relayed": self.program.writes_relayed,
        }
        return declared("constexpr", (values | layout.constants()).items())

    def map_functions(self) -> Iterator[str]:
        program, is_rounded = self.program, self.program.allow_tf32 and self.layout.team.rows > 1
        # The fast sigmoid is still hundreds of times more accurate than TF32.
        few = ("sigmoid",) if program.allow_tf32 else ()
        is_rough = program.approximate or (program.approximate_with_tf32 and is_rounded)
        approximate = APPROXIMATIONS if is_rough else few
        for operation, number in self.numbers.items():
            if isinstance(operation, Map):
                function = lower_scalar(operation.function)
                yield print_function(function, f"map{number}", approximate=approximate)

    def shapes(self) -> Iterator[str]:
        for operation, product in self.layout.products.items():
            yield _braced(f"struct Shape{self.numbers[operation]}", product.shape()) + ";"

    def tensors(self) -> str:
        members = [
            f"{'Weights' if isinstance(kind, Weight) else 'Tensor'}<{self.type_of(n)}> t{n};"
            for n, kind in enumerate(self.program.tensors)
        ]
        packs = [
            f"pack<Shape{self.numbers[product]}>(tensors.t{product.weight}, packed);"
            for product in self.layout.products
        ]
        head = "RF_INLINE void pack_all(const Tensors& tensors, char* packed)"
        return f"{_braced('struct Tensors', members)};\n{_braced(head, packs)}"

    # The step

    def step(self) -> str:
        methods = {
            "place_cursors()": self.place_cursors(),
            "open(Workspace workspace)": self.open(),
            "carry()": self.carry(),
            "close()": self.close(),
        }
        for number, phase in enumerate(self.layout.phases):
            first = f"Phase<{number}>"
            methods[f"land({first})"] = self.for_reads(phase, "land({cursor})")
            methods[f"start({first}, int step)"] = self.start(phase)
            methods[f"pick({first}, int step)"] = self.for_reads(
                phase, "pick({cursor}, step, extent.steps)"
            )
            methods[f"compute({first})"] = self.compute(phase)
            methods[f"finish({first}, bool exists)"] = self.finish(phase)
            if number < len(self.layout.exchanges):
                methods[f"send({first}, Turn turn)"] = self.send(number)
                methods[f"collect({first}, Turn turn)"] = self.collect(number)
                methods[f"receive({first}, const char* inbox)"] = self.receive(number)
        definitions = [_braced(f"RF_INLINE auto {head}", body) for head, body in methods.items()]
        return _braced("struct Step", [*self.members(), *definitions]) + ";"

    def members(self) -> Iterator[str]:
        yield from ("const Tensors& tensors;", "Extent extent;", f"{self.layout.link} link;")
        for operation, product in self.layout.products.items():
            yield f"{product.kind}<Shape{self.numbers[operation]}> {self.name(operation)};"
        yield "Reductions reductions;"
        for name, (tensor, width) in self.cursors.items():
            yield f"Cursor<{self.type_of(tensor)}, {width}> {name};"
        results = [result for operation in self.program.body for result in operation.results]
        for vector in (*(state.value for state in self.program.states), *results):
            yield f"Vector<{vector.width}> v{vector.id};"
        for number, read in enumerate(x for phase in self.layout.phases for x in phase.reads):
            source = (
                f"{self.type_of(read.source.tensor)}, {read.result.width}, {read.source.offset}"
            )
            yield f"Fetched<{source}, {number}> {self.name(read)};"

    def place_cursors(self) -> Iterator[str]:
        for name, (tensor, _) in self.cursors.items():
            yield f"{name} = {{tensors.t{tensor}, extent}};"

    def open(self) -> Iterator[str]:
        for product in self.layout.products:
            yield f"{self.name(product)}.open(workspace);"
        if self.layout.reductions_at:
            yield "reductions.open();"
        for state in self.program.states:
            if state.initial:
                yield self.access_once("read", state.value, state.initial)
        for read in self.program.body:
            if isinstance(read, Read) and is_constant(read, self.program):
                yield self.access_once("read", read.result, read.source)

    def carry(self) -> Iterator[str]:
        """Through copies, because one state may be another's next value."""
        for number, state in enumerate(self.program.states):
            yield f"const auto next{number} = {_vectors(state.next)};"
        for number, state in enumerate(self.program.states):
            yield f"{_vectors(state.value)} = next{number};"

    def close(self) -> Iterator[str]:
        for state in self.program.states:
            if state.final:
                yield self.access_once("write", state.value, state.final)

    def for_reads(self, phase: Phase, call: str) -> Iterator[str]:
        for read in phase.reads:
            method = call.format(cursor=self.cursor_of[read], vector=_vectors(read.result))
            yield f"{self.name(read)}.{method};"

    def start(self, phase: Phase) -> Iterator[str]:
        yield from self.for_reads(phase, "start({cursor}, extent.steps - step)")
        yield from self.advance(phase.reads, "FETCHED_STEPS")

    def compute(self, phase: Phase) -> Iterator[str]:
        yield from self.for_reads(phase, "widen({vector})")
        yield from map(self.apply, phase.urgent)

    def finish(self, phase: Phase) -> Iterator[str]:
        yield from map(self.apply, phase.deferred)
        for write in phase.writes:
            arguments = f"{_vectors(write.operand)}, {write.target.offset}, exists"
            yield f"{self.cursor_of[write]}.write({arguments});"
        yield from self.advance(phase.writes)

    def advance(self, accesses: Iterable[Read | Write], steps: str = "") -> list[str]:
        cursors = dict.fromkeys(self.cursor_of[access] for access in accesses)
        return [f"{cursor}.advance({steps});" for cursor in cursors]

    def apply(self, operation: Map) -> str:
        vectors = (*operation.operands, *operation.results)
        arguments = ", ".join(f"{_vectors(vector)}[n]" for vector in vectors)
        return f"EACH(n, {operation.results[0].width}) {self.name(operation)}({arguments});"

    def send(self, number: int) -> Iterator[str]:
        sent = self.layout.phases[number].sent
        for operation in sent:
            operands = _vectors(*operation.operands)
            if isinstance(operation, Product):
                yield f"{self.name(operation)}.send(link, turn, {operands});"
            else:
                kind, offset = operation.kind.title(), self.layout.reductions_at[operation]
                yield f"reductions.send<{kind}>(link, turn, {offset}, {operands});"
        if sent:
            yield f"link.post(turn, {self.layout.exchanges[number].received_bytes});"

    def collect(self, number: int) -> Iterator[str]:
        sent, exchange = self.layout.phases[number].sent, self.layout.exchanges[number]
        sizes = f"{exchange.common_bytes}, {exchange.own_bytes}"
        yield f"const char* inbox = {f'link.collect<{sizes}>(turn)' if sent else 'nullptr'};"
        for product in (x for x in sent if isinstance(x, Product) and self.layout.passes_sums):
            yield f"{self.name(product)}.multiply(link);"
        yield "return inbox;"

    def receive(self, number: int) -> Iterator[str]:
        sent = self.layout.phases[number].sent
        for operation in sent:
            results = _vectors(*operation.results)
            if isinstance(operation, Product):
                yield f"{self.name(operation)}.receive(link, inbox, {results});"
            else:
                kind, offset = operation.kind.title(), self.layout.reductions_at[operation]
                yield f"reductions.receive<{kind}>(inbox + {offset}, {results});"

    def access_once(self, method: str, vector: Vector, segment: Segment) -> str:
        cursor = f"Cursor<{self.type_of(segment.tensor)}, {vector.width}>"
        arguments = f"{_vectors(vector)}, {segment.offset}"
        return f"{cursor}(tensors.t{segment.tensor}, extent).{method}({arguments});"

    def type_of(self, tensor: int) -> str:
        kind = self.program.tensors[tensor]
        return "relayed" if isinstance(kind, Relay) else TYPE_NAMES[kind.dtype]

    def name(self, operation: Read | Map | Product) -> str:
        return f"{type(operation).__name__.lower()}{self.numbers[operation]}"


def _vectors(*vectors: Vector) -> str:
    return ", ".join(f"v{vector.id}" for vector in vectors)


def _braced(head: str, lines: Iterable[str]) -> str:
    body = "".join(f"{line}\n" for line in lines)
    return f"{head} {{\n{textwrap.indent(body, '  ')}}}"


def _header(name: str) -> str:
    return _read(_HERE / f"{name}.cuh")


@functools.cache
def _read(path: Path) -> str:
    return path.read_text()
