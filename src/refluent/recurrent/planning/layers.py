"""Finds the layers of a step that is a stack, so that they can run as a wavefront.

A *core* is a cycle from step to step that passes through a product. The cores form a graph without
cycles, and a core's layer is its depth there. In the backward step of a stack the order is turned
round. What lies between two cores goes with whichever leaves fewer features to pass between them.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable

from refluent.compiler.ir import Op, Value
from refluent.recurrent.planning.vectors import Features, width_of

Node = Op | Features  # A carried vector has no operation, and so stands for itself.


def find_layers(ops: list[Op], carried: dict[Features, Features]) -> dict[Node, int]:
    """The layer, from 1 up, of each operation and carried vector."""
    uses: dict[Node, Iterable[Value]] = {op: op.operands for op in ops}
    uses |= {state: [following] for state, following in carried.items()}
    sources: dict[Value, Node] = {x: op for op in ops for x in op.results} | {x: x for x in carried}
    before = {node: [sources[x] for x in used if x in sources] for node, used in uses.items()}
    after = defaultdict(list)
    for node, others in before.items():
        for other in others:
            after[other].append(node)

    products = [op for op in ops if op.name == "product"]
    downstream = {op: reached for op in products if op in (reached := _reached(op, after))}
    upstream = {core: _reached(core, before) for core in downstream}

    @functools.cache
    def depth(core: Op) -> int:
        below = [x for x in upstream if x in upstream[core] and x not in downstream[core]]
        return 1 + max(map(depth, below), default=0)

    fed = {node for reached in downstream.values() for node in reached}
    early = {x: max(depth(core) for core in downstream if x in downstream[core]) for x in fed}
    if max(early.values(), default=1) == 1:
        return dict.fromkeys(uses, 1)
    late = {
        x: min((depth(core) for core in upstream if x in upstream[core]), default=early[x])
        for x in fed
    }

    def crossing(layers: dict[Node, int]) -> int:
        pairs = [(x, node) for node, used in uses.items() for x in used if x in sources]
        return sum(map(width_of, {x for x, node in pairs if layers[sources[x]] < layers[node]}))

    return min((_completed(x, before, after) for x in (early, late)), key=crossing)


def _reached(start: Node, edges: dict[Node, list[Node]]) -> set[Node]:
    reached, pending = set(), [start]
    while pending:
        fresh = [node for node in edges[pending.pop()] if node not in reached]
        reached.update(fresh)
        pending += fresh
    return reached


def _completed(
    placed: dict[Node, int], before: dict[Node, list[Node]], after: dict[Node, list[Node]]
) -> dict[Node, int]:
    """Puts no node before one that it needs. What needs no core goes with its first user."""
    last = max(placed.values())
    layers = {node: placed.get(node, last) for node in before}
    while True:
        old = dict(layers)
        for node in placed:
            layers[node] = max(layers[x] for x in (node, *before[node]) if x in placed)
        if layers == old:
            break
    while True:
        old = dict(layers)
        for node in (x for x in reversed(before) if x not in placed):
            layers[node] = min(layers[x] for x in (node, *after[node]))
        if layers == old:
            return layers
