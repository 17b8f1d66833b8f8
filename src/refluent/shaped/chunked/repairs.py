"""Takes the steps one by one for the heads whose results were not finite, in Triton.

These kernels run after every pass and nearly always end at once, so the host never waits to look.
"""

import triton
import triton.language as tl

from refluent.shaped.chunked.kernels import (
    NO_DECAY,
    PER_KEY,
    _address,
    _get,
    _head_and_columns,
    _put,
)


@triton.jit
def _vector(sequence, place, time, features, size: tl.constexpr):
    return tl.load(_address(sequence, place, time, features), features < size, 0).to(tl.float32)


@triton.jit
def _scaled(factor, state):
    """A factor of zero stands for a reset, which no NaN passes."""
    return factor[:, None] * tl.where((factor[:, None] == 0) & (state * 0 != 0), 0, state)


@triton.jit
def _coefficients(given, place, time, keys, columns, fed, F: tl.constexpr):
    """A step's key, feedback, decay and u, given the state that is `fed` back."""
    a, u = (
        _vector(given[0], place, time, keys, F.keys),
        _vector(given[1], place, time, columns, F.values),
    )
    b = _vector(given[2], place, time, keys, F.keys) if F.feedback else a
    if F.feedback:
        u += tl.sum(tl.where((keys < F.keys)[:, None], _scaled(b, fed), 0), 0)
    if F.decay == NO_DECAY:
        decay = tl.full(a.shape, 1, tl.float32)
    else:
        decay = _vector(given[3], place, time, keys if F.decay == PER_KEY else keys * 0, F.keys)
        decay = tl.exp(decay) if F.logarithm else decay
    return a, b, decay, u


@triton.jit
def _step(given, place, time, keys, columns, state, fed, F: tl.constexpr):
    """The next state, and the state that the next step feeds back."""
    a, _, decay, u = _coefficients(given, place, time, keys, columns, fed, F)
    state = _scaled(decay, state) + a[:, None] * u[None, :]
    state = tl.where((keys < F.keys)[:, None] & (columns < F.values)[None, :], state, 0)
    return state, tl.where((time + 1) % (1 << F.skipped) == 0, state, fed)


@triton.jit(do_not_specialize=["steps", "heads"])
def repair_forward(
    Query, given, Output, Initial, Final, States, Spoilt, steps, heads,
    F: tl.constexpr, KEYS: tl.constexpr, BLOCK: tl.constexpr, SAVES: tl.constexpr,
):  # fmt: skip
    """`given` are the key, the value, the feedback and the decay."""
    size: tl.constexpr = F.span << F.levels
    head, columns = _head_and_columns(F, BLOCK)
    if tl.load(Spoilt + tl.program_id(0)):
        place, keys = (steps, heads, head), tl.arange(0, KEYS)
        state = _get(Initial, head, keys, columns, F.keys, F.values)
        fed = state
        for time in range(steps):
            if SAVES and time % size == 0:
                number = head * tl.cdiv(steps, size) + time // size
                _put(States, number, columns, keys, F.values, F.keys, tl.trans(state))
            state, fed = _step(given, place, time + head * 0, keys, columns, state, fed, F)
            y = tl.sum(_scaled(_vector(Query, place, time + head * 0, keys, F.keys), state), 0)
            tl.store(_address(Output, place, time + head * 0, columns), y, columns < F.values)
        _put(Final, head, keys, columns, F.keys, F.values, state)


@triton.jit
def _add(sequence, place, time, features, size: tl.constexpr, part, is_first):
    addresses = _address(sequence, place, time, features)
    old = tl.load(addresses, (features < size) & (is_first == 0), 0)
    tl.store(addresses, old + part, features < size)


@triton.jit(do_not_specialize=["steps", "heads"])
def repair_backward(
    Query, given, DOutput, DQuery, DKey, DValue, DFeedback, DDecay, DFinal, DInitial, States,
    Spoilt, AlsoSpoilt, steps, heads,
    F: tl.constexpr, KEYS: tl.constexpr, BLOCK: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    """Each state is made again from its span's first. A scalar decay's gradient has `PARTS`."""
    size: tl.constexpr = F.span << F.levels
    blocks: tl.constexpr = (F.values + BLOCK - 1) // BLOCK
    head, keys, is_spoilt = tl.program_id(0), tl.arange(0, KEYS), False
    place = (steps, heads, head)
    for block in tl.static_range(blocks):
        is_spoilt |= tl.load(Spoilt + head * blocks + block) | tl.load(
            AlsoSpoilt + head * blocks + block
        )
    for block in range(tl.where(is_spoilt, blocks, 0)):
        columns, is_first = block * BLOCK + tl.arange(0, BLOCK), block == 0
        inside = (keys < F.keys)[:, None] & (columns < F.values)[None, :]
        z, pending = tl.zeros((KEYS, BLOCK), tl.float32), tl.zeros((KEYS, BLOCK), tl.float32)
        if DFinal is not None:
            z = _get(DFinal, head, keys, columns, F.keys, F.values)
        for done in range(steps):
            time = steps - 1 - done
            number = head * tl.cdiv(steps, size) + time // size
            old = tl.trans(_get(States, number, columns, keys, F.values, F.keys)).to(tl.float32)
            fed = old
            for earlier in range(time - time % size, time):
                old, fed = _step(given, place, earlier + head * 0, keys, columns, old, fed, F)
            a, b, decay, u = _coefficients(given, place, time, keys, columns, fed, F)
            state = _step(given, place, time, keys, columns, old, fed, F)[0]
            dy = _vector(DOutput, place, time, columns, F.values)
            z = tl.where(
                inside, z + _vector(Query, place, time, keys, F.keys)[:, None] * dy[None, :], 0
            )
            p = tl.where(columns < F.values, tl.sum(a[:, None] * z, 0), 0)
            tl.store(_address(DValue, place, time, columns), p, columns < F.values)
            _add(DQuery, place, time, keys, F.keys, tl.sum(state * dy[None, :], 1), is_first)
            _add(
                DKey,
                place,
                time,
                keys,
                F.keys,
                tl.sum(tl.where(inside, z * u[None, :], 0), 1),
                is_first,
            )
            if F.decay != NO_DECAY:
                slope = tl.sum(z * old, 1) * (decay if F.logarithm else 1)
                if F.decay == PER_KEY:
                    _add(DDecay, place, time, keys, F.keys, slope, is_first)
                else:
                    _add(
                        DDecay,
                        place,
                        time,
                        keys,
                        PARTS,
                        tl.where(keys == 0, tl.sum(slope), 0),
                        is_first,
                    )
            z = _scaled(decay, z)
            if F.feedback:
                _add(DFeedback, place, time, keys, F.keys, tl.sum(fed * p[None, :], 1), is_first)
                pending += _scaled(b, tl.broadcast_to(p[None, :], z.shape))
                is_due = time % (1 << F.skipped) == 0
                z, pending = tl.where(is_due, z + pending, z), tl.where(is_due, 0, pending)
        _put(DInitial, head, keys, columns, F.keys, F.values, z)
        tl.debug_barrier()
