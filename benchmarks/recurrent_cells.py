"""Users' cells for the recurrent benchmark.

Each has its input's product apart from the rest, so that the peers can take it out of their loops.
Refluent is given the whole cell.
"""

import torch
from torch import nn


class SplitCell(nn.Module):
    gates, states = 4, 2

    def __init__(self, hidden):
        super().__init__()
        self.hidden = hidden
        self.from_input = nn.Linear(hidden, self.gates * hidden)
        self.from_state = nn.Linear(hidden, self.gates * hidden, bias=False)

    def forward(self, x, state):
        return self.update(self.from_input(x), *(state or self.zeros(x)))

    def zeros(self, x):
        return [x.new_zeros(x.shape[0], self.hidden) for _ in range(self.states)]


class Peephole(SplitCell):
    def __init__(self, hidden):
        super().__init__(hidden)
        self.peepholes = nn.Parameter(torch.rand(3 * hidden) * 0.1)

    def update(self, projected, h, c):
        i, f, g, o = (projected + self.from_state(h)).chunk(4, -1)
        to_i, to_f, to_o = self.peepholes.chunk(3)
        c = (f + to_f * c).sigmoid() * c + (i + to_i * c).sigmoid() * g.tanh()
        return (o + to_o * c).sigmoid() * c.tanh(), c


class LayerNorm(SplitCell):
    def __init__(self, hidden):
        super().__init__(hidden)
        self.gain = nn.Parameter(torch.rand(4 * hidden) * 0.1)

    def update(self, projected, h, c):
        recurrent = nn.functional.layer_norm(self.from_state(h), self.gain.shape, self.gain)
        i, f, g, o = (projected + recurrent).chunk(4, -1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        return o.sigmoid() * nn.functional.layer_norm(c, c.shape[-1:]).tanh(), c


class TwoStage(SplitCell):
    """The original GRU, which resets the state before its second product."""

    gates, states = 3, 1

    def __init__(self, hidden):
        super().__init__(hidden)
        self.from_state = nn.Linear(hidden, 2 * hidden, bias=False)
        self.from_reset_state = nn.Linear(hidden, hidden, bias=False)

    def update(self, projected, h):
        gates, new = projected.split([2 * self.hidden, self.hidden], -1)
        reset, update = (gates + self.from_state(h)).sigmoid().chunk(2, -1)
        return (h + update * ((new + self.from_reset_state(reset * h)).tanh() - h),)


CELLS = {"peephole": Peephole, "layer-norm": LayerNorm, "two-stage": TwoStage}


def python_loop(cell, update):
    def forward(xs):
        state, ys = [zero.requires_grad_() for zero in cell.zeros(xs[0])], []
        for projected in cell.from_input(xs).unbind():
            state = update(projected, *state)
            ys.append(state[0])
        return torch.stack(ys), state

    return forward
