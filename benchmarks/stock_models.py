"""`rf.LSTM` and `rf.GRU` beside cuDNN at the shapes of published models, forward and backward.

    python benchmarks/stock_models.py                      # every model, and then `padding`
    python benchmarks/stock_models.py tagger --dtypes float16

Both use TF32 in float32. Errors are relative to float64: the worst of the output and all gradients.
"""

import argparse
import copy
import itertools
import statistics
from typing import NamedTuple

import torch
from timing import (
    add_threading_option,
    graphed,
    hardware,
    milliseconds,
    peak_megabytes,
    print_header,
    print_row,
    relative_error,
)
from torch import nn

import refluent as rf


class Model(NamedTuple):
    kind: str
    layers: int
    bidirectional: bool
    steps: int
    batch: int
    inputs: int
    hidden: int


MODELS = {
    "forecaster": Model("LSTM", 3, False, 96, 64, 8, 40),
    "sound_events": Model("GRU", 2, True, 156, 48, 128, 128),
    "tagger": Model("LSTM", 2, True, 40, 32, 300, 200),
    "guitar_amplifier": Model("LSTM", 1, False, 2048, 40, 1, 32),
    "awd_lstm": Model("LSTM", 3, False, 70, 80, 400, 1150),
    "deepspeech2": Model("LSTM", 5, True, 400, 32, 1312, 1024),
    "language_model": Model("LSTM", 2, False, 64, 128, 1024, 2048),
}
PADDED = Model("LSTM", 1, False, 128, 1024, 256, 256), Model("LSTM", 1, False, 256, 1024, 512, 512)


def layers_of(model, dtype):
    """Refluent's and PyTorch's, with the same weights."""
    sizes = model.inputs, model.hidden, model.layers
    options = {"bidirectional": model.bidirectional, "dtype": dtype, "device": "cuda"}
    ours, theirs = (getattr(home, model.kind)(*sizes, **options) for home in (rf, nn))
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def data_of(model, dtype):
    """An input, and a cotangent of the output."""
    widths = model.inputs, model.hidden * (1 + model.bidirectional)
    return [torch.randn(model.steps, model.batch, n, dtype=dtype, device="cuda") for n in widths]


def training_step(layer, xs, cotangent, **masks):
    inputs = [xs.detach().requires_grad_(), *layer.parameters()]

    def step():
        ys = layer(inputs[0], **masks)[0]
        return [ys.detach(), *torch.autograd.grad(ys, inputs, cotangent)]

    return step


def compare(name, model, dtype):
    """Prints a row, and gives the speed-ups as graphs and called plainly."""
    layers, data = layers_of(model, dtype), data_of(model, dtype)
    steps = {n: training_step(layer, *data) for n, layer in enumerate(layers)}
    exact = training_step(copy.deepcopy(layers[1]).double(), *(x.double() for x in data))()
    errors = [relative_error(step(), exact) for step in steps.values()]
    del exact
    peaks = [peak_megabytes(step, "cuda") for step in steps.values()]
    plain = [*milliseconds(steps, "cuda").values()]
    graphs = [*milliseconds({n: graphed(step) for n, step in steps.items()}, "cuda").values()]
    ratios = graphs[1] / graphs[0], plain[1] / plain[0]
    columns = _pair(graphs), ratios[0], _pair(plain), ratios[1], _pair(errors), _pair(peaks, ".0f")
    print_row(name, _name(dtype), layers[0].explain(data[0]).schedule, *columns)
    return ratios


def padding(model, dtype):
    """Rows of random lengths, half of whose steps are padding, beside full ones, called plainly."""
    (layer, _), data = layers_of(model, dtype), data_of(model, dtype)
    lengths = torch.linspace(1, model.steps, model.batch).round().long()
    lengths = lengths[torch.randperm(model.batch)]
    masks = {"host": {"lengths": lengths}, "gpu": {"lengths": lengths.cuda()}, "full": {}}
    steps = {name: training_step(layer, *data, **x) for name, x in masks.items()}
    *padded, full = milliseconds(steps, "cuda").values()
    print_row(
        f"{model.steps}, {model.hidden}", _name(dtype), full, *(time / full for time in padded)
    )


def _pair(values, form=".3g"):
    return " / ".join(format(value, form) for value in values)


def _name(dtype):
    return str(dtype).removeprefix("torch.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(MODELS)} and padding")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "float16"])
    add_threading_option(parser)
    options = parser.parse_args()
    parts, dtypes = (
        options.parts or [*MODELS, "padding"],
        [getattr(torch, x) for x in options.dtypes],
    )
    print(hardware("cuda"))
    torch.manual_seed(0)
    if names := [name for name in parts if name != "padding"]:
        times = "as graphs, ms", "speed-up", "plainly, ms", "speed-up"
        print_header("model", "dtype", "schedule", *times, "error", "peak MB")
        for dtype in dtypes:
            ratios = [compare(name, MODELS[name], dtype) for name in names]
            graphs, plain = map(statistics.geometric_mean, zip(*ratios, strict=True))
            print_row("geometric mean", _name(dtype), "", "", graphs, "", plain, "", "")
    if "padding" in parts:
        print_header("T, H", "dtype", "full, ms", "share with lengths on the host", "on the GPU")
        for model, dtype in itertools.product(PADDED, dtypes):
            padding(model, dtype)


if __name__ == "__main__":
    main()
