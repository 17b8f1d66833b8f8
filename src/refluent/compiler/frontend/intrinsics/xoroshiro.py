"""Blackman and Vigna's xoroshiro128+ of 2016, giving the sequences that Numba's kernels get.

A generator's state is a row of two uint64s.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from refluent.compiler.frontend.intrinsics.registry import routine

JUMP = 0xBEAC0467EBA5FACB, 0xD86B048B86AA9922  # The polynomial for 2**64 steps.


@routine()
def step(a: int, b: int) -> tuple[int, int]:
    b ^= a
    return (a << 55 | a >> 9) ^ b ^ b << 14, b << 36 | b >> 28


@routine()
def jumped(a: int, b: int) -> tuple[int, int]:
    first = second = a ^ a
    for word in JUMP:
        for bit in range(64):
            if word >> bit & 1:
                first, second = first ^ a, second ^ b
            a, b = step(a, b)
    return first, second


@routine()
def seed_all(states: Any, seed: int, skipped: int) -> None:
    """From one output of SplitMix64, with each row 2**64 steps after the one before."""
    z = np.uint64(seed) + 0x9E3779B97F4A7C15
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        z = (z ^ z >> shift) * factor
    state = z, z
    for row in range(-skipped, len(states)):
        if row >= 0:
            states[row] = state
        state = jumped(*state)


@routine("simt.random.xoroshiro128p_next")
def next_word(states: Any, index: int) -> int:
    """`xoroshiro128p_next(states, index)`: 64 random bits. It advances `states[index]`."""
    a, b = states[int(index)]
    states[int(index)] = step(a, b)
    return a + b


@routine("simt.random.xoroshiro128p_uniform_float64")
def uniform64(states: Any, index: int) -> Any:
    """`xoroshiro128p_uniform_float64(states, index)`: a float64 in `[0, 1)`."""
    return np.float64(next_word(states, index) >> 11) * 2.0**-53


@routine("simt.random.xoroshiro128p_uniform_float32")
def uniform32(states: Any, index: int) -> Any:
    """`xoroshiro128p_uniform_float32(states, index)`: that float64, rounded."""
    return np.float32(uniform64(states, index))


@routine("simt.random.xoroshiro128p_normal_float32")
def normal32(states: Any, index: int) -> Any:
    """`xoroshiro128p_normal_float32(states, index)`: a standard normal, from two draws."""
    radius = math.sqrt(-2 * math.log(uniform32(states, index)))
    return radius * math.cos(math.tau * uniform32(states, index))


@routine("simt.random.xoroshiro128p_normal_float64")
def normal64(states: Any, index: int) -> Any:
    """`xoroshiro128p_normal_float64(states, index)`: as in Numba, its draws are float32s."""
    first, second = uniform32(states, index), uniform32(states, index)
    return math.sqrt(-2 * np.float64(math.log(first))) * math.cos(math.tau * np.float64(second))
