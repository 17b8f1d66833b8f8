"""Plans a cell: traces it, adds masks for lengths and resets, and splits it around the loop."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from refluent import _torch_private as private
from refluent.recurrent import nests
from refluent.recurrent.errors import Unfusable
from refluent.recurrent.planning.graph import (
    Columns,
    Constant,
    Graph,
    MatrixProduct,
    Node,
    Noise,
    Pointwise,
    Replay,
    Source,
    Varies,
)
from refluent.recurrent.planning.inlining import inline, input_products
from refluent.recurrent.planning.lowering import Lowering
from refluent.recurrent.planning.outside import Outside, Recipe, Values, cast, positions, selector
from refluent.recurrent.planning.placement import place
from refluent.recurrent.planning.reductions import EXPANSIONS
from refluent.recurrent.planning.vectorise import Vectorisation
from refluent.recurrent.planning.vectors import Port
from refluent.recurrent.tracing.batch_size import Condition
from refluent.recurrent.tracing.comparison import find_start
from refluent.recurrent.tracing.trace import Trace, Traced, calls_behind, depending_on
from refluent.recurrent.tracing.tracer import Forms, Tracer, keeps_shape, state_forms
from refluent.shaped.formulas import FORMULAS

_MANY_VECTORS, _WIDE_STATE = 8, 1024


class Signature(NamedTuple):
    """What a plan depends on besides the cell. Neither T nor B is part of it.

    `follows_cudnn` marks a float32 stock layer on a GPU, which uses TF32 where cuDNN would.
    `folded` is as in `Sequences`.
    """

    inputs: Forms
    state: Forms | None
    has_lengths: bool
    has_resets: bool
    has_reset_state: bool
    reverse: bool
    device: torch.device
    follows_cudnn: bool
    folded: bool

    @property
    def is_for_cpu(self) -> bool:
        return self.device.type == "cpu"


class Traces(NamedTuple):
    """A cell's `steady` step, its `first` from None if a call takes one, and what they assume."""

    steady: Trace
    first: Trace | None
    conditions: set[Condition]


def trace_cell(tracer: Tracer, signature: Signature) -> Traces:
    restarts = signature.has_resets and not signature.has_reset_state
    first = tracer.trace(None) if signature.state is None or restarts else None
    given = signature.state or state_forms(first)  # type: ignore[arg-type]
    steady = tracer.steady_trace(given)
    _check_state(given, steady)
    return Traces(steady, first, tracer.conditions)


def suits_whole_tensors(trace: Trace) -> bool:
    """Whether a step would be cut into many vectors, or has a state too large to keep each time."""

    def width(tensors: Iterable[Traced]) -> int:
        return sum(math.prod(x.shape[1:]) for x in tensors)

    operands = {x for call in trace.calls for x in call.operands()}
    passing = width([*trace.outputs, *(x for x in operands if x.root and x.root[0] == "input")])
    if width(trace.state) > max(_MANY_VECTORS * passing, _WIDE_STATE):
        return True
    recurrent = depending_on(trace.calls, lambda x: x and x.root and x.root[0] == "state")
    return any(
        math.prod(sorted(x.shape[1:])[:-1]) > _MANY_VECTORS
        for call in trace.calls
        if call.name == "bmm" or call.name in EXPANSIONS
        for x in call.operands()
        if x in recurrent
    )


class Plan:
    """All that a fused call does, apart from running `step`.

    With `inlined`, the step also takes the products with its input, where it can.

    Attributes:
        feeds: For each input of the step, the recipe for its tensor.
        roots: What the recipes need from the call: the cell's tensors ("external"), the arguments
            ("input", "state", "reset_state") and the masks ("live", "resets", "blank"). The first
            is always the first input, which shows T and B.
        noise: What they need drawn.
        kept: The sequences among the step's inputs that are roots or noise as they stand.
        keeps_rows_apart: Whether no row of the batch can affect another, even outside the loop.
        masks: The step's vectors that say which rows have ended or restart.
        weights: How many its products have, unless `inlined`.
        inlined_reads: On a GPU, the port of the operand for the weight of each product moved.
        inlinable_bytes: The size of the step's weights when `inlined`, or 0 if nothing would move.
        starts_from_parameters: Whether `state=None` stands for something other than zeros.
    """

    def __init__(self, traces: Traces, signature: Signature, inlined: bool = False) -> None:
        self.signature, self.traces = signature, traces
        self.trace = trace = traces.steady
        self.conditions = traces.conditions

        graph = _StepGraph(trace, traces.first, signature)
        self.keeps_rows_apart = all(x.rowwise for x in graph.nodes if isinstance(x, Replay))
        placement = place(graph, [following for following, _ in graph.states.values()], graph.ends)
        loop = Vectorisation(graph, placement, graph.states, signature.reverse)
        products = input_products(graph, loop, signature.is_for_cpu)
        self.weights = sum(map(_weights, _products_in(placement.inside)))
        with_inlined = _products_in([*placement.inside, *products.values()]) if products else []
        self.inlinable_bytes = sum(_weights(x) * x.dtype.itemsize for x in with_inlined)
        moved = dict(inline(loop, *pair) for pair in products.items() if inlined)
        self.inlined_reads = {} if signature.is_for_cpu else moved
        self.step = loop.step
        self.has_products = any(port.role == "weight" for port in loop.step.inputs)
        self.masks = {
            port.vectors[0]
            for port, held in loop.feeds.items()
            if not isinstance(held, list)
            and any(np.array_equal(held, x) for x in graph.masks.values())
        }
        learnt = any(initial is not None for _, initial in graph.states.values())
        self.starts_from_parameters = signature.state is None and learnt and not signature.folded

        outside = Outside(graph, signature.device, signature.follows_cudnn)
        self.feeds = [
            _feed(port, outside.matrices(held) if isinstance(held, list) else outside.columns(held))
            for port, held in loop.feeds.items()
        ]
        self.kept = [port for port, held in loop.feeds.items() if graph.is_given(port, held)]
        results = list(loop.results.values())
        finals, exports = results[: len(trace.state)], results[len(trace.state) :]
        self._final_orders = [
            selector(positions(node.columns, order), node.width, signature.device)
            for node, order in finals
        ]
        self._exports = [node for node, _ in exports]
        for node, columns in exports:
            outside.export(node, columns)
        self._outputs = [outside.columns(columns) for columns in graph.outputs]
        self._checks = [(outside.columns(columns), message) for columns, message in graph.checks]
        always = [("input", 0), *[("live", 0)] * signature.has_lengths]
        self.roots, self.noise = list(dict.fromkeys([*always, *outside.roots])), outside.noise

    def finish(self, values: Values, results: tuple[Tensor, ...]) -> tuple[Any, Any]:
        """The outputs and the final state, or all states if folded, from the step's outputs."""
        trace, steps, batch = self.trace, values.steps, values.batch
        values.update(zip(self._exports, results[len(trace.state) :], strict=True))
        for holds, message in self._checks:
            private.require(holds(values).all(), message)
        likes = [*trace.outputs, *(trace.state if self.signature.folded else ())]
        outputs = [
            _shaped(recipe(values), (steps, batch), like)
            for recipe, like in zip(self._outputs, likes, strict=True)
        ]
        state = outputs[len(trace.outputs) :] or [
            _shaped(order(final) if order else final, (batch,), like)
            for final, order, like in zip(results, self._final_orders, trace.state, strict=False)
        ]
        ys = nests.rebuild(trace.output_structure, outputs[: len(trace.outputs)])
        return ys, nests.rebuild(trace.state_structure, state)


def _check_state(given: Forms, trace: Trace) -> None:
    if not keeps_shape(given, state_forms(trace)) or not trace.state:
        raise Unfusable("its state does not keep its shape from one step to the next")
    for tensor in trace.state:
        if not tensor.dtype.is_floating_point:
            reason = f"its state holds {tensor.dtype}, and only floats are carried between steps"
            raise Unfusable(reason, tensor.position)


class _StepGraph(Graph):
    """The row graph of a whole step: restart some rows, run the cell, and hold the ended rows.

    Attributes:
        states: For each state tensor, its next columns and its initial ones (None for zeros).
        outputs: The columns of each output tensor, and then, if folded, of each state.
        checks: Columns that must all be true, each with the message for when they are not.
    """

    def __init__(self, trace: Trace, first: Trace | None, signature: Signature) -> None:
        super().__init__()
        self.masks: dict[str, Columns] = {}
        self.checks: list[tuple[Columns, str]] = []
        self._trace, self._has_lengths = trace, signature.has_lengths
        self._device = signature.device
        nodes = [
            self.add(Node(**_extent(like), varies=Varies.WITH_STATE, **_origin(like)))
            for like in trace.state
        ]
        held = state = [node.columns for node in nodes]
        start, fresh = self._from_none(first) if first else (None, None)
        if fresh:
            # Rows that take no ordinary step still run one. From this state it gives no NaN.
            state = self._where("blank", fresh[: len(state)], state, trace.state)
            if signature.has_lengths:
                state = self._where("live", state, fresh[: len(state)], trace.state)
        if signature.has_reset_state:
            given = self._argument("reset_state", by_step=signature.folded)
            state = self._where("resets", given, state, trace.state)
        elif signature.has_resets and start:
            state = self._where("resets", start, state, trace.state)
        ends = self._step(trace, state, only_blank=False if fresh else None)
        if fresh:
            ends = self._where("blank", fresh, ends, trace.ends)
        self.outputs = ends[len(nodes) :] + ends[: len(nodes) * signature.folded]
        if signature.has_lengths:
            ends = self._where("live", ends[: len(nodes)], held, trace.state)
            self.outputs = self._only_live(self.outputs, [*trace.outputs, *trace.state])
        initial = self._argument("state") if signature.state else start
        self.states: dict[Node, tuple[Columns, Columns | None]] = {
            node: (ends[n], None if not initial or self._is_zero(initial[n]) else initial[n])
            for n, node in enumerate(nodes)
        }

    @property
    def ends(self) -> list[Columns]:
        """All that is needed of each step once the loop has run."""
        return self.outputs + [columns for columns, _ in self.checks]

    def is_given(self, port: Port, held: Any) -> bool:
        if port.role != "read" or port.varies is not Varies.BY_STEP:
            return False
        node = self.node_at(held[0])
        return isinstance(node, Source | Noise) and node.dtype == port.dtype

    def _from_none(self, first: Trace) -> tuple[list[Columns] | None, list[Columns] | None]:
        """What `cell(x, None)` is: an ordinary step from some start, or else ends of its own."""
        trace = self._trace
        found = find_start(trace, first)
        if found is not None:
            tensors = list(found.values())
            lowered = self._lower(calls_behind(tensors, first.calls), tensors, [])
            if not any(self.recurrent(columns).any() for columns in lowered):
                known = dict(zip(found, lowered, strict=True))
                return [known.get(n, self._zeros(like)) for n, like in enumerate(trace.state)], None
        outlines = [
            (t.state_structure, t.output_structure, [end.shape for end in t.ends])
            for t in (trace, first)
        ]
        if outlines[0] != outlines[1]:
            raise Unfusable("from a state of None it gives other shapes than in later steps")
        return None, self._step(first, [], only_blank=True)

    def _step(self, trace: Trace, state: list[Columns], only_blank: bool | None) -> list[Columns]:
        """Gives the ends. The checks apply to the live rows that are, or are not, blank."""
        ends = self._lower(trace.calls, [*trace.ends, *trace.checks], state)
        for holds, message in zip(ends[len(trace.ends) :], trace.checks.values(), strict=True):
            like = [Traced((1, len(holds)), torch.bool)]
            true = self.add(Constant(width=1, dtype=torch.bool, value=True)).columns
            checked, passed = [holds], [true.repeat(len(holds))]
            if only_blank is not None:
                if_blank, otherwise = (checked, passed) if only_blank else (passed, checked)
                checked = self._where("blank", if_blank, otherwise, like)
            if self._has_lengths:
                checked = self._where("live", checked, passed, like)
            self.checks.append((checked[0], message))
        return ends[: len(trace.ends)]

    def _lower(self, calls: Any, ends: list[Traced], state: list[Columns]) -> list[Columns]:
        return Lowering(self, self._trace.batch, self._device, state).lower(calls, ends)

    def _only_live(self, outputs: list[Columns], likes: list[Traced]) -> list[Columns]:
        """With zeros in the padding. Equal outputs stay equal."""
        distinct = {x.tobytes(): (x, like) for x, like in zip(outputs, likes, strict=False)}
        masked = {
            key: self._where("live", [x], [self._zeros(like)], [like])[0]
            for key, (x, like) in distinct.items()
        }
        return [masked[x.tobytes()] for x in outputs]

    def _argument(self, role: str, by_step: bool = False) -> list[Columns]:
        varies = Varies.BY_STEP if by_step else Varies.BY_ROW
        return [
            self.add(Source(**_extent(like), varies=varies, root=(role, index))).columns
            for index, like in enumerate(self._trace.state)
        ]

    def _zeros(self, like: Traced) -> Columns:
        zero = self.add(Constant(width=1, dtype=like.dtype, value=0))
        return zero.columns.repeat(_extent(like)["width"])

    def _is_zero(self, columns: Columns) -> bool:
        return all(isinstance(x, Constant) and x.value == 0 for x in self.nodes_in([columns]))

    def _where(
        self, role: str, chosen: list[Columns], others: list[Columns], likes: list[Traced]
    ) -> list[Columns]:
        if role not in self.masks:
            mask = Source(width=1, dtype=torch.bool, varies=Varies.BY_STEP, root=(role, 0))
            self.masks[role] = self.add(mask).columns
        return [
            self.add(
                Pointwise(
                    **_extent(like),
                    **_origin(like),
                    operands=[np.repeat(self.masks[role], len(then)), then, otherwise],
                    formula=FORMULAS["where"],
                    function=torch.where,
                )
            ).columns
            for then, otherwise, like in zip(chosen, others, likes, strict=True)
        ]


def _products_in(nodes: Iterable[Node]) -> list[MatrixProduct]:
    return [node for node in nodes if isinstance(node, MatrixProduct)]


def _weights(product: MatrixProduct) -> int:
    return product.width * len(product.operands[0]) // product.blocks


def _extent(like: Traced) -> dict[str, Any]:
    return {"width": math.prod(like.shape[1:]), "dtype": like.dtype}


def _origin(like: Traced) -> dict[str, Any]:
    return {"name": like.call.name, "position": like.call.position} if like.call else {}


def _feed(port: Port, recipe: Recipe) -> Callable[[Values], Tensor]:
    """Gives a recipe's tensor the dtype, the axes and the strides that its port calls for."""

    def feed(values: Values) -> Tensor:
        tensor = cast(recipe(values), port.dtype)
        if port.role == "weight":
            return tensor
        tensor = with_adjacent_features(tensor)
        if port.role == "initial":
            tensor = tensor[0] if tensor.ndim == 3 else tensor
            return tensor if tensor.ndim == 2 else tensor.expand(values.batch, -1)
        if port.varies is Varies.BY_STEP and tensor.shape[1] != values.batch:
            return tensor.expand(-1, values.batch, -1)
        return tensor

    return feed


def with_adjacent_features(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 or tensor.shape[-1] == 1 else tensor.contiguous()


def _shaped(tensor: Tensor, leading: tuple[int, ...], like: Traced) -> Tensor:
    shape = (*leading, *like.shape[1:])
    if tensor.shape[:-1] != leading:
        tensor = tensor.expand(*leading, -1)
    return (tensor if tensor.shape == shape else tensor.reshape(shape)).contiguous()
