"""Lays the rows of a padded batch end to end, so that work follows the real steps.

Rows of lengths 4, 1, 3 and 2 become two rows, with a reset where each of the four starts:

    a a a a        a a a a b
    b . . .   ->   c c c d d
    c c c .
    d d . .

It pays where the batch is more than the device can run at once. The host must know the lengths.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from refluent.backends import device_for
from refluent.compiler.sizes import ceil_div, round_up
from refluent.recurrent import modes, nests
from refluent.recurrent.errors import Unfusable
from refluent.recurrent.fused import needs_plain_backward
from refluent.recurrent.gathering import gather_rows
from refluent.recurrent.sequences import Sequences

_MOST_IN_ONE = 16
_WORTHWHILE = 0.8  # The share of the work that may remain, given what the copies cost.

# In multiply-adds: the least work in a call that outweighs the host's part, the work of one step
# that keeps a GPU busy, and what a row's step costs a GPU however few weights it has.
_LEAST_ON_CPU, _LEAST_ON_GPU, _GPU_STEP, _GPU_ROW = 3e7, 3e10, 32 << 20, 1 << 16
FEWEST_ROWS = 12


def may_fold(steps: int, batch: int, weights: int, device: torch.device) -> bool:
    """For a step whose products have so many `weights`."""
    if device.type == "cpu":
        is_large = steps * batch * weights >= _LEAST_ON_CPU
    else:
        is_large = device.type == "cuda" and steps * batch * max(weights, _GPU_ROW) >= _LEAST_ON_GPU
    return is_large and batch >= max(FEWEST_ROWS, 1.5 * _busy_rows(weights, device))


def _busy_rows(weights: int, device: torch.device) -> int:
    """With fewer than these, a step takes no less time."""
    if device.type == "cpu":
        return 4 * torch.get_num_threads()
    return min(max(64, _GPU_STEP // max(1, weights)), 4 * device_for(device).limits.processors)


class FoldTable(NamedTuple):
    """All that a fold takes from the lengths' values, as tensors that a recorded call can be given.

    Attributes:
        outline: Empty. Its sizes start with the folded steps and rows, and the given steps.
        numbers: End to end, as `Fold` takes them apart.
    """

    outline: Tensor
    numbers: Tensor


def fold_for(x: Tensor, lengths: Tensor, weights: int) -> FoldTable | None:
    """The best way to fold an input `(T, B, ...)`, if there is one that is worth it."""
    steps, batch = x.shape[:2]
    if not may_fold(steps, batch, weights, x.device):
        return None
    if lengths.is_floating_point() or lengths.dtype == torch.bool:  # The caller reports that.
        return None
    values, busy = lengths.cpu().numpy().astype(np.int64), _busy_rows(weights, x.device)
    if values.shape != (batch,) or values.min() < 1 or values.max() > steps:
        return None
    if values.sum() > _WORTHWHILE * steps * batch:
        return None
    order = np.argsort(-values, kind="stable")

    def work(count: int) -> int:
        totals = _snake(values[order], count).sum(0)
        return int(totals.max()) * max(len(totals), busy)

    fitting = (
        steps * batch // int(values.sum())
    )  # So many average rows are as long as a padded one.
    counts = {min(max(2, fitting), _MOST_IN_ONE), 2}
    least, count = min((work(count), count) for count in counts)
    return _table(values, order, count, x) if least <= _WORTHWHILE * steps * batch else None


def prepare_for_capture(
    run: Callable[[Sequences], Any], given: Sequences, key: Hashable, prepared: set[Hashable]
) -> None:
    """Has `run` take two steps without folding, unless it is `prepared` for such a call.

    Lengths on a GPU may be meant for a CUDA graph, which cannot read them, and so cannot fold. But
    nothing can be planned during a capture, and the calls that warm up for it are folded.
    """
    (x, *_), tensors = given.inputs, nests.tensors_of((given.inputs, given.state))
    outline = [(t.shape[1:], t.dtype, t.requires_grad) for t in tensors]
    if (key := (key, x.device, modes.settings(x.device), *outline)) not in prepared:
        live = x.new_ones(x[:2].shape[:2], dtype=torch.bool)
        # Neither the random numbers nor a caller's hooks may notice it.
        with torch.random.fork_rng([x.device]), saved_tensors_hooks(_nothing, _nothing):
            run(replace(given, inputs=[t[:2] for t in given.inputs], live=live))
        prepared.add(key)


def _nothing(_: Any) -> Any:
    return None


def _snake(items: np.ndarray, count: int) -> np.ndarray:
    """As `count` rows that run right and left in turn, which evens out sorted columns."""
    table = np.zeros(round_up(len(items), count), items.dtype)
    table[: len(items)] = items
    table = table.reshape(count, -1)
    table[1::2] = table[1::2, ::-1]
    return table


def _table(lengths: np.ndarray, order: np.ndarray, count: int, like: Tensor) -> FoldTable:
    """Puts `count` rows in one. `order` sorts the `lengths`, and `like` is an input."""
    table, rows = _snake(lengths[order], count), ceil_div(len(lengths), count)
    totals, is_real = table.sum(0), table > 0
    # Sizes are rounded so that they repeat. One slot must be empty, to stand for all padding.
    steps = max(int(totals.max()), int(totals.min()) + 1)
    steps = round_up(steps, 1 << max(0, steps.bit_length() - 6))
    empty = (steps - 1) * rows + totals.argmin()
    slots, firsts = (table.cumsum(0) - table) * rows + np.arange(rows), np.empty_like(lengths)
    firsts[_snake(order, count)[is_real]] = slots[is_real]
    parts = firsts, firsts + (lengths - 1) * rows, totals, [empty], np.arange(max(steps, len(like)))
    numbers = torch.from_numpy(np.concatenate(parts)).to(like.device, non_blocking=True)
    return FoldTable(like.new_empty(steps, rows, len(like), 0), numbers)


class Fold:
    """The indices between an input `like` this one and its slots, the steps of the folded rows."""

    def __init__(self, table: FoldTable, like: Tensor) -> None:
        steps, rows, batch = *table.outline.shape[:2], like.shape[1]
        sizes = batch, batch, rows, 1, max(steps, len(like))
        first, last, total, empty, times = table.numbers.split(sizes)
        self._ends, self._shape = (first, last), (steps, rows)
        self._live = times[:steps, None] < total

        self._is_batch_first = like.stride(0) < like.stride(1)
        slots = torch.add(first, times[: len(like), None], alpha=rows)
        slots = self._as_stored(torch.where(slots > last, empty, slots))
        self._given_shape, self._slots = slots.shape, slots.flatten()
        # Empty slots repeat the first real step, as padding does: see `only_where`.
        places = torch.arange(len(self._slots), device=like.device)
        self._places = places.new_zeros(steps * rows).scatter_(0, self._slots, places)
        self._places.index_fill_(0, empty, 0)

    def folded(self, sequences: Sequences) -> Sequences:
        """With the inputs folded. It is for `start` to complete."""
        move = self._places, self._slots, self._shape
        inputs = [_Move.apply(self._as_stored(x), *move) for x in sequences.inputs]
        return replace(sequences, inputs=inputs, live=self._live, folded=True)

    def unfolded(self, ys: Any) -> Any:
        move = self._slots, self._places, self._given_shape
        return nests.map_tensors(lambda y: self._as_stored(_Move.apply(y, *move)), ys)

    def start(self, sequences: Sequences) -> Sequences:
        """Restarts at each of the given rows."""
        starts, size = self._ends[sequences.reverse], self._live.numel()
        if any(x.shape[:1] != starts.shape for x in nests.tensors_of(sequences.state)):
            raise Unfusable("its state is not given for each row")
        resets = self._live.new_zeros(size).index_fill_(0, starts, True).view(self._shape)

        def spread(state: Tensor) -> Tensor:
            slots = state.new_zeros(size, *state.shape[1:]).index_copy_(0, starts, state)
            return slots.unflatten(0, self._shape)

        return replace(
            sequences,
            state=nests.map_tensors(lambda x: x.detach()[: self._shape[1]], sequences.state),
            resets=resets,
            reset_state=nests.map_tensors(spread, sequences.state),
        )

    def finish(self, results: tuple[Any, Any], reverse: bool) -> tuple[Any, Any]:
        """From the states of all steps, takes the one at the end of each of the given rows."""
        ends = self._ends[not reverse]
        ys, states = results
        return ys, nests.map_tensors(lambda x: x.flatten(0, 1).index_select(0, ends), states)

    def _as_stored(self, x: Tensor) -> Tensor:
        return x.transpose(0, 1) if self._is_batch_first else x


class _Move(torch.autograd.Function):
    """Gathers along two leading axes, and its gradient with the inverse indices.

    That is right for every real step. Empty slots hold zeros as outputs, and pass on no gradient.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, there: Tensor, back: Tensor, shape: tuple[int, int]) -> Tensor:
        ctx.save_for_backward(back)
        ctx.shape = x.shape
        return gather_rows(x.flatten(0, 1), there, shape)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        rows = cotangent.reshape(cotangent.shape[:2].numel(), *ctx.shape[2:])
        if needs_plain_backward([cotangent]):
            return rows.index_select(0, ctx.saved_tensors[0]).view(ctx.shape), None, None, None
        return gather_rows(rows, ctx.saved_tensors[0], ctx.shape[:2]), None, None, None
