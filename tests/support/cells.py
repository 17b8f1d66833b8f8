"""Cells as people publish them. Each takes (inputs, hidden) and starts from a state of None."""

import torch
from torch import nn
from torch.nn import functional as F


def zeros(x, *widths):
    return tuple(x.new_zeros(x.shape[0], width) for width in widths)


class Gated(nn.Module):
    """The two linear maps that most cells start from."""

    gates = 1

    def __init__(self, inputs, hidden):
        super().__init__()
        self.hidden = hidden
        self.from_input = nn.Linear(inputs, self.gates * hidden)
        self.from_state = nn.Linear(hidden, self.gates * hidden, bias=False)
        self.add_parts(inputs, hidden)

    def add_parts(self, inputs, hidden):
        pass

    def start(self, x, state, count=1):
        if state is not None:
            return state
        return zeros(x, *[self.hidden] * count) if count > 1 else zeros(x, self.hidden)[0]


def lstm_update(gates, c):
    i, f, g, o = gates.chunk(4, -1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


class Peephole(Gated):
    gates = 4

    def add_parts(self, inputs, hidden):
        self.peepholes = nn.Parameter(torch.rand(3 * hidden) * 0.1)

    def forward(self, x, state):
        h, c = self.start(x, state, 2)
        i, f, g, o = (self.from_input(x) + self.from_state(h)).chunk(4, -1)
        to_i, to_f, to_o = self.peepholes.chunk(3)
        c = (f + to_f * c).sigmoid() * c + (i + to_i * c).sigmoid() * g.tanh()
        return (o + to_o * c).sigmoid() * c.tanh(), c


class LayerNormLSTM(Gated):
    gates = 4

    def add_parts(self, inputs, hidden):
        self.norms = nn.ModuleList(nn.LayerNorm(n * hidden) for n in (4, 4, 1))

    def forward(self, x, state):
        h, c = self.start(x, state, 2)
        gates = self.norms[0](self.from_input(x)) + self.norms[1](self.from_state(h))
        i, f, g, o = gates.chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        return o.sigmoid() * self.norms[2](c).tanh(), c


class OriginalGRU(nn.Module):
    """Two products in sequence, each over a concatenation."""

    def __init__(self, inputs, hidden):
        super().__init__()
        self.reset, self.update, self.new = (nn.Linear(inputs + hidden, hidden) for _ in range(3))

    def forward(self, x, h):
        h = torch.zeros(x.size(0), self.new.out_features).to(x) if h is None else h
        joined = torch.cat([x, h], dim=1)
        r, z = torch.sigmoid(self.reset(joined)), torch.sigmoid(self.update(joined))
        return (1 - z) * h + z * torch.tanh(self.new(torch.cat([x, r * h], dim=1)))


class ProjectedLSTM(Gated):
    """States of different widths, and a clipped cell."""

    gates = 4

    def add_parts(self, inputs, hidden):
        self.from_state = nn.Linear(hidden // 2, 4 * hidden, bias=False)
        self.projection = nn.Parameter(torch.randn(hidden, hidden // 2) / hidden**0.5)

    def forward(self, x, state):
        h, c = state or zeros(x, self.hidden // 2, self.hidden)
        h, c = lstm_update(self.from_input(x) + self.from_state(h), c)
        return h @ self.projection, c.clamp(-3, 3)


class MultiplicativeLSTM(Gated):
    gates = 4

    def add_parts(self, inputs, hidden):
        self.left, self.right = nn.Linear(inputs, hidden), nn.Linear(hidden, hidden)

    def forward(self, x, state):
        h, c = self.start(x, state, 2)
        return lstm_update(self.from_input(x) + self.from_state(self.left(x) * self.right(h)), c)


class Mogrifier(Gated):
    """Three products in sequence."""

    gates = 4

    def add_parts(self, inputs, hidden):
        self.q, self.r = nn.Linear(hidden, inputs), nn.Linear(inputs, hidden)

    def forward(self, x, state):
        h, c = self.start(x, state, 2)
        x = 2 * torch.sigmoid(self.q(h)) * x
        h = 2 * torch.sigmoid(self.r(x)) * h
        return lstm_update(self.from_input(x) + self.from_state(h), c)


class MinimalGRU(Gated):
    """No product with the state."""

    gates = 2

    def forward(self, x, h):
        z, candidate = self.from_input(x).chunk(2, -1)
        return torch.lerp(self.start(x, h), candidate, z.sigmoid())


class Independent(Gated):
    """Elementwise recurrent weights, written in place."""

    def add_parts(self, inputs, hidden):
        self.recurrent = nn.Parameter(torch.rand(hidden))

    def forward(self, x, h):
        total = self.from_input(x)
        total += self.recurrent.clamp(max=0.9) * self.start(x, h)
        return F.relu(total, inplace=True)


class Antisymmetric(Gated):
    """Work on parameters alone, and a learnt scalar."""

    def add_parts(self, inputs, hidden):
        self.step = nn.Parameter(torch.tensor(-1.0))

    def forward(self, x, h):
        h, w = self.start(x, h), self.from_state.weight
        matrix = w - w.T - 0.1 * torch.eye(self.hidden, dtype=w.dtype, device=w.device)
        return h + torch.sigmoid(self.step) * torch.tanh(h @ matrix.T + self.from_input(x))


class Oscillator(Gated):
    """A product over two states joined, kept in a dict."""

    def add_parts(self, inputs, hidden):
        self.from_state = nn.Linear(2 * hidden, hidden)

    def forward(self, x, state):
        y, z = state.values() if state else self.start(x, None, 2)
        force = torch.tanh(self.from_input(x) + self.from_state(torch.cat((z, y), 1)))
        z = z + 0.1 * (force - 1.3 * y - 0.7 * z)
        return {"position": y + 0.1 * z, "velocity": z}


class ExponentialLSTM(Gated):
    """Block-diagonal weights and a stabiliser, as in the sLSTM."""

    gates = 4

    def add_parts(self, inputs, hidden):
        self.heads = nn.Parameter(torch.randn(2, hidden // 2, 4, hidden // 2) / hidden**0.5)

    def forward(self, x, state):
        h, c, n, m = self.start(x, state, 4)
        recurrent = torch.einsum("bni,nigo->bgno", h.view(len(h), 2, -1), self.heads)
        i, f, z, o = (self.from_input(x).view(len(x), 4, -1) + recurrent.flatten(2)).unbind(1)
        forget = F.logsigmoid(f) + m
        m = torch.maximum(forget, i)
        i, f = torch.exp(i - m), torch.exp(forget - m)
        c, n = f * c + i * z.tanh(), f * n + i
        return o.sigmoid() * c / n, c, n, m


class HeadNormRNN(Gated):
    """A group norm inside the loop, which cuts a block-diagonal product by heads."""

    def add_parts(self, inputs, hidden):
        self.heads = nn.Parameter(torch.randn(2, hidden // 2, hidden // 2) / hidden**0.5)
        self.norm = nn.GroupNorm(2, hidden)

    def forward(self, x, h):
        by_head = self.start(x, h).unflatten(1, (2, -1)).transpose(0, 1)
        recurrent = torch.bmm(by_head, self.heads).transpose(0, 1).flatten(1)
        return F.silu(self.norm(recurrent + self.from_input(x))) * 0.5


class RMSNormRNN(Gated):
    def add_parts(self, inputs, hidden):
        self.norm = nn.RMSNorm(hidden, eps=1e-5)

    def forward(self, x, h):
        return F.gelu(self.norm(self.from_input(x) + self.from_state(self.start(x, h))))


class OrderedNeurons(Gated):
    """Softmax and a running sum, as in the ON-LSTM."""

    gates = 3

    def forward(self, x, h):
        h = self.start(x, h)
        forget, write, new = (self.from_input(x) + self.from_state(h)).split(self.hidden, 1)
        forget, write = forget.softmax(-1).cumsum(-1), 1 - write.softmax(-1).cumsum(-1)
        return 0.5 * forget * h + write * new.tanh()


class Mixture(Gated):
    """A softmax across three candidates, whose gates are interleaved."""

    gates = 6

    def forward(self, x, h):
        gates = self.from_input(x) + self.from_state(self.start(x, h))
        gates = gates.view(-1, self.hidden, 2, 3)
        return (gates[:, :, 0].softmax(-1) * gates[:, :, 1].tanh()).sum(-1)


class Spiking(Gated):
    """A surrogate gradient by `detach`."""

    def forward(self, x, state):
        spikes, voltage = self.start(x, state, 2)
        voltage = (
            0.8 * voltage * (1 - spikes.detach()) + self.from_input(x) + self.from_state(spikes)
        )
        smooth = torch.sigmoid(4 * (voltage - 0.5))
        return (voltage > 0.5).to(x.dtype) + smooth - smooth.detach(), voltage


class TimeAware(Gated):
    """Decay by elapsed time, which is the last feature of the input."""

    def add_parts(self, inputs, hidden):
        self.from_input = nn.Linear(inputs - 1, hidden)
        self.rate = nn.Linear(hidden, hidden)

    def forward(self, x, h):
        h, elapsed = self.start(x, h), x[:, -1:].abs()
        h = h * torch.exp(-F.softplus(self.rate(h)) * elapsed)
        return torch.tanh(self.from_input(x[:, :-1]) + self.from_state(h))


class LearntStart(Gated):
    def add_parts(self, inputs, hidden):
        self.initial = nn.Parameter(torch.randn(hidden))

    def forward(self, x, h):
        if h is None:
            h = self.initial.tanh().expand(x.shape[0], -1)
        return F.elu(self.from_input(x) + self.from_state(h))


class UnitSphere(Gated):
    """Its first step is no step from zeros, from which it would give NaN."""

    def forward(self, x, h):
        if h is None:
            return torch.tanh(self.from_input(x))
        return torch.tanh(self.from_input(x) + self.from_state(h / h.norm(dim=1, keepdim=True)))


class DelayLine(Gated):
    """A state that is shifted along, and a gate that is one number for each row."""

    def add_parts(self, inputs, hidden):
        self.gate = nn.Linear(2 * hidden, 1)

    def forward(self, x, memory):
        memory = zeros(x, 2 * self.hidden)[0] if memory is None else memory
        recent, old = memory.chunk(2, 1)
        new = torch.tanh(self.from_input(x) + self.from_state(old))
        return torch.cat([recent + self.gate(memory).sigmoid() * (new - recent), recent], 1)


class Stacked(nn.Module):
    """Two stock cells in one step, with a nested state."""

    def __init__(self, inputs, hidden):
        super().__init__()
        self.lower, self.upper = nn.GRUCell(inputs, hidden), nn.LSTMCell(hidden, hidden)

    def forward(self, x, state):
        upper, lower = state or (None, None)
        lower = self.lower(x, lower)
        return self.upper(lower, upper), lower


CELLS = {
    kind.__name__: kind
    for kind in (
        *(nn.RNNCell, nn.GRUCell, nn.LSTMCell, Peephole, LayerNormLSTM, OriginalGRU, ProjectedLSTM),
        *(MultiplicativeLSTM, Mogrifier, MinimalGRU, Independent, Antisymmetric, Oscillator),
        *(ExponentialLSTM, HeadNormRNN, RMSNormRNN, OrderedNeurons, Mixture, Spiking, TimeAware),
        *(LearntStart, UnitSphere, DelayLine, Stacked),
    )
}
