"""The step programs that a cell is planned into, for the tests of schedules."""

import torch

from refluent.recurrent.cache import Lookup
from refluent.recurrent.cell import Cell
from refluent.recurrent.passes import Passes
from refluent.recurrent.sequences import Sequences


def programs_of(cell, xs, masked=False):
    """The forward and backward programs for all gradients; `masked` adds lengths and resets."""
    mask = torch.ones(xs.shape[:2], dtype=torch.bool, device=xs.device) if masked else None
    plan = Lookup(Cell(cell), Sequences([xs], None, live=mask, resets=mask)).scheduled().plan
    wanted = tuple(port.dtype.is_floating_point for port in plan.step.inputs)
    return [launch.program for launch in Passes(plan, wanted).launches]
