"""The values that one index takes in a whole launch, and whether two indices can be equal.

`2 * i` misses `2 * i + 1` because they interleave. Where `i < n`, `i` misses `n + i` because one
ends before the other starts.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from refluent.compiler.analysis.flow import producer
from refluent.compiler.analysis.ranges import Linear, Ranges, combine, extremes
from refluent.compiler.ir import Value


class Span:
    """Made while `ranges` stands at the access.

    A term is fixed if it is the same in all threads at all times. Only sums of such terms can be
    compared between two accesses, which different threads may make.
    """

    def __init__(self, index: Value, ranges: Ranges, variation: Mapping[object, int]) -> None:
        def varying(form: Linear) -> dict[Value, int]:
            return {x: factor for x, factor in form.items() if x is not None and variation[x]}

        form = _unchecked(ranges.form(index), ranges)
        moving = varying(form)
        self._step = math.gcd(*moving.values())
        self._origin = {x: factor for x, factor in form.items() if x not in moving}

        intervals = {x: ranges.interval(x) for x in moving}
        low, high = extremes(combine(form, self._origin, -1), intervals)
        self._lows = [combine(self._origin, {None: low})]
        self._highs = [combine(self._origin, {None: high})]
        for term, factor in list(moving.items())[:1]:  # A fact has to cancel every moving term.
            for fact in ranges.facts(term):
                times = -factor // fact[term]
                if not varying(limit := combine(form, _unchecked(fact, ranges), times)):
                    (self._highs if times > 0 else self._lows).append(limit)
        terms = (x for limit in self._lows + self._highs for x in limit if x is not None)
        self._intervals = {x: ranges.interval(x) for x in terms}

    def misses(self, other: Span) -> bool:
        """Whether the two are never equal, whichever threads and iterations compute them."""
        return self._interleaves(other) or self._precedes(other) or other._precedes(self)

    def _interleaves(self, other: Span) -> bool:
        difference = combine(self._origin, other._origin, -1)
        constant = difference.pop(None, 0)
        step = math.gcd(self._step, other._step, *difference.values())
        return bool(constant % step if step else constant)

    def _precedes(self, other: Span) -> bool:
        intervals = self._intervals | other._intervals
        gaps = (combine(low, high, -1) for high in self._highs for low in other._lows)
        return any(extremes(gap, intervals)[0] > 0 for gap in gaps)


def _unchecked(form: Linear, ranges: Ranges) -> Linear:
    """The same sum, with what was checked in place of each check's result."""
    total: Linear = {}
    for term, factor in form.items():
        checked = producer(term, "check") if term is not None else ()
        part = _unchecked(ranges.form(checked[0]), ranges) if checked else {term: 1}
        total = combine(total, part, factor)
    return total
