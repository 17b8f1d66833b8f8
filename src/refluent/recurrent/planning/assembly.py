"""Assembles a step into the step program that schedules run."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from refluent.compiler.builder import Builder
from refluent.compiler.dtypes import BOOL
from refluent.compiler.ir import Const, Function, Op, Value
from refluent.compiler.passes.contract import contract
from refluent.recurrent import program
from refluent.recurrent.planning.graph import Varies
from refluent.recurrent.planning.layers import find_layers
from refluent.recurrent.planning.vectors import EXCHANGES, Port, VectorStep, is_identity, width_of
from refluent.recurrent.program import Relay, Segment, StepProgram, Vector

_READ_KINDS: dict[Varies, Any] = {
    Varies.NEVER: program.PerFeature,
    Varies.BY_ROW: program.PerRow,
    Varies.BY_STEP: program.Sequence,
}


def assemble(step: VectorStep, in_layers: bool = False) -> StepProgram:
    """The program's tensors are the step's inputs, and then its outputs.

    With `in_layers`, a step that is a stack also gets a program for each layer.
    """
    whole, ops = _Assembly(step).program(), step.live_ops()
    layers = find_layers(ops, step.carried) if in_layers else {}
    if (count := max(layers.values(), default=1)) == 1:
        return whole
    homes: dict[Value, int] = {x: layers[op] for op in ops for x in op.results}
    homes |= {x: layers[x] for x in step.carried}
    uses = [(x, layers[op]) for op in ops for x in op.operands]
    uses += [(following, layers[x]) for x, following in step.carried.items()]
    relayed = [*dict.fromkeys(x for x, layer in uses if homes.get(x, layer) < layer)]
    relay = Port("write", step.builder.dtype, relayed)  # type: ignore[arg-type]
    parts = [_Assembly(step, _Layer(n + 1, homes, relay)).program() for n in range(count)]
    return replace(whole, layers=tuple(parts), relay_width=relay.width)


class _Layer(NamedTuple):
    """Its `number`, the layer that defines each vector, and the port of those that others use."""

    number: int
    homes: dict[Value, int]
    relay: Port


class _Assembly:
    def __init__(self, step: VectorStep, layer: _Layer | None = None) -> None:
        def is_own(value: Value) -> bool:
            return layer is None or layer.homes.get(value, 1) == layer.number

        self.step, relays = step, [layer.relay] if layer else []
        self.ports = step.inputs + step.outputs + relays
        self.kinds = (*map(_kind, step.inputs + step.outputs), *(Relay(x.dtype) for x in relays))
        self.carried = {x: following for x, following in step.carried.items() if is_own(x)}
        self.vectors: dict[Value, Vector] = {}
        self.body: list[program.Operation] = []
        self._ids = itertools.count()
        self._aliases: dict[Value, Value] = {}
        self.ops: list[Op] = []
        for op in (op for op in step.live_ops() if is_own(op.results[0])):
            if is_identity(op):
                self._aliases[op.result] = self._resolve(op.operands[0])
            else:
                self.ops.append(op)
        # A backward step reads the ports that its forward step wrote.
        self._sources = dict(reversed(self._segments(step.inputs + relays, "read", "write")))
        self._targets = defaultdict(list)
        for value, segment in self._segments(step.outputs + relays, "write"):
            if is_own(value):
                self._targets[self._resolve(value)].append(segment)

    def program(self) -> StepProgram:
        step = self.step
        ends = [*self._targets, *map(self._resolve, self.carried.values())]
        self._define(self.carried)
        groups = self._groups()
        users = defaultdict(set)
        for index, group in enumerate(groups):
            for operand in (x for op in group for x in self._operands(op)):
                users[operand].add(index)
        for index, group in enumerate(groups):
            if group[0].name in EXCHANGES:
                self._exchange(group[0])
            else:
                wanted = [
                    op.result for op in group if users[op.result] - {index} or op.result in ends
                ]
                self._map(group, wanted)
        for end in ends:
            self._vector(end)
        initial = dict(self._segments(step.inputs, "initial"))
        final = dict(self._segments(step.outputs, "final"))
        states = [
            program.State(self.vectors[x], self._vector(following), initial.get(x), final.get(x))
            for x, following in self.carried.items()
        ]
        body, dtype = tuple(self.body), step.builder.dtype
        return StepProgram(self.kinds, tuple(states), body, dtype, step.reverse)

    def _groups(self) -> list[list[Op]]:
        """Exchanges come as early as they can, and elementwise work joins the map that needs it."""
        earliest: dict[Op, int] = {}
        ready: dict[Value, int] = defaultdict(int)
        for op in self.ops:
            earliest[op] = max(ready[operand] for operand in self._operands(op))
            ready.update(dict.fromkeys(op.results, earliest[op] + (op.name in EXCHANGES)))
        due: dict[Value, int] = {}
        groups = defaultdict(list)
        for index, op in reversed(list(enumerate(self.ops))):
            if op.name in EXCHANGES:
                stage = earliest[op]
                groups[stage, 1, index].append(op)
            else:
                stage = due.get(op.result, earliest[op])
                groups[stage, 0, width_of(op.result)].append(op)
            for operand in self._operands(op):
                due[operand] = min(stage, due.get(operand, stage))
        return [groups[key][::-1] for key in sorted(groups)]

    def _exchange(self, op: Op) -> None:
        operands = tuple(map(self._vector, op.operands))
        results = self._new(op.results)
        if op.name == "product":
            weight = self.ports.index(op.attr.weight)
            self.body.append(program.Product(results, operands, weight, op.attr.blocks))
        else:
            self.body.append(program.RowReduce(results[0], operands[0], op.name))  # type: ignore[arg-type]
        self._define(op.results, results)

    def _map(self, ops: list[Op], wanted: list[Value]) -> None:
        """Booleans enter and leave a map as 0.0 and 1.0."""
        builder, type = Builder(), self.step.builder.type
        params: dict[Value, Value] = {}
        scalars: dict[Value, Value] = {}

        def scalar(value: Value) -> Value:
            if not isinstance(value, Const) and value not in scalars:
                param = params[value] = Value(type)
                scalars[value] = builder.apply("ne", param, 0) if value.type is BOOL else param
            return scalars.get(value, value)

        for op in ops:
            operands = tuple(map(scalar, self._operands(op)))
            builder.position = op.position
            is_copy = op.name == "widen"
            value = operands[0] if is_copy else builder.primitive(op.name, operands, op.result.type)
            scalars[op.result] = value
        builder.block.results = tuple(builder.cast(scalars[value], type) for value in wanted)
        function = contract(Function("step", tuple(params.values()), builder.block))
        operands_read, results = tuple(map(self._vector, params)), self._new(wanted)
        self.body.append(program.Map(results, operands_read, function))
        self._define(wanted, results)

    def _vector(self, value: Value) -> Vector:
        """The program's vector for a value, which is read from its tensor when first used."""
        value = self._resolve(value)
        if value not in self.vectors:
            vectors = self._new([value])
            self.body.append(program.Read(vectors[0], self._sources[value]))
            self._define([value], vectors)
        return self.vectors[value]

    def _new(self, values: Iterable[Value]) -> tuple[Vector, ...]:
        return tuple(Vector(next(self._ids), width_of(value)) for value in values)

    def _define(self, values: Iterable[Value], vectors: Iterable[Vector] | None = None) -> None:
        for value, vector in zip(values, vectors or self._new(values), strict=True):
            self.vectors[value] = vector
            self.body += [program.Write(vector, target) for target in self._targets[value]]

    def _segments(self, ports: list[Port], *roles: str) -> list[tuple[Value, Segment]]:
        segments: list[tuple[Value, Segment]] = []
        for port in ports:
            offset = 0
            for vector in port.vectors if port.role in roles else ():
                segments.append((vector, Segment(self.ports.index(port), offset)))
                offset += vector.width
        return segments

    def _resolve(self, value: Value) -> Value:
        return self._aliases.get(value, value)

    def _operands(self, op: Op) -> list[Value]:
        return [self._resolve(operand) for operand in op.operands]


def _kind(port: Port) -> program.TensorKind:
    if port.role == "weight":
        return program.Weight(port.dtype)
    if port.role in ("initial", "final"):
        return program.PerRow(port.dtype)
    return _READ_KINDS[port.varies](port.dtype)
