"""Plans a call on whole tensors: its irregular first steps, its scan, and its hidden state."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from refluent import _torch_private as private
from refluent.recurrent import modes, nests
from refluent.recurrent.diagnosis import describe_shapes
from refluent.recurrent.errors import RecurrenceError, Unfusable
from refluent.recurrent.schedules.loop import for_each_row
from refluent.recurrent.sequences import Sequences, where_rows
from refluent.recurrent.tracing.comparison import find_start
from refluent.recurrent.tracing.fingerprint import Fingerprint
from refluent.recurrent.tracing.functions import BackwardRule
from refluent.recurrent.tracing.trace import Trace, Traced, calls_behind, evaluate
from refluent.recurrent.tracing.tracer import CellFailed
from refluent.recurrent.tracing.whole import (
    FoundHiddenState,
    Outline,
    WholeTracer,
    refuse_shared_memory,
)
from refluent.recurrent.whole.hidden import find_bystanders
from refluent.recurrent.whole.rewriting import SplitTrace, merge_convolutions, split_products
from refluent.recurrent.whole.stepping import CellStep, as_given, as_real, draw
from refluent.shaped.graph import Unsupported
from refluent.shaped.scan import ScanCall, scan
from refluent.shaped.step import Counts, Preferences, ScanStep

_MOST_IRREGULAR_STEPS = 3

Supplies = dict[Any, Tensor]


class Prepared(NamedTuple):
    """A scan that is ready to run, and what makes `(ys, state, hidden)` of its results."""

    call: ScanCall
    tensors: list[Tensor]
    finish: Callable[[Sequence[Tensor]], tuple[Any, Any, Any]]


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except Unsupported as refusal:
        raise Unfusable(*refusal.args) from None


class WholePlan:
    """Serves the calls whose tensors have the shapes of this one's, for any number of steps.

    The first steps may differ from the rest, as when the cell makes up a state. If that comes to an
    ordinary step from some `start`, the scan takes them all. Else they run one by one before it.

    Attributes:
        recordable: The numbers of steps that it has run as few enough launches to record.
    """

    def __init__(self, tracer: WholeTracer, sequences: Sequences, preferences: Preferences) -> None:
        self.recordable: set[int] = set()
        self._device = tracer.device
        self._spread: list[torch.Size] | None = None
        while True:
            with contextlib.suppress(FoundHiddenState):
                traces = self._traces(tracer, sequences)
                break
        self.places, self.trace = tracer.places, traces[-1]
        refuse_shared_memory(tracer.fingerprint, self.places)
        if tracer.hides_from_autograd and private.in_forward_mode():
            raise Unfusable("forward mode passes through its no_grad or autograd.Function")
        rules = [
            x.function for y in traces for x in y.calls if isinstance(x.function, BackwardRule)
        ]
        is_linear = all(rule.is_linear for rule in rules)
        if not is_linear and tracer.is_transformed:
            raise Unfusable("the backward of its autograd.Function is not linear")
        is_masked = sequences.live is not None or sequences.resets is not None
        if any(x.reused for x in traces) and (
            is_masked or self._spread or (traces[1:] and nests.tensors_of(sequences.state))
        ):
            raise Unfusable("it changes its state in place, and that is masked or changes its form")
        self._first, self._irregular = traces[0], traces[:-1]
        self._start = find_start(self.trace, self._first) if len(traces) == 2 else None
        if self._start is not None:
            self._irregular = []
        if any(_outputs_of(trace) != _outputs_of(self.trace) for trace in self._irregular):
            raise Unfusable("its output changes shape or dtype from step to step")
        self._blank: Trace | None = None
        self._from_none: Any = None
        self._restart: dict[int, Traced] | None = None
        if is_masked:
            self._plan_masks(tracer, sequences)
        self.trace.calls = split_products(merge_convolutions(self.trace))
        self._bystanders = find_bystanders(self.trace)
        self.step = self._cell_step(sequences)
        takes = Counts(*map(len, (self.step.states, self.step.sequences, self.step.shared)))
        gives = Counts(takes.states, len(self.trace.outputs), 0)
        self._scan_step = ScanStep(
            self.step, takes, gives, preferences, has_true_gradient=is_linear
        )
        self._knows_rows = not (self.step.has_lengths or self.step.first)

    def _traces(self, tracer: WholeTracer, sequences: Sequences) -> list[Trace]:
        """Of each step, up to the first that gives a state like the one it takes."""
        given, batch = sequences.state, sequences.inputs[0].shape[1]
        state = Outline.of((given, tracer.hidden()))
        try:
            traces = [tracer.trace(state)]
        except CellFailed:  # As in the loop, a state of one row may have to be repeated.
            for rows in for_each_row(sequences.first_step(), given, batch):
                with contextlib.suppress(CellFailed):
                    traces = [tracer.trace(state := Outline.of((rows, tracer.hidden())))]
                    if [x for x, _ in state.tensors] == [x.shape for x in traces[0].state]:
                        self._spread = [x.shape for x in nests.tensors_of(rows)]
                        break
            else:
                raise
        while (following := Outline.after(traces[-1])) != state:
            if len(traces) > _MOST_IRREGULAR_STEPS:
                raise Unfusable("its state changes shape, dtype or Python values from step to step")
            traces.append(tracer.trace(state := following))
        return traces

    def _plan_masks(self, tracer: WholeTracer, sequences: Sequences) -> None:
        """Rows start at different steps, so the scan must take every step."""
        steady, batch = self.trace, sequences.inputs[0].shape[1]
        if self.places:
            raise Unfusable("it keeps tensors of its own, which lengths and resets cannot mask")
        if any(x.shape[:1] != (batch,) for x in steady.ends):
            raise CellFailed("a tensor of its state or output does not have the batch first")
        if sequences.state is not None and self._irregular:
            if _arithmetic(self._first) != _arithmetic(steady):
                raise Unfusable("with lengths or resets, its first step is unlike the others")
        elif self._irregular:
            self._blank = self._first
        if sequences.resets is not None and sequences.reset_state is None and not self._blank:
            self._from_none = tracer.trace(Outline.of((None, ())))
            self._restart = find_start(steady, self._from_none)
            self._blank = self._from_none if self._restart is None else None
        if self._blank and _outputs_of(self._blank, True) != _outputs_of(steady, True):
            raise Unfusable("from a state of None it gives other shapes than in later steps")
        self._irregular = []

    def _cell_step(self, sequences: Sequences) -> CellStep:
        state, count = self.trace.state, len(sequences.inputs)
        restarts = sequences.resets is not None or self._blank is not None
        carried = [k for k, x in enumerate(state) if restarts or x.root != ("state", k)]
        changing = {("input", k) for k in range(count)} | {("state", k) for k in carried}
        return CellStep(
            SplitTrace(self.trace, changing),
            SplitTrace(self._blank, changing) if self._blank else None,
            carried,
            [x.dtype for x in sequences.inputs],
            [k for k in range(count) if k not in dict(sequences.shared)],
            sequences.live is not None,
            sequences.reset_state is not None or self._restart is not None,
            [
                k
                for k in carried
                if sequences.reset_state is not None or not _is_zero((self._restart or {}).get(k))
            ],
        )

    @property
    def is_random(self) -> bool:
        return any(call.name == "noise" for trace in self._all_traces() for call in trace.calls)

    @functools.cached_property
    def externals(self) -> list[int]:
        """The numbers of those of the cell's tensors that it uses."""
        used = [x for trace in self._all_traces() for call in trace.calls for x in call.operands()]
        used += [x for trace in self._all_traces() for x in trace.ends]
        return sorted({x.root[1] for x in used if x.root and x.root[0] == "external"})

    def _all_traces(self) -> list[Trace]:
        return [self.trace, self._first, *self._irregular, *filter(None, [self._from_none])]

    def run(self, fingerprint: Fingerprint, sequences: Sequences, context: Any) -> tuple[Any, Any]:
        hidden = tuple([place.read(fingerprint) for place in self.places])
        ys, state, hidden = self.compute(
            dict(enumerate(fingerprint.tensors)), hidden, sequences, context
        )
        for place, value in zip(self.places, hidden, strict=True):
            place.write(fingerprint, value)
        return ys, state

    def compute(
        self, externals: Mapping[int, Tensor], hidden: Any, sequences: Sequences, context: Any
    ) -> tuple[Any, Any, Any]:
        """The outputs, the last state and the last hidden state."""
        with modes.without_autocast(self._device), _refusing():
            call, tensors, finish = self.prepare(externals, hidden, sequences, context)
            if not call.steps:
                return finish(())
            if not (self.places or self.trace.reused or private.transforming()):
                self._note_length(len(sequences.inputs[0]), call, tensors)
            return finish(self._scan_apart(call, tensors))

    def _scan_apart(self, call: ScanCall, tensors: list[Tensor]) -> list[Tensor]:
        """Bystanders that accumulate onto an earlier graph get a scan of their own."""
        overwritten, accumulated = self._bystanders
        if not (overwritten or accumulated) or private.transforming():
            return _scan(call, tensors)
        places = {k: place for place, k in enumerate(self.step.carried)}

        def without(numbers: frozenset[int]) -> list[Tensor]:
            cut = {places.get(k) for k in numbers}
            return [x.detach() if place in cut else x for place, x in enumerate(tensors)]

        results = _scan(call, without(overwritten | accumulated))
        has_graph = any(tensors[places[k]].requires_grad for k in accumulated if k in places)
        if has_graph and torch.is_grad_enabled():
            again = _scan(call, without(overwritten))
            for place in (places[k] for k in overwritten | accumulated if k in places):
                results[place] = again[place]
        return results

    def _note_length(self, steps: int, call: ScanCall, tensors: list[Tensor]) -> None:
        if steps not in self.recordable and call.is_few_launches(tensors):
            self.recordable.add(steps)

    def explain(self, fingerprint: Fingerprint, sequences: Sequences, context: Any) -> Any:
        """The name of such a call's schedule, and those of its library calls."""
        hidden = tuple([place.read(fingerprint) for place in self.places])
        gpus = [self._device] if self._device.type == "cuda" else []
        with torch.random.fork_rng(gpus), modes.without_autocast(self._device), _refusing():
            call, tensors, _ = self.prepare(
                dict(enumerate(fingerprint.tensors)), hidden, sequences, context
            )
            if not tensors:  # The call ends before its steps become regular.
                return "stepwise", ()
            return call.describe(tensors)

    def prepare(
        self, externals: Mapping[int, Tensor], hidden: Any, sequences: Sequences, context: Any
    ) -> Prepared:
        inputs, reverse, step = sequences.as_given(), sequences.reverse, self.step
        supplies: Supplies = {("external", k): x for k, x in externals.items()}
        supplies |= {("context", k): x for k, x in enumerate(nests.tensors_of(context))}
        state = nests.tensors_of(sequences.state)
        state = [*map(Tensor.expand, state, self._spread)] if self._spread else state
        if self.trace.reused and len(
            {*map(private.storage_identity, map(private.unwrapped, state))}
        ) < len(state):
            raise Unfusable("it changes its state in place, whose tensors share memory")
        state = [x.clone() if k in self.trace.reused else x for k, x in enumerate(state)]
        for place, value in zip(self.places, hidden, strict=True):  # The original will be written.
            state += [value.clone()] if place.key is None else nests.tensors_of(value)
        steps, early = len(inputs[0]), []
        for number, trace in enumerate(self._irregular[:steps]):
            now = {
                ("input", k): x[-1 - number if reverse else number] for k, x in enumerate(inputs)
            }
            ends = self._evaluate(trace, trace.ends, supplies | now | _as_state(state))
            state, outputs = ends[: len(trace.state)], ends[len(trace.state) :]
            early.append(outputs)
        if early:
            steps -= len(early)
            inputs = [x[:steps] if reverse else x[len(early) :] for x in inputs]
        last = self._irregular[len(early) - 1] if early and not steps else self.trace
        if self._start is not None:
            state = self._made_up_state(self._first, self._start, supplies | _as_state(state))
        elif not early and (step.has_lengths or step.has_resets or step.first):
            state = self._for_each_row(sequences.state, "state")

        def finish(results: Sequence[Tensor]) -> tuple[Any, Any, Any]:
            return self._finish(last, state, early, results, sequences)

        call = ScanCall(self._scan_step, steps, reverse)
        if last is not self.trace:
            return Prepared(call, [], finish)
        supplies |= _as_state(state) | {("input", k): x for k, x in enumerate(inputs)}
        tensors = [as_real(x) for x in self._tensors(supplies, sequences, steps)]
        if not self._knows_rows:
            first, count = len(step.states), len(step.sequences)
            shapes = [tuple(x.shape[first <= k < first + count :]) for k, x in enumerate(tensors)]
            step.mixes_rows, self._knows_rows = step.may_mix_rows(shapes, self._device), True
        return Prepared(call, tensors, finish)

    def _tensors(self, supplies: Supplies, sequences: Sequences, steps: int) -> Iterator[Tensor]:
        step, device = self.step, self._device
        constants: Supplies = {}
        for split in filter(None, (step.steady, step.first)):
            value_of = evaluate(split.outside, dict(supplies))
            constants |= {x: value_of(x) for x in split.constants}
        restart = []
        tensor: Any
        if self._restart is not None:
            restart = self._made_up_state(self._from_none, self._restart, supplies)
        elif step.has_resets:
            restart = self._for_each_row(sequences.reset_state, "reset_state")
        for kind, which in (*step.states, *step.sequences, *step.shared):
            match kind:
                case "state" | "input":
                    tensor = supplies[kind, which]
                case "check":
                    tensor = torch.ones(which.shape, dtype=torch.bool, device=device)
                case "noise":
                    tensor = draw(which, steps, device)
                case "constant":
                    tensor = constants[which]
                    if tensor.device != device and tensor.ndim and which.root:
                        raise Unfusable(f"it uses tensors on both {device} and {tensor.device}")
                    tensor = tensor.to(device)
                case "restart":
                    tensor = restart[which]
                case "idle":
                    tensor = supplies["state", which].detach()
                case _:
                    tensor = sequences.blank() if kind == "blank" else getattr(sequences, kind)
            if tensor.device != device:
                raise CellFailed(f"its {kind} is on {tensor.device}, and its input on {device}")
            yield tensor

    def _finish(
        self, last: Trace, state: list[Tensor], early: Any, results: Any, sequences: Sequences
    ) -> tuple[Any, Any, Any]:
        step, state = self.step, list(state)
        for k, final in zip(step.carried, results, strict=False):
            state[k] = as_given(final, last.state[k].dtype)
        for (_, message), holds in zip(step.checks, results[len(step.carried) :], strict=False):
            private.require(private.unwrapped(holds).all(), message)
        ys = [*map(as_given, results[len(step.states) :], [x.dtype for x in last.outputs])]
        if early:
            parts = [[y[None] for y in outputs] for outputs in early] + [ys] * bool(results)
            ys = [torch.cat(x) for x in zip(*parts[:: -1 if sequences.reverse else 1], strict=True)]
        for k, given in enumerate(nests.tensors_of(sequences.state)):
            if k in last.reused:  # As in the loop, the caller's own tensors end up holding it.
                for _ in range(len(sequences.inputs[0]) % math.factorial(len(last.reused))):
                    k = last.reused[k]
                state[k] = given.copy_(state[k])
        if sequences.state is None and sequences.live is not None:
            state = [where_rows(sequences.live[0], x, 0) for x in state]
        return nests.rebuild(last.output_structure, ys), *nests.rebuild(last.state_structure, state)

    def _evaluate(self, trace: Trace, wanted: list[Traced], known: Supplies) -> list[Tensor]:
        """With PyTorch's own operations. A whole step's checks are made too."""
        checks = trace.checks if len(wanted) == len(trace.ends) else {}
        calls = calls_behind([*wanted, *checks], trace.calls)
        samples = [call.results[0] for call in calls if call.name == "noise"]
        known = known | {x: draw(x, 1, self._device)[0] for x in samples if x}
        value_of = evaluate([call for call in calls if call.name != "noise"], known)
        for holds, message in checks.items():
            private.require(private.unwrapped(value_of(holds)).all(), message)
        return [*map(value_of, wanted)]

    def _made_up_state(self, trace: Trace, start: dict[int, Traced], known: Supplies) -> Any:
        made = dict(zip(start, self._evaluate(trace, [*start.values()], known), strict=True))
        return [
            made[k].to(x.dtype)
            if k in made
            else torch.zeros(x.shape, dtype=x.dtype, device=self._device)
            for k, x in enumerate(self.trace.state)
        ]

    def _for_each_row(self, state: Any, name: str) -> list[Tensor]:
        if state is None:
            return self._made_up_state(self.trace, {}, {})
        tensors, structure = nests.flatten((state, ()))
        shapes = [x.shape for x in self.trace.state]
        if structure != self.trace.state_structure or not all(
            x.shape in (shape, shape[1:], (1, *shape[1:]))
            for x, shape in zip(tensors, shapes, strict=True)
        ):
            expected = nests.rebuild(self.trace.state_structure, shapes)[0]
            raise RecurrenceError(f"{name} has shape {describe_shapes(state)}, not {expected}.")
        return [
            x.to(y.dtype).expand(y.shape) for x, y in zip(tensors, self.trace.state, strict=True)
        ]


def _scan(call: ScanCall, tensors: list[Tensor]) -> list[Tensor]:
    results = scan(call, tensors)
    if private.transforming() or not any(x.requires_grad for x in results):
        return [*results]
    pairs = zip(results, call.differentiable(tensors), strict=True)
    return [x if is_needed else x.detach() for x, is_needed in pairs]


def _is_zero(start: Traced | None) -> bool:
    return start is None or bool(
        start.call and start.call.name == "full" and start.call.args[1] == 0
    )


def _as_state(tensors: Sequence[Tensor]) -> Supplies:
    return {("state", k): x for k, x in enumerate(tensors)}


def _outputs_of(trace: Trace, with_state: bool = False) -> Any:
    if with_state:
        return trace.state_structure, trace.output_structure, [x.shape for x in trace.ends]
    return trace.output_structure, [(x.shape, x.dtype) for x in trace.outputs]


def _arithmetic(trace: Trace) -> list[str]:
    moves = ("_to_copy", "clone", "_unsafe_view")
    calls = [x for x in trace.calls if not getattr(x.function, "is_view", False)]
    return [call.name for call in calls if call.name not in moves]
