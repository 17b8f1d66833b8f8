"""The backward pass of a step, which is itself a step that runs the other way in time."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

from refluent.compiler.dtypes import BOOL
from refluent.compiler.ir import Op, Value
from refluent.compiler.primitives import PRIMITIVES
from refluent.compiler.terms import Term
from refluent.recurrent.planning.graph import Varies
from refluent.recurrent.planning.saving import choose_saved, ports_for
from refluent.recurrent.planning.vectors import Features, Multiplier, Port, VectorStep, width_of

Rows = Value | None  # A boolean for each row of the batch, or None for all.


@dataclass
class Derivative:
    """A step that saves what its backward pass needs, that pass, and how their ports relate.

    Attributes:
        forward: The original step, with further outputs.
        backward: Its inputs are `cotangents`, `transposes` and ports of `forward`.
        cotangents: For each of the original outputs, the input of `backward` for its gradient.
        transposes: For each weight of `backward`, the weight of `forward` that it transposes.
        gradients: For a sequence or initial state, the output of `backward` with its gradient.
        factors: For a weight, the saved operands and the output of `backward` whose product over
            all steps and rows is its gradient, with the product's number of blocks.
        afterwards: For a sequence that only a product reads, that product's weight and the output
            of `backward` whose product is its gradient.
        totals: The output of `backward` with the sums over time that make the other gradients.
        summands: For a constant, the vectors of `totals` that are its gradient in each row.
    """

    forward: VectorStep
    backward: VectorStep
    cotangents: list[Port]
    transposes: dict[Port, Port]
    gradients: dict[Port, Port]
    factors: dict[Port, tuple[Port, Port, int]]
    afterwards: dict[Port, tuple[Port, Port]]
    totals: Port
    summands: dict[Port, list[Features]]


def differentiate(
    step: VectorStep,
    wanted: list[Port],
    kept: list[Port],
    masks: Collection[Value],
    inlined: dict[Port, Port],
) -> Derivative:
    """The derivative for the `wanted` inputs. Those `kept` stay in memory whether used or not.

    `masks` are the vectors that stand for `lengths` and `resets`. `inlined` has, by weight, the
    sequences whose gradients are to be multiplied out after the loop.
    """
    builder, ops = step.builder, step.live_ops()
    sweep = _Sweep(step, _active(step, ops, wanted), masks)
    cotangents = [sweep.seed(port) for port in step.outputs]
    products = {}
    for op in reversed(ops):
        if op.name == "product":
            products[op.attr.weight] = op, sweep.through_product(op, op.attr.weight not in inlined)
        else:
            sweep.through(op)
    carried = {carry: sweep.total(value) for value, carry in sweep.carries.items()}

    written: dict[Any, Port] = {}
    gradients, factors, summands, accumulators = {}, {}, {}, {}

    def write(vectors: list[Features], like: Port) -> Port:
        return written.setdefault((*vectors, like.dtype), Port("write", like.dtype, vectors))

    operand_ports: dict[Any, Port] = {}
    given = {
        (*x.vectors, x.dtype): x for x in step.inputs if x.role == "read" and x.vectors[0].varies
    }
    afterwards = {
        port: (weight, write(products[weight][1], weight))
        for weight, port in inlined.items()
        if port in wanted and weight in products
    }
    for port in (x for x in wanted if x not in afterwards):
        if port.role == "initial":
            final = Port("final", port.dtype, [sweep.carries[value] for value in port.vectors])
            gradients[port] = written[port] = final
        elif port.role == "weight" and port not in products:
            continue  # Only features that nothing uses come from it.
        elif port.role == "weight":
            op, results = products[port]
            operands = sweep.operands_to_save(op)
            key = *operands, port.dtype
            saved = given.get(key) or operand_ports.setdefault(
                key, Port("write", port.dtype, operands)
            )
            factors[port] = saved, write(results, port), op.attr.blocks
        elif port.varies is Varies.BY_STEP:
            gradients[port] = write([sweep.total(vector) for vector in port.vectors], port)
        else:
            for gradient in (parts := [sweep.total(vector) for vector in port.vectors]):
                if gradient not in accumulators:
                    total = accumulators[gradient] = builder.leaf(gradient.width, builder.dtype)
                    carried[total] = builder.widen(
                        builder.apply("add", total, gradient), total.width
                    )
            summands[port] = [accumulators[gradient] for gradient in parts]
    totals = Port("final", builder.dtype, list(accumulators.values()))
    outputs = [*written.values(), *([totals] if accumulators else [])]
    backward = VectorStep(
        builder, [*cotangents, *sweep.transposes], outputs, carried, not step.reverse
    )

    constants = [p for p in step.inputs if p.role == "read" and p.varies < Varies.BY_STEP]
    at_hand = [*constants, *kept, *filter(_loses_nothing, operand_ports.values())]
    saved_vectors, used = choose_saved(ops, step, backward, at_hand)
    saved_ports = ports_for(saved_vectors, builder.dtype)
    backward.inputs += [*used, *saved_ports]
    forward = replace(step, outputs=[*step.outputs, *operand_ports.values(), *saved_ports])
    return Derivative(
        forward,
        backward,
        cotangents,
        sweep.transposes,
        gradients,
        factors,
        afterwards,
        totals,
        summands,
    )


def _loses_nothing(port: Port) -> bool:
    return all(vector.stored.itemsize <= port.dtype.itemsize for vector in port.vectors)


def _active(step: VectorStep, ops: list[Op], wanted: list[Port]) -> set[Value]:
    """The vectors that depend on the wanted inputs in a differentiable way."""
    active: set[Value] = {vector for port in wanted for vector in port.vectors}
    count = -1
    while count != len(active):
        count = len(active)
        for op in ops:
            if op.name == "product":
                if op.attr.weight in wanted or not active.isdisjoint(op.operands):
                    active.update(op.results)
            elif any(operand in active for operand, _ in _partials(op)):
                active.add(op.result)
        active.update(value for value, following in step.carried.items() if following in active)
    return active


def _partials(op: Op) -> list[tuple[Any, Any]]:
    """Each operand that a gradient passes to, with the rule for its partial derivative."""
    if op.name in ("max", "stationary") or op.result.type is BOOL:
        return []
    if op.name in ("sum", "widen"):
        return [(op.operands[0], lambda *_: 1)]
    pairs = zip(op.operands, PRIMITIVES[op.name].partials, strict=False)
    return [(operand, rule) for operand, rule in pairs if rule and operand.type is not BOOL]


class _Sweep:
    """Gathers the cotangent of each active vector.

    With lengths or resets, the step computes rows that the cell's own loop never would, and a mask
    drops them. A zero cotangent would not cancel their infinities. So each part of a cotangent
    comes with the `rows` in which it counts, None for all, and is cleared elsewhere only at the
    end. In the rows that count, zero times infinity is NaN, as in PyTorch.
    """

    def __init__(self, step: VectorStep, active: set[Value], masks: Collection[Value]) -> None:
        self.builder = step.builder
        self.transposes: dict[Port, Port] = {}
        self.carries = {value: self._like(value) for value in step.carried}
        self._active = active
        self._masks = masks
        # By width, so that all the wide uses of one broadcast number share one reduction.
        self._parts: dict[Value, dict[tuple[int, Rows], Value]] = defaultdict(dict)
        for value, following in step.carried.items():
            self._add(following, self.carries[value], value.width, None)

    def seed(self, output: Port) -> Port:
        if output.role == "final":
            return Port("initial", output.dtype, [self.carries[value] for value in output.vectors])
        port = Port("read", output.dtype, [self._like(vector) for vector in output.vectors])
        for vector, cotangent in zip(output.vectors, port.vectors, strict=True):
            self._add(vector, cotangent, vector.width, None)
        return port

    def through(self, op: Op) -> None:
        if op.result not in self._parts:
            return
        builder, rows = self.builder, self._rows_of([op.result])
        cotangent = self._sum(op.result, rows)
        if self._is_masking(op):
            mask, *sides = op.operands
            for side, chosen in zip(sides, (mask, builder.apply("not", mask)), strict=True):
                both = chosen if rows is None else builder.apply("and", rows, chosen)
                self._add(side, cotangent, cotangent.width, both)
            return
        terms = [builder.term(value) for value in (op.result, *op.operands)]
        for operand, rule in _partials(op):
            if operand in self._active:
                part = _times(builder.term(cotangent), rule(*terms))
                self._add(operand, part.value, max(cotangent.width, operand.width), rows)

    def through_product(self, op: Op, to_operands: bool) -> list[Features]:
        """Gives the cotangents of the results."""
        cotangents = [self.total(result) for result in op.results]
        if to_operands and not self._active.isdisjoint(op.operands):
            transpose = Port("weight", op.attr.weight.dtype)
            self.transposes[transpose] = op.attr.weight
            multiplier = Multiplier(transpose, op.attr.blocks)
            parts = self.builder.multiply(cotangents, multiplier, map(width_of, op.operands))
            for operand, part in zip(op.operands, parts, strict=True):
                self._add(operand, part, part.width, self._rows_of(op.results))
        return cotangents

    def operands_to_save(self, product: Op) -> list[Any]:
        """What the cell computed in a dropped row must not reach the weight's gradient."""
        rows = self._rows_of(product.results)
        return [x if self._is_given(x) else self._cleared(x, rows) for x in product.operands]

    def total(self, vector: Value) -> Features:
        """The cotangent, with zeros in the rows where it does not count."""
        return self._sum(vector, None)

    def _sum(self, vector: Value, rows: Rows) -> Features:
        """The cotangent, right in these `rows`."""
        builder, width = self.builder, width_of(vector)
        by_width: dict[int, Value] = {}
        for (n, own), part in self._parts.get(vector, {}).items():
            part = part if own is rows else self._cleared(part, own)
            by_width[n] = builder.apply("add", by_width[n], part) if n in by_width else part
        total = None
        for part_width, part in by_width.items():
            if part_width > width:
                part = builder.reduce("sum", builder.widen(part, part_width))
            total = part if total is None else builder.apply("add", total, part)
        return builder.widen(total or builder.constant(0), width)

    def _rows_of(self, vectors: Iterable[Value]) -> Rows:
        """The rows in which any of their cotangents counts."""
        found = dict.fromkeys(rows for x in vectors for _, rows in self._parts.get(x, ()))
        if not found or None in found:
            return None
        return functools.reduce(functools.partial(self.builder.apply, "or"), found)

    def _cleared(self, value: Value, rows: Rows) -> Value:
        if rows is None:
            return value
        return self.builder.term(rows).select(self.builder.term(value), 0).value

    def _is_masking(self, op: Op) -> bool:
        return op.name == "select" and op.operands[0] in self._masks

    def _is_given(self, value: Value) -> bool:
        """Whether it is an input or a state, rather than something that the cell computed."""
        op = value.op
        return op is None or (self._is_masking(op) and all(map(self._is_given, op.operands)))

    def _add(self, vector: Value, part: Value, width: int, rows: Rows) -> None:
        if vector in self._active:
            parts, key = self._parts[vector], (width, rows)
            parts[key] = self.builder.apply("add", parts[key], part) if key in parts else part

    def _like(self, vector: Features) -> Features:
        return self.builder.leaf(vector.width, self.builder.dtype)


def _times(cotangent: Term, partial: Any) -> Term:
    if not isinstance(partial, Term):
        return -cotangent if partial == -1 else cotangent * partial
    return partial.select(cotangent, 0) if partial.type is BOOL else cotangent * partial
