"""Cuts a graph into stages, each a fused kernel or a library call, and runs them in order."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from refluent import _torch_private as private
from refluent.shaped import graph, library
from refluent.shaped.emit import KernelWork
from refluent.shaped.graph import (
    CallResult,
    Concat,
    Dot,
    Elementwise,
    Gather,
    Reduction,
    Shaped,
    Unsupported,
)
from refluent.shaped.kernels import Placement, TiledKernel
from refluent.shaped.threads import last_long_axis
from refluent.shaped.tiling import (
    Anchor,
    Slicing,
    Tiling,
    body_of,
    make_anchor,
    shared_bytes,
    worth_keeping,
)

Tensors = dict[Shaped, Tensor]
Stage = Callable[[Tensors, int], None]

# Fusing may make a slice this large, and no larger unless one of its anchors needs that anyway.
_LARGEST_SLICE, _MOST_SHARED_BYTES, _MOST_ANCHORS = 4096, 40 << 10, 48
_LARGE_KERNEL = 1 << 17


class Stages:
    """Gives tensors to the `wanted` nodes, from those of the `given` ones.

    Tensors have a time axis first, as in `library`. It is longer than 1 only for `timed` nodes.

    Attributes:
        inputs: Those of the given nodes that it reads.
    """

    def __init__(
        self,
        name: str,
        wanted: Iterable[Shaped],
        given: Collection[Shaped],
        timed: Collection[Shaped],
        placement: Placement,
    ) -> None:
        self._name, self._placement, self._given = name, placement, given
        self.wanted = [x for x in dict.fromkeys(wanted) if x not in given]
        order = graph.in_order(self.wanted, given)
        self.inputs = [x for x in order if x in given]
        self._timed = graph.downstream(order, [x for x in self.inputs if x in timed])
        calls = [x for x in order if library.is_library(x) and x not in given]
        self._results = [x for x in order if isinstance(x, CallResult) and x not in given]
        self._made = {*self.inputs, *calls, *self._results}
        # Where each anchor is stored: in which node's tensor, and which part of that.
        self._homes: dict[Shaped, tuple[Shaped, tuple[int, ...]]] = {}
        self._filled_by: dict[Shaped, list[Shaped]] = {}
        stored = [*self.wanted, *(self._operand(x) for call in calls for x in call.operands)]
        for node in sorted(stored, key=lambda x: isinstance(x, Concat)):
            if node not in self._made and node not in self._filled_by:
                self._filled_by[node] = self._house(node, node, (0,) * len(node.shape))
        self._strided = {
            node
            for node, (home, _) in self._homes.items()
            if last_long_axis(node.shape) != last_long_axis(home.shape)
        }
        order = graph.in_order([*self._homes, *self.wanted], given)
        self._timed = graph.downstream(order, self._timed)
        anchored = {*self._homes, *worth_keeping(order, given)}
        anchored |= {x for x in order if isinstance(x, Reduction) and x not in given}
        self._anchors = {
            x: make_anchor(x, body_of(x), anchored, self._made) for x in order if x in anchored
        }
        self._empty = [x for x in self._filled_by if not x.size]
        self._stages: list[Stage] = []
        self._build(self._schedule(calls))

    def _operand(self, node: Shaped) -> Shaped:
        return node if node in self._given else library.in_memory(node)

    def _house(self, node: Shaped, home: Shaped, corner: tuple[int, ...]) -> list[Shaped]:
        """The anchors that fill a part of a tensor. Each piece of a `Concat` is stored alone."""
        if isinstance(node, Concat) and node not in self._given:
            axis = node.attr
            return [
                anchor
                for piece, start in graph.pieces(node)
                for anchor in self._house(
                    piece, home, graph.replaced(corner, axis, corner[axis] + start)
                )
            ]
        is_free = node not in self._homes and node not in self._made
        is_apart = (node in self._timed) != (home in self._timed)
        if not (is_free and isinstance(node, Elementwise | Reduction | Gather)) or is_apart:
            node = graph.copy(node, (self._name, len(self._homes)))
            self._timed |= {node} if home in self._timed else set()
        self._homes[node] = home, corner
        return [node] if node.size else []

    def _needs(self, item: Shaped) -> set[Shaped]:
        if item in self._anchors:
            anchor = self._anchors[item]
            sources = [x for x, _ in anchor.reads + anchor.loads]
        else:
            operands = map(self._operand, item.operands)
            sources = [y for x in operands for y in self._filled_by.get(x, [x])]
        found = {x.operands[0] if x in self._results else x for x in sources}
        return found.difference(self.inputs)

    def _schedule(self, calls: list[Shaped]) -> list[Any]:
        """Library calls as soon as they can run, and between them kernels as large as fit."""
        anchors = [x for x in self._anchors if x.size]
        needs = {x: self._needs(x) for x in (*calls, *anchors)}
        alone = {x: Slicing([self._anchors[x]], self._placement.warps).slice_size for x in anchors}
        done: set[Shaped] = set()
        plan: list[Any] = []
        while calls or anchors:
            if ready := [x for x in calls if needs[x] <= done]:
                plan += ready
                done.update(ready)
                calls = [x for x in calls if x not in done]
                continue
            group: list[Shaped] = []
            for node in anchors:
                if needs[node] <= done and self._fits([*group, node], alone):
                    group.append(node)
                    done.add(node)
            assert group
            plan.append(group)
            anchors = [x for x in anchors if x not in done]
        return plan

    def _fits(self, group: list[Shaped], alone: Mapping[Shaped, int]) -> bool:
        if len(group) == 1:
            return True
        if len(group) > _MOST_ANCHORS or (group[0] in self._timed) != (group[-1] in self._timed):
            return False
        slicing = Slicing([self._anchors[x] for x in group], self._placement.warps)
        # Beside a large kernel a launch costs nothing, so only fusing that spares memory pays.
        is_large = group[0] in self._timed or slicing.largest.body.size > _LARGE_KERNEL
        is_apart = is_large and not slicing.neighbours(group[-1])
        most = max(0 if is_apart else _LARGEST_SLICE, *[alone[x] for x in group])
        large = [x for x in group if x.size > _LARGEST_SLICE]
        if not all(x in axis.places for axis in slicing.grid for x in large):
            return False  # Many blocks would compute it.
        return slicing.slice_size <= most and shared_bytes(slicing) <= _MOST_SHARED_BYTES

    def _build(self, plan: list[Any]) -> None:
        groups = [x for x in plan if isinstance(x, list)]
        exported = {
            source
            for group in groups
            for node in group
            for source, _ in self._anchors[node].reads
            if source not in group
        }
        for node in exported - {*self._homes}:
            self._homes[node] = node, (0,) * len(node.shape)
        last_use: dict[Shaped, int] = {}
        for number, item in enumerate(plan):
            if isinstance(item, list):
                self._stages.append(self._kernel(item, number))
                used = [x for y in item for x, _ in self._anchors[y].reads + self._anchors[y].loads]
                used += [x for y in item if y in self._homes for x in (y, self._homes[y][0])]
            else:
                self._stages.append(self._library(item))
                used = [*map(self._operand, item.operands)]
            last_use |= dict.fromkeys(used, number)
        self._dead: list[list[Shaped]] = [[] for _ in plan]
        for node, number in last_use.items():
            if node not in self._given and node not in self.wanted:
                self._dead[number].append(node)

    def _kernel(self, group: list[Shaped], number: int) -> Stage:
        anchors = []
        for anchor in map(self._anchors.__getitem__, group):
            inside = [x for x in anchor.reads if x[0] in group]
            outside = [x for x in anchor.reads if x[0] not in group]
            anchors.append(
                Anchor(anchor.node, anchor.body, inside, anchor.loads + outside, anchor.cost)
            )
        is_timed, placement = group[0] in self._timed, self._placement
        slicing, stores = Slicing(anchors, placement.warps), [x for x in group if x in self._homes]
        tiling = Tiling(slicing, resident=False, busy=is_timed)
        while True:
            work = KernelWork(f"{self._name}_{number}", tiling, stores, self._timed, self._strided)
            if (kernel := TiledKernel(work, placement)).shared_bytes <= placement.shared_bytes:
                break
            if (fewer := tiling.slots.width - 1) < 0:
                raise Unsupported("it needs more shared memory than a block has")
            tiling = Tiling(slicing, resident=False, busy=is_timed, most_slot_bits=fewer)
        kernel.start_compiling()
        nodes, device = [node for _, node in kernel.ports], placement.device
        homes = [*dict.fromkeys(self._homes[x][0] for x in stores)]
        parts = [(x, *self._homes[x]) for x in stores if self._homes[x][0] is not x]

        def run(tensors: dict[Any, Any], steps: int) -> None:
            steps = steps if is_timed else 1
            for home in homes:
                if home not in tensors:
                    tensors[home] = torch.empty(steps, *home.shape, dtype=home.dtype, device=device)
            for node, home, corner in parts:
                if tensors.get(("home", node)) is not (whole := tensors[home]):
                    strides, shape = whole.stride(), (steps, *node.shape)
                    offset = sum(map(operator.mul, corner, strides[1:]))
                    tensors[node] = private.reinterpret(whole, shape, strides, offset)
                    tensors["home", node] = whole
            kernel([tensors[node] for node in nodes], steps)

        return run

    def _library(self, node: Shaped) -> Stage:
        results = [x for x in self._results if x.operands[0] is node]

        def run(tensors: Tensors, steps: int) -> None:
            operands = [library.tensor_of(x, tensors) for x in node.operands]
            if isinstance(node, Dot):
                tensors[node] = library.multiply(operands[0], operands[1], tensors.get(node))
            else:
                made = library.call(node.attr, operands)
                tensors.update({x: made[x.attr] for x in results})

        return run

    def _add_empty(self, tensors: Tensors) -> None:
        for x in self._empty:
            tensors[x] = torch.empty(1, *x.shape, dtype=x.dtype, device=self._placement.device)

    def run(self, tensors: dict[Any, Tensor], steps: int) -> None:
        """Adds the wanted nodes to `tensors`."""
        self._add_empty(tensors)
        for stage, dead in zip(self._stages, self._dead, strict=True):
            stage(tensors, steps)
            for node in dead:
                tensors.pop(node, None)
                tensors.pop(("home", node), None)

    def run_again(self, tensors: Tensors, into: Mapping[Shaped, Tensor]) -> None:
        """For one step. It reuses the memory left in `tensors`, and writes to `into`."""
        self._add_empty(tensors)
        tensors |= {node: x for node, x in into.items() if node not in self._given}
        for stage in self._stages:
            stage(tensors, 1)
        for node, tensor in into.items():
            if tensors[node] is not tensor:
                tensor.copy_(tensors[node])


def for_library(nodes: Sequence[Shaped], given: Collection[Shaped]) -> list[Shaped]:
    """What `library.tensor_of` needs for each of some nodes."""
    return [x if x in given else library.in_memory(x) for x in nodes]
