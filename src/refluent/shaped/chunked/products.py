"""The normal form as PyTorch's matrix products, on any device. Autograd differentiates it.

Let D(s, t) be the product of the decays after step s, up to step t. In a chunk that starts from S,

    u = X (value + (feedback * before) S),      X = inverse(I - pairs(feedback, key))
    output = (query * since) S + pairs(query, key) u
    next S = whole * S + (key * until)' u

where `pairs(x, y)[t, s]` is the sum of `x[t] * y[s] * D(s, t)`, or up to `t - 1` for the feedback.
`since` and `before` are the decay from the chunk's start, with and without a step's own, `until`
that to its end, and `whole` the chunk's. A step of several updates has a key and a u for each.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from refluent.shaped.chunked.coefficients import ChunkOptions, Coefficients

_CHUNK = 32
# Within these bounds on its logarithm, for a step and for a chunk, a decay can be divided by.
_MILD_STEP, _MILD_CHUNK = 4.0, 40.0


def by_products(given: Coefficients, state: Tensor, options: ChunkOptions) -> tuple[Tensor, Tensor]:
    rank, fed, heads = options.rank, options.fed, state.shape[:2]
    steps = len(given.key) // rank

    def in_chunks(x: Tensor | None, wanted: slice, filler: float = 0) -> list[Tensor]:
        """`(chunks, heads, steps, features)`, for the `wanted` updates of each step."""
        parts = () if x is None else (x,) if rank == 1 else x.unflatten(0, (-1, rank)).unbind(1)
        padding, found = (0, 0, 0, 0, 0, 0, 0, -steps % _CHUNK), []
        for part in parts[wanted]:
            part = F.pad(part, padding, value=filler) if steps % _CHUNK else part
            part = part.unflatten(0, (-1, _CHUNK)).movedim(1, 3).to(state.dtype)
            found.append(part.contiguous().flatten(1, 2))
        return found

    (query,) = in_chunks(given.query, slice(-1, None))
    keys, values = in_chunks(given.key, slice(None)), in_chunks(given.value, slice(None))
    feedbacks = in_chunks(given.feedback, slice(fed))
    decay = next(iter(in_chunks(given.decay, slice(1), 0 if options.logarithm else 1)), None)
    if decay is None:
        parts = _by_masks(query, keys, feedbacks, query.new_ones(len(query), 1, _CHUNK, 1))
    elif (
        decay.shape[-1] > 1
        and decay.is_cpu
        and _is_mild(logarithm := decay if options.logarithm else decay.log())
    ):
        parts = _by_quotients(query, keys, feedbacks, logarithm)
    else:
        method = _by_masks if decay.shape[-1] == 1 else _by_halves
        parts = method(query, keys, feedbacks, decay.exp() if options.logarithm else decay)
    outputs, state = _across_chunks(parts, values, state.flatten(0, 1))
    outputs = outputs[:steps].unflatten(1, heads)
    return _interleaved([outputs] * rank, 1), state.unflatten(0, heads)


class _Decayed(NamedTuple):
    """The vectors times their decays, and the pairs that each of the keys is in."""

    query: Tensor
    keys: list[Tensor]
    feedbacks: list[Tensor]
    whole: Tensor
    reads: list[Tensor]
    loops: list[list[Tensor]]


def _interleaved(tensors: list[Tensor], dim: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.stack(tensors, dim).flatten(dim - 1, dim)


def _across_chunks(parts: _Decayed, values: list[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
    """The updates that have feedback come first, and are solved for together."""
    fed = len(parts.feedbacks)
    updates = [*zip(parts.keys, values, parts.reads, strict=True)][fed:]
    if fed:
        loops = [_interleaved([*x], -2) for x in zip(*parts.loops, strict=True)]
        value = _interleaved(values[:fed], -2)
        for pairs, other in zip(loops[fed:], values[fed:], strict=True):
            value = value + pairs @ other
        identity = torch.eye(fed * _CHUNK, dtype=state.dtype, device=state.device)
        inverses = torch.linalg.solve_triangular(
            -_interleaved(loops[:fed], -1), identity, upper=False, unitriangular=True
        ).unbind()
        feedbacks = _interleaved(parts.feedbacks, -2).unbind()
        key, reads = _interleaved(parts.keys[:fed], -2), _interleaved(parts.reads[:fed], -1)
        updates.insert(0, (key, value, reads))
    by_chunk, outputs = [[x.unbind() for x in update] for update in updates], []
    for n, (query, whole) in enumerate(zip(parts.query, parts.whole, strict=True)):
        output, following = query.bmm(state), state * whole
        for number, (keys, us, pairs_of) in enumerate(by_chunk):
            u = us[n]
            if fed and not number:
                u = inverses[n].bmm(torch.baddbmm(u, feedbacks[n], state))
            output, following = output.baddbmm_(pairs_of[n], u), following.baddbmm_(keys[n].mT, u)
        outputs.append(output.transpose(0, 1))
        state = following
    return torch.cat(outputs), state


def _is_mild(logarithm: Tensor) -> bool:
    sizes = logarithm.detach().abs()
    return bool(sizes.max() <= _MILD_STEP and sizes.sum(-2).max() <= _MILD_CHUNK)


def _by_masks(query: Tensor, keys: list[Tensor], fed: list[Tensor], decay: Tensor) -> _Decayed:
    """For a decay that is one number for each step."""
    # Row t + 1 is the decay up to step t, and column s + 1 is that after step s.
    padded = torch.arange(_CHUNK + 1, device=query.device)
    factors = torch.where(padded[:, None] > padded, F.pad(decay, (0, 0, 1, 0)), 1)
    between = factors.cumprod(-2).tril()
    return _Decayed(
        query * between[..., 1:, :1],
        [key * between[..., -1, 1:, None] for key in keys],
        [feedback * between[..., :-1, :1] for feedback in fed],
        between[..., -1:, :1],
        [query @ key.mT * between[..., 1:, 1:] for key in keys],
        [[feedback @ key.mT * between[..., :-1, 1:] for key in keys] for feedback in fed],
    )


def _by_quotients(query: Tensor, keys: list[Tensor], fed: list[Tensor], own: Tensor) -> _Decayed:
    """For a mild decay, given as its `own` logarithm for each step."""
    total = own.new_ones(_CHUNK, _CHUNK).tril() @ own  # Several times as fast as `cumsum`.
    over, whole = total.neg().exp_(), own.sum(-2, keepdim=True).exp()
    query, keys = query * total.exp(), [key * over for key in keys]
    if fed:
        before = (total - own).exp_()
        fed = [feedback * before for feedback in fed]
    reads = [(query @ key.mT).tril_() for key in keys]
    loops = [[(feedback @ key.mT).tril_(-1) for key in keys] for feedback in fed]
    return _Decayed(query, [key * whole for key in keys], fed, whole.mT, reads, loops)


def _by_halves(query: Tensor, keys: list[Tensor], fed: list[Tensor], whole: Tensor) -> _Decayed:
    """For any decay: that between two steps is cut where the halves that hold them meet."""
    places, width = torch.arange(_CHUNK, device=query.device), 1
    pairs: list[list[Any]] = [[(query * key).sum(-1).diag_embed() for key in keys]]
    pairs, readers = pairs + [[0] * len(keys) for _ in fed], [query * whole, *fed]
    while width < _CHUNK:
        half = places // width
        is_late = (half % 2 == 1)[:, None]
        crosses, other = is_late & (half[:, None] - 1 == half), whole[..., places ^ width, :]
        for row, reader in zip(pairs, readers, strict=True):
            for number, key in enumerate(keys):
                row[number] = row[number] + torch.where(crosses, reader @ key.mT, 0)
        late, early = torch.where(is_late, other, 1), torch.where(is_late, 1, other)
        readers, keys = [x * late for x in readers], [x * early for x in keys]
        whole, width = whole * other, 2 * width
    return _Decayed(readers[0], keys, readers[1:], whole[..., :1, :].mT, pairs[0], pairs[1:])
