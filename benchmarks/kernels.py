"""Kernels beside PyTorch, torch.compile, Warp and numba-cuda, on the GPU if there is one.

python benchmarks/kernels.py [gradients] [barriers] [everyday] [scaling] [forward] [mapped] [launch]
                             [deterministic]
"""

import argparse
import statistics
import time
from functools import partial
from itertools import chain

import torch
from everyday_kernels import EVERYDAY, everyday_workloads
from kernel_peers import IN_WARP, numba_launch, warp_launcher, warp_step
from kernel_workloads import (
    WITH_BARRIERS,
    WITH_PEERS,
    Workload,
    lookup,
    lookup_in_pytorch,
    workload,
)
from timing import (
    add_threading_option,
    check_agreement,
    graphed,
    hardware,
    milliseconds,
    peak_megabytes,
    print_header,
    print_row,
)

from refluent import simt

# A float32 sum of a million terms is only so accurate, in any of the contenders.
TOLERANCE = 5e-3
PEERS = ("PyTorch", "torch.compile", "Warp")


def both_passes(function, inputs, dy):
    def step():
        y = function(*inputs)
        return y, *torch.autograd.grad(y, inputs, dy)

    return step


def bytes_per_millisecond(device):
    source = torch.ones(2**26 if device.type == "cuda" else 2**24, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / milliseconds({"copy": lambda: target.copy_(source)}, device)["copy"]


def workloads(names, options):
    return (workload(name, options.device) for name in names if name in (options.only or names))


def everyday_ones(options):
    every = everyday_workloads(options.device)
    return (work for work in every if work.name in (options.only or [work.name]))


def gradients(options):
    """Forward and backward through autograd, bounds checks on, in ms. The floor is the fewest
    bytes at the speed of a large copy. A graph leaves out the host's time."""
    device, ratios = options.device, {peer: [] for peer in (*PEERS, "the fastest")}
    warp, bandwidth = warp_launcher(device, options.warp_cubin), bytes_per_millisecond(device)
    print_header("Workload", "Refluent", "As a graph", *PEERS, "Floor", "Times the fastest peer")
    for work in workloads(WITH_PEERS, options):
        dy = torch.randn(work.shape, device=device)
        functions = {"Refluent": work.refluent, "PyTorch": work.reference}
        if work.name not in options.no_compile:
            functions["torch.compile"] = torch.compile(work.reference, dynamic=False)
        steps = {name: both_passes(f, work.inputs, dy) for name, f in functions.items()}
        if warp and work.name in IN_WARP:
            steps["Warp"] = warp_step(warp, work, dy)
        expected = steps["PyTorch"]()
        for name, step in steps.items():
            check_agreement(f"{work.name} under {name}", step(), expected, TOLERANCE)
        if device.type == "cuda":
            # With inputs of its own, which no other stream has used.
            inputs = [x.detach().requires_grad_() for x in work.inputs]
            steps["graph"] = graphed(both_passes(work.refluent, inputs, dy))
        times = milliseconds(steps, device, batch_ms=options.turn)
        ours, as_graph = times.pop("Refluent"), times.pop("graph", "-")
        for peer, taken in {**times, "the fastest": min(times.values())}.items():
            ratios[peer].append(taken / ours)
        floor = "arithmetic" if work.is_arithmetic else work.least_bytes() / bandwidth
        peers = [times.get(peer, "-") for peer in PEERS]
        print_row(f"`{work.name}`", ours, as_graph, *peers, floor, ratios["the fastest"][-1])
    means = [f"{statistics.geometric_mean(x):.3g} times {peer}" for peer, x in ratios.items() if x]
    print(f"\nGeometric mean: {', '.join(means)}.")


def barriers(options):
    """Kernels with barriers, in ms."""
    print_header("Workload", "Forward", "Backward", "Backward / forward")
    for work in workloads(WITH_BARRIERS, options):
        times = milliseconds(separate_passes(work, options.device), options.device)
        print_row(f"`{work.name}`", *times.values(), times["backward"] / times["forward"])


def separate_passes(work, device):
    dy = torch.randn(work.shape, device=device)
    results = [both_passes(f, work.inputs, dy)() for f in (work.refluent, work.reference)]
    check_agreement(work.name, *results, TOLERANCE)
    y, constants = work.refluent(*work.inputs), [x.detach() for x in work.inputs]
    return {
        "forward": lambda: work.refluent(*constants),
        "backward": lambda: torch.autograd.grad(y, work.inputs, dy, retain_graph=True),
    }


def everyday(options):
    """Other kernels beside PyTorch, in ms. On a GPU all are replayed as graphs."""
    device = options.device
    replayed = graphed if device.type == "cuda" else lambda step: step
    print_header("Workload", "Forward", "Both passes", "PyTorch", "Times PyTorch")
    for work in everyday_ones(options):
        dy, constants = torch.randn(work.shape, device=device), [x.detach() for x in work.inputs]
        functions = work.refluent, work.reference
        check_agreement(
            work.name, *(both_passes(f, work.inputs, dy)() for f in functions), TOLERANCE
        )
        steps = [partial(work.refluent, *constants)]
        for function in functions:
            steps.append(
                both_passes(function, [x.detach().requires_grad_() for x in constants], dy)
            )
        times = [*milliseconds(dict(enumerate(map(replayed, steps))), device).values()]
        print_row(f"`{work.name}`", *times, times[2] / times[1])


def scaling(options):
    """How time and peak memory, forward and backward, grow with ten times the work."""
    device = options.device
    print_header("Workload", "ms", "Growth", "Peak MB", "Growth")
    for small in workloads(WITH_PEERS + WITH_BARRIERS, options):
        steps = [
            both_passes(work.refluent, work.inputs, torch.randn(work.shape, device=device))
            for work in (small, workload(small.name, device, times=10))
        ]
        short, long = milliseconds(dict(enumerate(steps)), device).values()
        little, much = (peak_megabytes(step, device) for step in steps)
        print_row(f"`{small.name}`", short, long / short, little, much / little)


def forward(options):
    """Forward only, the same source under numba-cuda, in ms."""
    print_header("Workload", "Refluent", "numba-cuda", "Times numba-cuda")
    for work in chain(workloads(WITH_PEERS + WITH_BARRIERS, options), everyday_ones(options)):
        ours, theirs = milliseconds(same_source(work, options.device), options.device).values()
        print_row(f"`{work.name}`", ours, theirs, theirs / ours)


def same_source(work, device):
    inputs = [x.detach() for x in work.inputs]
    ours, theirs = torch.zeros(2, *work.shape, device=device)
    launches = {
        "Refluent": lambda: work.jitted[work.grid, work.block](*inputs, ours),
        "numba-cuda": numba_launch(work.kernel, work.grid, work.block, [*inputs, theirs]),
    }
    for launch in launches.values():
        launch()
    check_agreement(work.name, [ours], [theirs], TOLERANCE)
    return launches


def deterministic(options):
    """Both passes without and with `torch.use_deterministic_algorithms`, in ms, and how many
    different results ten runs give in that mode."""
    print_header("Workload", "Called", "Usually", "Deterministic", "Times as long", "Results")
    for work in chain(workloads(WITH_PEERS + WITH_BARRIERS, options), everyday_ones(options)):
        dy, steps = torch.randn(work.shape, device=options.device), []
        for mode in (False, True):
            inputs = [x.detach().requires_grad_() for x in work.inputs]
            steps.append(partial(in_mode, mode, both_passes(work.refluent, inputs, dy)))
        graphs = [graphed(step) for step in steps]
        check_agreement(work.name, *(step() for step in steps), TOLERANCE)
        runs = ([x.detach().cpu().numpy().tobytes() for x in steps[1]()] for _ in range(10))
        results = len({hash(tuple(run)) for run in runs})
        for how, pair in (("as a graph", graphs), ("plainly", steps)):
            usual, exact = milliseconds(dict(enumerate(pair)), options.device).values()
            print_row(f"`{work.name}`", how, usual, exact, exact / usual, results)


def in_mode(is_deterministic, step):
    torch.use_deterministic_algorithms(is_deterministic)
    try:
        return step()
    finally:
        torch.use_deterministic_algorithms(False)


def mapped(options):
    """Per-sample gradients by `vmap(grad)`, for 4,096 samples of 64 values, in ms."""
    x, table = torch.rand(4096, 64, device=options.device), torch.randn(32, device=options.device)
    work = Workload(lookup, lookup_in_pytorch, [], (64,), (1,), (64,))

    def per_sample(function):
        gradient = torch.func.grad(lambda x, table: function(x, table).square().sum(), (0, 1))
        return partial(torch.vmap(gradient, (0, None)), x * 0.999, table)

    steps = {"Refluent": per_sample(work.refluent), "PyTorch": per_sample(work.reference)}
    check_agreement(work.name, *(step() for step in steps.values()), TOLERANCE)
    print_header("Workload", *steps)
    print_row(f"`{work.name}`", *milliseconds(steps, options.device).values())


def multiply(a, b, y):
    i = simt.grid(1)
    if i < y.size:
        y[i] = a[i] * b[i]


def launch(options):
    """The host's time for one small, warm launch, in microseconds."""
    kernel, (a, b, y) = simt.jit(multiply), torch.rand(3, 256, device=options.device)
    weight, count = a.clone().requires_grad_(), 500
    launches = {
        "Refluent, gradients off": lambda _: kernel[1, 256](a, b, y),
        "Refluent, gradients on": lambda fresh: kernel[1, 256](weight, b, fresh),
        "`torch.mul`": lambda _: torch.mul(a, b, out=y),
    }
    if options.device.type == "cuda":
        in_numba = numba_launch(multiply, 1, 256, [a, b, y])
        launches["numba-cuda"] = lambda _: in_numba()
    times = {name: [] for name in launches}
    for _ in range(9):
        for name, function in launches.items():
            outputs = [torch.empty_like(y) for _ in range(count)]
            simt.synchronize()
            start = time.perf_counter()
            for output in outputs:
                function(output)
            times[name].append((time.perf_counter() - start) * 1e6 / count)
    print_header("Launch", "Host time")
    for name, taken in times.items():
        print_row(name, statistics.median(taken))


def main():
    tables = {
        table.__name__: table
        for table in (
            gradients,
            barriers,
            everyday,
            scaling,
            forward,
            deterministic,
            mapped,
            launch,
        )
    }
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="table", help=", ".join(tables))
    parser.add_argument("--device", type=torch.device, default=device)
    parser.add_argument("--only", nargs="+", choices=WITH_PEERS + WITH_BARRIERS + EVERYDAY)
    parser.add_argument(
        "--no-compile", nargs="+", default=(), help="workloads to spare torch.compile"
    )
    parser.add_argument("--warp-cubin", help="made by warp_kernels.py, where Warp is not installed")
    parser.add_argument(
        "--turn",
        type=float,
        default=100,
        help="ms of calls in a row, in `gradients`",
    )
    add_threading_option(parser)
    options = parser.parse_args()
    if options.device.type == "cpu":
        del tables["forward"], tables["deterministic"]
    if unknown := set(options.tables) - set(tables):
        parser.error(f"no table {unknown.pop()!r} on this device; there are {', '.join(tables)}")
    torch.manual_seed(0)
    print(hardware(options.device))
    for name in options.tables or tables:
        print(f"\n{' '.join(tables[name].__doc__.split())}\n")
        tables[name](options)


if __name__ == "__main__":
    main()
