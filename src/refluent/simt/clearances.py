"""Remembers the launches that have been checked for races and need no check again."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np
import torch

from refluent.compiler.derivatives.race_check import Verdict
from refluent.runtime import is_capturing

_MOST_CLEARANCES = 2**16


class Clearances:
    """The launches of one shape that have shown their fixed accesses to be free of races.

    A key is the values of the check's `scalars`. A GPU's verdict comes to the host in its own time,
    and until it has, launches go on being checked.
    """

    def __init__(self) -> None:
        self.cleared: set[Hashable] = set()
        self._verdicts: dict[Hashable, np.ndarray] = {}

    def __contains__(self, key: Hashable) -> bool:
        verdict = self._verdicts.get(key)
        if verdict is not None and not (verdict[Verdict.RACE] or verdict[Verdict.INCONCLUSIVE]):
            self.cleared.add(key)
            self._verdicts.pop(key, None)
        return key in self.cleared

    def expect(self, key: Hashable, verdict: torch.Tensor) -> None:
        # No clearance is withdrawn to make room, since a launch that had one keeps no verdict.
        is_full = len(self.cleared) + len(self._verdicts) >= _MOST_CLEARANCES
        if is_full or key in self._verdicts or is_capturing(verdict.device):
            return
        host = torch.ones(
            verdict.shape, dtype=torch.int64, device="cpu", pin_memory=verdict.is_cuda
        )
        self._verdicts[key] = host.copy_(verdict, non_blocking=True).numpy()
