"""Derivatives within one thread, of a stretch of code that has no effect outside itself.

They are ordinary operations, so the kernel that holds them can be differentiated in its turn.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from refluent.compiler.analysis.memory import written_arrays
from refluent.compiler.derivatives.forward import tangents_of_results
from refluent.compiler.derivatives.reverse import cotangents_of_parameters
from refluent.compiler.ir import Const, Function, Value
from refluent.compiler.passes.optimise import has_loops, optimise, tidy
from refluent.compiler.passes.ties import break_ties_alike


def with_tangents(function: Function, direction: Mapping[Value, Value]) -> Function:
    """Its results are followed by their derivatives along a direction of some parameters."""
    return tidy(tangents_of_results(function, direction, function.body.results))


def with_gradient(function: Function, inputs: Sequence[Value]) -> Function:
    """Its one result is followed by the derivative in each input.

    A loop would need a tape in reverse, whose length no launch knows. Then each input takes a
    tangent through it instead.
    """
    function = break_ties_alike(optimise(function))
    if not has_loops(function) and not written_arrays(function.body):
        return tidy(cotangents_of_parameters(function, inputs))
    for x in inputs:
        function = tangents_of_results(function, {x: Const(x.type, 1)}, function.body.results[:1])
    return tidy(function)
