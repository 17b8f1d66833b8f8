"""Builds the kernels that do a step's row work, as IR, so that every back end can compile them.

Block `(b, n)` works on row `b`, and each of its threads on a feature of every vector. If the row's
threads must exchange values, one block takes the whole row, and each thread several features.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from refluent.compiler.builder import launch_bounds
from refluent.compiler.dtypes import I64, DType
from refluent.compiler.ir import (
    BLOCK,
    FOREVER,
    THREAD,
    TRUE,
    WARP,
    Array,
    Const,
    Function,
    Space,
    Value,
)
from refluent.compiler.passes.rewrite import Rewriter
from refluent.compiler.sizes import ceil_div, round_up
from refluent.compiler.terms import Term
from refluent.recurrent.program import Map, PerFeature, RowReduce, Segment, Sequence, Vector, Write
from refluent.recurrent.schedules.stages import Sweep
from refluent.recurrent.schedules.stepwise.addresses import (
    ENTRIES,
    table_array,
    table_size,
)
from refluent.recurrent.schedules.stepwise.layout import BufferSlot, StepwiseLayout

_MOST_THREADS = 256  # However many registers a kernel needs, a block this large can have them.
_NEUTRAL = {"sum": 0.0, "max": -math.inf}

# Each vector's features that belong to this thread.
_Held = dict[Vector, Array]

# From a feature to its index in an array.
_Locate = Callable[[Term], Term]


@dataclass(frozen=True)
class StageKernel:
    """It takes `(step, count, table, *buffers, *zeros)`, with a zero for each dtype of tensor."""

    function: Function
    blocks_per_row: int
    threads: int


def build_kernels(layout: StepwiseLayout) -> list[StageKernel]:
    """The kernels `[start, *inner, turn, finish]`. Each but the last comes before some products.

    `start` sets the states and runs the first stage, and `finish` runs the last and stores them.
    Between two steps, `turn` runs the last stage of one and the first of the next in one launch.
    """
    last = len(layout.stages) - 1
    return [
        _Writer(layout, "start", ending=None, beginning=0).kernel(),
        *(_Writer(layout, f"stage_{n}", None, n).kernel() for n in range(1, last)),
        _Writer(layout, "turn", ending=last, beginning=0).kernel(),
        _Writer(layout, "finish", ending=last, beginning=None).kernel(),
    ]


def _dtype(dtype: torch.dtype) -> DType:
    return DType(str(dtype).removeprefix("torch."))


class _Writer(Rewriter):
    """Writes a kernel that runs the stage `ending` a step, the stage `beginning`, or both."""

    def __init__(
        self, layout: StepwiseLayout, name: str, ending: int | None, beginning: int | None
    ) -> None:
        super().__init__()
        self.layout, self.program, self.name = layout, layout.program, name
        self.ending, self.beginning = ending, beginning
        self.real = _dtype(self.program.dtype)
        self.table = table_array(table_size(self.program))
        self.buffers = {dtype: self.global_array(dtype) for dtype in layout.widths}
        self.memories = {kind.dtype: self.global_array(kind.dtype) for kind in self.program.tensors}
        self.row = self.term(BLOCK[0])

        stages = [layout.stages[index] for index in (ending, beginning) if index is not None]
        vectors = [vector for stage in stages for vector in stage.inputs + stage.results]
        vectors += [state.value for state in self.program.states]
        widest = max((vector.width for vector in vectors), default=1)
        self.threads = min(_MOST_THREADS, round_up(widest, WARP))

        # All of a row's threads load a vector of width 1, and one of them then replaces it.
        is_turn = ending is not None and beginning is not None
        self.replaces_shared = is_turn and any(vector.width == 1 for vector in layout.homes)
        reduces = any(sweep.reductions for stage in stages for sweep in stage.sweeps)
        takes_whole_row = reduces or self.replaces_shared
        self.blocks_per_row = 1 if takes_whole_row else ceil_div(widest, self.threads)

    def kernel(self) -> StageKernel:
        step, count = Value(I64), Value(I64)
        if self.layout.operands or self.ending is None or self.beginning is None:
            self.body(self.term(step))
        else:  # With no product to wait for, a launch can take any number of turns.
            self.repeat(count, lambda turn: self.body(self.term(turn) + step, repeated=True))
        params = (step, count, self.table, *self.buffers.values(), *self.memories.values())
        bounds = launch_bounds(self.threads, self.blocks_per_row)
        function = Function(f"step_{self.name}", params, self.block, bounds)
        return StageKernel(function, self.blocks_per_row, self.threads)

    def body(self, step: Term, repeated: bool = False) -> None:
        """All loads come first, so that their latencies overlap."""
        ending, beginning, states = self.ending, self.beginning, self.program.states
        begun = step if ending is None else step + 1
        old = {} if ending is None else self.fetch(self.layout.inputs(ending), step)
        wanted = [] if beginning is None else self.layout.inputs(beginning)
        if beginning == 0:
            wanted = [vector for vector in wanted if vector in self.layout.sources]
        new = self.fetch(wanted, begun)
        if self.replaces_shared:
            self.emit("barrier")

        if ending is not None:
            self.run_stage(ending, old, step)
            new.update({state.value: old[state.next] for state in states})
        elif beginning == 0:
            new.update({x.value: self.read(x.value, x.initial, step) for x in states})

        if beginning is not None:
            self.run_stage(beginning, new, begun)
            self.pass_on(beginning, new)
        else:
            for state in states:
                if state.final is not None:
                    self.write(state.value, new[state.value], state.final, step)
        if repeated and self.blocks_per_row == 1:
            self.emit("barrier")

    # Computing

    def run_stage(self, index: int, held: _Held, step: Term) -> None:
        for sweep in self.layout.stages[index].sweeps:
            held.update({vector: self.local_array(vector) for vector in sweep.results})
            self.run_sweep(sweep, held, step)

    def run_sweep(self, sweep: Sweep, held: _Held, step: Term) -> None:
        def visit(slot: Value, feature: Term, *totals: Value) -> list[Value]:
            def get(vector: Vector) -> Value:
                return self.load(held[vector], [Const(I64, 0) if vector.width == 1 else slot])

            for operation in sweep.operations:
                if isinstance(operation, Map):
                    self.bind(operation.function.params, map(get, operation.operands))
                    results = self.inline(operation.function.body)
                    for vector, result in zip(operation.results, results, strict=True):
                        self.store(held[vector], [slot], result)
            real = feature < sweep.width
            return [
                self.combine(x, total, real.select(get(x.operand), _NEUTRAL[x.kind]).value)
                for x, total in zip(sweep.reductions, totals, strict=True)
            ]

        neutral = [Const(self.real, _NEUTRAL[x.kind]) for x in sweep.reductions]
        totals = self.for_features(sweep.width, visit, neutral)
        for write in (x for x in sweep.operations if isinstance(x, Write)):
            self.write(write.operand, held[write.operand], write.target, step)
        for reduction, total in self.reduce_block(sweep.reductions, totals):
            self.store(held[reduction.result], [Const(I64, 0)], total)

    def combine(self, reduction: RowReduce, first: Value, second: Value) -> Value:
        a, b = self.term(first), self.term(second)
        return (a + b if reduction.kind == "sum" else ((a > b) | a.ne(a)).select(a, b)).value

    def reduce_block(
        self, reductions: list[RowReduce], totals: Iterable[Value]
    ) -> Iterable[tuple[RowReduce, Value]]:
        """Gives every thread the block's totals, at the cost of one barrier for them all."""
        totals = list(totals)
        for distance in (16, 8, 4, 2, 1):
            others = [self.shuffle("xor", total, Const(I64, distance)) for total in totals]
            totals = list(map(self.combine, reductions, totals, others))
        warps = [Const(I64, warp) for warp in range(self.threads // WARP)]
        if reductions and len(warps) > 1:
            shape = (Const(I64, len(warps)),)
            arrays = [Array("totals", self.real, shape, Space.SHARED) for _ in reductions]
            thread = self.term(THREAD[0])

            def publish() -> None:
                for array, total in zip(arrays, totals, strict=True):
                    self.store(array, [(thread // WARP).value], total)

            self.branch((thread % WARP).eq(0).value, publish)
            self.emit("barrier")
            totals = [self.load(array, warps[:1]) for array in arrays]
            for warp in warps[1:]:
                others = [self.load(array, [warp]) for array in arrays]
                totals = list(map(self.combine, reductions, totals, others))
        return zip(reductions, totals, strict=True)

    # Loading and storing

    def fetch(self, vectors: Iterable[Vector], step: Term) -> _Held:
        sources, homes = self.layout.sources, self.layout.homes
        return {
            vector: self.read(vector, sources[vector], step)
            if vector in sources
            else self.gather(vector, *self.in_buffer(vector, homes[vector]), homes[vector].addends)
            for vector in vectors
        }

    def pass_on(self, index: int, held: _Held) -> None:
        """Stores what the stage's products and the later stages need."""
        stage, layout = self.layout.stages[index], self.layout
        defined = stage.results + [state.value for state in self.program.states if index == 0]
        places = [(vector, layout.homes[vector]) for vector in defined if vector in layout.homes]
        for product in stage.products:
            places += layout.operands[product].places(product.operands)
        for vector, place in places:
            self.scatter(vector, held[vector], *self.in_buffer(vector, place))

    def read(self, vector: Vector, source: Segment | None, step: Term) -> Array:
        """No source reads as zeros."""
        if source is not None:
            return self.gather(vector, *self.in_tensor(source, step))
        held, zero = self.local_array(vector), Const(self.real, 0)
        self.for_features(vector.width, lambda slot, _: self.store(held, [slot], zero))
        return held

    def write(self, vector: Vector, held: Array, target: Segment, step: Term) -> None:
        self.scatter(vector, held, *self.in_tensor(target, step))

    def gather(
        self, vector: Vector, array: Array, locate: _Locate, addends: tuple[int, ...] = (0,)
    ) -> Array:
        """Threads past the last feature take the last, which also broadcasts a width of 1."""
        held = self.local_array(vector)

        def copy(slot: Value, feature: Term) -> None:
            index = locate(feature.apply("min", vector.width - 1))
            first, *others = [self.term(self.load(array, [(index + x).value])) for x in addends]
            self.store(held, [slot], sum(others, first).cast(self.real).value)

        self.for_features(vector.width, copy)
        return held

    def scatter(self, vector: Vector, held: Array, array: Array, locate: _Locate) -> None:
        def copy(slot: Value, feature: Term) -> None:
            value = self.cast(self.load(held, [slot]), array.dtype.computed)
            index = locate(feature).value
            self.branch((feature < vector.width).value, lambda: self.store(array, [index], value))

        self.for_features(vector.width, copy)

    def in_tensor(self, segment: Segment, step: Term) -> tuple[Array, _Locate]:
        kind = self.program.tensors[segment.tensor]
        address, step_stride, row_stride = (
            self.term(self.load(self.table, [Const(I64, ENTRIES * segment.tensor + entry)]))
            for entry in range(ENTRIES)
        )
        start = address + segment.offset
        if isinstance(kind, Sequence):
            start += step * step_stride
        if not isinstance(kind, PerFeature):
            start += self.row * row_stride
        return self.memories[kind.dtype], lambda feature: start + feature

    def in_buffer(self, vector: Vector, place: BufferSlot) -> tuple[Array, _Locate]:
        start = self.row * self.layout.widths[place.dtype] + place.offset
        gap = 0 if place.run == vector.width else place.pitch - place.run
        return self.buffers[place.dtype], lambda at: start + at + at // place.run * gap

    # A thread's share of a row

    def slots(self, width: int) -> int:
        return ceil_div(width, self.threads * self.blocks_per_row)

    def for_features(
        self, width: int, visit: Callable[..., list[Value] | None], initial: Iterable[Value] = ()
    ) -> Iterable[Value]:
        """Calls `visit(slot, feature, *carried)` for this thread's features, some past `width`."""

        def body(slot: Value, *carried: Value) -> list[Value]:
            feature = (self.term(slot) + BLOCK[1]) * self.threads + THREAD[0]
            return [TRUE, *(visit(slot, feature, *carried) or ())]

        if self.slots(width) == 1:
            return body(Const(I64, 0), *initial)[1:]
        return self.loop(Const(I64, self.slots(width)), list(initial), body)

    def local_array(self, vector: Vector) -> Array:
        return Array("vector", self.real, (Const(I64, self.slots(vector.width)),), Space.LOCAL)

    def global_array(self, dtype: torch.dtype) -> Array:
        return Array("memory", _dtype(dtype), (FOREVER,), large=True)
