"""Seeded random cells, made of products, gates, norms, slices and joins."""

import random

import torch
from torch import nn
from torch.nn import functional as F

UNARY = [
    torch.tanh,
    torch.sigmoid,
    torch.sin,
    F.softsign,
    F.silu,
    lambda x: F.layer_norm(x, x.shape[-1:], eps=0.1),
    lambda x: x.softmax(-1),
    lambda x: x - x.mean(-1, keepdim=True),
    lambda x: torch.cat(x.chunk(2, -1)[::-1], -1),
    lambda x: x * x.detach().sigmoid(),
    lambda x: 0.5 - x,
]
BINARY = [
    torch.add,
    torch.sub,
    lambda a, b: a * b.sigmoid(),
    lambda a, b: a / (1 + b.square()),
    lambda a, b: a + b[:, :1].tanh(),
    lambda a, b: torch.lerp(a, b, 0.3),
    torch.logaddexp,
]


class RandomCell(nn.Module):
    def __init__(self, seed, inputs, hidden):
        super().__init__()
        draw = random.Random(seed)
        self.hidden, self.states = hidden, draw.randint(1, 3)
        self.embed = nn.Linear(inputs, hidden)
        self.products = nn.ModuleList()
        self.gains = nn.Parameter(torch.rand(3, hidden) + 0.5)
        self.recipe, count = [], 1 + self.states
        for _ in range(draw.randint(5, 12)):
            kind = draw.choice(["product", "unary", "binary", "binary", "gain"])
            operands = [count - 1, draw.randrange(count)]
            if kind == "product" and len(self.products) < 3:
                joined, parts = draw.randint(1, 2), draw.randint(1, 3)
                self.recipe.append((kind, len(self.products), operands[:joined]))
                self.products.append(nn.Linear(joined * hidden, parts * hidden))
                count += parts
                continue
            kind = "unary" if kind == "product" else kind
            choices = {"unary": len(UNARY), "binary": len(BINARY), "gain": 3}[kind]
            self.recipe.append((kind, draw.randrange(choices), operands))
            count += 1
        self.ends = [(count - 1 - n, draw.randrange(count)) for n in range(self.states)]

    def forward(self, x, state):
        state = state or [x.new_zeros(len(x), self.hidden)] * self.states
        values = [self.embed(x), *state]
        values[-1] = values[-1] + values[0]
        for kind, index, places in self.recipe:
            operands = [values[place] for place in places]
            if kind == "product":
                values += self.products[index](torch.cat(operands, 1)).split(self.hidden, 1)
            elif kind == "binary":
                values.append(BINARY[index](*operands))
            elif kind == "unary":
                values.append(UNARY[index](operands[0]))
            else:
                values.append(operands[0] * self.gains[index])
        return [torch.tanh(0.5 * values[a] + 0.3 * values[b]) for a, b in self.ends]
