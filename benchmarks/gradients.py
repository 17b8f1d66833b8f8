"""Generated gradients of real kernels, beside their forward passes and hand-written pairs.

    python benchmarks/gradients.py [--device cpu] [--pytorch] [--numba] [--deterministic] [name ...]

Times are milliseconds, as CUDA graphs on a GPU. The pairs in `hand_written.cu` need CuPy.
"""

import argparse
import os
from functools import cache, partial
from pathlib import Path
from unittest import mock

import numpy as np
import timing
import torch
from kernel_peers import numba_launch
from more_kernels import WORK

from refluent.simt.kernel import Launch


@cache
def hand_written_module():
    import cupy

    return cupy.RawModule(code=Path(__file__).with_name("hand_written.cu").read_text())


def launch(name, grid, block, *arguments):
    import cupy

    numbers = [np.uint64(x.data_ptr()) if torch.is_tensor(x) else np.int32(x) for x in arguments]
    with cupy.cuda.ExternalStream(torch.cuda.current_stream().cuda_stream):
        hand_written_module().get_function(name)(grid, block, tuple(numbers))


def splat_by_hand(ours, leaves, dy):
    (g,), size = leaves, len(dy)
    shape = (size // 16, size // 16), (16, 16), *ours.tiles, g
    image, dg = torch.empty_like(dy), torch.zeros_like(g)
    residuals = g.new_empty(size, size), g.new_empty(size, size, dtype=torch.int32)
    launch("splat_forward", *shape, image, *residuals)
    launch("splat_backward", *shape, dy, *residuals, dg)
    return image, dg


def scan_by_hand(ours, leaves, dy):
    batch, steps, width = dy.shape
    shape = (4 * width // 128, batch), (128,), *leaves
    y, kept = torch.empty_like(dy), dy.new_empty(batch, steps // 8, width, 16)
    gradients = [*map(torch.empty_like, leaves[:2]), *map(torch.zeros_like, leaves[2:])]
    launch("scan_forward", *shape, y, kept, steps, width)
    launch("scan_backward", *shape, dy, kept, *gradients, steps, width)
    return y, *gradients


BY_HAND = {"splat": splat_by_hand, "splat_by_fields": splat_by_hand, "scan": scan_by_hand}


def both_passes(function, leaves, dy):
    y = function()
    return y.detach(), *torch.autograd.grad(y, leaves, dy)


def beside_numba(forward):
    """The GPU's time for the last launch of a forward pass, and for its source in numba-cuda."""
    with mock.patch.object(Launch, "__call__", autospec=True, side_effect=Launch.__call__) as spy:
        forward()
    ours, *arguments = spy.call_args.args
    grid, block = ours.request.blocks, ours.request.threads
    if ours.request.forall:
        grid, block = (grid[0] // 128, *grid[1:]), (128,)
    times = [timing.kernel_milliseconds(partial(ours, *arguments))]
    try:
        theirs = numba_launch(ours.kernel.py_func, grid, block, arguments)
        times.append(timing.kernel_milliseconds(theirs))
    except Exception as error:
        return f"Numba raises {type(error).__name__}"
    return "{:.3g} / {:.3g}".format(*times)


def measure(name, options):
    make, _, small, large = WORK[name]
    on_gpu = options.device != "cpu"
    ours, plain, leaves = make(options.device, torch.float32, *(large if on_gpu else small))
    forward = torch.no_grad()(ours)
    dy = torch.randn_like(forward())
    steps = {"forward": forward, "both": partial(both_passes, ours, leaves, dy)}
    if on_gpu and name in BY_HAND:
        steps["by hand"] = partial(BY_HAND[name], ours, leaves, dy)
        timing.check_agreement(name, steps["both"](), steps["by hand"](), 2e-3)
    peak = timing.peak_megabytes(steps["both"], options.device)
    steps = {who: timing.graphed(x) for who, x in steps.items()} if on_gpu else steps
    if options.pytorch:
        steps["PyTorch"] = partial(both_passes, plain, leaves, dy)
    times = timing.milliseconds(steps, options.device, rounds=5)
    numba = torch.no_grad()(beside_numba)(forward) if options.numba else ""
    ratio = times["both"] / times["forward"] - 1
    peers = (times.get(who, "") for who in ("by hand", "PyTorch"))
    timing.print_row(
        f"`{name}`", times["forward"], times["both"], ratio, *peers, f"{peak:.0f}", numba
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--pytorch", action="store_true", help="also time eager PyTorch")
    parser.add_argument("--numba", action="store_true", help="also time numba-cuda's forward pass")
    parser.add_argument("--deterministic", action="store_true")
    parser.add_argument("names", nargs="*", default=WORK)
    options = parser.parse_args()
    os.environ["NUMBA_CUDA_ENABLE_NRT"] = "1"  # For assignments of whole rows.
    torch.use_deterministic_algorithms(options.deterministic)
    print(timing.hardware(options.device))
    timing.print_header(
        "Workload",
        "Forward",
        "Both",
        "Backward / forward",
        "By hand",
        "PyTorch",
        "Peak MiB",
        "One launch / in Numba",
    )
    for name in options.names:
        measure(name, options)


if __name__ == "__main__":
    main()
