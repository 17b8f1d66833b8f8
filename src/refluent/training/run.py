"""Where a training run stands: what callbacks see, and what `train` returns."""

import math
from dataclasses import dataclass, field
from typing import Any

from torch.optim import Optimizer


@dataclass
class History:
    """The loss of every step, and its mean over every finished epoch, from the run's start.

    >>> History(losses=[0.9, 0.5], epoch_losses=[0.7]).epoch_losses[-1]
    0.7
    """

    losses: list[float] = field(default_factory=list, repr=False)
    epoch_losses: list[float] = field(default_factory=list)
    stopped_early: bool = False


@dataclass
class Run:
    """What a callback is given.

    >>> def stop_when_good(run: Run) -> None:
    ...     if run.loss < 0.01:
    ...         run.stop()
    """

    model: Any = field(repr=False)
    optimizer: Optimizer = field(repr=False)
    is_main: bool
    """True in the one process that should print and write files."""
    history: History = field(default_factory=History, repr=False)
    batch: int = 0
    """How many steps of the current epoch are done."""
    stopping: bool = field(default=False, repr=False)

    @property
    def step(self) -> int:
        """How many steps are done."""
        return len(self.history.losses)

    @property
    def epoch(self) -> int:
        """How many epochs are done."""
        return len(self.history.epoch_losses)

    @property
    def loss(self) -> float:
        """The last step's loss."""
        return self.history.losses[-1] if self.history.losses else math.nan

    def stop(self, *, for_good: bool = False) -> None:
        """Ends training after this step. A checkpoint resumes from there, unless `for_good`."""
        self.stopping = True
        self.history.stopped_early |= for_good
