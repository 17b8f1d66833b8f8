"""Lets the launches that read one tensor add their gradients into one buffer.

Left to autograd, each would zero a buffer and add to it, and autograd would then add the buffers.
Instead a launch's node keeps its gradient from autograd, and hands it to a node that read the same
tensor earlier. That one is sure to run afterwards, since the first depends on it.

    u[t + 2] = step(u[t + 1], u[t])     gives autograd nothing for u[t]
    u[t + 1] = step(u[t], u[t - 1])     adds to that gradient, and gives autograd the sum

Who hands what to whom follows from the graph alone, so that each run rounds alike.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from refluent import _torch_private as private
from refluent.compiler.ir import Array
from refluent.simt.differentiation import Differentiation

FEWEST_BYTES = 2**18  # Smaller gradients are zeroed and added sooner than a taker is found.
_MOST_SEARCHED = 4  # Nodes before this one.
# Autograd then takes the sum and a new one starts, so that rounding errors stay small.
MOST_ADDENDS = 8


class Handover(NamedTuple):
    """The places of a launch's operands whose gradients it may hand on, and can add to."""

    givers: tuple[int, ...] = ()
    takers: tuple[int, ...] = ()

    @classmethod
    def of(cls, launch: Differentiation, operands: Sequence[Array]) -> Handover:
        plan = launch.call.plan
        large = {
            place: x
            for place, x in enumerate(operands)
            if x not in plan.outputs and plan.shapes[x].numel() * x.dtype.itemsize >= FEWEST_BYTES
        }
        if not (large and launch.is_sound):
            return cls()
        gradient = launch.family.gradient()
        return cls((*large,), tuple(k for k, x in large.items() if launch.adds_to(gradient, x)))


class Handed(NamedTuple):
    """A sum of so many launches' gradients, and the stream on which it is being made."""

    total: Tensor
    addends: int
    stream: torch.Stream | None


def receive(node: Any) -> dict[int, Handed]:
    """What the running node must add to its gradients, by their places."""
    if not (node.handed and (handed := node.handed.pop(private.backward_pass(), None))):
        return {}
    for total, _, stream in handed.values():
        if stream is not None and stream != (ours := _stream(total)):
            ours.wait_stream(stream)
            total.record_stream(ours)
    return handed


def hand_on(node: Any, gradients: list[Tensor | None], received: dict[int, Handed]) -> None:
    """Replaces by None each of the running node's `gradients` that an earlier node takes."""
    edges, kind = node.next_functions, type(node)
    earlier = [x for x, _ in edges if type(x) is kind]
    if not earlier or node.is_hooked or not private.is_run_plainly(node):
        return
    waiting = {}
    for place in node.launches.handover.givers:
        addends = received[place].addends + 1 if place in received else 1
        if edges[place][0] is not None and addends < MOST_ADDENDS:
            waiting[edges[place]] = place, addends
    searched: list[Any] = []
    for taker in earlier:  # It grows, so the search is breadth first.
        if not waiting or len(searched) == _MOST_SEARCHED:
            break
        if taker not in searched:
            searched.append(taker)
            theirs = taker.next_functions
            earlier += [x for x, _ in theirs if type(x) is kind]
            for slot in taker.launches.handover.takers:
                if theirs[slot] in waiting:
                    place, addends = waiting.pop(theirs[slot])
                    if _takes(taker, slot, gradients[place], addends):
                        gradients[place] = None


def _takes(taker: Any, slot: int, total: Tensor | None, addends: int) -> bool:
    if total is None or taker.is_hooked or private.is_batched_gradient(total):
        return False
    if (this_pass := private.backward_pass()) not in taker.handed:
        taker.handed[this_pass] = {}
        # It does not run if none of its gradients is wanted.
        private.after_backward_pass(partial(taker.handed.pop, this_pass, None))
    offered = Handed(total, addends, None if total.is_cpu else _stream(total))
    return taker.handed[this_pass].setdefault(slot, offered) is offered


def _stream(tensor: Tensor) -> Any:
    return torch.accelerator.current_stream(tensor.get_device())
