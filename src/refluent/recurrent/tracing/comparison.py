"""What can be learnt by laying two traces of one cell side by side."""

from __future__ import annotations

from typing import Any

import torch

from refluent.recurrent.errors import Unfusable
from refluent.recurrent.tracing.trace import Call, Trace, Traced, calls_behind

_TAKE_BOUNDS = ("slice", "window", "overwrite")


def mark_batch_axes(trace: Trace, twin: Trace) -> None:
    """Checks that two traces differ only in their batch size, and notes where they do."""
    twins: dict[Traced, Traced] = {}

    def pair(tensor: Any, other: Any, call: Call | None) -> None:
        if twins.setdefault(tensor, other) is not other or not _same_origin(tensor, other):
            raise _unrepeatable(call)
        axes = [n for n, size in enumerate(tensor.shape) if size != other.shape[n]]
        for axis in axes:
            if len(axes) > 1 or tensor.shape[axis] * twin.batch != other.shape[axis] * trace.batch:
                name = call.name if call else "a result"
                raise Unfusable(f"{name} mixes the rows of the batch", tensor.position)
            tensor.batch_axis = axis

    for call, other in zip(trace.calls, twin.calls, strict=False):
        if not _same_function(call, other):
            raise _unrepeatable(call)
        for mine, theirs in zip(
            call.leaves() + call.results, other.leaves() + other.results, strict=True
        ):
            if isinstance(mine, Traced):
                pair(mine, theirs, call)
        for mine, theirs in zip(call.arguments(), other.arguments(), strict=True):
            if _same_numbers(mine, theirs):
                continue
            # Sizes and bounds of slices may follow the batch size. Values may not.
            if not isinstance(mine, list | tuple) and call.name not in _TAKE_BOUNDS:
                reason = f"{call.name} takes a number that changes between calls or with the batch"
                raise Unfusable(reason, call.position)
            call.counts_rows = True
    structures = [(t.state_structure, t.output_structure, len(t.calls)) for t in (trace, twin)]
    if structures[0] != structures[1]:
        raise _unrepeatable(None)
    for tensor, other_tensor in zip(trace.ends, twin.ends, strict=True):
        pair(tensor, other_tensor, None)
        if tensor.batch_axis != 0 or tensor.shape[0] != trace.batch:
            raise Unfusable("a tensor of its state or output does not have the batch as first axis")


def _unrepeatable(call: Call | None) -> Unfusable:
    reason = "what it does changes from one call to the next, or with the batch size"
    return Unfusable(reason, call.position if call else None)


def _same_function(call: Call, other: Call) -> bool:
    outlines = [(c.function, [*c.kwargs], len(c.leaves()), len(c.results)) for c in (call, other)]
    return outlines[0] == outlines[1]


def _same_value(a: Any, b: Any) -> bool:
    return not isinstance(b, Traced) and (a == b or (a != a and b != b))


def _same_numbers(a: Any, b: Any) -> bool:
    if isinstance(a, list | tuple):
        return all(map(_same_numbers, a, b))
    return isinstance(a, Traced) or _same_value(a, b)


def _same_origin(tensor: Traced, other: Any) -> bool:
    if not isinstance(other, Traced):
        return False
    outlines = [(t.root, len(t.shape)) for t in (tensor, other)]
    return outlines[0] == outlines[1] and _written(tensor) == _written(other)


def _written(tensor: Traced) -> Any:
    return None if tensor.literal is None else tensor.literal.tolist()


def find_start(steady: Trace, first: Trace) -> dict[int, Traced] | None:
    """The state that `cell(x, None)`, traced in `first`, makes up for itself.

    There is one if `first` is the `steady` step from a state that depends on parameters alone. It
    is given by the number of each state tensor that the step reads.
    """
    counterparts: dict[Traced, Traced] = {}
    structures = [(t.state_structure, t.output_structure) for t in (steady, first)]
    if structures[0] != structures[1]:
        return None
    pending = list(zip(steady.ends, first.ends, strict=True))
    while pending:
        tensor, other = map(_before_rounding, pending.pop())
        if counterparts.get(tensor) is other:
            continue
        if counterparts.setdefault(tensor, other) is not other or tensor.shape != other.shape:
            return None
        if not _is_state(tensor):
            operands = _matching_operands(tensor, other)
            if operands is None:
                return None
            pending += operands
    draws = [other for other in counterparts.values() if other.call and other.call.name == "noise"]
    start = {t.root[1]: other for t, other in counterparts.items() if t.root and _is_state(t)}
    calls = calls_behind(list(start.values()), first.calls)
    sources = [*start.values(), *(operand for call in calls for operand in call.operands())]
    varies = any(source.root and source.root[0] == "input" for source in sources)
    if varies or any(call.name == "noise" for call in calls) or len(set(draws)) < len(draws):
        return None
    return start


def _is_state(tensor: Traced) -> bool:
    return tensor.root is not None and tensor.root[0] == "state"


def _before_rounding(tensor: Traced) -> Traced:
    """Looks through casts between floats, which autocast places differently in a first step."""
    while tensor.call and tensor.call.name == "_to_copy" and tensor.dtype.is_floating_point:
        if not tensor.call.args[0].dtype.is_floating_point:
            break
        tensor = tensor.call.args[0]
    return tensor


def _matching_operands(tensor: Traced, other: Traced) -> list[tuple[Traced, Traced]] | None:
    """The pairs of operands that must be equal for two tensors to be, or None if they differ."""
    call, twin = tensor.call, other.call
    kinds = {torch.float if t.dtype.is_floating_point else t.dtype for t in (tensor, other)}
    if len(kinds) > 1 or not _same_origin(tensor, other):
        return None
    if call is None or twin is None:
        return [] if call is twin else None
    if not _same_function(call, twin) or call.results.index(tensor) != twin.results.index(other):
        return None
    operands = []
    for mine, theirs in zip(call.leaves(), twin.leaves(), strict=True):
        if isinstance(mine, Traced) and isinstance(theirs, Traced):
            operands.append((mine, theirs))
        elif not isinstance(mine, torch.dtype) and not _same_value(mine, theirs):
            return None
    return operands
