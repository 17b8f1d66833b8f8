"""Watches a call run, and writes its `Record`."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from refluent import _torch_private as private
from refluent.runtime.record import (
    Address,
    Buffer,
    Record,
    Step,
    Variable,
    View,
    buffers_in,
    leaves,
    map_leaves,
)

Answer = TypeVar("Answer")

_MOST_STEPS = 2000
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_DEPENDS_ON_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class _Current(threading.local):
    recorder: Recorder | None = None


_current = _Current()


class _Marked(NamedTuple):
    """A number, with what stands for it in the record."""

    value: Any
    stand_in: Address | Variable


class Recorder(private.UnobtrusiveMode):
    """Records what is done with `given` while it is `active`.

    Attributes:
        given: What the call must use in place of the caller's arguments. Each tensor is on the same
            memory, but has a storage of its own, which tells it from the others.
        record: None once the call has done something that cannot be repeated.
        is_random: Whether it has drawn random numbers.
    """

    def __init__(self, given: Sequence[Any], places: Mapping[Hashable, int] | None = None) -> None:
        """`places` says where among `given` each name of a `variable` is."""
        super().__init__()
        self._buffers: weakref.WeakKeyDictionary[Any, Buffer] = weakref.WeakKeyDictionary()
        self.places = places or {}
        self.is_random = False
        self.given = [private.with_own_storage(x) if isinstance(x, Tensor) else x for x in given]
        self.record: Record | None = Record(
            [
                self._new(x) if isinstance(x, Tensor) else x if x is None else Variable(place)
                for place, x in enumerate(self.given)
            ]
        )
        if private.are_modes_ignored():
            self.record = None

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        outer, _current.recorder = _current.recorder, self
        try:
            with self:
                yield
        finally:
            _current.recorder = outer

    def view_of(self, tensor: Tensor) -> View | None:
        """None for a tensor that the call neither was given nor made."""
        if not can_record(tensor) or not (buffer := self._buffers.get(tensor.untyped_storage())):
            return None
        if tensor.dtype is not buffer.dtype:
            self.record = None
        return View(buffer, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def described(self, nest: Any) -> Any:
        """`nest` as a record holds it. A tensor from elsewhere is a constant."""

        def describe(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                if not can_record(leaf):
                    self.record = None
                return self.view_of(leaf) or leaf
            return leaf.stand_in if isinstance(leaf, _Marked) else leaf

        return map_leaves(describe, nest)

    def add(self, step: Step) -> None:
        if self.record and len(self.record.steps) < _MOST_STEPS:
            self.record.steps.append(step)
        else:
            self.record = None

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        self.is_random |= torch.Tag.nondeterministic_seeded in op.tags
        if op.is_view or op is torch.ops.aten.promote_types.default or not self.record:
            return op(*args, **kwargs)
        step = Step(op, self.described(args), {k: self.described(x) for k, x in kwargs.items()})
        written = self.described(private.written_arguments(op, args, kwargs))
        results = op(*args, **kwargs)
        name, tensors = op.overloadpacket.__name__, [x for x in leaves(results) if x is not None]
        if _depends_on_values(op, args) or not all(map(can_record, tensors)):
            self.record = None
        elif torch.Tag.inplace_view in op.tags:
            self.record = None if name.startswith(("resize", "set")) else self.record
        elif written:
            step.writes = tuple(buffers_in(written))
            if len(step.writes) < len([*leaves(written)]):  # It writes to a constant.
                self.record = None
            self.add(step)
        elif not (views := [self.view_of(x) for x in tensors]) or not all(views):
            if any(views) or any(x.storage_offset() for x in tensors):
                self.record = None
            made = map_leaves(lambda x: x if x is None else self._new(x), results)
            step.results = list(made) if isinstance(made, tuple) else made
            if name not in _ALLOCATIONS:
                self.add(step)
        return results

    def _new(self, tensor: Tensor) -> Buffer:
        buffer = Buffer(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)
        self._buffers[tensor.untyped_storage()] = buffer
        return buffer


def can_record(tensor: Any) -> bool:
    """Whether it is a tensor that its memory, sizes and strides describe in full."""
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout is not torch.strided:
        return False
    is_special = tensor.is_meta or tensor.is_nested or tensor.is_conj() or tensor.is_quantized
    return not (is_special or private.is_implicit(tensor) or private.is_batched_gradient(tensor))


def _depends_on_values(op: Any, args: tuple[Any, ...]) -> bool:
    if op is torch.ops.aten.index.Tensor:
        return any(index is not None and index.itemsize == 1 for index in args[1])
    return not _DEPENDS_ON_VALUES.isdisjoint(op.tags)


def _values(nest: Any) -> Any:
    return map_leaves(lambda x: x.value if isinstance(x, _Marked) else x, nest)


def is_capturing(device: torch.device) -> bool:
    """Whether the caller is capturing a CUDA graph."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def is_recording() -> bool:
    return _current.recorder is not None


def call(function: Callable[..., object], *args: Any, writes: Tensor | None = None) -> None:
    """`function(*args)`, which a replay repeats without looking inside.

    It may write to all that it is given, unless it says which one tensor it `writes`.
    """
    if (recorder := _current.recorder) is None:
        function(*args)
        return
    step = Step(function, recorder.described(args), is_opaque=writes is None)
    step.writes = tuple(step.used() if writes is None else buffers_in(recorder.described(writes)))
    recorder.add(step)
    with paused():
        function(*_values(args))


def address(tensor: Tensor, offset: int = 0) -> Any:
    """For `call` alone: the pointer to `offset` bytes after the tensor's first element."""
    pointer = tensor.data_ptr() + offset
    if (recorder := _current.recorder) is None:
        return pointer
    if (view := recorder.view_of(tensor)) is None:
        # The record must keep a constant alive.
        recorder.add(Step(id, (tensor,)))
        return pointer
    return _Marked(pointer, Address(view.buffer, view.offset * tensor.itemsize + offset))


def variable(name: Hashable, value: Any) -> Any:
    """For `call` and `assume` alone: `value`, which is the input `name` if there is one."""
    if (recorder := _current.recorder) is None or name not in recorder.places:
        return value
    return _Marked(value, Variable(recorder.places[name] % len(recorder.given)))


def assume(question: Callable[..., Answer], *args: Any) -> Answer:
    """`question(*args)`. A replay first asks again, and needs an equal answer."""
    if (recorder := _current.recorder) is None:
        return question(*args)
    answer, step = question(*_values(args)), Step(question, recorder.described(args))
    guards = recorder.record.guards if recorder.record else []
    if not any((x.function, x.args) == (question, step.args) for x, _ in guards):
        guards.append((step, answer))
    return answer


def fix(name: Hashable, value: Any) -> None:
    """Makes the record hold only for this value of the input `name`, if there is one."""
    if isinstance(marked := variable(name, value), _Marked):
        assume(_itself, marked)


def _itself(value: Any) -> Any:
    return value


def decline() -> None:
    """Says that no record could stand for this call."""
    if _current.recorder is not None:
        _current.recorder.record = None


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """For work that is no part of the call, such as compiling."""
    recorder, _current.recorder = _current.recorder, None
    try:
        with private.without_innermost_mode() if recorder else contextlib.nullcontext():
            yield
    finally:
        _current.recorder = recorder
