"""The normal form on tensor cores, in Triton. `products.py` has the algebra and its names.

Each pass has a kernel that takes all chunks at once, and one that carries the state, or its
cotangent Z, from chunk to chunk. With p the cotangent of the value, the backward pass of a chunk is

    p = X' (pairs(query, key)' dy + (key * until) Z)
    previous Z = whole * Z + (query * since)' dy + (feedback * before)' p

which is the forward pass reversed, with the key and the feedback in each other's place.

A *sequence* here is a tensor `(steps, rows, heads, features)`, as its address and three strides.
`own` tensors are contiguous, and have a tile for each head and chunk.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

NO_DECAY, SCALAR, PER_KEY = map(tl.constexpr, range(3))
# In the backward pass no decay is smaller, so that its gradient is that of its logarithm over it.
TINY = tl.constexpr(2.0**-60)


class KernelForm(NamedTuple):
    """What is compiled in. A chunk has `2 ** levels` steps, and `2 ** skipped` go together.

    States and their cotangents are stored at the ends of each `span` of chunks.
    """

    keys: Any
    values: Any
    levels: Any
    decay: Any
    logarithm: Any
    feedback: Any
    skipped: Any
    span: Any
    precision: Any  # "half", or one of Triton's for float32.


@triton.jit
def _dot(x, y, F: tl.constexpr):
    if F.precision == "half":
        return tl.dot(x.to(tl.bfloat16), y.to(tl.bfloat16))
    else:
        return tl.dot(x.to(tl.float32), y.to(tl.float32), input_precision=F.precision)


@triton.jit
def _address(sequence, place, times, features):
    heads, head = place[1], place[2]
    start = sequence[0] + (head // heads).to(tl.int64) * sequence[2]
    return (
        start
        + (head % heads).to(tl.int64) * sequence[3]
        + times.to(tl.int64) * sequence[1]
        + features
    )


@triton.jit
def _load(sequence, place, times, features, size: tl.constexpr, other: tl.constexpr = 0):
    inside = (times < place[0])[:, None] & (features < size)[None, :]
    return tl.load(_address(sequence, place, times[:, None], features[None, :]), inside, other)


@triton.jit
def _store(sequence, place, times, features, size: tl.constexpr, tile):
    inside = (times < place[0])[:, None] & (features < size)[None, :]
    tl.store(_address(sequence, place, times[:, None], features[None, :]), tile, inside)


@triton.jit
def _tile(own, number, rows, columns, height: tl.constexpr, width: tl.constexpr):
    """The addresses of a part of a tile, and which of them exist."""
    start = own + number.to(tl.int64) * (height * width)
    inside = (rows < height)[:, None] & (columns < width)[None, :]
    return start + rows[:, None] * width + columns[None, :], inside


@triton.jit
def _get(own, number, rows, columns, height: tl.constexpr, width: tl.constexpr):
    addresses, inside = _tile(own, number, rows, columns, height, width)
    return tl.load(addresses, inside, 0)


@triton.jit
def _put(own, number, rows, columns, height: tl.constexpr, width: tl.constexpr, tile):
    addresses, inside = _tile(own, number, rows, columns, height, width)
    tl.store(addresses, tile, inside)


@triton.jit
def _span(head, chunk, chunks, F: tl.constexpr):
    """The number of the stored state that serves a chunk."""
    return head * tl.cdiv(chunks, F.span) + chunk // F.span


@triton.jit
def _away_from_zero(decay):
    return tl.where(tl.abs(decay) < TINY, TINY, decay)


@triton.jit
def _running(Decay, place, times, end, is_backward: tl.constexpr, F: tl.constexpr):
    """The running logarithm and sign of a scalar decay, over the `times` that lie in a chunk.

    The logarithm is in two parts, so that the difference of two long sums keeps its digits.
    """
    inside = (times < place[0]) & (times >= end - (1 << F.levels))
    address = _address(Decay, place, times, 0)
    wide: tl.constexpr = tl.float32 if F.precision == "half" else tl.float64
    if F.logarithm:
        logarithm = tl.load(address, inside, 0).to(tl.float32)
        sign = tl.full(logarithm.shape, 1, tl.float32)
    else:
        decay = tl.load(address, inside, 1).to(tl.float32)
        decay = _away_from_zero(decay) if is_backward else decay
        logarithm = tl.log(tl.abs(decay).to(wide))
        sign = tl.cumprod(tl.where(decay < 0, -1.0, 1.0), 0)
    total = tl.cumsum(tl.where(logarithm < -200, -200, logarithm).to(wide), 0)
    high = total.to(tl.float32)
    return high, (total - high).to(tl.float32), sign


@triton.jit
def _between(late, early, mask, F: tl.constexpr):
    logarithm = late[0][:, None] - early[0][None, :]
    if F.precision != "half":
        logarithm += late[1][:, None] - early[1][None, :]
    decay = tl.where(mask, tl.exp(logarithm), 0)
    return decay if F.logarithm else decay * late[2][:, None] * early[2][None, :]


@triton.jit
def _scalar_decays(Decay, place, start, is_backward: tl.constexpr, F: tl.constexpr):
    """`since`, `before`, `until`, `whole`, and D for the pairs of the query and of the feedback."""
    size: tl.constexpr = 1 << F.levels
    n = tl.arange(0, size)
    reads, loops = n[:, None] >= n[None, :], (n[:, None] >> F.skipped) > (n[None, :] >> F.skipped)
    if F.decay == NO_DECAY:
        ones = tl.full((size,), 1, tl.float32)
        return ones, ones, ones, 1.0, reads.to(tl.float32), loops.to(tl.float32)
    else:
        own = _running(Decay, place, start + n, start + size, is_backward, F)
        past = _running(Decay, place, start + n - (1 << F.skipped), start + size, is_backward, F)
        is_last = n == size - 1
        high = tl.sum(tl.where(is_last, own[0], 0))
        low = 0.0 if F.precision == "half" else tl.sum(tl.where(is_last, own[1], 0)) - own[1]
        sign = 1.0 if F.logarithm else tl.sum(tl.where(is_last, own[2], 0))
        return (
            tl.exp(own[0]) * own[2],
            tl.exp(past[0]) * past[2],
            tl.exp(high - own[0] + low) * (sign * own[2]),
            tl.exp(high) * sign,
            _between(own, own, reads, F),
            _between(past, own, loops, F),
        )


@triton.jit
def _key_decays(Decay, place, times, keys, F: tl.constexpr):
    if F.logarithm:
        return tl.exp(_load(Decay, place, times, keys, F.keys).to(tl.float32))
    else:
        return _load(Decay, place, times, keys, F.keys, 1).to(tl.float32)


@triton.jit
def _halves(n, level):
    """Which steps are in the later of two halves, and the pairs that have one in each."""
    half = n >> level
    is_late = (half & 1 == 1)[:, None]
    return is_late, is_late & (half[:, None] - 1 == half[None, :])


@triton.jit
def _other_half(whole, n, level):
    return tl.gather(whole, tl.broadcast_to((n ^ (1 << level))[:, None], whole.shape), 0)


@triton.jit
def _logarithms(Decay, place, times, keys, F: tl.constexpr):
    """Those of the decays for each key, and their running sums."""
    if F.logarithm:
        own = _load(Decay, place, times, keys, F.keys).to(tl.float32)
    else:
        own = tl.log(_load(Decay, place, times, keys, F.keys, 1).to(tl.float32))
    return own, tl.cumsum(own, 0)


@triton.jit
def _is_strong(own, total, F: tl.constexpr):
    """Whether dividing by these decays would lose more digits than the products do, or overflow."""
    step: tl.constexpr = 6 if F.precision == "half" else 2
    chunk: tl.constexpr = 55 if F.precision == "half" else 12
    is_mild = (tl.abs(own) <= step) & (tl.abs(total) <= chunk)
    return (tl.min(is_mild.to(tl.int32)) == 0) | (F.skipped > 0)


@triton.jit
def _rounded(x, F: tl.constexpr):
    return x.to(tl.bfloat16) if F.precision == "half" else x


@triton.jit(do_not_specialize=["steps", "heads"])
def within_chunks(
    Query, Key, Feedback, Decay, Reads, Inverses, Scales, Decayed, Strong, steps, heads,
    F: tl.constexpr, BLOCK: tl.constexpr, BY_HALVES: tl.constexpr,
):  # fmt: skip
    """Stores `pairs(query, key)`, X, and the decays: as `Scales`, or multiplied into `Decayed`.

    With a decay for each key it is launched twice. The first divides by the decays, and notes the
    chunks where they are too `Strong` for that. The second takes those again, `BY_HALVES`.
    """
    size: tl.constexpr = 1 << F.levels
    levels: tl.constexpr = F.levels
    parts: tl.constexpr = 2 + F.feedback
    number, chunks, n = tl.program_id(0), tl.cdiv(steps, size), tl.arange(0, size)
    if BY_HALVES:  # noqa: SIM102
        if tl.load(Strong + number) == 0:
            return
    place, start, is_strong = (steps, heads, number // chunks), number % chunks * size, False
    identity = (n[:, None] == n[None, :]).to(tl.float32)
    reads, loops = tl.zeros((size, size), tl.float32), tl.zeros((size, size), tl.float32)
    for first in range(0, F.keys, BLOCK):
        keys = first + tl.arange(0, BLOCK)
        q = _load(Query, place, start + n, keys, F.keys)
        a = _load(Key, place, start + n, keys, F.keys)
        b = _load(Feedback, place, start + n, keys, F.keys) if F.feedback else a
        if BY_HALVES:
            whole = _key_decays(Decay, place, start + n, keys, F)
            reads += identity * tl.sum(q.to(tl.float32) * a, 1)[:, None]
            query, key, feedback = q * whole, a.to(tl.float32), b.to(tl.float32)
            for level in tl.static_range(levels):
                is_late, pairs = _halves(n, level)
                other = _other_half(whole, n, level)
                reads += tl.where(pairs, _dot(query, tl.trans(key), F), 0)
                if F.feedback and level >= F.skipped:
                    loops += tl.where(pairs, _dot(feedback, tl.trans(key), F), 0)
                    feedback = tl.where(is_late, feedback * other, feedback)
                query = tl.where(is_late, query * other, query)
                key, whole = tl.where(is_late, key, key * other), whole * other
            _put(Scales, number, n, keys, 1, F.keys, whole)
        elif F.decay == PER_KEY:
            own, total = _logarithms(Decay, place, start + n, keys, F)
            is_strong |= _is_strong(own, total, F)
            query, key, feedback = q * tl.exp(total), a * tl.exp(-total), b * tl.exp(total - own)
            reads += _dot(query, tl.trans(key), F)
            if F.feedback:
                loops += _dot(feedback, tl.trans(key), F)
            whole = tl.exp(tl.sum(own, 0))
            key *= whole[None, :]
            tl.store(Scales + number.to(tl.int64) * F.keys + keys, whole, keys < F.keys)
        else:
            reads += _dot(q, tl.trans(a), F)
            if F.feedback:
                loops += _dot(b, tl.trans(a), F)
        if F.decay == PER_KEY:
            _put(Decayed, parts * number, n, keys, size, F.keys, query)
            _put(Decayed, parts * number + 1, n, keys, size, F.keys, key)
            if F.feedback:
                _put(Decayed, parts * number + 2, n, keys, size, F.keys, feedback)
    if F.decay != PER_KEY:
        since, before, until, _, of_reads, of_loops = _scalar_decays(Decay, place, start, False, F)
        reads, loops = reads * of_reads, loops * of_loops
        scales = Scales + number.to(tl.int64) * (3 * size) + n
        tl.store(scales, since)
        tl.store(scales + size, before)
        tl.store(scales + 2 * size, until)
    elif not BY_HALVES:
        tl.store(Strong + number, is_strong)
        reads = tl.where(n[:, None] >= n[None, :], reads, 0)
    _put(Reads, number, n, n, size, size, reads)
    if F.feedback:
        # Exact inverses of blocks are merged, which nearly equal keys do not upset.
        precision: tl.constexpr = F.precision if F.precision != "half" else None
        inverse = identity + tl.where(_halves(n, 0)[1], loops, 0)
        for level in tl.static_range(1, levels):
            crossing = tl.where(_halves(n, level)[1], loops, 0)
            crossing = tl.dot(inverse, crossing, input_precision=precision)
            inverse = tl.dot(crossing, inverse, inverse, input_precision=precision)
        _put(Inverses, number, n, n, size, size, inverse)


@triton.jit
def _chunk(sequences, Scales, Decayed, place, number, times, keys, F: tl.constexpr):
    """The query, key and feedback, then the rest of the decay of each, and the chunk's decay."""
    size: tl.constexpr = 1 << F.levels
    n = tl.arange(0, size)
    if F.decay == PER_KEY:
        parts: tl.constexpr = 2 + F.feedback
        q = _get(Decayed, parts * number, n, keys, size, F.keys)
        a = _get(Decayed, parts * number + 1, n, keys, size, F.keys)
        b = _get(Decayed, parts * number + 2, n, keys, size, F.keys) if F.feedback else a
        whole = tl.load(Scales + number.to(tl.int64) * F.keys + keys, keys < F.keys, 0)
        return q, a, b, 1.0, 1.0, 1.0, whole[None, :]
    else:
        q = _load(sequences[0], place, times, keys, F.keys)
        a = _load(sequences[1], place, times, keys, F.keys)
        b = _load(sequences[2], place, times, keys, F.keys) if F.feedback else a
        scales = Scales + number.to(tl.int64) * (3 * size)
        since, until = tl.load(scales + n)[None, :], tl.load(scales + 2 * size + n)[None, :]
        before, whole = tl.load(scales + size + n), tl.load(scales + size - 1 + keys * 0)
        return q, a, b, since, until, before[None, :], whole[None, :]


@triton.jit(do_not_specialize=["steps", "heads"])
def across_chunks(
    Query, Key, Feedback, Value, Output, Update, Reads, Inverses, Scales, Decayed,
    Initial, Final, States, Spoilt, steps, heads,
    F: tl.constexpr, KEYS: tl.constexpr, BLOCK: tl.constexpr, SAVES: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    """For some columns of one head. It `SAVES` each span's first state, and each step's u.

    The state is held transposed, so that each product's result is the next one's left factor.
    """
    size: tl.constexpr = 1 << F.levels
    head, columns = _head_and_columns(F, BLOCK)
    place, keys, n = (steps, heads, head), tl.arange(0, KEYS), tl.arange(0, size)
    state = tl.trans(_get(Initial, head, keys, columns, F.keys, F.values))
    zeros, chunks = tl.zeros((BLOCK, size), tl.float32), tl.cdiv(steps, size)
    for chunk in tl.range(chunks, num_stages=STAGES):
        number, times = head * chunks + chunk, chunk * size + n
        q, a, b, since, until, before, whole = _chunk(
            (Query, Key, Feedback), Scales, Decayed, place, number, times, keys, F
        )
        u = tl.trans(_load(Value, place, times, columns, F.values))
        if SAVES and (F.span == 1 or chunk % F.span == 0):
            _put(States, _span(head, chunk, chunks, F), columns, keys, F.values, F.keys, state)
        if F.feedback:
            inverse = _get(Inverses, number, n, n, size, size)
            u = _dot(u + before * _dot(state, tl.trans(b), F), tl.trans(inverse), F)
            if SAVES:
                _store(Update, place, times, columns, F.values, tl.trans(u))
        reads = _get(Reads, number, n, n, size, size)
        y = since * _dot(state, tl.trans(q), F) + _dot(u, tl.trans(reads), F)
        _store(Output, place, times, columns, F.values, tl.trans(y))
        zeros += y * 0
        state = whole * state + _dot(until * u, a, F)
    _put(Final, head, keys, columns, F.keys, F.values, tl.trans(state))
    tl.store(Spoilt + tl.program_id(0), tl.sum(state * 0) + tl.sum(zeros) != 0)


@triton.jit
def _head_and_columns(F: tl.constexpr, BLOCK: tl.constexpr):
    blocks: tl.constexpr = (F.values + BLOCK - 1) // BLOCK
    return tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)


@triton.jit(do_not_specialize=["steps", "heads"])
def back_across_chunks(
    Query, Key, Feedback, DOutput, DValue, Reads, Inverses, Scales, Decayed,
    DFinal, DInitial, DStates, Spoilt, steps, heads,
    F: tl.constexpr, KEYS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Stores p, and the cotangent of each span's last state, transposed."""
    size: tl.constexpr = 1 << F.levels
    head, columns = _head_and_columns(F, BLOCK)
    place, keys, n = (steps, heads, head), tl.arange(0, KEYS), tl.arange(0, size)
    z, chunks = tl.zeros((BLOCK, KEYS), tl.float32), tl.cdiv(steps, size)
    if DFinal is not None:
        z = tl.trans(_get(DFinal, head, keys, columns, F.keys, F.values))
    for done in tl.range(chunks, num_stages=STAGES):
        chunk = chunks - 1 - done
        number, times = head * chunks + chunk, chunk * size + n
        q, a, b, since, until, before, whole = _chunk(
            (Query, Key, Feedback), Scales, Decayed, place, number, times, keys, F
        )
        dy = tl.trans(_load(DOutput, place, times, columns, F.values))
        if F.span == 1 or ((chunk + 1) % F.span == 0) | (done == 0):
            _put(DStates, _span(head, chunk, chunks, F), columns, keys, F.values, F.keys, z)
        p = _dot(dy, _get(Reads, number, n, n, size, size), F) + until * _dot(z, tl.trans(a), F)
        z = whole * z + _dot(since * dy, q, F)
        if F.feedback:
            p = _dot(p, _get(Inverses, number, n, n, size, size), F)
            z += _dot(before * p, b, F)
        _store(DValue, place, times, columns, F.values, tl.trans(p))
    _put(DInitial, head, keys, columns, F.keys, F.values, tl.trans(z))
    tl.store(Spoilt + tl.program_id(0), tl.sum(z * 0) != 0)


@triton.jit
def _carried(
    state, Key, Value, Scales, place, number, keys, columns, REVERSED: tl.constexpr, F: tl.constexpr
):
    """A state carried from its span's end to a chunk, for a scalar decay and no feedback."""
    size: tl.constexpr = 1 << F.levels
    chunks, n = tl.cdiv(place[0], size), tl.arange(0, size)
    own = number % chunks
    first = own - own % F.span
    last = tl.minimum(first + F.span, chunks) - 1
    for done in range(last - own if REVERSED else own - first):
        chunk = last - done if REVERSED else first + done
        scales = Scales + (number - own + chunk).to(tl.int64) * (3 * size)
        u = _load(Value, place, chunk * size + n, columns, F.values)
        u *= tl.load(scales + n + (0 if REVERSED else 2 * size))[:, None]
        added = _dot(tl.trans(u), _load(Key, place, chunk * size + n, keys, F.keys), F)
        state = (tl.load(scales + size - 1) * state + added).to(state.dtype)
    return state


@triton.jit(do_not_specialize=["steps", "heads"])
def back_within_chunks(
    Query, Key, Feedback, Decay, Update, DOutput, DValue, DQuery, DKey, DFeedback, DDecay,
    States, DStates, Scales, Strong, steps, heads,
    F: tl.constexpr, BLOCK: tl.constexpr, COLUMNS: tl.constexpr, BY_HALVES: tl.constexpr,
):  # fmt: skip
    """The gradients along some keys of one chunk. A scalar decay's is stored in parts.

    That of a decay's logarithm is the sum of every product that has that decay as a factor. Summing
    just those, with no differences, keeps its digits however strong the decay is.
    """
    size: tl.constexpr = 1 << F.levels
    blocks: tl.constexpr = (F.keys + BLOCK - 1) // BLOCK
    number, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    if F.decay == PER_KEY:  # noqa: SIM102
        if tl.load(Strong + number).to(tl.int32) != BY_HALVES + 0:
            return
    chunks, n = tl.cdiv(steps, size), tl.arange(0, size)
    place, start = (steps, heads, number // chunks), number % chunks * size
    times, keys = start + n, block * BLOCK + tl.arange(0, BLOCK)
    dreads, dloops = tl.zeros((size, size), tl.float32), tl.zeros((size, size), tl.float32)
    dq, da = tl.zeros((size, BLOCK), tl.float32), tl.zeros((size, BLOCK), tl.float32)
    db, dwhole = tl.zeros((size, BLOCK), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for first in range(0, F.values, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        dy = _load(DOutput, place, times, columns, F.values)
        u = _load(Update, place, times, columns, F.values)
        stored = _span(place[2], number % chunks, chunks, F)
        state = _get(States, stored, columns, keys, F.values, F.keys)
        z = _get(DStates, stored, columns, keys, F.values, F.keys)
        if F.span > 1:
            state = _carried(state, Key, Update, Scales, place, number, keys, columns, False, F)
            z = _carried(z, Query, DOutput, Scales, place, number, keys, columns, True, F)
        dreads += _dot(dy, tl.trans(u), F)
        dq += _dot(dy, state, F)
        da += _dot(u, z, F)
        dwhole += tl.sum(state.to(tl.float32) * z, 0)
        if F.feedback:
            p = _load(DValue, place, times, columns, F.values)
            dloops += _dot(p, tl.trans(u), F)
            db += _dot(p, state, F)
    q, a = _load(Query, place, times, keys, F.keys), _load(Key, place, times, keys, F.keys)
    b = _load(Feedback, place, times, keys, F.keys) if F.feedback else a
    given, outer, inner = (q, a, b), (dq, da, db, dwhole), (dreads, dloops)
    if F.decay != PER_KEY:
        dq, da, db, dlog = _with_scalars(given, outer, inner, Decay, place, start, F)
        if F.decay == SCALAR:
            if not F.logarithm:
                decay = tl.load(_address(Decay, place, times, 0), times < steps, 1)
                dlog /= _away_from_zero(decay.to(tl.float32))
            tl.store(_address(DDecay, place, times, block), dlog, times < steps)
    else:
        decay = _key_decays(Decay, place, times, keys, F)
        decay = decay if F.logarithm else _away_from_zero(decay)
        if BY_HALVES:
            dq, da, db, dlog = _by_halves(given, outer, inner, decay, F)
        else:
            logarithms = _logarithms(Decay, place, times, keys, F)
            dq, da, db, dlog = _by_quotients(given, outer, inner, logarithms, F)
        _store(DDecay, place, times, keys, F.keys, dlog if F.logarithm else dlog / decay)
    _store(DQuery, place, times, keys, F.keys, dq)
    _store(DKey, place, times, keys, F.keys, da)
    if F.feedback:
        _store(DFeedback, place, times, keys, F.keys, db)


# Each of these gives the gradients of the query, key, feedback and the decay's logarithm. It takes
# the `outer` cotangents, which come from the states, and the `inner` ones of the two sets of pairs.


@triton.jit
def _with_scalars(given, outer, inner, Decay, place, start, F: tl.constexpr):
    size: tl.constexpr = 1 << F.levels
    q, a, b = given
    row, column = tl.arange(0, size)[:, None], tl.arange(0, size)[None, :]
    since, before, until, whole, of_reads, of_loops = _scalar_decays(Decay, place, start, True, F)
    dq, da, db = outer[0] * since[:, None], outer[1] * until[:, None], outer[2] * before[:, None]
    dreads, dloops = inner[0] * of_reads, inner[1] * of_loops
    # Here a row is a step that reads, and a column that of the decay.
    pairs = _dot(dreads * _dot(q, tl.trans(a), F), row < column, F) + tl.sum(q * dq, 1)[:, None]
    parts = tl.where(row >= column, pairs, tl.sum(a * da, 1)[:, None])
    dq, da = dq + _dot(dreads, a, F), da + _dot(tl.trans(dreads), q, F)
    if F.feedback:
        pairs = _dot(dloops * _dot(b, tl.trans(a), F), row < column, F) + tl.sum(b * db, 1)[:, None]
        parts += tl.where((row >> F.skipped) > (column >> F.skipped), pairs, 0)
        db, da = db + _dot(dloops, a, F), da + _dot(tl.trans(dloops), b, F)
    return dq, da, db, tl.sum(parts, 0) + whole * tl.sum(outer[3])


@triton.jit
def _by_quotients(given, outer, inner, logarithms, F: tl.constexpr):
    """The products without a step's decay cancel, for they are made of the same rounded factors."""
    size: tl.constexpr = 1 << F.levels
    own, total = logarithms
    row, column = tl.arange(0, size)[:, None], tl.arange(0, size)[None, :]
    since, over, whole = tl.exp(total), tl.exp(-total), tl.exp(tl.sum(own, 0))
    query, key = _rounded(given[0] * since, F), _rounded(given[1] * over, F)
    dreads = _rounded(tl.where(row >= column, inner[0], 0), F)
    dq, da = outer[0] + _dot(dreads, key, F), outer[1] * whole[None, :]
    dlog = (tl.sum(key * da, 0) + whole * outer[3])[None, :]
    da += _dot(tl.trans(dreads), query, F)
    change, db = query * dq, outer[2]
    if F.feedback:
        before, dloops = tl.exp(total - own), _rounded(tl.where(row > column, inner[1], 0), F)
        feedback = _rounded(given[2] * before, F)
        db, da = db + _dot(dloops, key, F), da + _dot(tl.trans(dloops), feedback, F)
        change, dlog, db = change + feedback * db, dlog - feedback * db, db * before
    change -= key * da
    return (
        dq * since,
        da * over,
        db,
        dlog + tl.sum(change, 0)[None, :] - tl.cumsum(change, 0) + change,
    )


@triton.jit
def _by_halves(given, outer, inner, decay, F: tl.constexpr):
    size: tl.constexpr = 1 << F.levels
    q, a, b = given
    n = tl.arange(0, size)
    row, column = n[:, None], n[None, :]
    # For the decay of a row's step: which steps are not earlier, and whose feedback is later.
    is_later, feeds_later = column >= row, (column >> F.skipped) > (row >> F.skipped)
    ones, own = tl.full(decay.shape, 1, tl.float32), tl.sum(tl.where(row == column, inner[0], 0), 1)
    since, whole, before, until = decay, decay, ones, ones
    dreads, dloops = _rounded(inner[0], F), _rounded(inner[1], F)
    dq, da, db, dlog = own[:, None] * a, own[:, None] * q, ones * 0, ones * 0
    for level in range(F.levels):
        is_late, pairs = _halves(n, level)
        same, key = (row >> level) == (column >> level), a * until
        crossing = tl.where(pairs, dreads, 0)
        of_q, of_a = since * _dot(crossing, key, F), _dot(tl.trans(crossing), q * since, F)
        if F.feedback:
            crossing = tl.where(pairs & (level >= F.skipped), dloops, 0)
            of_b = before * _dot(crossing, key, F)
            of_a += _dot(tl.trans(crossing), b * before, F)
            db, dlog = db + of_b, dlog + _dot(same & feeds_later, b * of_b, F)
        of_a *= until
        dq, da = dq + of_q, da + of_a
        dlog += _dot(same & (is_later == is_late), q * of_q + a * of_a, F)
        other = _other_half(whole, n, level)
        since, until = (
            tl.where(is_late, since * other, since),
            tl.where(is_late, until, until * other),
        )
        before = tl.where(is_late & (level >= F.skipped), before * other, before)
        whole *= other
    of_q, of_a, of_b = outer[0] * since, outer[1] * until, outer[2] * before
    dlog += (
        _dot(is_later, q * of_q, F) + _dot(column < row, a * of_a, F) + whole * outer[3][None, :]
    )
    if F.feedback:
        dlog += _dot(feeds_later, b * of_b, F)
    return dq + of_q, da + of_a, db + of_b, dlog
