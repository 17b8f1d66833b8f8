"""A cell together with the way its output is taken."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from refluent.recurrent.errors import RecurrenceError
from refluent.recurrent.nests import tensors_of


@dataclass
class Cell:
    """The user's `function`, as a step that gives `(y, state)` whatever its own convention."""

    function: Callable[..., Any]
    output: Callable[[Any], Any] | None = None
    returns_output: bool = False

    def __call__(self, x: Any, state: Any) -> tuple[Any, Any]:
        result = self.function(x, state)
        if self.returns_output:
            if not isinstance(result, (tuple, list)) or len(result) != 2:
                raise RecurrenceError(
                    "With returns_output=True the cell must return a pair (y, state), "
                    f"but it returned a {type(result).__name__}."
                )
            return result[0], result[1]
        return (self.output or first_tensor)(result), result


def first_tensor(state: Any) -> Tensor:
    if isinstance(state, Tensor):
        return state
    if type(state) is tuple and state and isinstance(state[0], Tensor):
        return state[0]
    tensors = tensors_of(state)
    if not tensors:
        raise RecurrenceError(
            f"The cell must return its new state, a tensor or a nest of them, but gave {state!r}."
        )
    return tensors[0]
