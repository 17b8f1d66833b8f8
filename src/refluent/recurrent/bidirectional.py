"""`Bidirectional`, which runs a cell over a sequence in both directions."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from refluent.recurrent import nests
from refluent.recurrent.engine import Explanation
from refluent.recurrent.errors import RecurrenceError
from refluent.recurrent.layer import Recurrence, both_directions


class Bidirectional(nn.Module):
    """Runs a cell over a sequence in both directions, and joins the outputs along the last axis.

    Args:
        cell: Runs from the first step to the last.
        reverse_cell: Runs the other way. By default it is a copy of `cell`, trained separately.
        options: Those of `Recurrence`, for both directions.

    `state`, `reset_state` and the state returned are pairs, with the forward direction's first.

    Example:
        >>> ys, (forward, backward) = Bidirectional(torch.nn.GRUCell(8, 32))(torch.randn(100, 4, 8))
        >>> ys.shape
        torch.Size([100, 4, 64])
    """

    def __init__(
        self,
        cell: Callable[..., Any] | Sequence[Callable[..., Any]],
        reverse_cell: Callable[..., Any] | Sequence[Callable[..., Any]] | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        reverse_cell = copy.deepcopy(cell) if reverse_cell is None else reverse_cell
        self.forwards = Recurrence(cell, reverse=False, **options)
        self.backwards = Recurrence(reverse_cell, reverse=True, **options)

    def forward(
        self,
        xs: Any,
        state: Any = None,
        *,
        lengths: Tensor | None = None,
        resets: Tensor | None = None,
        reset_state: Any = None,
        context: Any = None,
        steps: int | None = None,
    ) -> tuple[Any, tuple[Any, Any]]:
        """As for `Recurrence`. A reset restarts both directions at that step."""
        states, reset_states = _pair(state, "state"), _pair(reset_state, "reset_state")
        both: Any = {"lengths": lengths, "resets": resets, "context": context, "steps": steps}
        layers, is_plain = (self.forwards, self.backwards), context is None and steps is None
        results = is_plain and both_directions(layers, xs, states, lengths, resets, reset_states)
        (ahead, ahead_state), (back, back_state) = results or [
            layer(xs, states[n], reset_state=reset_states[n], **both)
            for n, layer in enumerate(layers)
        ]
        if isinstance(ahead, PackedSequence):
            ys = PackedSequence(torch.cat([ahead.data, back.data], -1), *ahead[1:])
        else:
            ys = nests.map_tensors(lambda *both: torch.cat(both, -1), ahead, back)
        return ys, (ahead_state, back_state)

    def explain(self, xs: Any, state: Any = None, **masks: Any) -> Explanation:
        """That of a direction which is not fused, if there is one, or else the forward one's."""
        states, reset_states = (
            _pair(state, "state"),
            _pair(masks.pop("reset_state", None), "reset_state"),
        )
        both = [
            layer.explain(xs, states[n], reset_state=reset_states[n], **masks)
            for n, layer in enumerate((self.forwards, self.backwards))
        ]
        return min(both, key=lambda explanation: explanation.fused)


def _pair(state: Any, name: str) -> tuple[Any, Any]:
    if state is None:
        return None, None
    if not isinstance(state, (tuple, list)) or len(state) != 2:
        raise RecurrenceError(f"{name} must be a pair, with one entry for each direction.")
    return state[0], state[1]
