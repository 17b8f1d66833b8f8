"""Cuts the nodes inside the loop into vectors that operations only ever take whole.

A step program cannot slice. So when a cell takes a quarter of its gates, the cut is carried back
to the product that made them, and forward to everything that meets them feature by feature.
"""

from __future__ import annotations

import numpy as np

from refluent.recurrent.planning.graph import Columns, Graph, Node

_MOST_VECTORS = 64
_MOST_REORDERED = 12


class Partition:
    """`labels` gives each column the number of the vector that it is in."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        widths = [node.width for node in graph.nodes]
        self.labels = np.repeat(np.arange(len(widths)), widths)
        self._sizes = widths
        self._reordering: dict[Node, None] = {}

    def refine(self, links: list[tuple[Node, Columns]], uses: list[tuple[Node, Columns]]) -> None:
        """Cuts until nothing changes.

        A link's node meets its columns feature by feature. A use takes its columns in any order.
        """
        count = 0
        while count != len(self._sizes):
            count = len(self._sizes)
            for node, columns in links + links[::-1]:
                self._align(node, columns)
            for _, columns in uses:
                for places in self.pieces(columns):
                    if self.graph.node_at(columns[places[0]]).is_recurrent:
                        self._isolate(columns[places])
            for node in self._reordering:
                if len(self.vectors(node)) > _MOST_REORDERED:
                    raise node.unfusable("reorders features that depend on the state")
            for node, columns in [(node, node.columns) for node, _ in links] + uses:
                _few(self.pieces(columns), node)
            if count == len(self._sizes):  # Only now, as other cuts may mend the order.
                for node, columns in links:
                    self._restore_order(node, columns)

    def vectors(self, node: Node) -> list[Columns]:
        columns = node.columns
        return [columns[places] for places in _groups(self.labels[columns])]

    def pieces(self, columns: Columns) -> list[np.ndarray]:
        """The places in `columns` of each vector that they take, in the vector's own order."""
        pieces = []
        for places in _groups(self.labels[columns]):
            if not self.graph.node_at(columns[places[0]]).is_recurrent:
                pieces.append(places)
                continue
            for copy in _groups(_earlier_copies(columns[places])):
                pieces.append(places[copy][np.argsort(columns[places[copy]])])
        return pieces

    def _align(self, node: Node, operand: Columns) -> None:
        for places in _few(_groups(self.labels[node.columns], self.labels[operand]), node):
            columns = operand[places]
            if not self.graph.node_at(columns[0]).is_recurrent:
                self._isolate(node.start + places)
                continue
            # An operand that repeats is one number broadcast, or a vector laid end to end.
            # Where it can be seen as either, the cut with fewer parts is the cheaper.
            copies = _earlier_copies(columns)
            is_broadcast = len(columns) > 1 and columns[0] == columns[1]
            is_broadcast = is_broadcast and np.count_nonzero(copies == 0) <= copies.max() + 1
            for part in _few(_groups(columns if is_broadcast else copies), node):
                self._isolate(node.start + places[part])
                self._isolate(np.unique(columns[part]))

    def _restore_order(self, node: Node, operand: Columns) -> None:
        """Cuts where an operand turns back, as it does if two halves are swapped."""
        for places in _groups(self.labels[node.columns]):
            turns = np.flatnonzero(np.diff(operand[places]) < 0) + 1
            if len(turns) and self.graph.node_at(operand[places[0]]).is_recurrent:
                self._reordering[node] = None
                for part in np.split(places, turns):
                    self._isolate(node.start + part)

    def _isolate(self, columns: Columns) -> None:
        """Makes distinct `columns` a union of vectors."""
        for places in _groups(self.labels[columns]):
            label = self.labels[columns[places[0]]]
            if len(places) < self._sizes[label]:
                self._sizes[label] -= len(places)
                self.labels[columns[places]] = len(self._sizes)
                self._sizes.append(len(places))


def _few(parts: list[np.ndarray], node: Node) -> list[np.ndarray]:
    if len(parts) > _MOST_VECTORS:
        raise node.unfusable("works on too many separate slices of the state")
    return parts


def _groups(*keys: np.ndarray) -> list[np.ndarray]:
    """The places that agree in all keys, in order of first appearance."""
    if all((key == key[0]).all() for key in keys):
        return [np.arange(len(keys[0]))]
    order = np.lexsort(keys)
    changes = np.any([np.diff(key[order]) for key in keys], axis=0)
    return sorted(np.split(order, np.flatnonzero(changes) + 1), key=lambda places: places[0])


def _earlier_copies(columns: Columns) -> np.ndarray:
    """How many times each column has come before."""
    order = np.argsort(columns, kind="stable")
    copies = np.empty_like(order)
    copies[order] = np.arange(len(order)) - np.searchsorted(columns[order], columns[order])
    return copies
