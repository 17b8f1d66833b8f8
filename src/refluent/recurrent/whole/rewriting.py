"""Rearranges a trace before it is differentiated, so that less of it is in the loop."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from typing import Any

import torch

from refluent.recurrent.tracing.trace import (
    Call,
    Root,
    Trace,
    Traced,
    calls_behind,
    depending_on,
    differentiated_for,
)
from refluent.shaped.graph import replaced

aten = torch.ops.aten

_NARROWEST_PART = 16


def split_products(calls: list[Call]) -> list[Call]:
    """`cat([x, h]) @ w` becomes `x @ w[:n] + h @ w[n:]`, whose first half needs no loop.

    Convolutions stay whole: libraries take as long for half the channels of all steps at once.
    """
    recurrent = depending_on(calls, lambda x: x and x.root and x.root[0] == "state")
    changing = depending_on(calls, _changes)
    result: list[Call] = []
    for call in calls:
        parts = _parts_of(call.args[-2]) if call.name in ("mm", "addmm") else []
        runs = [[*run] for _, run in itertools.groupby(parts, recurrent.__contains__)]
        widths = [sum(x.shape[1] for x in run) for run in runs]
        is_worth_it = len(runs) > 1 and min(widths) >= _NARROWEST_PART
        is_plain = is_worth_it and not call.kwargs and call.args[-1] not in changing
        result += _split(call, runs, widths) if is_plain else [call]
    return result


def _parts_of(matrix: Traced) -> list[Traced]:
    """The matrices that lie side by side in one."""
    if not matrix.call or matrix.call.name != "cat":
        return []
    parts = matrix.call.args[0]
    is_alike = all(x.dtype == matrix.dtype and x.shape[:-1] == matrix.shape[:1] for x in parts)
    return parts if is_alike and sum(x.shape[1] for x in parts) == matrix.shape[1] else []


def _split(call: Call, runs: list[list[Traced]], widths: list[int]) -> list[Call]:
    (*bias, _, weight), whole = call.args, call.results[0]
    assert whole is not None
    made, total, start = _Calls(whole), bias[0] if bias else None, 0
    for run, width in zip(runs, widths, strict=True):
        x = made.add("cat", torch.cat, (run, 1), (whole.shape[0], width))
        span = weight, 0, start, start + width
        rows = made.add("slice", aten.slice.Tensor, span, (width, whole.shape[1]))
        term = made.add("mm", torch.mm, (x, rows), whole.shape)
        total = made.add("add", torch.add, (term, total), whole.shape) if total else term
        start += width
    made.give(whole)
    return made.calls


def merge_convolutions(trace: Trace) -> list[Call]:
    """Convolutions of one tensor, such as a cell's gates, become one with all their filters."""
    changing = depending_on(trace.calls, _changes)
    # Each must have a gradient, or its filters would get zeros where the loop gives them none.
    differentiated = differentiated_for(trace.state, trace.calls)
    groups: dict[Any, list[Call]] = {}
    for call in trace.calls:
        if _is_plain_convolution(call, changing) and call.results[0] in differentiated:
            x, weight, bias, *options = call.args
            key = x, weight.shape[1:], weight.dtype, bias and bias.dtype, repr(options)
            groups.setdefault(key, []).append(call)
    merged: dict[Call, list[Call]] = {}
    for first, *others in (group for group in groups.values() if len(group) > 1):
        merged |= {first: _merged([first, *others])} | {call: [] for call in others}
    # A later convolution's filters may be computed after the first convolution.
    order = sorted(trace.calls, key=lambda call: not changing.isdisjoint(call.results))
    return [x for call in order for x in merged.get(call, [call])] if merged else trace.calls


def _changes(x: Traced | None) -> bool:
    is_given = x and x.root and x.root[0] in ("state", "input")
    return bool(is_given or (x and x.call and x.call.name == "noise"))


def _is_plain_convolution(call: Call, changing: Collection[Traced]) -> bool:
    if call.name != "convolution" or call.kwargs:
        return False
    x, weight, bias, *_, is_transposed, _, groups = call.args
    is_fixed = weight not in changing and bias not in changing
    return x in changing and is_fixed and not is_transposed and groups == 1


def _merged(calls: list[Call]) -> list[Call]:
    wholes: list[Any] = [call.results[0] for call in calls]
    made, first, width = _Calls(wholes[0]), calls[0], sum(x.shape[1] for x in wholes)

    def joined(parts: list[Any]) -> Traced | None:
        return parts[0] and made.add("cat", torch.cat, (parts, 0), (width, *parts[0].shape[1:]))

    weight, bias = (joined([call.args[k] for call in calls]) for k in (1, 2))
    args = first.args[0], weight, bias, *first.args[3:]
    y = made.add(first.name, first.function, args, replaced(wholes[0].shape, 1, width))
    ends = [0, *itertools.accumulate(x.shape[1] for x in wholes)]
    for whole, span in zip(wholes, itertools.pairwise(ends), strict=True):
        made.add("slice", aten.slice.Tensor, (y, 1, *span), whole.shape)
        made.give(whole)
    return made.calls


class _Calls:
    """New calls, whose results have the dtype and the line of an `old` tensor."""

    def __init__(self, old: Traced) -> None:
        self.calls: list[Call] = []
        self._position, self._dtype = old.position, old.dtype

    def add(self, name: str, function: Any, args: Sequence[Any], shape: Sequence[int]) -> Traced:
        self.calls.append(new := Call(name, function, tuple(args), {}, self._position))
        new.results = [result := Traced(tuple(shape), self._dtype, call=new)]
        return result

    def give(self, old: Traced) -> None:
        """Makes the last call's result a tensor that the trace already uses."""
        self.calls[-1].results, old.call = [old], self.calls[-1]


class SplitTrace:
    """A trace in two parts: the calls that are the same at every step, and the others.

    Attributes:
        constants: The tensors of the first part that the second uses.
        noise: The samples, which are drawn for all steps at once.
    """

    def __init__(self, trace: Trace, changing: Collection[Root]) -> None:
        self.trace, self.ends = trace, [*trace.ends, *trace.checks]
        calls = calls_behind(self.ends, trace.calls)
        self.noise: list[Any] = [call.results[0] for call in calls if call.name == "noise"]
        calls = [call for call in calls if call.name != "noise"]
        varying = depending_on(calls, lambda x: x and (x.root in changing or x in self.noise))
        # Filling is free in a kernel, and so is a view of what is in memory.
        held = depending_on(calls, lambda x: x and (x.root or x.literal is not None))
        inside = {
            call for call in calls if call.results[0] in varying or call.results[0] not in held
        }
        used = {*self.ends}
        for call in reversed(calls):
            is_view = getattr(call.function, "is_view", False) and not used.isdisjoint(call.results)
            if call in inside or is_view:
                inside.add(call)
                used.update(call.operands())
        self.inside = [call for call in calls if call in inside]
        read = [*(x for call in self.inside for x in call.operands()), *self.ends]
        self.constants = [
            x
            for x in dict.fromkeys(read)
            if x.call not in inside and x.root not in changing and x not in self.noise
            if x.literal is None or x.literal.numel() != 1
        ]
        self.outside = calls_behind(self.constants, calls)
