"""Recurrent layers beside their peers: forward and backward, with all gradients, at T = 256.

    python benchmarks/recurrent.py                   # every part that this machine can run
    python benchmarks/recurrent.py stock --dtypes float16 --cells LSTM --shapes 64x256

| Part | Device | What it compares |
|---|---|---|
| headline | GPU | an LSTM cell and a peephole cell with cuDNN's LSTM, in time and error |
| stock | GPU | `rf.LSTM` and `rf.GRU` with cuDNN, as CUDA graphs and called plainly |
| custom | GPU | users' cells with the same cell compiled, as CUDA graphs |
| cpu | CPU | `rf.LSTM`, `rf.GRU` and a user's cell with `torch.nn` and the Python loop |
| costs | either | peak memory, growth with T, the first call and a single step |
"""

import argparse
import contextlib
import copy
import json
import os
import statistics
import subprocess
import sys
import tempfile
import traceback
from functools import partial

import torch
from recurrent_cells import CELLS, python_loop
from timing import (
    add_threading_option,
    check_agreement,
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

STEPS = 256
GPU_SHAPES = [(1, 256), (16, 128), (64, 256), (64, 512), (64, 1024), (256, 512)]
CUSTOM_SHAPES = [(64, 256), (64, 512)]
CPU_SHAPES = [(1, 64), (16, 64), (16, 128), (64, 256)]
TICKS = (0.5, 1, 2, 5, 10, 20, 50)
TOLERANCES = {torch.float16: 2e-2, torch.bfloat16: 1e-1, torch.float32: 1e-2}


class Workload:
    """One input and one cotangent, for all the contenders at a shape."""

    def __init__(self, batch, hidden, dtype, device, steps=STEPS):
        self.xs = torch.randn(steps, batch, hidden, dtype=dtype, device=device, requires_grad=True)
        self.cotangent = torch.randn_like(self.xs)

    def training_step(self, module, forward=None):
        """A function that gives the outputs and the gradients of the input and every weight."""
        dtype = next(module.parameters()).dtype
        xs, cotangent = self.xs.detach().to(dtype).requires_grad_(), self.cotangent.to(dtype)
        inputs = [xs, *module.parameters()]

        def step():
            ys = (forward or module)(xs)[0]
            return [ys.detach(), *torch.autograd.grad(ys, inputs, cotangent)]

        return step


def stock_pair(kind, hidden, dtype, device, schedule=None):
    theirs = getattr(nn, kind)(hidden, hidden, dtype=dtype, device=device)
    ours = getattr(rf, kind)(hidden, hidden, dtype=dtype, device=device, schedule=schedule)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


FAILURES = []


@contextlib.contextmanager
def carrying_on(*case):
    """A case that fails is reported, and fails the run, but lets the others be measured."""
    try:
        yield
    except Exception:
        FAILURES.append(case)
        print(f"{case} failed: {traceback.format_exc(limit=-4)}", flush=True)


def as_graphs(steps):
    return {name: graphed(step) for name, step in steps.items()}


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


def headline(options):
    print_header(
        "cell", "dtype", "schedule", "ms", "cuDNN ms", "speed-up", "error", "cuDNN's error"
    )
    for dtype in options.dtypes or (torch.float16, torch.bfloat16):
        work = Workload(64, 256, dtype, "cuda")
        cudnn = nn.LSTM(256, 256, dtype=dtype, device="cuda")
        lstm = nn.LSTMCell(256, 256).to(work.xs)
        lstm.load_state_dict({k.removesuffix("_l0"): v for k, v in cudnn.state_dict().items()})
        for name, cell in (("LSTMCell", lstm), ("peephole", CELLS["peephole"](256).to(work.xs))):
            with carrying_on(name, dtype):
                layer, exact = (
                    rf.Recurrence(cell, schedule=options.schedule),
                    copy.deepcopy(cell).double(),
                )
                steps = {"ours": work.training_step(layer), "cudnn": work.training_step(cudnn)}
                expected = work.training_step(exact, rf.Recurrence(exact, schedule="loop"))()
                check_agreement(name, steps["ours"](), expected, TOLERANCES[dtype])
                error = relative_error(steps["ours"](), expected)
                their_error = relative_error(steps["cudnn"](), expected) if cell is lstm else ""
                ours, theirs = milliseconds(as_graphs(steps), "cuda").values()
                schedule = layer.explain(work.xs).schedule
                print_row(
                    name, name_of(dtype), schedule, ours, theirs, theirs / ours, error, their_error
                )


def stock(options):
    columns = ("ms", "cuDNN ms", "speed-up")
    print_header("layer", "dtype", "B, H", "schedule", *columns, *(f"plain {c}" for c in columns))
    for kind in options.cells or ("LSTM", "GRU"):
        for dtype in options.dtypes or TOLERANCES:
            ratios = []
            for batch, hidden in options.shapes or GPU_SHAPES:
                with carrying_on(kind, dtype, batch, hidden):
                    work = Workload(batch, hidden, dtype, "cuda")
                    layers = stock_pair(kind, hidden, dtype, "cuda", options.schedule)
                    steps = dict(
                        zip(("ours", "cudnn"), map(work.training_step, layers), strict=True)
                    )
                    check_agreement(kind, steps["ours"](), steps["cudnn"](), TOLERANCES[dtype])
                    figures = []
                    for contenders in (as_graphs(steps), steps):
                        ours, theirs = milliseconds(contenders, "cuda", rounds=5).values()
                        figures += [ours, theirs, theirs / ours]
                    ratios.append(figures[2::3])
                    schedule = layers[0].explain(work.xs).schedule
                    print_row(kind, name_of(dtype), f"{batch}, {hidden}", schedule, *figures)
                    options.record(f"{kind} {name_of(dtype)}", f"{batch}, {hidden}", figures[2])
            if not ratios:
                continue
            graph, plain = map(statistics.geometric_mean, zip(*ratios, strict=True))
            print_row(kind, name_of(dtype), "geometric mean", "", "", "", graph, "", "", plain)


def custom(options):
    print_header(
        "cell", "dtype", "B, H", "schedule", "ms", "compiled cell ms", "speed-up", "cuDNN LSTM ms"
    )
    for name in options.cells or CELLS:
        for dtype in options.dtypes or (torch.bfloat16, torch.float32):
            for batch, hidden in options.shapes or CUSTOM_SHAPES:
                with carrying_on(name, dtype, batch, hidden):
                    work = Workload(batch, hidden, dtype, "cuda")
                    cell = CELLS[name](hidden).to(work.xs)
                    layer = rf.Recurrence(cell, schedule=options.schedule)
                    torch.compiler.reset()
                    compiled = torch.compile(cell.update, dynamic=False)
                    steps = {
                        "ours": work.training_step(layer),
                        "compiled": work.training_step(cell, python_loop(cell, compiled)),
                        "cudnn": work.training_step(nn.LSTM(hidden, hidden).to(work.xs)),
                    }
                    check_agreement(
                        name, steps["ours"](), steps["compiled"](), 2 * TOLERANCES[dtype]
                    )
                    ours, peer, cudnn = milliseconds(as_graphs(steps), "cuda", rounds=5).values()
                    shape, schedule = f"{batch}, {hidden}", layer.explain(work.xs).schedule
                    print_row(name, name_of(dtype), shape, schedule, ours, peer, peer / ours, cudnn)
                    options.record(f"{name} {name_of(dtype)}", shape, peer / ours)


def products_alone(batch, hidden, gates):
    """A layer's six matrix products, each for all steps at once, into memory that is ready."""
    narrow, wide = (torch.randn(STEPS * batch, n * hidden) for n in (1, gates))
    weight = torch.randn(gates * hidden, hidden)
    factors = (narrow, weight.T), (wide, weight), (wide.T, narrow)
    results = [left @ right for left, right in factors]
    return lambda: [
        torch.mm(*pair, out=out) for pair, out in [*zip(factors, results, strict=True)] * 2
    ]


def cpu(options):
    print_header("layer", "peer", "B, H", "ms", "peer ms", "speed-up", "ms of its products")
    for kind in options.cells or ("LSTM", "GRU", "layer-norm"):
        ratios, peer = [], "Python loop" if kind in CELLS else f"nn.{kind}"
        for batch, hidden in options.shapes or CPU_SHAPES:
            work = Workload(batch, hidden, torch.float32, "cpu")
            if kind in CELLS:
                cell = CELLS[kind](hidden)
                forwards = rf.Recurrence(cell), python_loop(cell, cell.update)
                steps = [work.training_step(cell, forward) for forward in forwards]
            else:
                steps = list(
                    map(work.training_step, stock_pair(kind, hidden, torch.float32, "cpu"))
                )
            check_agreement(kind, steps[0](), steps[1](), 1e-3)
            steps.append(products_alone(batch, hidden, gates=3 if kind == "GRU" else 4))
            ours, theirs, products = milliseconds(dict(enumerate(steps)), "cpu").values()
            ratios.append(theirs / ours)
            print_row(kind, peer, f"{batch}, {hidden}", ours, theirs, ratios[-1], products)
            options.record(f"{kind} CPU", f"{batch}, {hidden}", ratios[-1])
        print_row(kind, peer, "geometric mean", "", "", statistics.geometric_mean(ratios), "")


FIRST_CALL = """
import time, torch, refluent as rf
layer = rf.LSTM(256, 256, device="{device}", dtype={dtype})
xs = torch.randn(256, 64, 256, device="{device}", dtype={dtype})
float((xs[0].requires_grad_() @ xs[0].T).sum().detach())
start = time.perf_counter()
layer(xs)[0].sum().backward()
float(layer.bias_hh_l0.grad[0])
print(time.perf_counter() - start)
"""


def first_call_seconds(dtype, device):
    script = FIRST_CALL.format(device=device, dtype=dtype)
    with tempfile.TemporaryDirectory() as empty:
        environment = {**os.environ, "REFLUENT_CACHE_DIR": empty}
        return float(subprocess.check_output([sys.executable, "-c", script], env=environment))


def costs(options):
    on_gpu = torch.cuda.is_available()
    device, dtype = ("cuda", torch.float16) if on_gpu else ("cpu", torch.float32)
    batch, hidden = (64, 256) if on_gpu else (16, 64)
    print_header("cost", "Refluent", "peer", "ratio")

    def compare(what, ours, theirs):
        print_row(what, ours, theirs, ours / theirs)

    for kind in options.cells or ("LSTM", "GRU"):
        layers = stock_pair(kind, hidden, dtype, device)
        for length in (STEPS, 10 * STEPS):
            work = Workload(batch, hidden, dtype, device, length)
            steps = [work.training_step(layer) for layer in layers]
            times = milliseconds(dict(enumerate(steps)), device, rounds=3)
            compare(f"{kind}, T = {length}: ms", *times.values())
            if on_gpu:
                peaks = [peak_megabytes(step, device) for step in steps]
                compare(f"{kind}, T = {length}: peak MB", *peaks)
                with torch.no_grad():
                    peaks = [peak_megabytes(partial(layer, work.xs), device) for layer in layers]
                compare(f"{kind}, T = {length}: peak MB in inference", *peaks)
    cell = nn.LSTMCell(hidden, hidden, dtype=dtype, device=device)
    layer, xs = rf.Recurrence(cell), torch.randn(1, batch, hidden, dtype=dtype, device=device)
    x, state = xs[0], cell(xs[0])
    single = {"ours": lambda: layer(xs, state), "bare": lambda: cell(x, state)}
    compare("T = 1 beside the bare cell: ms", *milliseconds(single, device, rounds=21).values())
    print_row("first call with an empty cache: s", first_call_seconds(dtype, device), "", "")


def compile_ahead(options):
    """Fills the cache for the GPU parts. Several of these may run at once, on different cases."""
    for name in options.cells or ("LSTM", "GRU", *CELLS):
        for dtype in options.dtypes or TOLERANCES:
            for batch, hidden in options.shapes or (CUSTOM_SHAPES if name in CELLS else GPU_SHAPES):
                with carrying_on(name, dtype, batch, hidden):
                    work = Workload(batch, hidden, dtype, "cuda", steps=2)
                    if name in CELLS:
                        layer = rf.Recurrence(CELLS[name](hidden), schedule=options.schedule)
                    else:
                        layer = getattr(rf, name)(hidden, hidden, schedule=options.schedule)
                    work.training_step(layer.to(work.xs))()


PARTS = {part.__name__: part for part in (headline, stock, custom, cpu, costs)}


def plot(speed_ups, path):
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(8, 0.35 * len(speed_ups) + 1.5), layout="constrained")
    shapes = list(dict.fromkeys(shape for row in speed_ups.values() for shape in row))
    for shape in shapes:
        points = [(row[shape], n) for n, row in enumerate(speed_ups.values()) if shape in row]
        axes.scatter(*zip(*points, strict=True), label=shape)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", xlabel="times as fast as the peer, forward and backward")
    axes.set_xticks(TICKS, map(str, TICKS))
    axes.set_yticks(range(len(speed_ups)), speed_ups)
    axes.invert_yaxis()
    figure.legend(title="B, H", loc="outside right upper")
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="part", help=", ".join(PARTS))
    parser.add_argument("--cells", nargs="+", choices=["LSTM", "GRU", *CELLS])
    parser.add_argument("--dtypes", nargs="+", type=lambda name: getattr(torch, name))
    parser.add_argument("--shapes", nargs="+", type=lambda text: tuple(map(int, text.split("x"))))
    parser.add_argument("--schedule", help="forces a schedule")
    parser.add_argument("--compile-only", action="store_true", help=compile_ahead.__doc__)
    parser.add_argument("--results", help="a JSON file of speed-ups, which this run adds to")
    parser.add_argument("--plot", help="an image file, for a plot of all the speed-ups")
    add_threading_option(parser)
    options = parser.parse_args()

    if options.compile_only:
        compile_ahead(options)
        sys.exit(bool(FAILURES))
    speed_ups = {}
    if options.results and os.path.exists(options.results):
        with open(options.results) as file:
            speed_ups = json.load(file)
    options.record = lambda row, shape, ratio: speed_ups.setdefault(row, {}).update({shape: ratio})
    runnable = list(PARTS) if torch.cuda.is_available() else ["cpu", "costs"]
    only_plotting = options.plot and speed_ups
    for name in options.parts or ([] if only_plotting else runnable):
        if name not in runnable:
            parser.error(f"this machine runs only the parts {', '.join(runnable)}")
        on_gpu = torch.cuda.is_available() and name != "cpu"
        print(f"\n{name}: {hardware('cuda' if on_gpu else 'cpu')}\n")
        torch.manual_seed(0)
        PARTS[name](options)
    if options.results:
        with open(options.results, "w") as file:
            json.dump(speed_ups, file)
    if options.plot:
        plot(speed_ups, options.plot)
    if FAILURES:
        sys.exit(f"These cases failed, and are left out of the means: {FAILURES}")


if __name__ == "__main__":
    main()
