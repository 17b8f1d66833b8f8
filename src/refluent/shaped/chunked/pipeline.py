"""A step as three parts: a scan for the coefficients, the normal form, and a scan for the outputs.

States that the matrix does not feed, such as a normaliser, go with the first. Those that it feeds
go with the last. A part with no state has no loop, and is only fused kernels over all steps.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from refluent import _torch_private as private
from refluent.shaped import graph
from refluent.shaped.capture import capture
from refluent.shaped.chunked.coefficients import ChunkOptions, Coefficients
from refluent.shaped.chunked.multilinear import MultilinearCapture, evaluate
from refluent.shaped.chunked.normal_form import MatrixForm, find_form, is_half
from refluent.shaped.chunked.recurrence import Scan, has_kernels, run_recurrence
from refluent.shaped.graph import CallResult, Elementwise, Shaped, Unsupported
from refluent.shaped.step import Counts, ScanStep

FEWEST_STEPS, SMALLEST_SIZE = 32, 16

Values = dict[Shaped, Tensor]


class Part:
    """A scan of some `states`, which gives the `wanted` nodes for every step."""

    def __init__(
        self,
        step: ScanStep,
        states: dict[Shaped, Shaped],
        wanted: Sequence[Shaped],
        sequences: Sequence[Shaped],
        device: torch.device,
        replaced: dict[Shaped, Shaped] | None = None,
    ) -> None:
        """`replaced` has what stands for some of the nodes behind them."""
        self._states, self._device, replaced = states, device, replaced or {}
        self._direct = {
            x: y for x in wanted if (y := _only_viewed(replaced.get(x, x), sequences, replaced))
        }
        self._wanted = [x for x in dict.fromkeys(wanted) if x not in self._direct]
        roots, given = [*states.values(), *self._wanted], {*sequences}
        behind = graph.in_order(roots, given | {*replaced})
        self._replaced = {x: replaced[x] for x in behind if x in replaced}
        behind += graph.in_order(self._replaced.values(), given)
        leaves = [x for x in dict.fromkeys(behind) if x in given or isinstance(x, graph.Argument)]
        self._sequences = [x for x in leaves if x in given]
        self._shared = [x for x in leaves if x not in given and x not in states]
        self.inputs = [*self._sequences, *(x for x, _ in self._direct.values())]
        takes = Counts(len(states), len(self._sequences), len(self._shared))
        preferences = step.preferences._replace(schedule=None, checkpoint_every=None)
        gives = Counts(len(states), len(self._wanted), 0)
        self._step = ScanStep(self._function, takes, gives, preferences, is_derived=True)

    def _function(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        given = zip([*self._states, *self._sequences, *self._shared], tensors, strict=True)
        known = {node: x.to(node.dtype) for node, x in given}
        values = evaluate([*self._replaced.values()], known, self._device)
        known |= zip(self._replaced, values, strict=True)
        return evaluate([*self._states.values(), *self._wanted], known, self._device)

    def run(self, values: Values, scan: Scan, steps: int) -> tuple[Values, Values]:
        """The last states, and the wanted nodes."""
        found = {
            x: values[base].reshape(steps, *x.shape).to(dtype)
            for x, (base, dtype) in self._direct.items()
        }
        tensors = [values[x] for x in (*self._states, *self._sequences, *self._shared)]
        if not tensors and self._wanted:
            results = [x.expand(steps, *x.shape) for x in self._function([])]
        else:
            results = [*scan(self._step, tensors, steps)] if tensors else []
        found |= zip(self._wanted, results[len(self._states) :], strict=True)
        return dict(zip(self._states, results, strict=False)), found


def _only_viewed(node: Shaped, sequences: Sequence[Shaped], replaced: Any) -> Any:
    """The sequence and the dtype, if a node is only that, reshaped or converted."""
    dtype, base = node.dtype, node
    while base not in sequences:
        if base in replaced:
            base = replaced[base]
        elif isinstance(base, Elementwise) and base.attr.name == "convert":
            if base.dtype.itemsize < dtype.itemsize or not base.dtype.is_floating_point:
                return None
            base = base.operands[0]
        elif (source := graph.base_of(base)) is not base and source.size == base.size:
            if graph.reshape(source, base.shape) is not base:
                return None
            base = source
        else:
            return None
    return base, dtype


def _in_layers(states: dict[Shaped, Shaped]) -> list[dict[Shaped, Shaped]]:
    """Each layer reads only itself and those before, so that each can have its own schedule."""
    reach = {x: {x, *states.keys() & graph.in_order([y])} for x, y in states.items()}
    for _ in states:
        reach = {x: set().union(*map(reach.__getitem__, near)) for x, near in reach.items()}
    layers, left = [], dict(states)
    while left:
        first = [x for x in left if all(x in reach[y] for y in reach[x] & left.keys())]
        layers.append({x: left.pop(x) for x in first})
    return layers


class Chunked:
    """Raises `Unsupported` for a step outside the class."""

    def __init__(self, step: ScanStep, arguments: list[Shaped], device: torch.device) -> None:
        self._arguments, self._device = arguments, device
        results = capture(step.function, arguments, device, MultilinearCapture)
        states, sequences, _ = step.takes.split(arguments)
        following, self._outputs, totals = step.gives.split(results)
        if totals or not states:
            raise Unsupported("no part of its state is a matrix")
        self._following = dict(zip(states, following, strict=True))
        matrix = max(states, key=lambda x: x.size)
        later = self._fed_by(matrix)
        ends = [*self._outputs, *(self._following[x] for x in later)]
        if any(x in later for x in graph.in_order([self._following[matrix]])):
            raise Unsupported(
                "its matrix state feeds its own coefficients", self._following[matrix].origin
            )
        self.form = form = find_form(matrix, self._following[matrix], ends)
        self._plan_coefficients(form)

        earlier = {x: y for x, y in self._following.items() if x is not matrix and x not in later}
        # A state that nothing reads, such as the last output, is the last of a sequence.
        behind = graph.in_order([*ends, *form.reads.values()], form.reads)
        self._unread = [x for x in later if x not in behind]
        carried = {x: self._following[x] for x in later if x in behind}
        wanted = [*self._outputs, *(self._following[x] for x in self._unread)]
        given = [*sequences, *earlier, *earlier.values()]
        self._after = Part(step, carried, wanted, [*given, *form.results], device, form.reads)
        self._before = [Part(step, {}, [*filter(None, self._nodes)], given, device)]
        for layer in reversed(_in_layers(earlier)):
            own = [*layer, *layer.values()]
            given = [x for x in given if x in sequences or x not in own]
            needed = {x for part in (*self._before, self._after) for x in part.inputs}
            self._before.insert(
                0, Part(step, layer, [x for x in own if x in needed], given, device)
            )

    def _fed_by(self, matrix: Shaped) -> list[Shaped]:
        later, order = [matrix], graph.in_order(self._following.values())
        while True:
            dependent = graph.downstream(order, later)
            if not (
                new := [x for x, y in self._following.items() if y in dependent and x not in later]
            ):
                return later[1:]
            later += new

    def _plan_coefficients(self, form: MatrixForm) -> None:
        """Several updates in a step become as many steps, of which only the first decays."""
        updates = sorted(form.updates, key=lambda x: x.feedback is None)
        fed = sum(x.feedback is not None for x in updates)
        self._rank = rank = 1 << (len(updates) - 1).bit_length() if fed > 1 else len(updates)
        heads, columns = form.heads, form.size[1]
        vectors = [x.vector for x in form.queries] + [y for x in updates for y in x if y]
        half = form.dtype == torch.float32 and all(is_half(x, math.prod(heads)) for x in vectors)
        decay, is_logarithm = form.decay, False
        if decay and isinstance(base := graph.base_of(decay), CallResult):
            call = base.operands[0]
            if is_logarithm := call.attr.name == "exp" and call.operands[0].dtype == base.dtype:
                decay = graph.reindex(call.operands[0], decay.shape, graph.indices_of(decay))
        self._options = ChunkOptions(half, is_logarithm, rank, fed)

        def steps(
            nodes: Sequence[Shaped | None], filler: float = 0, exact: bool = False
        ) -> Shaped | None:
            if not (present := [x for x in nodes if x]):
                return None
            dtype = torch.bfloat16 if half and not exact else form.dtype
            if rank == 1 and (exact or present[0].dtype.itemsize == dtype.itemsize):
                return present[0]
            shape = 1, *present[0].shape
            parts = [
                graph.reshape(graph.convert(x, dtype), shape)
                if x
                else graph.fill(filler, shape, dtype)
                for x in [*nodes, *[None] * (rank - len(nodes))]
            ]
            return graph.concat(parts, 0)

        self._nodes = [
            steps([x.key for x in updates]),
            steps([x.value for x in updates]) or graph.fill(0, (rank, *heads, columns), form.dtype),
            steps([x.feedback for x in updates]),
            steps([decay], 0 if is_logarithm else 1, exact=True),
            *(steps([*[None] * (rank - 1), x.vector]) for x in form.queries),
        ]

    def is_faster(self, steps: int) -> bool:
        """Than taking the steps one by one, which short sequences and small matrices favour."""
        form, device = self.form, self._device
        is_quick = device.type == "cpu" or has_kernels(device, form.dtype)
        return (
            is_quick
            and steps >= FEWEST_STEPS
            and min(form.size) >= SMALLEST_SIZE
            and len(form.queries) <= 4
        )

    def run(self, tensors: Sequence[Tensor], steps: int, reverse: bool, scan: Any) -> list[Tensor]:
        """`scan(step, tensors, steps, reverse)` runs the other parts."""
        scan_of = functools.partial(scan, reverse=False)
        scan = functools.partial(scan, reverse=reverse)
        form, rank, values = self.form, self._rank, dict(zip(self._arguments, tensors, strict=True))
        finals: Values = {}
        found = dict(values)
        for part in self._before:
            carried, made = part.run(found, scan, steps)
            finals, found = finals | carried, found | made
        heads = (form.heads[0], math.prod(form.heads[1:])) if form.heads else (1, 1)

        def for_heads(node: Shaped | None) -> Any:
            if node is None:
                return None
            x = found[node].flip(0) if reverse else found[node]
            return x.reshape(steps * rank, *heads, -1)

        key, value, feedback, decay, *queries = map(for_heads, self._nodes)
        start = values[form.state].permute(form.order).reshape(*heads, *form.size).to(form.dtype)

        def recur(query: Tensor) -> Any:
            given = Coefficients(query, key, value, feedback, decay)
            return run_recurrence(given, start, self._options, scan_of)

        for query, vectors, result in zip(form.queries, queries, form.results, strict=True):
            if not query.is_after:  # It reads what the step before has left.
                first = (vectors[rank - 1, ..., None] * start).sum(-2)
                vectors = torch.cat([vectors[rank:], torch.zeros_like(vectors[:rank])])
            read, final = recur(vectors)
            read = read[rank - 1 :: rank] if rank > 1 else read
            read = read if query.is_after else torch.cat([first[None].to(read.dtype), read[:-1]])
            found[result] = (read.flip(0) if reverse else read).reshape(steps, *result.shape)
        if not queries:
            final = recur(torch.zeros_like(key))[1]
        final = final.reshape(*form.heads, *form.size).to(form.state.dtype)
        finals[form.state] = final.permute(
            [*map(form.order.index, range(len(form.order)))]
        ).contiguous()
        carried, found = self._after.run(found, scan, steps)
        finals |= carried | {
            x: found[self._following[x]][0 if reverse else -1].clone() for x in self._unread
        }
        results = [*map(finals.__getitem__, self._following), *(found[x] for x in self._outputs)]
        taken = {*map(private.storage_identity, tensors)}
        return [x.clone() if private.storage_identity(x) in taken else x for x in results]
