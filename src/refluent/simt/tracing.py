"""A launch as PyTorch operators, for `torch.compile`, `torch.export` and other tracers.

`launch` becomes a pure operator whose results are copied into the written tensors. It is used only
while tracing: it costs more than an eager launch, and has no forward mode.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from refluent import _torch_private
from refluent.compiler.errors import DerivativeError, LaunchError
from refluent.compiler.ir import Array
from refluent.simt import launching
from refluent.simt.call import Call
from refluent.simt.differentiation import Differentiation
from refluent.simt.geometry import Request
from refluent.simt.overlap import layouts_meet
from refluent.simt.planner import Planner
from refluent.simt.signature import TupleKind

Tensors = list[torch.Tensor]

_NOTES = "_refluent_notes"


class _Site(NamedTuple):
    """What is constant about a traced launch. The operators take its number in `_sites`."""

    planner: Planner
    ranks: tuple[int, int]  # Of the blocks and the threads.
    forall: bool
    leaves: tuple[tuple[str, Any], ...]  # "tensor", "int", "float", "tuple" or "constant".
    written: tuple[int, ...] = ()  # These four count the tensors only.
    loaded: tuple[int, ...] = ()
    twins: tuple[tuple[int, int], ...] = ()
    active: tuple[int, ...] = ()

    def arguments(
        self, tensors: Sequence[Any], ints: Sequence[int], floats: Sequence[float]
    ) -> list[Any]:
        tensors = list(tensors)
        for twin, first in self.twins:
            tensors[twin] = tensors[first]
        sources = {"tensor": iter(tensors), "int": iter(ints), "float": iter(floats)}
        return [
            next(sources[tag])
            if tag in sources
            else TupleKind(*detail)
            if tag == "tuple"
            else detail
            for tag, detail in self.leaves
        ]

    def request(self, shape: Sequence[int]) -> Request:
        *sizes, shared_bytes = shape
        blocks, threads = sizes[: self.ranks[0]], sizes[self.ranks[0] :]
        return Request(tuple(blocks), tuple(threads), shared_bytes, self.forall)


_planners: weakref.WeakValueDictionary[int, Planner] = weakref.WeakValueDictionary()
_sites: list[_Site] = []


def register(planner: Planner) -> int:
    """A number by which traced code can name a kernel."""
    _planners[id(planner)] = planner
    return id(planner)


def _number(site: _Site) -> int:
    if site not in _sites:
        _sites.append(site)
    return _sites.index(site)


def launch(kernel: int, request: Request, leaves: list[Any]) -> None:
    """Dynamo traces this function, so it stays simple."""
    tensors, ints, floats = [], [], []
    tags: list[tuple[str, Any]] = []
    for leaf in leaves:
        if isinstance(leaf, torch.Tensor):
            tensors.append(leaf)
            tags.append(("tensor", (leaf.dtype, leaf.ndim)))
        elif isinstance(leaf, TupleKind):
            tags.append(("tuple", (leaf.cls, leaf.length)))
        elif isinstance(leaf, (int, torch.SymInt)) and not isinstance(leaf, bool):
            ints.append(leaf)
            tags.append(("int", None))
        elif isinstance(leaf, (float, torch.SymFloat)):
            floats.append(leaf)
            tags.append(("float", None))
        else:
            tags.append(("constant", leaf))
    ranks = len(request.blocks), len(request.threads)
    site, written = _describe(kernel, ranks, request.forall, tuple(tags))
    shape = [*request.blocks, *request.threads, request.shared_bytes]
    results = torch.ops.refluent.launch(site, tensors, shape, ints, floats)
    for result, place in zip(results, written):  # noqa: B905
        tensors[place][...].copy_(result)


@_torch_private.constant_when_compiled
def _describe(
    kernel: int, ranks: tuple[int, int], forall: bool, tags: tuple[tuple[str, Any], ...]
) -> tuple[int, tuple[int, ...]]:
    """Translates the kernel for stand-ins of its arguments, to learn which it writes."""
    site = _Site(_planners[kernel], ranks, forall, tags)
    places = [place for place, (tag, _) in enumerate(tags) if tag == "tensor"]
    with _torch_private.outside_tracing():
        examples = [
            torch.empty((k,) * tags[k][1][1], dtype=tags[k][1][0], device="meta") for k in places
        ]
        leaves = site.arguments(examples, [0] * len(tags), [0.0] * len(tags))
        translation = site.planner.translation(site.planner.kinds(leaves, dense=True), leaves)
    arrays = translation.parameters.arrays
    written = tuple(k for k, place in enumerate(places) if arrays[place] in translation.writes)
    loaded = tuple(k for k, place in enumerate(places) if arrays[place] in translation.loaded)
    return _number(site._replace(written=written, loaded=loaded)), written


def _launch(number: int, tensors: Tensors, *numbers: Any) -> Tensors:
    """Runs when the graph is made, while it still shows which tensors share memory."""
    site, storage_of = _sites[number], _torch_private.storage_identity
    if _torch_private.transforming():
        raise _not_in_a_graph(site, "has no forward mode, and does not work with torch.func")
    twins: dict[int, int] = {}
    for k in site.written:
        for other, tensor in enumerate(tensors):
            if other != k and storage_of(tensor) == storage_of(tensors[k]):
                ours, theirs = _layout(tensors[k]), _layout(tensor)
                if ours == theirs and tensor.requires_grad == tensors[k].requires_grad:
                    twins[max(k, other)] = min(k, other, twins.get(max(k, other), k))
                elif layouts_meet(ours, theirs):
                    raise LaunchError(
                        f"Kernel {site.planner.source.py_func.__name__} writes an argument that "
                        "overlaps another, which a compiled graph cannot express.",
                        remedy="Pass a clone of one of them.",
                    )
    wanted = [k for k, x in enumerate(tensors) if x.requires_grad and k not in twins]
    active = tuple(wanted) if torch.is_grad_enabled() else ()
    site = site._replace(twins=tuple(twins.items()), active=active)
    if site.active:
        tensors = [_preserved(site, k, x) for k, x in enumerate(tensors)]
    return torch.ops.refluent.run(_number(site), tensors, *numbers)[:-1]


def _preserved(site: _Site, k: int, tensor: torch.Tensor) -> torch.Tensor:
    """What to save of a tensor that this launch, or a later one, may overwrite.

    Inductor drops a `clone`, even that of a graph's input which the graph goes on to overwrite. So
    one is used only where that cannot matter or autograd would notice, and then it costs nothing.
    """
    if k in site.written or any(k in pair for pair in site.twins):
        return torch.ops.refluent.copy(tensor) if k in site.loaded or site.twins else tensor.clone()
    return tensor if _torch_private.root(tensor).is_leaf else tensor.clone()


def _not_in_a_graph(site: _Site, limit: str) -> DerivativeError:
    source = site.planner.source
    return DerivativeError(
        f"In a compiled or traced graph, kernel {source.py_func.__name__} {limit}.",
        source.position,
        "Take this derivative of the function that was traced.",
    )


def _layout(x: torch.Tensor) -> Any:
    size = x.element_size()
    return (
        int(x.storage_offset()) * size,
        size,
        tuple(map(int, x.shape)),
        tuple(map(int, x.stride())),
    )


def _prepare(
    site: _Site, tensors: Tensors, shape: list[int], *numbers: Any
) -> tuple[Differentiation, list[Array], dict[Array, torch.Tensor]]:
    """The launch, the array that each tensor is, and the arrays' tensors: copies, if written."""
    written = {dict(site.twins).get(k, k) for k in site.written}
    tensors = [
        x.clone(memory_format=torch.contiguous_format) if k in written else x
        for k, x in enumerate(tensors)
    ]
    request, leaves = site.request(shape), site.arguments(tensors, *numbers)
    plan = site.planner.plan(request, leaves)
    if plan.translation.half_sums:
        leaves = launching.with_sums_widened(plan, leaves)
        plan = site.planner.plan(request, leaves)
    places = [place for place, (tag, _) in enumerate(site.leaves) if tag == "tensor"]
    arrays = [plan.translation.parameters.arrays[dict(plan.same).get(k, k)] for k in places]
    if {arrays[k] for k in site.written} != {array for _, array in plan.written}:
        raise LaunchError("The kernel has changed since it was traced.", remedy="Compile again.")
    differentiation = Differentiation(Call(plan, leaves), tuple(arrays[k] for k in site.active))
    return differentiation, arrays, {array: leaves[place] for place, array in plan.arrays}


def _run(number: int, tensors: Tensors, *numbers: Any) -> Tensors:
    """The written tensors, and then a token whose storage carries the launch's notes.

    A graph cannot hold the notes themselves, because their sizes can depend on the data.
    """
    site, token = _sites[number], tensors[0].new_empty(1, dtype=torch.uint8)
    if _torch_private.transforming():  # PyTorch would drop the tangents without a word.
        raise _not_in_a_graph(site, "has no forward mode")
    launch, arrays, given = _prepare(site, tensors, *numbers)
    if site.active:
        vars(token.untyped_storage())[_NOTES] = launch.record(given)
    else:
        launch.call.run(given)
    twins = dict(site.twins)
    return [*(given[arrays[k]].to(tensors[k].dtype, copy=k in twins) for k in site.written), token]


def _gradient(number: int, tensors: Tensors, *rest: Any) -> Tensors:
    site, (*numbers, token, incoming) = _sites[number], rest
    launch, arrays, given = _prepare(site, tensors, *numbers)
    notes = vars(token.untyped_storage()).get(_NOTES, {})
    if not notes and (launch.family.contests or launch.family.journal.layout.arrays):
        raise DerivativeError(
            f"What kernel {launch.family.kernel.name} noted of its atomics was lost in the graph.",
            remedy="Compile without CUDA graphs.",
        )
    cotangents: dict[Array, torch.Tensor] = {}
    for k, x in zip(site.written, incoming, strict=True):
        cotangents[arrays[k]] = cotangents[arrays[k]] + x if arrays[k] in cotangents else x
    found = launch.derive(given, notes, cotangents, ())
    borrowed = set(map(id, incoming))
    gradients = ((found[arrays[k]], tensors[k].dtype) for k in site.active)
    return [x.to(dtype, copy=id(x) in borrowed).contiguous() for x, dtype in gradients]


def _like(tensors: Tensors, places: Sequence[int]) -> Tensors:
    return [tensors[k].new_empty(tensors[k].shape) for k in places]


def _fake_run(number: int, tensors: Tensors, *_: Any) -> Tensors:
    return [*_like(tensors, _sites[number].written), tensors[0].new_empty(1, dtype=torch.uint8)]


def _fake_gradient(number: int, tensors: Tensors, *_: Any) -> Tensors:
    return _like(tensors, _sites[number].active)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
    ctx.number, tensors, *ctx.numbers = inputs
    ctx.wanted = {k for k, x in enumerate(tensors) if x.requires_grad}
    ctx.save_for_backward(*tensors, output[-1])


def _backward(ctx: Any, incoming: list[torch.Tensor | None]) -> tuple[Any, ...]:
    site, (*tensors, token) = _sites[ctx.number], ctx.saved_tensors
    if ctx.wanted.difference(site.active, dict(site.twins)):
        raise _not_in_a_graph(site, "has gradients only for what required one in the trace")
    pairs = zip(site.written, incoming, strict=False)
    cotangents = [torch.zeros_like(tensors[k]) if x is None else x for k, x in pairs]
    found = torch.ops.refluent.gradient(ctx.number, tensors, *ctx.numbers, token, cotangents)
    gradients = dict(zip(site.active, found, strict=True))
    # PyTorch takes an empty list of numbers for a list of tensors, and wants one back.
    nothing: list[Any] = [None if numbers else [] for numbers in ctx.numbers]
    return None, [gradients.get(k) for k in range(len(tensors))], *nothing


def _save_site(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
    ctx.number = inputs[0]


def _second_backward(ctx: Any, incoming: list[torch.Tensor | None]) -> tuple[Any, ...]:
    raise _not_in_a_graph(_sites[ctx.number], "has no second derivative")


_ARGUMENTS = "int site, Tensor[] tensors, SymInt[] shape, SymInt[] ints, float[] floats"
_library = torch.library.Library("refluent", "FRAGMENT")
_library.define(f"launch({_ARGUMENTS}) -> Tensor[]")
_library.define(f"run({_ARGUMENTS}) -> Tensor[]")
_library.define(f"gradient({_ARGUMENTS}, Tensor token, Tensor[] cotangents) -> Tensor[]")
_library.define("copy(Tensor tensor) -> Tensor")
_library.impl("copy", torch.clone, "CompositeExplicitAutograd")
_library.impl("launch", _launch, "CompositeImplicitAutograd")
_library.impl("run", _run, "CompositeExplicitAutograd")
_library.impl("gradient", _gradient, "CompositeExplicitAutograd")
torch.library.register_fake("refluent::copy", torch.empty_like, lib=_library)
torch.library.register_autograd("refluent::copy", lambda ctx, x: x, lib=_library)
torch.library.register_fake("refluent::run", _fake_run, lib=_library)
torch.library.register_fake("refluent::gradient", _fake_gradient, lib=_library)
torch.library.register_autograd("refluent::run", _backward, setup_context=_save, lib=_library)
torch.library.register_autograd(
    "refluent::gradient", _second_backward, setup_context=_save_site, lib=_library
)
