"""Prints a step program's row work as C: a function for each stage, with a loop for each sweep."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from refluent.backends.cpu.vector_printer import print_vector_function
from refluent.compiler import ir
from refluent.compiler.passes.flatten import lower_scalar
from refluent.recurrent.program import Map, RowReduce, Segment, Sequence, State, Vector, Write
from refluent.recurrent.schedules.cpu.layout import CpuLayout
from refluent.recurrent.schedules.stages import Stage, Sweep

_FOLDER = Path(__file__).parent
_TYPES = {
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
    torch.bool: "u8",
}


def loop_source(dtype: torch.dtype) -> str:
    """The fixed loop, which exports `run_loop`."""
    column = "vf32" if dtype == torch.float32 else "hf64"
    names = f"typedef {column} column;\n#define multiply_add rf_fma_{column}"
    fixed = [(_FOLDER / name).read_text() for name in ("products.h", "loop.c")]
    return "\n".join([_header(dtype), names, *fixed])


def program_source(layout: CpuLayout) -> str:
    """It exports `row_work`, the functions that the loop calls."""
    return _Printer(layout).source()


def _header(dtype: torch.dtype) -> str:
    return f"typedef {_TYPES[dtype]} real;\n{(_FOLDER / 'rows.h').read_text()}"


class _Printer:
    """In a loop, `at` is the first feature of the lanes, and `inside` masks those that exist."""

    def __init__(self, layout: CpuLayout) -> None:
        self.layout, self.program = layout, layout.program
        self.real = _TYPES[self.program.dtype]
        self.functions: dict[ir.Function, str] = {}

    def source(self) -> str:
        states = self.program.states
        bodies = [list(self.stage(stage)) for stage in self.layout.stages]
        bodies[-1] += self.hand_on(states)
        setting = [line for x in states if x.initial for line in self.copy_in(x.value, x.initial)]
        storing = [line for x in states if x.final for line in self.copy_out(x.value, x.final)]

        reductions = (_FOLDER / "reductions.h").read_text().replace("$T", self.real)
        parts = [_header(self.program.dtype), reductions]
        parts += [print_vector_function(lower_scalar(f), x) for f, x in self.functions.items()]
        names: list[str] = []
        for body in (setting, *bodies, storing):
            names.append(f"work{len(names)}")
            parameters = "const Tensor *restrict tensors, real *restrict scratch, i64 step, i64 row"
            parts.append("\n".join(_block(f"static void {names[-1]}({parameters})", body)))
        parts.append(f"RF_EXPORT RowWork *const row_work[] = {{{', '.join(names)}}};\n")
        return "\n\n".join(parts)

    def stage(self, stage: Stage) -> Iterator[str]:
        for sweep in stage.sweeps:
            yield from self.sweep(sweep)
        for vector in dict.fromkeys(x for product in stage.products for x in product.operands):
            if vector in self.layout.sources:
                yield from self.copy_in(vector, self.layout.sources[vector])

    def sweep(self, sweep: Sweep) -> Iterator[str]:
        body = [*self.prefetch(sweep), *map(self.define, sweep.inputs)]
        for operation in sweep.operations:
            match operation:
                case Map(results, operands, function):
                    name = self.functions.setdefault(function, f"map{len(self.functions)}")
                    arguments = [*map(_name, operands), *(f"&{_name(x)}" for x in results)]
                    body.append(f"v{self.real} {', '.join(map(_name, results))};")
                    body.append(f"{name}({', '.join(arguments)});")
                    body += [self.keep(x, _name(x)) for x in results if x in self.layout.offsets]
                case Write(operand, target):
                    body.append(self.write(operand, target))
                case RowReduce(result, operand, kind):
                    lanes = (
                        f"rf_select_v{self.real}(inside, {_name(operand)}, {self.neutral(kind)})"
                    )
                    lanes = lanes if sweep.width % self.layout.lanes else _name(operand)
                    body.append(f"{_name(result)} = {kind}_lanes({_name(result)}, {lanes});")

        before = [
            f"v{self.real} {_name(x.result)} = {self.neutral(x.kind)};" for x in sweep.reductions
        ]
        after = [
            f"scratch[{self.layout.offsets[x.result]}] = {x.kind}_across({_name(x.result)});"
            for x in sweep.reductions
            if x.result in self.layout.offsets
        ]
        return self.loop(sweep.width, body, before, after)

    def prefetch(self, sweep: Sweep) -> Iterator[str]:
        """Asks for what the sweep touches at the next step, which arrives during the products."""
        sources = self.layout.sources
        segments = [sources[x] for x in sweep.inputs if x in sources and x.width == sweep.width]
        segments += [x.target for x in sweep.operations if isinstance(x, Write)]
        for segment in segments:
            if isinstance(self.program.tensors[segment.tensor], Sequence):
                step = (
                    f"{'-' if self.program.reverse else '+'} tensors[{segment.tensor}].strides[0]"
                )
                yield f"__builtin_prefetch({self.features(segment)[1]} + at {step}, 0, 2);"

    def hand_on(self, states: Iterable[State]) -> Iterator[str]:
        """Every state of a width is loaded before any is stored, since they may swap."""
        by_width = defaultdict(list)
        for state in states:
            if self.layout.offsets.get(state.next) != self.layout.offsets[state.value]:
                by_width[state.value.width].append(state)
        for width, alike in by_width.items():
            loads = [self.define(vector) for vector in dict.fromkeys(x.next for x in alike)]
            yield from self.loop(width, loads + [self.keep(x.value, _name(x.next)) for x in alike])

    def copy_in(self, vector: Vector, source: Segment) -> Iterator[str]:
        return self.loop(vector.width, [self.keep(vector, self.read(vector, source))])

    def copy_out(self, vector: Vector, target: Segment) -> Iterator[str]:
        return self.loop(vector.width, [self.define(vector), self.write(vector, target)])

    def loop(
        self, width: int, body: list[str], before: Iterable[str] = (), after: Iterable[str] = ()
    ) -> Iterator[str]:
        if width % self.layout.lanes:
            body = [f"vbool inside = rf_first_lanes({width} - at);", *body]
        loop = _block(f"for (i64 at = 0; at < {width}; at += RF_LANES)", body)
        return _block("", [*before, *loop, *after]) if before else loop

    def neutral(self, kind: str) -> str:
        return f"rf_splat_v{self.real}({'0' if kind == 'sum' else '-RF_INFINITY'})"

    # Scratch memory has whole vectors' worth of room, so only tensors need masks.

    def define(self, vector: Vector) -> str:
        if vector in self.layout.sources:
            value = self.read(vector, self.layout.sources[vector])
        elif vector.width == 1:
            value = f"rf_splat_v{self.real}(scratch[{self.layout.offsets[vector]}])"
        else:
            value = f"rf_load_v{self.real}(scratch + {self.layout.offsets[vector]} + at)"
        return f"v{self.real} {_name(vector)} = {value};"

    def keep(self, vector: Vector, value: str) -> str:
        return f"rf_store_v{self.real}(scratch + {self.layout.offsets[vector]} + at, {value});"

    def read(self, vector: Vector, source: Segment) -> str:
        type, features = self.features(source)
        if vector.width == 1:
            return f"rf_splat_v{self.real}({_convert(f'*({features})', type, self.real, '')})"
        if vector.width % self.layout.lanes:
            return _convert(f"rf_load_run_v{type}({features} + at, inside)", type, self.real)
        return _convert(f"rf_load_v{type}({features} + at)", type, self.real)

    def write(self, vector: Vector, target: Segment) -> str:
        type, features = self.features(target)
        value = _convert(_name(vector), self.real, type)
        if vector.width % self.layout.lanes:
            return f"rf_store_run_v{type}({features} + at, {value}, inside);"
        return f"rf_store_v{type}({features} + at, {value});"

    def features(self, segment: Segment) -> tuple[str, str]:
        type = _TYPES[self.program.tensors[segment.tensor].dtype]
        return type, f"FEATURES({type}, {segment.tensor}) + {segment.offset}"


def _convert(value: str, source: str, target: str, prefix: str = "v") -> str:
    """The helpers convert a stored boolean by way of `bool`, and half precision by way of `f32`."""
    ends = (source, target)
    between = ["bool"] if "u8" in ends else ["f32"] if "f16" in ends or "bf16" in ends else []
    for type in (*between, target):
        if type != source:
            value, source = f"rf_cast_{prefix}{source}_{prefix}{type}({value})", type
    return value


def _name(vector: Vector) -> str:
    return f"v{vector.id}"


def _block(heading: str, body: Iterable[str]) -> Iterator[str]:
    yield f"{heading} {{".lstrip()
    yield from (f"    {line}" for line in body)
    yield "}"
