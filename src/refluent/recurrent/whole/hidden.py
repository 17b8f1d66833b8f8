"""Which of a cell's hidden state a backward pass must keep away from.

A call leaves hidden state on the module with its autograd graph, which a backward pass then frees.
The Python loop's next backward pass enters that graph only if the loss depends on it. A scan is one
node, and leads to all its arguments, so it must not be given the graphs of the others.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import torch

from refluent.recurrent import nests
from refluent.recurrent.tracing.trace import Trace, Traced, differentiated_for


class Bystanders(NamedTuple):
    """The numbers, within the state, of hidden tensors that no result of the call depends on.

    Attributes:
        overwritten: Nothing depends on these, as with a note of the last step's attention.
        accumulated: Only other bystanders do, as with a running mean that is kept for a log.
    """

    overwritten: frozenset[int]
    accumulated: frozenset[int]


def find_bystanders(trace: Trace) -> Bystanders:
    def states_behind(tensors: list[Traced]) -> set[int]:
        roots = [x.root for x in differentiated_for(tensors, trace.calls)]
        return {root[1] for root in roots if root and root[0] == "state"}

    visible, _ = nests.rebuild(trace.state_structure, itertools.repeat(torch.empty(0)))
    needed, known = {*range(len(nests.tensors_of(visible)))}, -1
    while known < (known := len(needed)):
        needed |= states_behind([*trace.outputs, *(trace.state[k] for k in needed)])
    others, read = frozenset(range(len(trace.state))) - needed, states_behind(trace.ends)
    return Bystanders(others - read, others & read)
