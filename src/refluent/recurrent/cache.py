"""Plans, kept for the process and found by the cell's fingerprint, each with its guard.

Layers hold no plans, so they copy and pickle like any module, and equal cells share one plan.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from refluent import _torch_private as private
from refluent import runtime
from refluent.recurrent import modes, nests
from refluent.recurrent.cell import Cell, StockCell, UnbatchedCell
from refluent.recurrent.errors import Unfusable
from refluent.recurrent.passes import Passes
from refluent.recurrent.planning.plan import Plan, Signature, suits_whole_tensors, trace_cell
from refluent.recurrent.schedules.cpu.schedule import keeps_weights_busy
from refluent.recurrent.sequences import Sequences
from refluent.recurrent.tracing.fingerprint import Fingerprint
from refluent.recurrent.tracing.tracer import CellFailed, Form, Forms, Tracer

_CAPACITY = 512
_entries: OrderedDict[Any, Any] = OrderedDict()
planning = threading.RLock()
_SEEN = object()


class Scheduled:
    """A plan, and its passes for each set of wanted gradients. With two `ways`, see `Passes`."""

    def __init__(self, plan: Plan, ways: int = 1) -> None:
        self.plan, self.ways = plan, ways
        self._passes: dict[Any, Passes] = {}
        self._variants: dict[tuple[int, bool], Scheduled] = {}

    def variant(self, ways: int, inlined: bool = False) -> Scheduled:
        if (ways, inlined) not in self._variants:
            with planning, runtime.paused(), torch.inference_mode(False):
                plan = Plan(self.plan.traces, self.plan.signature, True) if inlined else self.plan
                self._variants.setdefault((ways, inlined), Scheduled(plan, ways))
        return self._variants[ways, inlined]

    def for_batch(self, batch: int, forced: str | None) -> Scheduled:
        """This, or its twin with the input's products inside the loop if that is faster."""
        if not (size := self.plan.inlinable_bytes):
            return self
        if self.plan.signature.is_for_cpu:
            return self.variant(self.ways, True) if keeps_weights_busy(batch, size) else self
        twin = self.variant(self.ways, True)
        return twin if twin.schedule_for(batch, forced) in ("block", "wavefront") else self

    def schedule_for(self, batch: int, forced: str | None) -> str | None:
        """The name of the one that its usual passes would get, if any would take them."""
        try:
            return self.usual_passes(forced).choice.for_batch(batch).name
        except Unfusable:
            return None

    def passes(self, wanted: tuple[bool, ...], forced: str | None) -> Passes:
        if (wanted, forced) not in self._passes:
            with planning, runtime.paused(), private.outside_tracing(), torch.inference_mode(False):
                self._passes[wanted, forced] = Passes(self.plan, wanted, forced, self.ways)
        return self._passes[wanted, forced]

    def usual_passes(self, forced: str | None) -> Passes:
        """Those for all gradients, or for none while gradients are off."""
        ports = self.plan.step.inputs
        wanted = [torch.is_grad_enabled() and port.dtype.is_floating_point for port in ports]
        return self.passes(tuple(wanted), forced)


class Lookup:
    """Finds what there is for a cell in its present state. `externals` are the cell's tensors.

    A fingerprint that is `known` from an earlier call is used if it is still current. Unless
    the caller `insists`, a cell that is better run on whole tensors is refused.
    """

    def __init__(
        self,
        cell: Cell,
        sequences: Sequences,
        known: Fingerprint | None = None,
        insists: bool = False,
    ) -> None:
        if isinstance(cell, UnbatchedCell):
            raise type(cell.refusal)(cell.refusal.reason, cell.refusal.position)
        if cell.context is not None or not nests.holds_tensors(sequences.structure):
            raise Unfusable("it has a context, or no input")
        self._cell, self._inputs = cell, sequences.inputs
        self._batch = sequences.inputs[0].shape[1]
        is_stock = type(stock := cell.function) is StockCell
        self._signature = signature = _signature_of(sequences, is_stock)
        self.fingerprint: Fingerprint | None = None
        if type(stock) is StockCell:  # Known, so not worth a walk.
            self.externals = stock.weights
            forms = [(w.shape, w.dtype, w.device) for w in stock.weights]
            identity: Any = stock.mode, stock.layers, stock.dropout, *forms
        else:
            given = nests.all_but_tensors(sequences.structure)
            given += nests.all_but_tensors(signature.state and signature.state.structure)
            self.fingerprint = fingerprint_of(cell, given, known)
            self.externals, identity = self.fingerprint.tensors, self.fingerprint.key
        self._key = identity, signature, modes.settings(signature.device), insists
        try:
            self._entry = self._find()
        except TypeError:
            raise Unfusable("its state or input holds something other than tensors") from None
        self.is_new = self._entry is None

    def _find(self) -> Any:
        entry, self.guard = entry_of(self._key)
        is_stale = self.guard and self.fingerprint and not self.guard.holds(self.fingerprint)
        return None if is_stale else entry

    def put_off(self) -> None:
        """Notes that this cell has been seen, without planning it yet."""
        store(self._key, (_SEEN, None))

    def scheduled(self) -> Scheduled:
        entry = self._entry
        if entry is None or entry is _SEEN:
            entry = self._make_entry()
        if isinstance(entry, Unfusable):
            raise type(entry)(entry.reason, entry.position)
        for condition in entry.plan.conditions:
            if not condition.holds(self._batch):
                number = condition.operations[-1][1]
                raise Unfusable(f"it compares the batch size with {number}, and acts on the answer")
        return entry

    def tracer(self) -> Tracer:
        cell, stock = self._cell, self._cell.function
        if type(stock) is not StockCell:
            assert self.fingerprint is not None
            return Tracer(cell, self.fingerprint, self._signature.inputs, self._inputs)
        # The plan must serve whether or not the weights are tied, frozen or contiguous.
        weights = [torch.zeros_like(weight, requires_grad=True) for weight in stock.weights]
        cell = replace(cell, function=replace(stock, weights=weights))
        return Tracer(cell, Fingerprint(cell.function), self._signature.inputs, self._inputs)

    def _make_entry(self) -> Scheduled | Unfusable:
        with planning, runtime.paused():
            entry = self._find()  # Another thread may have been first.
            if entry is None or entry is _SEEN:
                differentiating = torch.is_grad_enabled()
                with torch.inference_mode(False):
                    tracer = self.tracer()
                try:
                    with torch.inference_mode(False), torch.set_grad_enabled(differentiating):
                        traces = trace_cell(tracer, self._signature)
                        if not self._key[-1] and suits_whole_tensors(traces.steady):
                            raise Unfusable("its rows are not flat vectors")
                        entry = Scheduled(Plan(traces, self._signature))
                except Unfusable as refusal:  # Without its traceback, which holds the cell.
                    entry = type(refusal)(refusal.reason, refusal.position)
                self.guard = tracer.monitor.guard()
                store(self._key, (entry, self.guard))
            return entry


def fingerprint_of(cell: Cell, given: list[Any], known: Fingerprint | None) -> Fingerprint:
    """`given` is all but the tensors of the call's arguments."""
    roots = cell.function, cell.output, cell.returns_output, *given
    if not (known and known.starts_from(roots) and known.is_current()):
        known = Fingerprint(*roots)
        if not private.transforming():
            known.freeze()
    return known


def entry_of(key: Any) -> tuple[Any, Any]:
    """A plan or a refusal, and its guard."""
    return _entries.get(key, (None, None))


def store(key: Any, entry: Any) -> None:
    with planning:
        _entries[key] = entry
        if len(_entries) > _CAPACITY:
            _entries.popitem(last=False)


def _signature_of(sequences: Sequences, is_stock: bool) -> Signature:
    batch, device = sequences.inputs[0].shape[1], sequences.inputs[0].device
    inputs = [Form(x.shape[2:], x.dtype) for x in sequences.inputs]
    for index, shape in sequences.shared:
        inputs[index] = Form(shape, inputs[index].dtype, batched=False)
    state = None
    if sequences.state is not None:
        tensors, structure = nests.flatten(sequences.state)
        state = Forms(tuple([_state_form(x, batch, device) for x in tensors]), structure)
    return Signature(
        Forms(tuple(inputs), sequences.structure),
        state,
        sequences.live is not None,
        sequences.resets is not None,
        sequences.reset_state is not None,
        sequences.reverse,
        device,
        is_stock and device.type == "cuda" and inputs[0].dtype == torch.float32,
        sequences.folded,
    )


def _state_form(tensor: Tensor, batch: int, device: torch.device) -> Form:
    if tensor.device != device:
        raise CellFailed(f"its state is on {tensor.device} and its input on {device}")
    if tensor.shape[:1] == (batch,):
        return Form(tensor.shape[1:], tensor.dtype)
    return Form(tensor.shape, tensor.dtype, batched=False)
