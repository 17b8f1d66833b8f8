"""A cell together with the way its output is taken."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, linear

from refluent.recurrent.errors import RecurrenceError, Unfusable
from refluent.recurrent.nests import map_tensors, tensors_of
from refluent.recurrent.tracing import plain_forms

_CELLS: dict[str, Any] = {
    "RNN_TANH": torch.rnn_tanh_cell,
    "RNN_RELU": torch.rnn_relu_cell,
    "GRU": torch.gru_cell,
    "LSTM": torch.lstm_cell,
}


class Cells(nn.Module):
    """The cells of a stack, each under its number. They may be modules or functions."""

    def __init__(self, cells: Iterable[Callable[..., Any]]) -> None:
        super().__init__()
        self.count = 0
        for cell in cells:
            setattr(self, str(self.count), cell)
            self.count += 1

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Any:
        return getattr(self, str(range(self.count)[index]))

    def split(self, state: Any, name: str = "state") -> list[Any]:
        """Each cell's own."""
        if state is None:
            return [None] * self.count
        if not isinstance(state, (tuple, list)) or len(state) != self.count:
            raise RecurrenceError(
                f"With a list of {self.count} cells, {name} must be a tuple with an entry for each."
            )
        return list(state)

    def extra_repr(self) -> str:
        plain = {n: self[n] for n in range(self.count) if not isinstance(self[n], nn.Module)}
        return "\n".join(
            f"({n}): {getattr(x, '__name__', type(x).__name__)}" for n, x in plain.items()
        )


@dataclass
class Cell:
    """The user's `function`, as a step that gives `(y, state)` whatever its own convention."""

    function: Any
    output: Callable[[Any], Any] | None = None
    returns_output: bool = False
    context: Any = None

    def __call__(self, x: Any, state: Any) -> tuple[Any, Any]:
        if type(cells := self.function) is not Cells:
            return self._step(cells, x, state)
        states = cells.split(state)
        for index in range(len(states)):
            x, states[index] = self._step(cells[index], x, states[index])
        return x, tuple(states)

    def _step(self, function: Callable[..., Any], x: Any, state: Any) -> tuple[Any, Any]:
        context = () if self.context is None else (self.context,)
        result = function(x, state, *context)
        if self.returns_output:
            if not isinstance(result, (tuple, list)) or len(result) != 2:
                raise RecurrenceError(
                    "With returns_output=True the cell must return a pair (y, state), "
                    f"but it returned a {type(result).__name__}."
                )
            return result[0], result[1]
        return (self.output or first_tensor)(result), result


@dataclass(kw_only=True)
class UnbatchedCell(Cell):
    """A cell that is given each step without its batch axis of one, and why it is not fused."""

    refusal: Unfusable

    def __call__(self, x: Any, state: Any) -> tuple[Any, Any]:
        x, given = map_tensors(lambda tensor: tensor.squeeze(0), (x, state))
        y, state = Cell.__call__(self, x, given)
        if given is None and isinstance(x, Tensor) and hasattr(self.function, "input_size"):
            made = first_tensor(state)
            if made.ndim > 1 and made.shape[:1] == x.shape:  # As with `x.new_zeros(len(x), n)`.
                raise RecurrenceError("The cell takes the features of xs for rows of a batch.")
        return map_tensors(lambda tensor: tensor.unsqueeze(0), (y, state))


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


@dataclass
class StockCell:
    """One direction of one layer. `weights` are in the order of `torch.nn.LSTM.all_weights`.

    With several `layers` it has the weights and states of all, and gives `(y, state)`.
    """

    mode: str
    weights: list[Tensor]
    layers: int = 1
    dropout: float = 0.0

    def __call__(self, x: Tensor, state: Any) -> Any:
        if self.layers == 1:
            return self._layer(self.weights, x, state)
        each, states = len(self.weights) // self.layers, []
        for layer, own in enumerate(state or [None] * self.layers):
            x = dropout(x, self.dropout) if layer and self.dropout else x
            states.append(self._layer(self.weights[layer * each : (layer + 1) * each], x, own))
            x = first_tensor(states[-1])
        return x, tuple(states)

    def _layer(self, weights: list[Tensor], x: Tensor, state: Any) -> Any:
        gates, outputs = weights[1].shape
        if state is None:
            state = x.new_zeros(x.shape[0], outputs)
            state = (state, x.new_zeros(x.shape[0], gates // 4)) if self.mode == "LSTM" else state
        if len(weights) % 2 == 0:
            return _CELLS[self.mode](x, state, *weights)
        h, c = plain_forms.lstm_cell(x, state, *weights[:-1])
        return linear(h, weights[-1]), c
