"""Decides how each call runs, fused or as the loop, and says why."""

from __future__ import annotations

import contextlib
import operator
import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from refluent import _torch_private as private
from refluent.compiler.errors import describe
from refluent.recurrent import choice, modes, nests, precision
from refluent.recurrent.cache import Lookup, Scheduled
from refluent.recurrent.cell import Cell, StockCell
from refluent.recurrent.errors import FusionError, FusionWarning, Unfusable
from refluent.recurrent.fused import gather_roots, run_fused
from refluent.recurrent.schedules.loop import checked_step, run_loop
from refluent.recurrent.sequences import Sequences
from refluent.recurrent.tracing.fingerprint import Fingerprint
from refluent.recurrent.tracing.monitor import Guard
from refluent.recurrent.tracing.tracer import CellFailed
from refluent.recurrent.whole.calls import run_whole
from refluent.recurrent.whole.lookup import WholeLookup
from refluent.runtime import node
from refluent.shaped.step import Preferences

# After this many calls in a row that each needed a new plan, a plan waits for a second sighting.
_PATIENCE = 12

CANNOT_FUSE = "The cell cannot be fused"


@dataclass(frozen=True)
class Explanation:
    """How a call would run: whether `fused`, on which `schedule`, and for what `reason`.

    `library_calls` names the operations that have no generated form, and are left to PyTorch.
    """

    fused: bool
    schedule: str
    reason: str
    library_calls: tuple[str, ...] = ()

    def __str__(self) -> str:
        how = f"fused, on the {self.schedule} schedule" if self.fused else "runs as the Python loop"
        calls = f"; it calls {', '.join(self.library_calls)}" if self.library_calls else ""
        return f"{how}: {self.reason}{calls}"


@dataclass(frozen=True)
class Options:
    strict: bool = False
    schedule: str | None = None
    checkpoint_every: int | None = None

    def preferences(self) -> Preferences:
        return Preferences(None if private.transforming() else self.schedule, self.checkpoint_every)

    @property
    def insists(self) -> bool:
        return self.strict or self.schedule is not None


class _Last(NamedTuple):
    """A fused call, with its roots' `places` among its input, its state and the cell's tensors."""

    fingerprint: Fingerprint
    guard: Guard
    form: tuple[Any, ...]
    key: tuple[Any, ...]
    places: list[int]


class Engine:
    """Runs one layer's calls. What it keeps between them only spares it work and warnings."""

    _fingerprint: Fingerprint | None = None
    _whole: Fingerprint | None = None
    _last: _Last | None = None

    def __init__(self) -> None:
        self._warned: set[str] = set()
        self._misses = self._misses_together = 0
        self.can_fold = True  # Until a layer turns out to have no plan for that.
        self.prepared: set[Hashable] = set()  # See `prepare_for_capture`.
        self._of_layers: dict[int, Engine] = defaultdict(Engine)

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, ()

    def of_layer(self, index: int | None) -> Engine:
        """For one of a list of cells."""
        return self if index is None else self._of_layers[index]

    def like_last(
        self, step: tuple[Any, ...], options: tuple[Any, ...], xs: Tensor, state: Any
    ) -> tuple[Any, list[Tensor]] | None:
        """For a call without masks that is like the last: the key of its records, and its roots.

        `step` has the fields of its `Cell`. `options` are `reverse` and `schedule`.
        """
        if (last := self._last) is None or not node.can_replay():
            return None
        (parts, structure), fingerprint = nests.flatten(state), last.fingerprint
        if (options, structure, modes.settings(xs.device)) != last.form:
            return None
        if not (
            all(map(operator.is_, step, fingerprint.roots))
            and fingerprint.is_current()
            and last.guard.holds(fingerprint)
        ):
            return None
        given = xs, *parts, *fingerprint.tensors
        return last.key, [given[place] for place in last.places]

    def remember(self, lookup: Lookup, sequences: Sequences, key: tuple[Any, ...]) -> None:
        self._fingerprint, self._last = lookup.fingerprint, None
        if (
            self._fingerprint is None
            or lookup.guard is None
            or sequences.structure
            or sequences.shared
        ):
            return
        (parts, structure), plan = nests.flatten(sequences.state), key[0].plan
        given = [("input", 0), *[("state", k) for k in range(len(parts))]]
        is_plain = all(x is None or isinstance(x, type) for x in nests.all_but_tensors(structure))
        if is_plain and {root for root in plan.roots if root[0] != "external"} == {*given}:
            given += [("external", k) for k in range(len(lookup.externals))]
            form = (sequences.reverse, key[1]), structure, modes.settings(plan.signature.device)
            places = [*map(given.index, plan.roots)]
            self._last = _Last(self._fingerprint, lookup.guard, form, key, places)

    def planned(
        self, cell: Cell, sequences: Sequences, options: Options
    ) -> tuple[Lookup, Scheduled] | None:
        """The plan by rows, if that is how such a call would run. It raises no refusal."""
        if self._whole or _why_plain(cell, sequences, options):
            return None
        try:
            lookup = by_rows(cell, sequences, options, self._fingerprint)
            self._fingerprint = lookup.fingerprint
            self._misses_together = self._misses_together + 1 if lookup.is_new else 0
            is_lazy = lookup.is_new and any(map(nn.parameter.is_lazy, lookup.externals))
            if is_lazy or self._misses_together > _PATIENCE:
                return None
            scheduled = lookup.scheduled()
        except Unfusable:
            return None
        return None if is_resident_faster(scheduled, options) else (lookup, scheduled)

    def run_planned(
        self, lookup: Lookup, scheduled: Scheduled, sequences: Sequences, options: Options
    ) -> tuple[Any, Any]:
        roots = gather_roots(scheduled.plan, lookup.externals, sequences)
        self.remember(lookup, sequences, (scheduled, options.schedule))
        return run_plan(scheduled, options.schedule, roots)

    def run(self, cell: Cell, sequences: Sequences, options: Options) -> tuple[Any, Any]:
        if _why_plain(cell, sequences, options):
            return run_loop(cell, sequences)
        try:
            return self._fused(cell, sequences, options)
        except Unfusable as unfusable:
            if private.transforming():
                return run_loop(cell, sequences)
            if type(cell.function) is StockCell and not options.insists:
                raise  # The layer has the vendor to turn to.
            refusal = unfusable.with_traceback(None)
        if options.insists:
            _raise_any_mistake(refusal, cell, sequences)
            fall_back(refusal, insists=True)
        results = run_loop(cell, sequences)
        if refusal.reason not in self._warned:
            self._warned.add(refusal.reason)
            fall_back(refusal, insists=False)
        return results

    def _fused(self, cell: Cell, sequences: Sequences, options: Options) -> tuple[Any, Any]:
        is_new = False
        if self._whole and options.schedule not in choice.BY_ROWS_ONLY:  # As the last call was.
            whole = WholeLookup(cell, sequences, options.preferences(), self._whole)
            self._whole = None
            if whole.has_plan:
                return self._run_whole(whole, sequences, cell)
        with _unless_refused(cell, options):
            lookup = by_rows(cell, sequences, options, self._fingerprint)
            self._fingerprint, self._last, is_new = lookup.fingerprint, None, lookup.is_new
            if is_new and any(map(nn.parameter.is_lazy, lookup.externals)):
                return run_loop(cell, sequences)  # Which sets a lazy module up.
            self._be_patient(lookup, options)
            scheduled = _for_rows(lookup, cell, sequences, options)
            scheduled = scheduled.for_batch(sequences.inputs[0].shape[1], options.schedule)
            return self.run_planned(lookup, scheduled, sequences, options)
        whole = WholeLookup(cell, sequences, options.preferences(), self._fingerprint)
        if whole.is_new and any(map(nn.parameter.is_lazy, whole.fingerprint.tensors)):
            return run_loop(cell, sequences)
        if not is_new:
            self._be_patient(whole, options)
        return self._run_whole(whole, sequences, cell)

    def _run_whole(self, whole: WholeLookup, sequences: Sequences, cell: Cell) -> tuple[Any, Any]:
        plan, self._fingerprint, self._last = whole.plan(), None, None
        self._whole = None if private.transforming() else whole.fingerprint
        self._misses = self._misses if whole.is_new else 0
        return run_whole(plan, whole.fingerprint, sequences, cell.context)

    def _be_patient(self, lookup: Lookup | WholeLookup, options: Options) -> None:
        self._misses = self._misses + 1 if lookup.is_new else 0
        if self._misses > _PATIENCE and not options.insists:
            lookup.put_off()
            raise _KeepsChanging(
                "a Python value that it uses keeps changing; hold that in a tensor or a buffer"
            )


class _KeepsChanging(Unfusable):
    """No kind of plan is worth making."""


@contextlib.contextmanager
def _unless_refused(cell: Cell, options: Options) -> Iterator[None]:
    """Goes on, to the plan on whole tensors, if there is none by rows."""
    try:
        yield
    except Unfusable as refusal:
        is_stock = type(cell.function) is StockCell and options.schedule not in choice.WHOLE_ONLY
        is_final = is_stock or options.schedule in choice.BY_ROWS_ONLY
        if isinstance(refusal, _KeepsChanging) or (is_final and not private.transforming()):
            raise


def by_rows(cell: Cell, sequences: Sequences, options: Options, known: Any = None) -> Lookup:
    if options.checkpoint_every or options.schedule in choice.WHOLE_ONLY or private.transforming():
        raise Unfusable(f"the {options.schedule} schedule does not take such a call")
    return Lookup(cell, sequences, known, insists=options.schedule in choice.BY_ROWS_ONLY)


def is_resident_faster(scheduled: Scheduled, options: Options) -> bool:
    plan = scheduled.plan
    return plan.signature.device.type != "cpu" and not (options.schedule or plan.has_products)


def _for_rows(lookup: Lookup, cell: Cell, sequences: Sequences, options: Options) -> Scheduled:
    """The slower plan serves if there is none on whole tensors, as with a sparse gradient."""
    if not is_resident_faster(scheduled := lookup.scheduled(), options):
        return scheduled
    try:
        whole = WholeLookup(cell, sequences, options.preferences(), lookup.fingerprint)
        whole.plan().explain(whole.fingerprint, sequences, cell.context)
    except Unfusable:
        return scheduled
    raise Unfusable("the resident schedule is faster")


def run_plan(scheduled: Scheduled, schedule: str | None, roots: list[Tensor]) -> tuple[Any, Any]:
    if not node.can_replay():
        results: Any = run_fused(scheduled, schedule, roots)
    elif not (results := node.replay(key := (scheduled, schedule), roots)):
        results = node.record(key, partial(run_fused, *key), roots)
    return nests.rebuild(results[1], results[0])


def explain(cell: Cell, sequences: Sequences, options: Options) -> Explanation:
    if reason := _why_plain(cell, sequences, options):
        return Explanation(False, "loop", reason)
    try:
        with _unless_refused(cell, options):
            scheduled = _for_rows(by_rows(cell, sequences, options), cell, sequences, options)
            batch = sequences.inputs[0].shape[1]
            return explain_plan(scheduled.for_batch(batch, options.schedule), batch, options)
        whole = WholeLookup(cell, sequences, options.preferences(), None)
        form, calls = whole.plan().explain(whole.fingerprint, sequences, cell.context)
    except Unfusable as unfusable:
        _raise_any_mistake(unfusable, cell, sequences)
        return Explanation(False, "loop", describe(_sentence(unfusable), unfusable.position))
    device = sequences.inputs[0].device
    is_in_order = device.type == "cpu" and form in ("resident", "stepwise")
    name = options.schedule or "cpu" if is_in_order else form
    return Explanation(True, name, choice.reason_for(options.schedule, device), calls)


def explain_plan(scheduled: Scheduled, batch: int, options: Options) -> Explanation:
    chosen = scheduled.usual_passes(options.schedule).choice
    return Explanation(True, chosen.for_batch(batch).name, chosen.reason)


def fall_back(unfusable: Unfusable, insists: bool) -> None:
    """Warns that a cell runs as the loop, or raises if the user `insists` that it be fused."""
    reason, position = _sentence(unfusable), unfusable.position
    if insists:
        remedy = "Rewrite that, or drop strict=True and schedule= to run it as the Python loop."
        raise FusionError(reason, position, remedy) from None
    remedy = 'It runs as the Python loop. schedule="loop" asks for that, with no warning.'
    warnings.warn(describe(reason, position, remedy), FusionWarning, stacklevel=7)


def _raise_any_mistake(unfusable: Unfusable, cell: Cell, sequences: Sequences) -> None:
    """A cell that fails in tracing has most often been given the wrong arguments."""
    if isinstance(unfusable, CellFailed):
        with torch.no_grad():
            checked_step(
                cell, sequences.first_step(), sequences.state, sequences.inputs[0].shape[1]
            )


def _sentence(unfusable: Unfusable) -> str:
    return f"{CANNOT_FUSE}: {unfusable.reason}."


def _why_plain(cell: Cell, sequences: Sequences, options: Options) -> str | None:
    """Why the loop is the right schedule for a call, with no need to trace the cell."""
    x = sequences.inputs[0]
    if options.schedule == "loop":
        return "it was asked for"
    if x.shape[0] == 1 and not options.insists and not _fuses_one_step(cell, x):
        return "a single step is quickest as it is"
    if x.shape[1] == 0 or x.is_meta:
        return "there is nothing to compute"
    tensors = sequences.inputs + (cell.function.weights if type(cell.function) is StockCell else [])
    for state in (sequences.state, sequences.reset_state, cell.context):
        tensors += [] if state is None else nests.tensors_of(state)
    if not {Tensor, nn.Parameter}.issuperset(map(type, tensors)):
        return "a tensor is of a subclass of Tensor"
    return modes.watcher()


def _fuses_one_step(cell: Cell, x: Tensor) -> bool:
    """PyTorch's cells are slow on the CPU, and on a GPU may use TF32 where its layers do not."""
    if type(cell.function) is not StockCell:
        return False
    return x.is_cpu or (x.dtype == torch.float32 and precision.only_matmul_allows_tf32())
