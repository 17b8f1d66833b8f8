"""Moves the products with a step's input from before the loop into it.

Before the loop, one product serves all steps, but its result is as wide as the gates and must go
out to memory and come back. A CPU that has enough rows to reuse each weight does better without.
So does a GPU if the input is narrow, though its gradient is better left until after the loop.
"""

from __future__ import annotations

from refluent.compiler.ir import Op
from refluent.recurrent.planning.graph import Graph, MatrixProduct, Varies
from refluent.recurrent.planning.vectorise import Vectorisation
from refluent.recurrent.planning.vectors import Multiplier, Port

_NARROW = 16


def input_products(graph: Graph, loop: Vectorisation, on_cpu: bool) -> dict[Port, MatrixProduct]:
    """The ports that read the result of one plain product, if it suits the device."""
    found = {}
    for port, held in loop.feeds.items():
        if port.role == "read" and port.varies is Varies.BY_STEP and not isinstance(held, list):
            node = graph.node_at(held[0])
            if isinstance(node, MatrixProduct) and node.blocks == 1:
                found[port] = node
    if not on_cpu:
        return {port: node for port, node in found.items() if len(node.operands[0]) <= _NARROW}
    return {port: node for port, node in found.items() if node.dtype == loop.step.builder.dtype}


def inline(loop: Vectorisation, port: Port, product: MatrixProduct) -> tuple[Port, Port]:
    """Has the step compute what it read from `port`. Gives the new ports: weight and operand."""
    builder, (columns,) = loop.step.builder, product.operands
    operand, weight = builder.leaf(len(columns), product.dtype), Port("weight", product.dtype)
    op = Op("product", (operand,), tuple(port.vectors), attr=Multiplier(weight, 1))
    for vector in port.vectors:
        vector.op = op
    builder.block.ops.insert(0, op)
    del loop.feeds[port]
    read = Port("read", product.dtype, [operand])
    loop.feeds |= {read: columns, weight: product.matrices}
    loop.step.inputs = list(loop.feeds)
    return weight, read
