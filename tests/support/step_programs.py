"""Step programs written by hand, random tensors to run them on, and a check of any runner."""

from dataclasses import dataclass

import torch
from support.step_reference import run_reference

from refluent.compiler.builder import Builder
from refluent.compiler.dtypes import F32, F64
from refluent.compiler.ir import Function, Value
from refluent.recurrent.program import (
    Map,
    PerFeature,
    PerRow,
    Product,
    Read,
    RowReduce,
    Segment,
    Sequence,
    State,
    StepProgram,
    Vector,
    Weight,
    Write,
)

_MARGIN = 3  # Features on either side of those that a program uses, which must stay as they are.


@dataclass
class Example:
    """A program, the shapes of its tensors without T and B, and which of them it writes."""

    program: StepProgram
    shapes: list[tuple[int, ...]]
    written: set[int]

    def tensors(self, steps, batch, device, margin=0):
        """Random inputs and NaN outputs, as views that leave out `margin` features on each side."""
        tensors = []
        for index, (kind, shape) in enumerate(zip(self.program.tensors, self.shapes, strict=True)):
            leading = {Sequence: (steps, batch), PerRow: (batch,)}.get(type(kind), ())
            whole = torch.randn(*leading, *shape[:-1], shape[-1] + 2 * margin, device=device)
            if index in self.written:
                whole.fill_(torch.nan)
            elif isinstance(kind, Weight):
                whole *= 0.7 * shape[-1] ** -0.5
            whole = whole > -0.5 if kind.dtype is torch.bool else whole.to(kind.dtype)
            tensors.append(whole.narrow(-1, margin, shape[-1]))
        return tensors

    def error(self, runner, steps, batch, device):
        """The largest relative error of a tensor that `runner` writes; NaN if it skips any part."""
        tensors = self.tensors(steps, batch, device, _MARGIN)
        expected = [tensor.to(torch.float64, copy=True) for tensor in tensors]
        run_reference(self.program, expected, steps, batch)
        runner(tensors, steps, batch)
        errors = []
        for index in self.written:
            actual, wanted = tensors[index], expected[index]
            errors.append((actual - wanted).norm() / wanted.norm().clamp(min=1e-30))
            margin = actual.as_strided(actual.shape[:-1], actual.stride()[:-1], 0)
            assert margin.isnan().all(), "it wrote outside a segment"
        return torch.stack(errors).max().item()


class Sketch:
    """Collects a program's operations. Its sequences and weights have `dtype`."""

    def __init__(self, dtype):
        self.dtype = dtype
        self.computed = torch.promote_types(dtype, torch.float32)
        self.kinds, self.shapes, self.written = [], [], set()
        self.body, self.states, self.vector_count = [], [], 0

    def vectors(self, *widths):
        first, self.vector_count = self.vector_count, self.vector_count + len(widths)
        return tuple(Vector(first + n, width) for n, width in enumerate(widths))

    def tensor(self, kind, *shape, written=False):
        if written:
            self.written.add(len(self.kinds))
        self.kinds.append(kind)
        self.shapes.append(shape)
        return len(self.kinds) - 1

    def segments(self, kind, vectors, written=False):
        widths = [vector.width for vector in vectors]
        tensor = self.tensor(kind, sum(widths), written=written)
        return [Segment(tensor, sum(widths[:n])) for n in range(len(widths))]

    def read(self, *widths, kind=Sequence, dtype=None):
        vectors = self.vectors(*widths)
        self.body += map(Read, vectors, self.segments(kind(dtype or self.dtype), vectors))
        return vectors

    def write(self, *vectors, dtype=None):
        kind = Sequence(dtype or self.dtype)
        self.body += map(Write, vectors, self.segments(kind, vectors, written=True))

    def product(self, operands, *widths, blocks=1):
        inputs = sum(operand.width for operand in operands)
        weight = self.tensor(Weight(self.dtype), blocks, sum(widths) // blocks, inputs // blocks)
        results = self.vectors(*widths)
        self.body.append(Product(results, tuple(operands), weight, blocks))
        return results

    def map(self, formula, *operands):
        """`formula` takes and gives `Term`s: one, or a tuple."""
        builder = Builder()
        params = tuple(Value(F64 if self.computed is torch.float64 else F32) for _ in operands)
        terms = formula(*map(builder.term, params))
        several = isinstance(terms, tuple)
        builder.block.results = tuple(term.value for term in (terms if several else (terms,)))
        width = max(operand.width for operand in operands)
        results = self.vectors(*[width] * len(builder.block.results))
        self.body.append(Map(results, operands, Function("map", params, builder.block)))
        return results if several else results[0]

    def reduce(self, operand, kind="sum"):
        (result,) = self.vectors(1)
        self.body.append(RowReduce(result, operand, kind))
        return result

    def carry(self, value, next, from_zeros=False):
        initial = None if from_zeros else self.segments(PerRow(self.dtype), [value])[0]
        (final,) = self.segments(PerRow(self.computed), [value], written=True)
        self.states.append(State(value, next, initial, final))

    def finish(self, **options):
        parts = map(tuple, (self.kinds, self.states, self.body))
        return Example(StepProgram(*parts, self.computed, **options), self.shapes, self.written)


def _sigmoid(x):
    return x.apply("sigmoid")


def _tanh(x):
    return x.apply("tanh")


def _add(sketch, left, right):
    return [sketch.map(lambda a, b: a + b, a, b) for a, b in zip(left, right, strict=True)]


def _lstm_update(i, f, g, o, c):
    c = _sigmoid(f) * c + _sigmoid(i) * _tanh(g)
    return _sigmoid(o) * _tanh(c), c


def _normalise(sketch, vectors):
    count = sum(vector.width for vector in vectors)
    total = sketch.reduce(sketch.map(lambda *xs: sum(xs), *vectors))
    centred = [sketch.map(lambda x, total: x - total / count, x, total) for x in vectors]
    squares = sketch.reduce(sketch.map(lambda *xs: sum(x * x for x in xs), *centred))
    scale = sketch.map(lambda squares: (squares / count + 1e-5).apply("rsqrt"), squares)
    gains = sketch.read(*[x.width for x in vectors], kind=PerFeature)
    return [
        sketch.map(lambda x, scale, gain: x * scale * (1 + 0.1 * gain), x, scale, gain)
        for x, gain in zip(centred, gains, strict=True)
    ]


def lstm(size, dtype, **options):
    """One product with several results; it keeps what a backward pass would read."""
    s = Sketch(dtype)
    h, c = s.vectors(size, size)
    gates = _add(s, s.read(*[size] * 4), s.product([h], *[size] * 4))
    new_h, new_c = s.map(_lstm_update, *gates, c)
    s.write(new_h)
    s.write(*gates)
    s.write(c, dtype=s.computed)
    s.carry(h, new_h)
    s.carry(c, new_c)
    return s.finish(**options)


def lstm_backward(size, dtype, **options):
    """Time reversed, a product with several operands that ends the step, and a running sum."""

    def pull_back(i, f, g, o, c, dy, dh, dc):
        i, f, g, o = _sigmoid(i), _sigmoid(f), _tanh(g), _sigmoid(o)
        squashed, dh = _tanh(f * c + i * g), dh + dy
        dc = dc + dh * o * (1 - squashed * squashed)
        di, df, dg = dc * g * i * (1 - i), dc * c * f * (1 - f), dc * i * (1 - g * g)
        return di, df, dg, dh * squashed * o * (1 - o), dc * f

    s = Sketch(dtype)
    dh, dc, total = s.vectors(size, size, size)
    saved = *s.read(*[size] * 4), *s.read(size, dtype=s.computed)
    *gates, new_dc = s.map(pull_back, *saved, *s.read(size), dh, dc)
    s.write(*gates)
    s.carry(dh, *s.product(gates, size))
    s.carry(dc, new_dc)
    s.carry(total, *_add(s, [total], gates[:1]), from_zeros=True)
    return s.finish(reverse=True, **options)


def two_stage(size, dtype, **options):
    """The original GRU, whose second product needs the first, with a mask and a row constant."""

    def update(x, n, z, h, context, live):
        return (live > 0).select(h + _sigmoid(z) * (_tanh(x + n + context) - h), h)

    s = Sketch(dtype)
    (h,) = s.vectors(size)
    *xs, x = s.read(size, size, size)
    r, z = _add(s, xs, s.product([h], size, size))
    (n,) = s.product([s.map(lambda r, h: _sigmoid(r) * h, r, h)], size)
    new = s.map(update, x, n, z, h, *s.read(size, kind=PerRow), *s.read(1, dtype=torch.bool))
    s.write(new)
    s.carry(h, new)
    return s.finish(**options)


def layer_norm_lstm(size, dtype, **options):
    """A product and then four reductions, each of which needs the one before."""
    s = Sketch(dtype)
    h, c = s.vectors(size, size)
    i, f, g, o = _add(s, s.read(*[size] * 4), _normalise(s, s.product([h], *[size] * 4)))
    _, new_c = s.map(_lstm_update, i, f, g, o, c)
    new_h = s.map(lambda o, c: _sigmoid(o) * _tanh(c), o, *_normalise(s, [new_c]))
    s.write(new_h)
    s.carry(h, new_h)
    s.carry(c, new_c)
    return s.finish(**options)


def attention(size, dtype, **options):
    """States of three widths, products side by side, a gate of width 1 and a softmax."""
    s = Sketch(dtype)
    h, memory, clock = s.vectors(size, size // 2 + 3, 1)
    scores, gate = s.product([h, clock], memory.width, 1)
    (recalled,) = s.product([memory], size)
    energy = s.reduce(s.map(lambda h: h * h / size, h))
    shifted = s.map(lambda x, top: (x - top).apply("exp"), scores, s.reduce(scores, "max"))
    new_memory = s.map(lambda x, total: x / total * 4, shifted, s.reduce(shifted))
    new_h = s.map(lambda x, r, gate: _tanh(x + r) * _sigmoid(gate), *s.read(size), recalled, gate)
    s.write(new_h, gate, new_memory)
    s.carry(h, new_h)
    s.carry(memory, new_memory)
    s.carry(clock, s.map(lambda clock, energy: 0.5 * clock + energy, clock, energy))
    return s.finish(**options)


def block_diagonal(size, dtype, **options):
    """Two heads, and two states that change places. `size` is even."""
    s = Sketch(dtype)
    h, previous = s.vectors(size, size)
    a, b = s.product([h, previous], size, size, blocks=2)
    new = s.map(lambda x, a, b: _tanh(x + a) * _sigmoid(b), *s.read(size), a, b)
    s.write(new)
    s.carry(h, new)
    s.carry(previous, h)
    return s.finish(**options)


def elementwise(size, dtype, **options):
    """No product at all."""
    s = Sketch(dtype)
    (h,) = s.vectors(size)
    decay = s.read(size, kind=PerFeature)
    new = s.map(lambda x, decay, h: x + _sigmoid(decay) * h, *s.read(size), *decay, h)
    s.write(new)
    s.carry(h, new, from_zeros=True)
    return s.finish(**options)


EXAMPLES = (lstm, lstm_backward, two_stage, layer_norm_lstm, attention, block_diagonal, elementwise)
