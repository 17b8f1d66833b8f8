"""Timing, agreement checks and tables, shared by the benchmarks."""

import argparse
import itertools
import json
import statistics
import tempfile
import time
from pathlib import Path

import torch


def hardware(device):
    if torch.device(device).type == "cuda":
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    return f"CPU, {torch.get_num_threads()} threads, torch {torch.__version__}"


def add_threading_option(parser):
    class OneThread(argparse.Action):
        def __call__(self, *_):
            torch.autograd.set_multithreading_enabled(False)

    reason = "runs every contender's backward pass on the calling thread, not on one of autograd's"
    parser.add_argument("--one-thread", action=OneThread, nargs=0, help=reason)


def graphed(function):
    """Captures `function` as a CUDA graph and returns what replays it."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(2):
            function()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return graph.replay


def milliseconds(contenders, device, rounds=7, batch_ms=15.0):
    """Median time of each function in a dict. They take turns, so that drift hits all alike.

    A turn is as many calls in a row as fill `batch_ms`, which hides the cost of waiting for a GPU.
    """
    wait = torch.cuda.synchronize if torch.device(device).type == "cuda" else lambda: None

    def turn(function, calls):
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            function()
        wait()
        return (time.perf_counter() - start) * 1e3 / calls

    calls = {}
    for name, function in contenders.items():
        function()
        calls[name] = 1
        for _ in range(2):  # A lone call is slow, and gives too small a number.
            calls[name] = max(1, int(batch_ms / turn(function, calls[name])))
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, function in contenders.items():
            times[name].append(turn(function, calls[name]))
    return {name: statistics.median(values) for name, values in times.items()}


def kernel_milliseconds(launch, calls=20):
    """The median time that a GPU itself takes for a function that launches one kernel."""
    launch()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(calls):
            launch()
        torch.cuda.synchronize()
    return statistics.median(x.device_time for x in profile.events() if x.device_time) / 1e3


def peak_megabytes(step, device):
    """The most that a warm `step` has allocated at once."""
    step()
    if torch.device(device).type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return (torch.cuda.max_memory_allocated() - before) / 2**20
    with torch.profiler.profile(profile_memory=True) as profile:  # The CPU has no such counter.
        step()
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        profile.export_chrome_trace(file.name)
        events = json.loads(Path(file.name).read_text())["traceEvents"]
    changes = sorted((x["ts"], x["args"]["Bytes"]) for x in events if x.get("name") == "[memory]")
    return max(itertools.accumulate(change for _, change in changes)) / 2**20


def relative_error(actual, expected):
    """The largest error in norm over two sequences of tensors; NaN if any is."""
    errors = [
        (a.detach().double() - e.detach().double()).norm() / e.detach().double().norm()
        for a, e in zip(actual, expected, strict=True)
    ]
    return float(torch.stack(errors).max())


def check_agreement(name, actual, expected, tolerance):
    error = relative_error(actual, expected)
    if not error <= tolerance:
        raise AssertionError(f"{name}: results differ by {error:.1e}, over {tolerance:.0e}")


def print_header(*columns):
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells):
    text = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("| " + " | ".join(text) + " |", flush=True)
