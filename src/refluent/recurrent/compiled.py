"""Recurrent layers under `torch.compile`.

The cell is planned while Dynamo compiles. For a plan by rows, the work around the loop goes into
the graph, where the compiler can fuse it, and each pass of the loop is one operator. A call on
whole tensors is one operator. A cell that cannot be fused, has hidden state, or uses tensors which
are no attributes of a module, is left to Dynamo as the unrolled loop.
"""

from __future__ import annotations

import operator
import types
import uuid
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from refluent import _torch_private as private
from refluent.recurrent import nests
from refluent.recurrent.cache import Scheduled
from refluent.recurrent.cell import Cell, StockCell
from refluent.recurrent.choice import BY_ROWS_ONLY
from refluent.recurrent.engine import Options, by_rows, fall_back, is_resident_faster
from refluent.recurrent.errors import Unfusable
from refluent.recurrent.fused import gather_roots, run_fused
from refluent.recurrent.schedules.loop import run_loop
from refluent.recurrent.sequences import Sequences
from refluent.recurrent.tracing.batch_size import Condition
from refluent.recurrent.whole import operators
from refluent.recurrent.whole.calls import FlatCall, arguments_of, template_of
from refluent.recurrent.whole.lookup import WholeLookup

# Dynamo lets only constants through to code that runs while it compiles. So layers go by their
# ids, tensors by their outlines, attributes by their paths, and plans by their names in `_planned`.
LAYERS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_planned = types.SimpleNamespace()

Path = tuple[str, ...]
_ROWS, _WHOLE = 3, "whole"


@dataclass
class _Planned:
    """A plan, the `paths` of its externals, what it assumes, and the structure of its results.

    `spread` has the shape of a row of each state tensor, if the call gives one row for all.
    """

    scheduled: Scheduled
    schedule: str | None
    paths: tuple[Path | None, ...]
    settings: tuple[tuple[Path, Any], ...]
    conditions: tuple[Condition, ...]
    results: nests.Structure
    spread: tuple[tuple[int, ...], ...] | None


@dataclass
class _PlannedWhole:
    call: FlatCall
    paths: tuple[Path | None, ...]
    settings: tuple[tuple[Path, Any], ...]
    results: nests.Structure


def run(
    cell: Cell, sequences: Sequences, options: Options, layer: Any = None, index: int | None = None
) -> tuple[Any, Any]:
    """Runs `layer`'s cell, the one at `index` in its list, or a `StockCell`, as Dynamo traces."""
    if options.schedule == "loop" or private.exporting():
        return run_loop(cell, sequences)
    batch = sequences.inputs[0].shape[1]
    (state, structure), stock = nests.flatten(sequences.state), cell.function
    who = _outline_of_stock(stock) if isinstance(stock, StockCell) else id(layer)
    choices = options.strict, options.schedule, options.checkpoint_every
    name = (
        _plan(who, index, _outline_of_call(sequences), choices) if cell.context is None else _WHOLE
    )
    if not name:
        return run_loop(cell, sequences)
    planned: Any = name != _WHOLE and getattr(_planned, name)
    if not planned or not all(condition.holds(batch) for condition in planned.conditions):
        return _run_whole(cell, sequences, choices, layer, index)
    if isinstance(stock, StockCell):
        externals: list[Any] = stock.weights
    else:
        # The compiled code itself may have set an attribute, which planning could not see.
        if any(_follow(layer, path) != value for path, value in planned.settings):
            return run_loop(cell, sequences)
        # Nothing uses these steps. They make Dynamo guard on all that the cell reads.
        start = sequences.state
        if planned.spread is not None:
            shapes = [(batch, *shape) for shape in planned.spread]
            start = nests.rebuild(
                structure, [x.expand(n) for x, n in zip(state, shapes, strict=True)]
            )
        cell(sequences.first_step(), cell(sequences.first_step(), start)[1])
        externals = [None if path is None else _follow(layer, path) for path in planned.paths]
    return nests.rebuild(planned.results, _fused(name, [_given(externals, sequences)]))


def run_stock(calls: list[tuple[Cell, Sequences]], options: Options) -> list[tuple[Any, Any]]:
    """One layer's directions, in one loop if there are two."""
    if len(calls) == 2 and options.schedule != "loop" and not private.exporting():
        who, call = _outline_of_stock(calls[0][0].function), _outline_of_call(calls[0][1])
        if name := _plan(who, None, call, (options.strict, options.schedule, None), 2):
            given = [_given(cell.function.weights, sequences) for cell, sequences in calls]
            return list(nests.rebuild(getattr(_planned, name).results, _fused(name, given)))
    return [run(cell, sequences, options) for cell, sequences in calls]


def _outline_of_stock(stock: StockCell) -> Any:
    return stock.mode, tuple([outline(weight, 0) for weight in stock.weights])


def _outline_of_call(sequences: Sequences) -> Any:
    (state, structure), batch = nests.flatten(sequences.state), sequences.inputs[0].shape[1]
    masks = [sequences.live, sequences.resets, sequences.reset_state]
    return (
        tuple([outline(x, 2) for x in sequences.inputs]),
        sequences.structure,
        tuple([outline(x, int(x.ndim > 0 and bool(x.shape[0] == batch))) for x in state]),
        structure,
        (*[mask is not None for mask in masks], sequences.reverse, sequences.shared),
    )


def _given(externals: list[Any], sequences: Sequences) -> list[Any]:
    """One direction's tensors, as `_fused` takes them."""
    states = [nests.tensors_of(x) for x in (sequences.state, sequences.reset_state)]
    return [externals, sequences.inputs, *states, sequences.live, sequences.resets]


def outline(tensor: Tensor, leading_axes: int) -> tuple[Any, ...]:
    shape = tuple([operator.index(size) for size in tensor.shape[leading_axes:]])
    return leading_axes, shape, tensor.dtype, tensor.device


def example(outlined: tuple[Any, ...]) -> Tensor:
    leading_axes, shape, dtype, device = outlined
    return torch.zeros((_ROWS,) * leading_axes + shape, dtype=dtype, device=device)


def _follow(value: Any, path: Path) -> Any:
    for name in path:
        value = getattr(value, name)
    return value


@private.constant_when_compiled
def _plan(who: Any, index: int | None, call: Any, choices: Any, ways: int = 1) -> str:
    """Plans a call by rows, and gives its name, `_WHOLE`, or none if it is not fused."""
    is_stock, options = isinstance(who, tuple), Options(*choices)
    layer = None if is_stock else LAYERS.get(who)
    if private.transforming() or (layer is None and not is_stock):
        return ""
    if layer is None:
        cell = Cell(StockCell(who[0], [example(x) for x in who[1]]))
    else:
        cell = _cell_of(layer, index)
    inputs, input_structure, state, state_structure, (*has_masks, reverse, shared) = call
    live, resets, reset_state = (torch.ones(()) if has_mask else None for has_mask in has_masks)
    state = nests.rebuild(state_structure, map(example, state))
    sequences = Sequences(
        [*map(example, inputs)], input_structure, state, live, resets, reset_state, reverse, shared
    )
    try:
        scheduled = (lookup := by_rows(cell, sequences, options)).scheduled()
        if is_resident_faster(scheduled, options):
            raise Unfusable("the resident schedule is faster")
        scheduled = scheduled.variant(ways) if ways > 1 else scheduled
        scheduled.usual_passes(options.schedule)
    except Unfusable as unfusable:
        if ways > 1:
            return ""
        if not is_stock and options.schedule not in BY_ROWS_ONLY:
            return _WHOLE
        fall_back(unfusable, options.insists)
        return ""
    used = [k for role, k in scheduled.plan.roots if role == "external"]
    paths, settings = _paths(layer, lookup.externals, used, lookup.fingerprint)
    if () in paths and not is_stock:
        return ""
    torch.compiler.allow_in_graph(_fused)
    trace = scheduled.plan.trace
    results: Any = tuple, None, (trace.output_structure, trace.state_structure)
    results = results if ways == 1 else (tuple, None, (results,) * ways)
    given = scheduled.plan.signature.state
    is_one_row = given is not None and not all(form.batched for form in given.tensors)
    name = f"plan_{uuid.uuid4().hex}"  # No graph cached by another process may match it.
    setattr(
        _planned,
        name,
        _Planned(
            scheduled,
            options.schedule,
            paths,
            settings,
            tuple(scheduled.plan.conditions),
            results,
            tuple([like.shape[1:] for like in trace.state]) if is_one_row else None,
        ),
    )
    return name


def _paths(layer: Any, tensors: list[Tensor], used: list[int], fingerprint: Any) -> Any:
    """The path of each tensor that is used, empty if it has none, and the cell's settings."""
    attributes = {} if layer is None else _attributes(layer)
    path_of = {id(value): path for path, value in attributes.items()}
    paths = [path_of.get(id(x), ()) if k in used else None for k, x in enumerate(tensors)]
    settings = [
        (path, value)
        for path, value in attributes.items()
        if type(value) in (bool, int, float, str) and path[-1] in fingerprint.key
    ]
    return tuple(paths), tuple(settings)


def _run_whole(
    cell: Cell, sequences: Sequences, choices: Any, layer: Any, index: int | None
) -> tuple[Any, Any]:
    tensors, structure = arguments_of(sequences, cell.context, [])
    timed = [*sequences.inputs, sequences.live, sequences.resets]
    outlines = tuple([outline(x, int(any([x is y for y in timed]))) for x in tensors])  # noqa: C419
    call = structure, sequences.structure, sequences.reverse, sequences.shared
    name = _plan_whole(id(layer), index, outlines, call, choices)
    if not name or sequences.inputs[0].shape[0] < 2:
        return run_loop(cell, sequences)
    planned = getattr(_planned, name)
    if any(_follow(layer, path) != value for path, value in planned.settings):
        return run_loop(cell, sequences)
    tensors += [_follow(layer, path) for path in planned.paths if path]
    wanted = [x.requires_grad and torch.is_grad_enabled() for x in tensors]
    ys, (state, _) = nests.rebuild(planned.results, torch.ops.refluent.scan(name, tensors, wanted))
    return ys, state


@private.constant_when_compiled
def _plan_whole(who: int, index: int | None, outlines: Any, call: Any, choices: Any) -> str:
    if private.transforming() or (layer := LAYERS.get(who)) is None:
        return ""
    options, (structure, *form) = Options(*choices), call
    inputs, state, reset_state, live, resets, context, _ = nests.rebuild(
        structure, map(example, outlines)
    )
    sequences = Sequences(inputs, form[0], state, live, resets, reset_state, *form[1:])
    try:
        lookup = WholeLookup(
            _cell_of(layer, index, context), sequences, options.preferences(), None
        )
        plan, fingerprint = lookup.plan(), lookup.fingerprint
        plan.explain(fingerprint, sequences, context)
    except Unfusable as unfusable:
        fall_back(unfusable, options.insists)
        return ""
    paths, settings = _paths(layer, fingerprint.tensors, plan.externals, fingerprint)
    if plan.places or plan.trace.reused or () in paths:
        return ""
    holds, name = lookup.watcher(), f"plan_{uuid.uuid4().hex}"
    private.recompile_unless(
        lambda: who in LAYERS and holds(_cell_of(LAYERS[who], index)),
        "what the cell reads has changed",
    )
    own = [fingerprint.tensors[k] for k in plan.externals]
    whole = FlatCall(plan, arguments_of(sequences, context, own)[1], template_of(sequences))
    operators.CALLS[name], _ = whole, operators.operator()
    results = tuple, None, (plan.trace.output_structure, plan.trace.state_structure)
    setattr(_planned, name, _PlannedWhole(whole, paths, settings, results))
    return name


def _cell_of(layer: Any, index: int | None, context: Any = None) -> Cell:
    return Cell(
        layer.cell if index is None else layer.cell[index],
        layer.output,
        layer.returns_output,
        context,
    )


def _attributes(layer: nn.Module) -> dict[Path, Any]:
    """The attributes of the modules within a layer, and of the one whose method its cell is."""
    owners: dict[Path, Any] = {
        (): layer,
        ("cell", "__self__"): getattr(layer.cell, "__self__", None),
    }
    attributes = {}
    for start, owner in owners.items():
        for name, module in owner.named_modules() if isinstance(owner, nn.Module) else ():
            path = (*start, *filter(None, name.split(".")))
            public = {key: value for key, value in vars(module).items() if key[0] != "_"}
            for table in (public, *private.module_tables(module)):
                attributes.update({(*path, key): value for key, value in table.items()})
    return attributes


def _fused(name: str, ways: list[list[Any]]) -> list[Tensor]:
    planned, roots = getattr(_planned, name), []
    plan, structure = planned.scheduled.plan, planned.scheduled.plan.trace.state_structure
    forms = plan.signature.inputs.tensors
    shared = tuple([(index, form.shape) for index, form in enumerate(forms) if not form.batched])
    for way, (externals, inputs, *states, live, resets) in enumerate(ways):
        state, reset_state = (nests.rebuild(structure, x) if x else None for x in states)
        reverse = plan.signature.reverse != way
        sequences = Sequences(inputs, None, state, live, resets, reset_state, reverse, shared)
        roots += gather_roots(plan, externals, sequences)
    return run_fused(planned.scheduled, planned.schedule, roots)[0]
