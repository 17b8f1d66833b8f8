"""A function that records itself when it is called often, and is then replayed."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from refluent._torch_private import in_special_mode
from refluent.runtime import codegen
from refluent.runtime.record import Record, map_leaves
from refluent.runtime.recorder import Recorder, can_record
from refluent.runtime.script import Attempt

_MOST_RECORDS = 16


class Replayed:
    """Stands for `function(given)`, which gives a tuple of new tensors and constants.

    Call it only while PyTorch is in none of its special modes, or else through `in_any_mode`.

    Args:
        places: As for `Recorder`.
        generate: Turns a record and an example of its inputs into a function.
        patience: The number of the call that is recorded first.
    """

    def __init__(
        self,
        function: Callable[[Sequence[Any]], tuple[Any, ...]],
        places: Mapping[Hashable, int] | None = None,
        *,
        generate: Callable[[Record, Sequence[Any]], Attempt] = codegen.generate,
        patience: int = 2,
    ) -> None:
        self.function = function
        self.recent: Attempt = lambda _: None
        self._places, self._generate = places, generate
        self._attempts: list[Attempt] = []
        self._misses, self._patience = 0, patience

    @property
    def has_record(self) -> bool:
        return bool(self._attempts)

    def in_any_mode(self, given: Sequence[Any]) -> tuple[Any, ...]:
        return self.function(given) if in_special_mode() else self.recent(given) or self(given)

    def replay(self, given: Sequence[Any]) -> Any:
        """None if no record serves."""
        for attempt in self._attempts:
            if results := attempt(given):
                self.recent = attempt
                return results
        return None

    def forget(self) -> None:
        self.recent, self._attempts = lambda _: None, []

    def __call__(self, given: Sequence[Any]) -> tuple[Any, ...]:
        if results := self.replay(given):
            return results
        self._misses += 1
        is_plain = all(can_record(x) for x in given if isinstance(x, Tensor))
        if self._misses < self._patience or not is_plain:
            return self.function(given)
        self._patience = 2 * self._misses  # Records that keep failing to serve become rare.
        recorder = Recorder(given, self._places)
        with torch.no_grad(), recorder.active():
            results = self.function(recorder.given)
            results = map_leaves(lambda x: _own(recorder, x), results)
        if record := finished(recorder, results):
            self.recent = self._generate(record, given)
            self._attempts = [self.recent, *self._attempts[: _MOST_RECORDS - 1]]
        return results


def _own(recorder: Recorder, result: Any) -> Any:
    """A result must not share the memory of an input or a constant."""
    if not isinstance(result, Tensor) or not recorder.record:
        return result
    view = recorder.view_of(result)
    return result if view and view.buffer not in recorder.record.inputs else result.clone()


def finished(recorder: Recorder, results: Any) -> Record | None:
    """The record of a call that gave these results, if it has one."""
    described = recorder.described(results)
    if recorder.record:
        recorder.record.results = described
    return recorder.record
