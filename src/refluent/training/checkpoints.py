"""Saves all that a training run depends on, and resumes from it."""

import os
import time
from dataclasses import dataclass
from typing import Any

import torch

from refluent.saving import LoadError, files, save
from refluent.saving.restoring import restore
from refluent.training.batches import Batches
from refluent.training.processes import Processes
from refluent.training.run import History, Run
from refluent.tree.mapping import optimized_tensors
from refluent.tree.nest import outermost_modules

SECONDS_BETWEEN_SAVES = 60.0


@dataclass
class RandomStates:
    """One process's generators. Replaying an epoch from the first brings back its batch order."""

    at_epoch_start: dict[str, Any]
    now: dict[str, Any]


class Checkpoint:
    """One file, which the main process writes and every process reads."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        every: int | None,
        run: Run,
        processes: Processes,
        batches: Batches,
        helpers: dict[str, Any],
    ) -> None:
        """`helpers` are the run's other objects with a state."""
        self._path = path
        self._every = every
        self._run = run
        self._processes = processes
        self._batches = batches
        self._helpers = helpers
        self._saved_at = time.monotonic()

    def is_due(self) -> bool:
        if self._every is not None:
            return self._run.step % self._every == 0
        return time.monotonic() - self._saved_at >= SECONDS_BETWEEN_SAVES

    def save(self, random_states: RandomStates) -> None:
        history = self._run.history
        position = {
            "losses": torch.tensor(history.losses, dtype=torch.float64, device="cpu"),
            "epoch_losses": history.epoch_losses,
            "stopped_early": history.stopped_early,
            "batch": self._run.batch,
            "batches": self._processes.gather(self._batches.count()),
            "random": self._processes.gather(random_states),
        }
        if self._processes.is_main:
            save(self._path, self._objects() | {"position": position})
        # No process goes on, perhaps to read the file, before it is whole.
        self._processes.sum(0)
        self._saved_at = time.monotonic()

    def resume(self) -> RandomStates | None:
        """Puts the run where the file left it. Returns None if there is no file yet."""
        processes = self._processes
        if processes.is_main:
            files.remove_partial_writes(self._path)
        exists = os.path.exists(self._path)
        if not processes.agree_on(exists):
            raise LoadError.of(self._path, "only some processes see it. Put it on a shared disk.")
        if not exists:
            return None
        saved = files.read(self._path)
        if not (isinstance(saved, dict) and isinstance(saved.get("position"), dict)):
            raise LoadError.of(
                self._path, "it is not a checkpoint that rf.train wrote. Choose another path."
            )
        position = saved.pop("position")
        writers = len(position["random"])
        if position["batch"] and writers != processes.count:
            raise LoadError.of(
                self._path,
                f"it was written in mid-epoch by {writers} processes, and there are now "
                f"{processes.count}. Finish the epoch with {writers}.",
            )
        counts: list[Any] = processes.gather(self._batches.count())
        before = position["batches"]
        if position["batch"] and None not in (*before, *counts) and before != counts:
            raise LoadError.of(
                self._path,
                f"it was written in mid-epoch with data of {sum(before)} batches, and the data now "
                f"has {sum(counts)}. Resume with the same data and batch size.",
            )
        restore(self._objects(), saved, self._path)
        losses = position["losses"].tolist()
        self._run.history = History(losses, position["epoch_losses"], position["stopped_early"])
        self._run.batch = position["batch"]
        return RandomStates(**position["random"][processes.rank % writers])

    def _objects(self) -> dict[str, Any]:
        run = self._run
        in_modules = {p for module in outermost_modules(run.model) for p in module.parameters()}
        outside = [p for p in optimized_tensors(run.optimizer) if p not in in_modules]
        return {"model": run.model, "optimizer": run.optimizer, "outside": outside, **self._helpers}
