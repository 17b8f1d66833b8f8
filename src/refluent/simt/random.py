"""Random numbers in kernels.

`uniform`, `normal`, `integer` and `bits` are pure functions of a seed and an index, and need no
state. The `xoroshiro128p` functions are Numba's, and give its sequences.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from refluent.compiler.frontend.intrinsics import Intrinsic, xoroshiro
from refluent.simt import host
from refluent.simt.kernel import jit

bits = Intrinsic("simt.random.bits")
uniform = Intrinsic("simt.random.uniform")
normal = Intrinsic("simt.random.normal")
integer = Intrinsic("simt.random.integer")

xoroshiro128p_next = Intrinsic("simt.random.xoroshiro128p_next")
xoroshiro128p_uniform_float32 = Intrinsic("simt.random.xoroshiro128p_uniform_float32")
xoroshiro128p_uniform_float64 = Intrinsic("simt.random.xoroshiro128p_uniform_float64")
xoroshiro128p_normal_float32 = Intrinsic("simt.random.xoroshiro128p_normal_float32")
xoroshiro128p_normal_float64 = Intrinsic("simt.random.xoroshiro128p_normal_float64")

_seed_all = jit(xoroshiro.seed_all.py_func)


def init_xoroshiro128p_states(
    states: Any, seed: int, subsequence_start: int = 0, stream: Any = 0
) -> None:
    """Seeds an array of shape `(n, 2)`. Each generator is 2**64 steps after the one before."""
    seeded = torch.empty(len(states), 2, dtype=torch.uint64, device="cpu")
    _seed_all[1, 1](seeded, np.uint64(seed % 2**64), subsequence_start)
    host.as_cuda_array(states).copy_(seeded)


def create_xoroshiro128p_states(
    n: int, seed: int, subsequence_start: int = 0, stream: Any = 0
) -> host.DeviceArray:
    """The states of `n` generators, on the GPU if there is one.

    >>> states = create_xoroshiro128p_states(threads, seed=1)
    """
    states = host.device_array((n, 2), np.uint64)
    init_xoroshiro128p_states(states, seed, subsequence_start)
    return states
