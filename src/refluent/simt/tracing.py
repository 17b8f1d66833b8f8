"""Puts a launch into the graph of `torch.compile`, `torch.export` or `make_fx`.

The kernel is translated there and then, and its IR becomes an argument of a pure operator, whose
results are copied into the written tensors. So a graph says what it computes, with the constants
and the derivative rules, and PyTorch's caches and files need nothing else of this process.

Dynamo traces `launch` and `request`, so they stay simple.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from enum import Enum
from typing import Any

import numpy as np
import torch

from refluent import _torch_private
from refluent.compiler.dtypes import F32
from refluent.compiler.errors import LaunchError
from refluent.simt import carried, signature
from refluent.simt.geometry import Request
from refluent.simt.planner import AxesNeeded, SourcePlanner
from refluent.simt.recomputation import NotedBindings
from refluent.simt.signature import ArrayKind, Kind, SameAs, TupleKind
from refluent.simt.variants import Translation

# What a leaf is, as constants that Dynamo can pass on: a word, and the detail that goes with it.
Tag = tuple[str, Any]


def request(blocks: Any, threads: Any, shared_bytes: Any, forall: bool) -> Request:
    """`Request.checked` would fix symbolic sizes, so their values are checked at the launch."""
    grid, block = (tuple(x) if isinstance(x, (tuple, list)) else (x,) for x in (blocks, threads))
    sizes = [*grid, *block, shared_bytes]
    if all([isinstance(size, (int, torch.SymInt)) for size in sizes]):  # noqa: C419
        return Request(grid, block, shared_bytes, forall)
    return Request.checked(blocks, threads, shared_bytes, forall)


def refuse_proxies(values: Sequence[Any]) -> None:
    for value in values:
        if isinstance(value, tuple | list):
            refuse_proxies(value)
        elif isinstance(value, torch.fx.Proxy):
            raise LaunchError(
                "torch.fx.symbolic_trace cannot record a kernel's launch, because it does not "
                "know the arguments' types.",
                remedy="Launch in a function that returns the outputs, and mark that with "
                "torch.fx.wrap. Or use torch.export.export.",
            )


def launch(planner: SourcePlanner, request: Request, leaves: list[Any]) -> str | None:
    """Records the launch, or else gives the reason why no graph can hold it."""
    tensors: list[torch.Tensor] = []
    ints: list[Any] = []
    floats: list[Any] = []
    tags: list[Tag] = []
    for place, leaf in enumerate(leaves):
        if not isinstance(leaf, torch.Tensor):
            tags.append(_tag(place, leaf, ints, floats))
        elif twins := [k for k in range(place) if tags[k][0] == "tensor" and leaves[k] is leaf]:
            tags.append(("same", twins[0]))
        else:
            tensors.append(leaf)
            tags.append(("tensor", (leaf.dtype, leaf.ndim)))
    if "foreign" in [tag[0] for tag in tags]:
        return "one of its arguments is another library's array, or an object of an unknown kind"
    if not tensors:
        return "it has no tensor among its arguments"
    sizes_needed: tuple[tuple[int, int, int], ...] = ()
    while True:
        text, written, widened, axes = _describe(
            _torch_private.boxed(-1, planner), tuple(tags), sizes_needed
        )
        if not axes:
            break
        # `operator.index` makes the graph hold for these sizes alone.
        sizes_needed += tuple(
            [(k, axis, operator.index(leaves[k].shape[axis])) for k, axis in axes]
        )
    if not text:
        return "the compiled code itself assigns to a variable that the kernel reads"
    given = [x.float() if k in widened else x for k, x in enumerate(tensors)]
    sizes = [size for x in tensors for size in x.shape]
    blocks, threads, shared_bytes, forall = request
    results = torch.ops.refluent.launch(
        given, text, sizes, list(blocks), list(threads), shared_bytes, forall, ints, floats
    )
    for result, place in zip(results, written):  # noqa: B905
        _assign(tensors[place][...], result)
    if not written:  # It can still raise an error, or print.
        _torch_private.keep_in_graph(results[-1])
    return None


def _assign(target: torch.Tensor, result: torch.Tensor) -> None:
    """`run_decompositions` turns `copy_` into an operator that has no derivative."""
    if _torch_private.exporting() and target.is_floating_point():
        target.fill_(-0.0).add_(result)  # Exact, even for a zero of either sign.
    else:
        target.copy_(result)


def _tag(place: int, leaf: Any, ints: list[Any], floats: list[Any]) -> Tag:
    """Adds a number to `ints` or `floats`, and tags it with an example of its type."""
    from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

    if isinstance(leaf, TupleKind):
        return "tuple", (leaf.cls, leaf.length)
    if isinstance(leaf, Enum) and not isinstance(leaf, (int, float)):
        return "constant", leaf
    if isinstance(leaf, (bool, torch.SymBool, np.bool_)):
        ints.append(1 if leaf else 0)
        return "constant", False
    if isinstance(leaf, (int, torch.SymInt, np.integer)):
        is_plain = isinstance(leaf, torch.SymInt) or type(leaf) is int
        number: Any = leaf if is_plain else int(leaf)
        # An exported size may not have a guard, and is never this large.
        holds = statically_known_true if _torch_private.exporting() else guard_or_false
        if holds(number >= 2**64) or holds(number < -(2**63)):
            return "constant", 2**64  # To be refused, with the parameter's name.
        wraps = holds(number >= 2**63)
        ints.append(number - 2**64 if wraps else number)
        return "constant", (2**63 if wraps else -1) if is_plain else leaf
    if isinstance(leaf, (float, torch.SymFloat, np.float16, np.float32)):
        is_plain = isinstance(leaf, torch.SymFloat) or type(leaf) is float
        floats.append(leaf if is_plain else float(leaf))
        return "constant", 0.0 if is_plain else leaf
    if leaf is None or isinstance(leaf, (str, torch.dtype, np.dtype)):
        return "constant", leaf
    if callable(leaf):
        return "function", _torch_private.boxed(place, leaf)
    return "foreign", None


@_torch_private.constant_when_compiled
def _describe(box: Any, tags: tuple[Tag, ...], sizes: tuple[tuple[int, int, int], ...]) -> Any:
    """The kernel's text, the places of the tensors that it writes, and of those to widen.

    Atomics on a half-precision tensor work on a float32 copy, as they do outside a graph. The
    last result lists axes, each with its place, if they must be added to `sizes` first.
    """
    planner = _torch_private.unboxed(box)
    with _torch_private.outside_tracing():
        leaves = [_example(*tag) for tag in tags]
        found = planner.kinds(leaves, dense=True)
    kinds = [
        SameAs(detail) if word == "same" else signature.without_layout(kind, found)
        for (word, detail), kind in zip(tags, found, strict=True)
    ]
    for place, axis, size in sizes:
        kind: Any = kinds[place]
        kinds[place] = kind._replace(fixed=(*kind.fixed, (axis, size)))
    try:
        translation = planner.translation(kinds, leaves)
    except AxesNeeded as needed:
        return "", (), (), tuple(sorted(needed.axes))
    arrays = translation.parameters.arrays
    widened = tuple(k for k, x in enumerate(arrays.values()) if x in translation.half_sums)
    if widened:
        translation = planner.translation(_with_sums_widened(kinds, translation), leaves)
    kernel, bindings = carried.carry(planner, translation), translation.bindings
    if _torch_private.in_dynamo():
        assert isinstance(bindings, NotedBindings)
        if _torch_private.has_pending_assignment(bindings.names):
            return "", (), (), ()
        # The guard also keeps the kernel, for as long as the compiled code may run.
        _torch_private.recompile_unless(
            lambda: bool(kernel) and not bindings.changed(),
            f"a variable that kernel {kernel.name} reads has changed",
        )
    return kernel.text, tuple(kernel.written), widened, ()


def _example(word: str, detail: Any) -> Any:
    match word:
        case "tensor":
            return torch.empty((1,) * detail[1], dtype=detail[0], device="meta")
        case "tuple":
            return TupleKind(*detail)
        case "function":
            return _torch_private.unboxed(detail)
    return detail


def _with_sums_widened(kinds: list[Kind], translation: Translation) -> list[Kind]:
    arrays = translation.parameters.arrays
    return [
        x._replace(dtype=F32)
        if isinstance(x, ArrayKind) and arrays[k] in translation.half_sums
        else x
        for k, x in enumerate(kinds)
    ]
