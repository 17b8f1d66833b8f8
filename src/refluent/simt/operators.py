"""What the operators in a graph do. `refluent/_operators.py` declares them.

`launch` is a pure function that gives the written tensors' new values, and a token. It looks at
which tensors share memory and which require gradients, and becomes a `run` that says so, since a
compiler's later graphs show neither. The backward pass of `run` is `gradient`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from refluent import _torch_private
from refluent.compiler.derivatives.race_check import VERDICT, Verdict
from refluent.compiler.errors import DerivativeError, LaunchError
from refluent.compiler.ir import Array
from refluent.compiler.sizes import extent
from refluent.simt import carried
from refluent.simt.call import BoundLaunch
from refluent.simt.carried import CarriedKernel
from refluent.simt.differentiation import Differentiation, run_with_notes
from refluent.simt.geometry import Request
from refluent.simt.overlap import layouts_meet
from refluent.simt.planner import Planner

Tensors = list[torch.Tensor]
ByArray = dict[Array, torch.Tensor]

_RECORD = "_refluent_record"


class GraphLaunch(NamedTuple):
    """An operator's arguments after the tensors. They say all that there is to a launch."""

    text: str  # The kernel's IR, from `compiler.serialisation`.
    sizes: list[int]  # Of all the tensors, as the trace knows them.
    blocks: list[int]
    threads: list[int]
    shared_bytes: int
    forall: bool
    ints: list[int]
    floats: list[float]
    firsts: Sequence[int] = ()  # For each tensor, the place of the first that is the same view.
    active: Sequence[int] = ()  # The places of the tensors to differentiate in.

    def kernel_for(self, tensors: Tensors) -> CarriedKernel:
        kernel = carried.find(self.text)
        kernel.require_types(tensors)
        if self.firsts or self.active:
            places = [*self.firsts, *self.active]
            if len(self.firsts) not in (0, len(tensors)) or {*places} - {*range(len(tensors))}:
                raise carried.damaged(kernel)
        if self.firsts:
            kernel.require_types([tensors[k] for k in self.firsts])
            if any(self.firsts[k] != k for k in places):
                raise carried.damaged(kernel)
        return kernel

    def first(self, place: int) -> int:
        return self.firsts[place] if self.firsts else place

    def wanted(self, tensors: Tensors) -> list[int]:
        return [k for k, x in enumerate(tensors) if x.requires_grad and self.first(k) == k]


def launch(tensors: Tensors, *arguments: Any) -> Tensors:
    site = GraphLaunch(*arguments)
    kernel = site.kernel_for(tensors)
    if _torch_private.transforming():
        raise _not_in_a_graph(kernel, "has no forward mode, and does not work with torch.func")
    site = site._replace(firsts=_firsts(kernel, tensors))
    site = site._replace(active=site.wanted(tensors) if torch.is_grad_enabled() else [])
    if site.active:
        tensors = [_preserved(kernel, site, k, x) for k, x in enumerate(tensors)]
    return torch.ops.refluent.run(tensors, *site)


def _firsts(kernel: CarriedKernel, tensors: Tensors) -> list[int]:
    """Empty unless a written tensor is passed again, as an identical view."""
    firsts, storage_of = list(range(len(tensors))), _torch_private.storage_identity
    for k in kernel.written:
        for other, tensor in enumerate(tensors):
            shared = other != k and storage_of(tensor) == storage_of(tensors[k])
            if not shared or _precedes(tensor, tensors[k]) or _precedes(tensors[k], tensor):
                continue
            ours, theirs = _layout(tensors[k]), _layout(tensor)
            if ours == theirs and _same_history(tensor, tensors[k]):
                firsts[k] = firsts[other] = min(firsts[k], firsts[other])
            elif layouts_meet(ours, theirs):
                names = [kernel.argument_name(place, tensors) for place in (k, other)]
                raise LaunchError(
                    f"Kernel {kernel.name} writes `{names[0]}`, which overlaps `{names[1]}`. A "
                    "compiled or traced graph cannot express that.",
                    kernel.position,
                    "Pass a clone of one of them.",
                )
    return firsts if len(set(firsts)) < len(firsts) else []


def _precedes(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether `a` ends before `b` starts. Unlike `_layout`, it leaves symbolic sizes symbolic."""
    end = (a.storage_offset() + extent(a.shape, a.stride())) * a.element_size()
    return bool(end <= b.storage_offset() * b.element_size())


def _layout(x: torch.Tensor) -> Any:
    size = x.element_size()
    shape, strides = tuple(map(int, x.shape)), tuple(map(int, x.stride()))
    return int(x.storage_offset()) * size, size, shape, strides


def _same_history(a: torch.Tensor, b: torch.Tensor) -> bool:
    tracked = torch.is_grad_enabled() and (a.requires_grad or b.requires_grad)
    return a.dtype is b.dtype and (not tracked or _torch_private.root(a) is _torch_private.root(b))


def _preserved(
    kernel: CarriedKernel, site: GraphLaunch, k: int, tensor: torch.Tensor
) -> torch.Tensor:
    """What to save of a tensor that this launch, or a later one, may overwrite.

    Inductor drops a `clone`, even that of a graph's input which the graph goes on to overwrite. So
    one is used only where that cannot matter or autograd would notice, and then it costs nothing.
    """
    if site.first(k) in map(site.first, kernel.written):
        is_read = k in kernel.loaded or site.firsts
        return torch.ops.refluent.copy(tensor) if is_read else tensor.clone()
    return tensor if _torch_private.root(tensor).is_leaf else tensor.clone()


class _Prepared(NamedTuple):
    """A launch, and the array that each of the operator's tensors is."""

    launch: Differentiation
    arrays: list[Array]


def _prepare(
    kernel: CarriedKernel, site: GraphLaunch, tensors: Tensors
) -> tuple[_Prepared, ByArray]:
    """Also gives the arrays' tensors, which are copies where they are written."""
    if [size for x in tensors for size in x.shape] != site.sizes:
        raise LaunchError(
            f"The graph holds a launch of kernel {kernel.name} for other sizes than "
            f"{[tuple(x.shape) for x in tensors]}.",
            kernel.position,
            'Trace it again, or with symbolic sizes: make_fx takes tracing_mode="symbolic", and '
            "torch.export takes dynamic_shapes. Write x.shape[0], since len(x) fixes the size.",
        )
    leaves: list[Any] = list(tensors)
    for k in set(map(site.first, kernel.written)):
        leaves[k] = tensors[k].clone(memory_format=torch.contiguous_format)
    leaves = [leaves[k] for k in site.firsts] or leaves
    leaves += kernel.numbers(site.ints, site.floats)
    request = Request(tuple(site.blocks), tuple(site.threads), site.shared_bytes, site.forall)
    plan = kernel.plan(request, leaves)
    same, declared = dict(plan.same), plan.translation.parameters.arrays
    arrays = [declared[same.get(k, k)] for k in range(len(tensors))]
    launch = Differentiation(BoundLaunch(plan, leaves), tuple(arrays[k] for k in site.active))
    return _Prepared(launch, arrays), {array: leaves[place] for place, array in plan.arrays}


def run(tensors: Tensors, *arguments: Any) -> Tensors:
    """The written tensors, and then a token, which holds the verdict of the launch's race check.

    A graph cannot hold the other notes, because their sizes can depend on the data. They and the
    launch go with the token's storage.
    """
    site = GraphLaunch(*arguments)
    kernel = site.kernel_for(tensors)
    if _torch_private.transforming():  # PyTorch would drop the tangents without a word.
        raise _not_in_a_graph(kernel, "has no forward mode")
    prepared, given = _prepare(kernel, site, tensors)
    arrays, found = prepared.launch.call.recorded(_run, prepared.launch.active, given)
    if site.active:
        notes = dict(zip(arrays, found, strict=True))
        verdict = next((x for x in notes if x.name == VERDICT), None)
        token = _blank_token(kernel, tensors) if verdict is None else notes.pop(verdict)
        vars(token.untyped_storage())[_RECORD] = site, prepared, notes
    else:
        token = _blank_token(kernel, tensors)
    results = [given[prepared.arrays[k]] for k in kernel.written]
    return [*(map(torch.clone, results) if site.firsts else results), token]


def _run(call: BoundLaunch, active: tuple[Array, ...], tensors: ByArray) -> tuple[Any, ...]:
    return run_with_notes(call, active, tensors, with_residuals=False)  # A graph cannot hold them.


def _gradients(
    call: BoundLaunch, active: tuple[Array, ...], inputs: ByArray, notes: ByArray, given: ByArray
) -> tuple[torch.Tensor, ...]:
    found = Differentiation(call, active).derive(inputs, notes, given, ())
    borrowed = set(map(id, given.values()))
    return tuple((x.clone() if id(x) in borrowed else x).contiguous() for x in found.values())


def _blank_token(kernel: CarriedKernel, tensors: Tensors) -> torch.Tensor:
    """With nothing written there is no verdict, and the token is what `keep_in_graph` takes."""
    if kernel.written:
        return tensors[0].new_empty(len(Verdict), dtype=torch.int64)
    return tensors[0].new_ones(1, dtype=torch.int64)


def _recall(
    kernel: CarriedKernel, site: GraphLaunch, tensors: Tensors, token: torch.Tensor
) -> tuple[_Prepared, ByArray]:
    """The launch that gave the token, and all its notes.

    There is no record if the graph foresaw another gradient or none, or if a hook or a CUDA graph
    has replaced the token's storage. Then the launch is repeated, which gives the same notes unless
    they are of the threads' order.
    """
    recorded, prepared, notes = vars(token.untyped_storage()).get(_RECORD, (None, None, None))
    if recorded and (recorded.text, recorded.active) == (site.text, site.active):
        races = prepared.launch.family.races
        return prepared, notes | {races.verdict: token} if races else notes
    prepared, given = _prepare(kernel, site, tensors)
    launch = prepared.launch
    if launch.family.journal.layout.arrays:
        raise DerivativeError(
            f"The derivative of kernel {kernel.name} needs notes from its forward pass, on the "
            "order of its threads, and this graph did not keep them.",
            kernel.position,
            "Trace it with inputs that require gradients, and run it without CUDA graphs or hooks "
            "that move saved tensors.",
        )
    return prepared, launch.record(given) if launch.family.contests or launch.may_race else {}


def gradient(tensors: Tensors, *arguments: Any) -> Tensors:
    """Of the active tensors, from the inputs, the token and a cotangent for each written tensor."""
    site, (token, incoming) = GraphLaunch(*arguments[:-2]), arguments[-2:]
    kernel = site.kernel_for(tensors)
    (launch, arrays), notes = _recall(kernel, site, tensors, token)
    if [x.shape for x in incoming] != [launch.call.plan.shapes[arrays[k]] for k in kernel.written]:
        raise carried.damaged(kernel)
    cotangents: ByArray = {}
    for k, x in zip(kernel.written, incoming, strict=True):
        if tensors[k].is_floating_point():
            cotangents[arrays[k]] = cotangents[arrays[k]] + x if arrays[k] in cotangents else x
    inputs = {arrays[k]: x for k, x in enumerate(tensors) if site.first(k) == k}
    return list(launch.call.recorded(_gradients, launch.active, inputs, notes, cotangents))


def fake_run(tensors: Tensors, *arguments: Any) -> Tensors:
    kernel = GraphLaunch(*arguments).kernel_for(tensors)
    return [*_like(tensors, kernel.written), _blank_token(kernel, tensors)]


def fake_gradient(tensors: Tensors, *arguments: Any) -> Tensors:
    return _like(tensors, GraphLaunch(*arguments[:-2]).active)


def _like(tensors: Tensors, places: Sequence[int]) -> Tensors:
    return [tensors[k].new_empty(tensors[k].shape) for k in places]


def save_for_run(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
    tensors, site = list(inputs[0]), GraphLaunch(*inputs[1:])
    kernel, wanted = carried.find(site.text), site.wanted(tensors)
    ctx.site, ctx.active = site, site.active if {*wanted} <= {*site.active} else wanted
    if not site.active and not site.firsts:  # `launch` foresaw no gradient, and preserved nothing.
        for k in {*kernel.written} - kernel.loaded:
            tensors[k] = tensors[k].clone()
    ctx.save_for_backward(*tensors, output[-1])


def backward_of_run(ctx: Any, incoming: list[torch.Tensor | None]) -> tuple[Any, ...]:
    site, (*tensors, token) = ctx.site._replace(active=ctx.active), ctx.saved_tensors
    pairs = zip(carried.find(site.text).written, incoming, strict=False)
    cotangents = [torch.zeros_like(tensors[k]) if x is None else x for k, x in pairs]
    found = torch.ops.refluent.gradient(tensors, *site, token, cotangents)
    gradients = dict(zip(site.active, found, strict=True))
    # PyTorch takes an empty list of numbers for a list of tensors, and wants one back.
    nothing: list[Any] = [[] if isinstance(x, list) and not x else None for x in ctx.site]
    return [gradients.get(k) for k in range(len(tensors))], *nothing


def save_for_gradient(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
    ctx.text = inputs[1]


def backward_of_gradient(ctx: Any, incoming: list[torch.Tensor | None]) -> NoReturn:
    raise _not_in_a_graph(carried.find(ctx.text), "has no second derivative")


def refuse_jit_trace(tensors: Tensors, text: str, *_: Any) -> NoReturn:
    raise not_for_jit_trace(carried.find(text))


def not_for_jit_trace(kernel: Planner) -> LaunchError:
    return LaunchError(
        f"torch.jit.trace cannot record a launch of kernel {kernel.name}, because it would fix "
        "the number of threads whatever the sizes. ONNX has no way to hold a kernel at all.",
        kernel.position,
        "Use torch.export.export. For ONNX, write this step with PyTorch's operations.",
    )


def _not_in_a_graph(kernel: CarriedKernel, limit: str) -> DerivativeError:
    return DerivativeError(
        f"In a compiled or traced graph, kernel {kernel.name} {limit}.",
        kernel.position,
        "Take this derivative of the function that was traced.",
    )
