"""One step of training: loss, gradients, checks and the optimiser's update."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from refluent._torch_private import NormWithStatistics, copy_all
from refluent.compiler.errors import RefluentError
from refluent.gradients import being_differentiated, check_scalar
from refluent.training.batches import Share
from refluent.training.checks import MOVE_TOGETHER
from refluent.training.processes import Processes
from refluent.training.run import Run
from refluent.tree.mapping import optimized_tensors
from refluent.tree.nest import all_modules

_LOWEST_LOSS_SCALE = torch.finfo(torch.float16).smallest_normal


class NonFiniteError(RefluentError, FloatingPointError):
    """The loss or a gradient was infinite or NaN at `step`, counted from 1, which was not taken."""

    step: int


class Updater:
    """Takes optimiser steps, and refuses those that would ruin the model."""

    def __init__(
        self,
        loss: Callable[..., Tensor],
        run: Run,
        processes: Processes,
        device: torch.device,
        precision: torch.dtype | None,
        clip_norm: float | None,
    ) -> None:
        self._loss = loss
        self._run = run
        self._processes = processes
        self._device = device
        self._precision = precision
        self._clip_norm = clip_norm
        self._norms = [m for m in all_modules(run.model) if isinstance(m, NormWithStatistics)]
        self._statistics: list[Tensor] = []
        # Gradients underflow in float16 unless the loss is scaled up.
        self.scaler = torch.amp.GradScaler(device.type, enabled=precision == torch.float16)
        if self.scaler.is_enabled() and isinstance(run.optimizer, LBFGS):
            raise ValueError("LBFGS cannot scale its loss for float16. Use torch.bfloat16.")

    def step(self, share: Share) -> tuple[float, bool]:
        """The loss, and whether there was an update: the scaler skips one that overflowed."""
        optimizer: Optimizer = self._run.optimizer
        loss, gradients_finite = self._evaluate(share)
        if isinstance(optimizer, LBFGS):
            known = [loss]
            optimizer.step(lambda: known.pop() if known else self._evaluate(share)[0])
        else:
            self.scaler.step(optimizer)
            self.scaler.update()
        return loss, gradients_finite

    def _evaluate(self, share: Share) -> tuple[float, bool]:
        """Fills the gradients. Returns all processes' mean loss, and whether they are finite."""
        optimizer = self._run.optimizer
        parameters = optimized_tensors(optimizer)
        optimizer.zero_grad()
        statistics = self._remember_statistics()
        own_loss = self._forward_and_backward(share)
        self._processes.average_gradients(parameters)
        gradients = [p.grad for p in parameters if p.grad is not None]
        if not gradients:
            raise ValueError(
                f"The loss gave no gradient to any of the optimiser's parameters. {MOVE_TOGETHER}"
            )
        self.scaler.unscale_(optimizer)
        values = [g.coalesce().values() if g.is_sparse else g for g in gradients]
        largest = nn.utils.get_total_norm([v for v in values if v.numel()], math.inf)
        (total,) = self._processes.sum(own_loss.item() * share.weight)
        loss, gradients_finite = total / self._processes.count, math.isfinite(largest.item())
        if not math.isfinite(loss) or not (gradients_finite or self._may_have_overflowed()):
            copy_all(statistics, self._statistics)
            raise self._non_finite(loss)
        if self._clip_norm is not None and gradients_finite:
            nn.utils.clip_grads_with_norm_(parameters, self._clip_norm, _norm(values))
        return loss, gradients_finite

    def _may_have_overflowed(self) -> bool:
        """Whether a lower loss scale might help. Otherwise every later step would be skipped."""
        return self.scaler.is_enabled() and self.scaler.get_scale() > _LOWEST_LOSS_SCALE

    def _forward_and_backward(self, share: Share) -> Tensor:
        if share.arguments is None:
            # The scaler must see a loss before it can unscale the other processes' gradients.
            return self.scaler.scale(torch.zeros((), device=self._device))
        autocast: Any = contextlib.nullcontext()
        if self._precision is not None:
            autocast = torch.autocast(self._device.type, self._precision)
        with being_differentiated():
            try:
                with autocast:
                    loss = self._loss(self._run.model, *share.arguments)
            except Exception as error:
                error.add_note(
                    f"In step {self._run.step + 1} of train, which called loss(model, *batch) with "
                    f"a batch of {len(share.arguments)} part(s)"
                )
                if isinstance(error, TypeError) and "positional argument" in str(error):
                    error.add_note(
                        "The loss takes the model first, and data gives whole batches: for one "
                        "batch of x and y, pass [(x, y)]"
                    )
                raise
            check_scalar("the loss", loss)
            if not loss.requires_grad:
                raise ValueError(
                    "The loss does not depend on any trainable parameter. Look for .detach(), "
                    ".item(), no_grad, or a model that is wholly frozen."
                )
            self.scaler.scale(loss if share.weight == 1 else loss * share.weight).backward()
        return loss.detach()

    def _remember_statistics(self) -> list[Tensor]:
        """Copies the running statistics, which a bad batch spoils before its loss is known."""
        statistics = [buffer for norm in self._norms for buffer in norm.buffers(recurse=False)]
        if any(map(nn.parameter.is_lazy, statistics)):
            statistics = []
        if len(statistics) != len(self._statistics):
            self._statistics = [torch.empty_like(buffer) for buffer in statistics]
        copy_all(self._statistics, statistics)
        return statistics

    def _non_finite(self, loss: float) -> NonFiniteError:
        run = self._run
        culprit = f"The loss is {loss}" if not math.isfinite(loss) else "A gradient is not finite"
        error = NonFiniteError(
            f"{culprit} at step {run.step + 1} (epoch {run.epoch + 1}, batch {run.batch + 1}), so "
            "training stopped before that update. Check the batch, lower the learning rate, or "
            "find the operation with torch.autograd.detect_anomaly()."
        )
        if any(p.dtype == torch.float16 for p in optimized_tensors(run.optimizer)):
            error.add_note(
                "Float16 weights overflow easily, and Adam's eps rounds to 0 in them. Keep them in "
                "float32, and pass precision=torch.float16"
            )
        error.step = run.step + 1
        return error


def _norm(tensors: list[Tensor]) -> Tensor:
    """The Euclidean norm of all the elements, which float16 itself could not hold."""
    return nn.utils.get_total_norm([t.float() if t.itemsize < 4 else t for t in tensors])
