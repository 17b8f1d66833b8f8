"""The forward and backward passes of a plan's step, as functions from tensors to tensors."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from refluent.recurrent import precision
from refluent.recurrent.choice import Choice
from refluent.recurrent.errors import FusionError, Unfusable
from refluent.recurrent.launch import StepLaunch, by_way
from refluent.recurrent.planning.assembly import assemble
from refluent.recurrent.planning.graph import Varies
from refluent.recurrent.planning.linear import product
from refluent.recurrent.planning.outside import constant, selector
from refluent.recurrent.planning.plan import Plan, with_adjacent_features
from refluent.recurrent.planning.reverse import Derivative, differentiate
from refluent.recurrent.planning.vectors import Port


class Passes:
    """The `launches` that give a plan's results, and the gradients of its `wanted` inputs.

    With two `ways`, each list of tensors has the plan's own direction, and then the other.
    """

    def __init__(
        self, plan: Plan, wanted: tuple[bool, ...], forced: str | None = None, ways: int = 1
    ) -> None:
        self._step, self._signature, self._ways = plan.step, plan.signature, ways
        steps = [plan.step]
        self._saved: list[Port] = []
        if any(wanted):
            ports = [port for port, wants in zip(plan.step.inputs, wanted, strict=True) if wants]
            self._derivative = derivative = differentiate(
                plan.step, ports, plan.kept, plan.masks, plan.inlined_reads
            )
            steps = [derivative.forward, derivative.backward]
            read = [derivative.transposes.get(port, port) for port in derivative.backward.inputs]
            multiplied = [
                port
                for weight, (operands, _, _) in derivative.factors.items()
                for port in (weight, operands)
            ] + [weight for weight, _ in derivative.afterwards.values()]
            self._saved = list(dict.fromkeys(read[len(derivative.cotangents) :] + multiplied))
            # Copied from the host, so that they are ready on every stream.
            self._zeros = {
                port: torch.zeros(port.width, dtype=port.dtype, device="cpu").to(
                    plan.signature.device
                )
                for port in derivative.cotangents
            }
            self._totals = _Totals(derivative, plan.signature.device)
        self._ports = steps[0].inputs + steps[0].outputs
        weights = {port.dtype for port in plan.step.inputs if port.role == "weight"}
        self._could_use_tf32 = plan.signature.device.type == "cuda" and torch.float32 in weights
        approximate = bool(weights) and _is_all_half_precision(plan)
        in_layers = not plan.signature.is_for_cpu and ways == 1
        programs = [assemble(step, in_layers) for step in steps]
        # In a stock layer, every activation feeds a product. A user's may lead elsewhere.
        settings = {
            "approximate": approximate,
            "approximate_with_tf32": plan.signature.follows_cudnn,
        }
        self._programs = [x.with_settings(**settings, ways=ways) for x in programs]
        self._forced = forced
        tf32 = self._allows_tf32()
        self._choices = {tf32: self._choose(tf32)}
        self.launches = [
            StepLaunch(step, ways, index, lambda: self.choice, plan.signature.device)
            for index, step in enumerate(steps)
        ]

    @property
    def choice(self) -> Choice:
        """The programs and their schedules, for PyTorch's TF32 switches as they are now."""
        tf32 = self._allows_tf32()
        if tf32 not in self._choices:
            try:
                self._choices[tf32] = self._choose(tf32)
            except Unfusable as refusal:  # Only a forced schedule can refuse at this point.
                reason = f"With TF32 {'on' if tf32 else 'off'}, {refusal.reason}."
                raise FusionError(reason, remedy="Leave schedule= out.") from None
        return self._choices[tf32]

    def _allows_tf32(self) -> bool:
        return self._could_use_tf32 and precision.allows_tf32(self._signature.follows_cudnn)

    def _choose(self, tf32: bool) -> Choice:
        programs = [x.with_settings(allow_tf32=True) if tf32 else x for x in self._programs]
        return Choice(programs, self._signature.device, self._forced)

    def forward(
        self, inputs: Sequence[Tensor], steps: int, batch: int
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The step's outputs, and what `backward` needs."""
        made = by_way(self.launches[0](inputs, steps, batch), self._ways)
        results: list[Tensor] = []
        saved: list[Tensor] = []
        for given, outputs in zip(by_way(inputs, self._ways), made, strict=True):
            tensors = dict(zip(self._ports, [*given, *outputs], strict=True))
            results += outputs[: len(self._step.outputs)]
            saved += [tensors[port] for port in self._saved]
        return results, saved

    def backward(
        self, cotangents: Sequence[Tensor | None], saved: Sequence[Tensor], steps: int, batch: int
    ) -> list[Tensor | None]:
        """The gradient of each input of the step."""
        step, ways = self._derivative.backward, self._ways
        pairs = zip(by_way(cotangents, ways), by_way(saved, ways), strict=True)
        known = [self._known_at_start(*pair, steps, batch) for pair in pairs]
        made = self.launches[1]([x[port] for x in known for port in step.inputs], steps, batch)
        for tensors, outputs in zip(known, by_way(made, ways), strict=True):
            tensors.update(zip(step.outputs, outputs, strict=True))
        return [gradient for tensors in known for gradient in self._gradients(tensors)]

    def _known_at_start(
        self, cotangents: Sequence[Tensor | None], saved: Sequence[Tensor], steps: int, batch: int
    ) -> dict[Port, Tensor]:
        derivative = self._derivative
        tensors = dict(zip(self._saved, saved, strict=True))
        tensors.update({port: tensors[weight].mT for port, weight in derivative.transposes.items()})
        for port, cotangent in zip(derivative.cotangents, cotangents, strict=True):
            if cotangent is None:
                leading = (batch,) if port.role == "initial" else (steps, batch)
                tensors[port] = constant(self._zeros[port]).expand(*leading, -1)
            else:
                tensors[port] = with_adjacent_features(cotangent)
        return tensors

    def _gradients(self, tensors: dict[Port, Tensor]) -> list[Tensor | None]:
        derivative = self._derivative
        gradients = {port: tensors[result] for port, result in derivative.gradients.items()}
        for port, (weight, results) in derivative.afterwards.items():
            rows = tensors[results].flatten(0, 1)
            rows = product(rows, tensors[weight], self._signature.follows_cudnn)
            gradients[port] = rows.unflatten(0, tensors[results].shape[:2])
        for port, (operands, results, blocks) in derivative.factors.items():
            left = _by_block(tensors[results], results, blocks)
            right = _by_block(tensors[operands], operands, blocks)
            # In the weight's own layout, which saves the optimiser or autograd a copy.
            if tensors[port].stride(-1) == 1:
                gradients[port] = product(left.mT, right, self._signature.follows_cudnn)
            else:
                gradients[port] = product(right.mT, left, self._signature.follows_cudnn).mT
        if derivative.summands:
            gradients.update(self._totals(tensors[derivative.totals]))
        return [gradients.get(port) for port in self._step.inputs]


def _is_all_half_precision(plan: Plan) -> bool:
    """Whether the loop in PyTorch would round every float that the cell computes to 16 bits."""
    results = [call.results[0] for call in plan.trace.calls]  # The others are statistics.
    return all(x.dtype.itemsize <= 2 for x in results if x and x.dtype.is_floating_point)


def _by_block(sequence: Tensor, port: Port, blocks: int) -> Tensor:
    """`(T * B, features)`, or `(blocks, T * B, features of a block)` if there are several."""
    rows = sequence.flatten(0, 1)
    if blocks == 1:
        return rows
    parts = rows.split([vector.width for vector in port.vectors], -1)
    parts = tuple(part.unflatten(-1, (blocks, -1)) for part in parts)
    return (torch.cat(parts, -1) if len(parts) > 1 else parts[0]).transpose(0, 1)


class _Totals:
    """Turns each row's sums over time into the gradients of constants, in few operations.

    Equal gradients, such as those of an LSTM's two biases, are summed once but must not share
    memory, because autograd may keep them as `.grad`.
    """

    def __init__(self, derivative: Derivative, device: torch.device) -> None:
        places, width = {}, 0
        for vector in derivative.totals.vectors:
            places[vector] = np.arange(width, width + vector.width)
            width += vector.width
        self._groups = []
        for key in dict.fromkeys((port.varies, port.dtype) for port in derivative.summands):
            ports = [port for port in derivative.summands if (port.varies, port.dtype) == key]
            indices = np.concatenate([places[v] for p in ports for v in derivative.summands[p]])
            self._groups.append(
                (ports, [p.width for p in ports], selector(indices, width, device, most_slices=1))
            )

    def __call__(self, totals: Tensor) -> dict[Port, Tensor]:
        gradients: dict[Port, Tensor] = {}
        summed = totals.sum(0)
        for ports, widths, take in self._groups:
            source = summed if ports[0].varies is Varies.NEVER else totals
            chosen = source if take is None else take(source)
            joined = chosen.to(ports[0].dtype, copy=len(self._groups) > 1)
            gradients.update(zip(ports, joined.split_with_sizes(widths, -1), strict=True))
        return gradients
