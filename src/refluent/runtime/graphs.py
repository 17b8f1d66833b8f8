"""Replays a small record on a GPU as a CUDA graph, which is one launch in place of many.

A graph has its addresses built in. Parameters seldom move, so it reads them where they lie, and is
used only while they lie there. Other inputs are copied in, and results are copied out to new
tensors, so that no call's results share memory with another's.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from refluent import _torch_private as private
from refluent.backends import device_for
from refluent.compiler.sizes import extent
from refluent.runtime.codegen import generate, launches_in
from refluent.runtime.overlap import generate_overlapped
from refluent.runtime.record import Address, Buffer, Record, Step, View, buffers_in, leaves
from refluent.runtime.script import Attempt

_FEWEST_LAUNCHES = 5  # With its copies, a graph takes three.
_FIRST_PATIENCE, _MOST_VARIANTS = 8, 8
# A graph keeps its memory, and copies take time. So its bytes are limited by the launches that it
# saves, and by shares of the GPU's memory for one graph and for all.
_BYTES_ANYWAY, _BYTES_FOR_A_LAUNCH = 32 << 20, 8 << 20
_SHARE_FOR_ONE, _SHARE_FOR_ALL = 1 / 256, 1 / 64
# Overlapping holds memory for longer, and larger products fill a GPU by themselves.
_MOST_OVERLAPPED_BYTES = 256 << 20
# Threads that are known to leave the GPU alone, by their classes' packages and by their names.
_IDLE_PACKAGES = ("tqdm", "ipykernel", "IPython")
COMPILER_THREADS = "refluent-compiler"
_IDLE_THREADS = (COMPILER_THREADS, "Dummy", "QueueFeederThread", "IOPub")

_graphs: weakref.WeakSet[_Graph] = weakref.WeakSet()


def generate_with_graphs(record: Record, example: Sequence[Any]) -> Attempt:
    """As `generate`. If the record suits a graph and is used often, it gets one.

    While the caller captures a graph, its steps overlap, or it declines if it cannot be captured.
    """
    plain = generate(record, example)
    made = {x for step in record.steps for x in step.made() + step.used()}
    size = sum(_flat(x).shape[0] * x.dtype.itemsize for x in made if x not in record.inputs)
    devices = {x.device for x in (*made, *record.inputs) if isinstance(x, Buffer)}
    if not (gpus := [device for device in devices if device.type == "cuda"]):
        return plain
    can_capture = len(devices) == 1 and all(map(_can_capture, record.steps))
    usual = plain
    launches, memory = launches_in(record), torch.cuda.get_device_properties(gpus[0]).total_memory
    most = max(_BYTES_ANYWAY, min(launches * _BYTES_FOR_A_LAUNCH, memory * _SHARE_FOR_ONE))
    if can_capture and size <= most and launches >= _FEWEST_LAUNCHES:
        usual = _Graphed(record, plain, size, gpus[0], (most, memory * _SHARE_FOR_ALL)).attempt
    suits = generate(Record(record.inputs, record.guards, [], can_capture or None), example)
    overlapped = functools.cache(lambda: generate_overlapped(record, gpus[0]))
    is_capturing = torch.cuda.is_current_stream_capturing

    def attempt(given: Sequence[Any]) -> Any:
        if not is_capturing():
            return usual(given)
        return suits(given) and (overlapped() if size <= _MOST_OVERLAPPED_BYTES else plain)(given)

    return attempt


def _can_capture(step: Step) -> bool:
    """A function that takes tensors, and not addresses, may do anything with them."""
    if hasattr(step.function, "tags"):
        return torch.Tag.nondeterministic_seeded not in step.function.tags
    return not any(isinstance(x, View) for x in leaves(step.args))


class _Graphed:
    """`limits` are the most bytes for one of its graphs, and for all graphs together."""

    def __init__(
        self,
        record: Record,
        plain: Attempt,
        size: int,
        device: torch.device,
        limits: tuple[float, float],
    ) -> None:
        self.limits = limits
        self.record, self.plain, self.size, self.device = record, plain, size, device
        self.variants: list[Attempt] = []
        self.misses, self.patience = 0, _FIRST_PATIENCE

    def attempt(self, given: Sequence[Any]) -> Any:
        for variant in self.variants:
            if results := variant(given):
                return results
        if results := self.plain(given):
            self.misses += 1
            if self.misses >= self.patience:
                self.patience *= 2
                self._add_variant(given)
        return results

    def _add_variant(self, given: Sequence[Any]) -> None:
        record, used = self.record, {x for step in self.record.steps for x in step.used()}
        tensors = {x: t for x, t in zip(record.inputs, given, strict=True) if x in used}
        fixed: dict[Any, Tensor] = {
            x: t for x, t in tensors.items() if isinstance(t, torch.nn.Parameter)
        }
        copied = [_flat(x) for x in tensors if x not in fixed]
        size = self.size + sum(x.shape[0] * x.buffer.dtype.itemsize for x in copied)
        has_room = size <= self.limits[0] and size + sum(x.size for x in _graphs) <= self.limits[1]
        if not (has_room and _is_alone() and torch.cuda.current_device() == self.device.index):
            return
        results = [_flat(x) for x in dict.fromkeys(buffers_in(record.results))]
        current_stream = private.raw_stream_getter()
        stream = current_stream(self.device.index)
        guards = [
            (
                Step(_together, tuple(Address(x, 0) for x in fixed)),
                _together(*(t.data_ptr() for t in fixed.values())),
            ),
            (Step(current_stream, (self.device.index,)), stream),
        ]
        graph = _Graph(size)
        with torch.inference_mode(False), torch.no_grad():
            graph.capture(
                record, fixed, copied, results, capturer_for(device_for(self.device), stream)
            )
        steps = [Step(graph.run, (copied, results))]
        variant = generate(
            Record(record.inputs, record.guards + guards, steps, record.results), given
        )
        self.variants = [variant, *self.variants[: _MOST_VARIANTS - 1]]


class _Graph:
    """A graph, with the vectors that it reads and writes."""

    def __init__(self, size: int) -> None:
        self.size, self._in_use = size, threading.Lock()
        _graphs.add(self)

    def capture(
        self,
        record: Record,
        fixed: dict[Any, Tensor],
        copied: list[View],
        results: list[View],
        capturer: Capturer,
    ) -> None:
        self._inputs = [
            torch.empty(x.shape, dtype=x.buffer.dtype, device=x.buffer.device) for x in copied
        ]
        tensors = fixed | {x.buffer: t for x, t in zip(copied, self._inputs, strict=True)}
        steps = generate(Record(record.inputs, [], record.steps, results), None)

        def run() -> None:
            self._results = steps([tensors.get(x) for x in record.inputs], True)

        self._graph, self._backend = capturer.capture(run), capturer.backend

    def run(self, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        self._backend.follow_green_context()
        with self._in_use:
            _copy(self._inputs, inputs)
            self._graph.replay()
            _copy(results, self._results)


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if len(targets) == 1:
        targets[0].copy_(sources[0])
    elif targets:
        private.copy_each([*targets], [*sources])


def _together(*addresses: int) -> tuple[int, ...]:
    return addresses


def _flat(buffer: Buffer) -> View:
    return View(buffer, (extent(buffer.shape, buffer.strides),), (1,), 0)


def _is_alone() -> bool:
    """While a capture lasts, other threads' random numbers and waits for the whole device fail.

    Autograd's thread, which Python calls a dummy, works while the thread that called it waits.
    """
    return all(
        thread is threading.main_thread()
        or thread.name.startswith(_IDLE_THREADS)
        or type(thread).__module__.startswith(_IDLE_PACKAGES)
        for thread in threading.enumerate()
    )


def others_leave_the_gpu_alone() -> bool:
    """A looser test, for a loop that is slow without a graph. It trusts daemon threads."""
    current, main = threading.current_thread(), threading.main_thread()
    others_idle = all(
        thread.daemon or thread is main or thread.name.startswith(COMPILER_THREADS)
        for thread in threading.enumerate()
    )
    return others_idle and (current is main or current.name.startswith("Dummy"))


class Capturer:
    """Captures the graphs that are replayed on one stream.

    A captured product holds the address of the matrix library's own workspace, which PyTorch keeps
    for each stream and may free when any graph from that stream goes. So every stream that replays
    has a private one to capture on, and a memory pool that outlives the graphs.
    """

    def __init__(self, backend: Any) -> None:
        self.backend = backend
        self.stream = torch.cuda.ExternalStream(backend.create_stream(), backend.index)
        self.first_graph: torch.cuda.CUDAGraph | None = None  # It keeps the pool alive.
        self.in_use = threading.Lock()

    def capture(self, launches: Callable[[], None]) -> torch.cuda.CUDAGraph:
        graph, replaying = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self.stream.device)
        with self.in_use, torch.cuda.stream(self.stream):
            # Starting a capture resets the random generator's copy on the device, so keep order.
            self.stream.wait_stream(replaying)
            pool = self.first_graph.pool() if self.first_graph else None
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                launches()
            finally:
                graph.capture_end()
            replaying.wait_stream(self.stream)
            self.first_graph = self.first_graph or graph
        return graph


@functools.cache
def capturer_for(backend: Any, stream: int) -> Capturer:
    return Capturer(backend)
