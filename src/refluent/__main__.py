"""`python -m refluent`: what is installed, whether it works, and how to mend it."""

from __future__ import annotations

import argparse
import importlib.metadata
import math
import platform
import sys
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from refluent import _samples, backends, simt
from refluent.backends import cache


def main(arguments: Sequence[str] | None = None) -> int:
    """Gives 0 if kernels and their gradients are right on every device, else 1."""
    parser = argparse.ArgumentParser(
        prog="python -m refluent",
        description="Report versions, devices, compilers and the cache, and check each device.",
    )
    parser.add_argument("--clear-cache", action="store_true", help="delete all compiled code")
    parser.add_argument(
        "--benchmark", action="store_true", help="time some layers and kernels beside PyTorch"
    )
    if (options := parser.parse_args(arguments)).clear_cache:
        return _clear_cache()
    _report_versions()
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    working = [_report_device(device) for device in (torch.device("cpu"), *gpus)]
    if not gpus:
        _report_no_gpu()
    _report_cache()
    if options.benchmark and all(working):
        _report_speed(gpus[0] if gpus else torch.device("cpu"))
    return 0 if all(working) else 1


def _section(title: str, facts: dict[str, object]) -> None:
    print(title)
    for name, fact in facts.items():
        print(f"  {name:<10}", textwrap.indent(str(fact), " " * 13).lstrip())
    print(flush=True)


def _report_versions() -> None:
    try:
        version = importlib.metadata.version("refluent")
    except importlib.metadata.PackageNotFoundError:
        version = "not installed: running from its sources"
    python = f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    facts = {"Refluent": version, "Python": python}
    _section("Versions", {**facts, "PyTorch": torch.__version__, "NumPy": np.__version__})


def _report_device(device: torch.device) -> bool:
    facts: dict[str, object] = {}
    try:
        target = backends.device_for(device).target
        if target.capabilities.own_memory:
            facts["model"] = f"{torch.cuda.get_device_name(device)} ({target.name})"
        else:
            facts["threads"] = torch.get_num_threads()
        facts["compiler"] = backends.compiler_of(target)
        facts["gradient"] = f"right, to within {_check_gradient(device):.0e}"
        facts["schedules"] = ", ".join(_samples.schedules(device))
    except Exception as error:  # Whatever is wrong here, the other devices deserve their report.
        facts["FAILED"] = error
    _section(f"Device {device}", facts)
    return "FAILED" not in facts


def _report_speed(device: torch.device) -> None:
    print(f"Milliseconds on {device}, forward and backward, called plainly")
    print(f"  {'':<12} {'Refluent':>9} {'PyTorch':>9} {'times as fast':>14}")
    for name, ours, theirs in _samples.timings(device):
        print(f"  {name:<12} {ours:>9.2f} {theirs:>9.2f} {theirs / ours:>14.1f}", flush=True)


def _report_no_gpu() -> None:
    if torch.version.cuda or torch.version.hip:
        reason = "PyTorch finds none. If you have one, check its driver, and that no variable such"
        reason += "\nas CUDA_VISIBLE_DEVICES hides it."
    else:
        reason = "This PyTorch is built for the CPU only. To use a GPU, install a CUDA or ROCm"
        reason += "\nbuild: https://pytorch.org/get-started/locally/"
    _section("GPU", {"none": reason})


def _sum_of_sines(x: Any, total: Any) -> None:
    i = simt.grid(1)
    if i < x.size:
        simt.atomic.add(total, 0, math.sin(x[i]) * x[i])


def _check_gradient(device: torch.device) -> float:
    """The largest error in a small kernel's value and gradient. Raises if that is too large."""
    x = torch.linspace(-2, 2, 100, dtype=torch.float64, device=device, requires_grad=True)
    total = x.new_zeros(1)
    simt.jit(_sum_of_sines).forall(len(x))(x, total)
    (gradient,) = torch.autograd.grad(total, x)
    backends.device_for(device).synchronize()
    errors = torch.cat([total - (x.sin() * x).sum(), gradient - (x.sin() + x * x.cos())])
    error = errors.abs().max().item()
    if not error < 1e-10:
        raise ArithmeticError(
            f"A kernel's value or gradient is wrong by {error:.1e}.\n"
            "Run `python -m refluent --clear-cache`. If it stays wrong, report this as a bug."
        )
    return error


def _report_cache() -> None:
    facts: dict[str, object] = {"folder": cache.directory(), "holds": _describe(cache.usage())}
    try:
        facts["limit"] = f"{cache.limit() / 1e6:,.1f} MB (REFLUENT_CACHE_SIZE)"
    except ValueError as error:
        facts["limit"] = error
    _section("Cache", facts)


def _clear_cache() -> int:
    print(f"Deleting {_describe(cache.usage())} from {cache.directory()}")
    cache.clear()
    if (left := cache.usage()).entries:
        print(f"Could not delete {_describe(left)}: check the folder's permissions.")
    return 1 if left.entries else 0


def _describe(usage: cache.DiskUsage) -> str:
    return f"{usage.entries:,} file(s) ({usage.bytes / 1e6:,.1f} MB)"


if __name__ == "__main__":
    sys.exit(main())
