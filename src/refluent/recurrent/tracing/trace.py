"""A trace: one step of a cell as pure calls, in which every tensor is assigned once."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from refluent.compiler.errors import Position
from refluent.recurrent.nests import Structure
from refluent.shaped.origins import set_origin

# A tensor that a call of the layer supplies: its role, such as "input", "state" or "external"
# (a parameter, or any other tensor that the cell holds), and its number within that role.
Root = tuple[str, int]


@dataclass(eq=False)
class Traced:
    """A tensor of a trace: a `root`, a `literal` written in the cell, or a result of `call`.

    `batch_axis` is the axis whose size is a multiple of the batch size, if there is one.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    root: Root | None = None
    literal: Tensor | None = None
    call: Call | None = None
    batch_axis: int | None = None
    number: Any = None  # The value of a literal of one element.

    @property
    def position(self) -> Position | None:
        return self.call.position if self.call else None


@dataclass(eq=False)
class Call:
    """`function(*args, **kwargs)`, with a `Traced` for each tensor. `name` is ATen's."""

    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    position: Position | None
    results: list[Traced | None] = field(default_factory=list)
    counts_rows: bool = False  # Whether a size among the arguments follows the batch size.

    def arguments(self) -> list[Any]:
        return [*self.args, *self.kwargs.values()]

    def leaves(self) -> list[Any]:
        """The arguments, with lists spread out."""
        return [leaf for argument in self.arguments() for leaf in as_list(argument)]

    def operands(self) -> list[Traced]:
        return [leaf for leaf in self.leaves() if isinstance(leaf, Traced)]

    def bind(self, value_of: Callable[[Traced], Any]) -> tuple[list[Any], dict[str, Any]]:
        """The arguments, with `value_of(tensor)` for each tensor."""
        return replace_in_arguments(Traced, value_of, self.args, self.kwargs)

    def run(self, value_of: Callable[[Traced], Any]) -> list[Any]:
        args, kwargs = self.bind(value_of)
        return as_list(self.function(*args, **kwargs))


@dataclass(eq=False)
class Trace:
    """The calls that lead to the new `state`, the `outputs` and the `checks`, for `batch` rows.

    A check is a boolean tensor that must be all true, with the message of the error if it is not.
    A cell may change a tensor of its state in place and return it, perhaps in another place, as
    with two buffers that take turns. `reused` has the number of each such tensor, before and after.
    """

    batch: int
    calls: list[Call]
    state: list[Traced]
    state_structure: Structure
    outputs: list[Traced]
    output_structure: Structure
    checks: dict[Traced, str]
    reused: dict[int, int] = field(default_factory=dict)

    @property
    def ends(self) -> list[Traced]:
        return self.state + self.outputs


def calls_behind(tensors: list[Traced], calls: list[Call]) -> list[Call]:
    """Those of `calls` that `tensors` depend on, in order."""
    needed = {tensor.call for tensor in tensors}
    for call in reversed(calls):
        if call in needed:
            needed.update(operand.call for operand in call.operands())
    return [call for call in calls if call in needed]


def differentiated_for(tensors: list[Traced], calls: list[Call]) -> set[Traced]:
    """The tensors that autograd's graph would lead to from `tensors`."""
    found = {*tensors}
    for call in reversed(calls):
        if call.name != "detach" and not found.isdisjoint(call.results):
            kinds = [(x, x.dtype.is_floating_point or x.dtype.is_complex) for x in call.operands()]
            found.update(x for x, has_gradient in kinds if has_gradient)
    return found


def depending_on(calls: list[Call], is_source: Any) -> set[Traced]:
    """The tensors for which `is_source` holds, and those that are computed from them."""
    found: set[Traced] = set()
    for call in calls:
        found.update(filter(is_source, call.operands()))
        if not found.isdisjoint(call.operands()) or is_source(call.results[0]):
            found.update(filter(None, call.results))
    return found


def evaluate(calls: list[Call], known: dict[Any, Tensor]) -> Callable[[Traced], Tensor]:
    """Runs calls, and gives the value of any tensor. `known` has tensors, and roots by name."""

    def value_of(tensor: Traced) -> Tensor:
        if tensor in known or tensor.literal is None:
            return known[tensor if tensor in known else tensor.root]
        if (literal := tensor.literal).numel() != 1:
            return literal
        return torch.full(tensor.shape, tensor.number, dtype=tensor.dtype, device=literal.device)

    for call in calls:
        set_origin(call.position)
        args, kwargs = call.bind(value_of)
        # The tensors may lie otherwise in memory than those that were traced.
        function = (
            Tensor.reshape
            if call.name in ("view", "_unsafe_view") and isinstance(args[1], list | tuple)
            else call.function
        )
        results = as_list(function(*args, **kwargs))
        known.update({x: y for x, y in zip(call.results, results, strict=True) if x})
    set_origin(None)
    return value_of


def replace_in_arguments(
    kind: type, replace: Callable[[Any], Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    replaced = {name: _replaced(kind, replace, value) for name, value in kwargs.items()}
    return _replaced(kind, replace, list(args)), replaced


def _replaced(kind: type, replace: Callable[[Any], Any], argument: Any) -> Any:
    if type(argument) in (list, tuple):
        return type(argument)([_replaced(kind, replace, item) for item in argument])
    return replace(argument) if isinstance(argument, kind) else argument


def as_list(results: Any) -> list[Any]:
    return list(results) if isinstance(results, list | tuple) else [results]


# Writing in place is traced as making a new buffer, of which later views are taken afresh. A
# window is the (sizes, strides, offset) of a view into a buffer laid out with `strides`.


def window(buffer: Tensor, strides: list[int], sizes: Any, steps: Any, offset: int) -> Tensor:
    return (
        buffer.new_empty_strided(buffer.shape, strides)
        .copy_(buffer)
        .as_strided(sizes, steps, offset)
    )


def overwrite(
    buffer: Tensor, source: Tensor, strides: list[int], sizes: Any, steps: Any, offset: int
) -> Tensor:
    like = buffer.new_zeros(()) + source.new_zeros(())  # Under `vmap`, batched if either is.
    result = like.new_empty_strided(buffer.shape, strides).copy_(buffer)
    result.as_strided(sizes, steps, offset).copy_(source)
    return result
