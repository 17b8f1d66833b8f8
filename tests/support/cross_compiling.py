"""A pytest plugin that compiles for GPUs whatever the tests run on the CPU.

With `REFLUENT_TEST_ALL_TARGETS=1`, one in `REFLUENT_TEST_ONE_IN` of the kernels, derivatives and
stepwise cells that tests load is also compiled for AMD, and some of those for other architectures.
They go to the compiler many at a time, because most of its time for a small kernel is spent on
starting. Kernels that are tiled for the CPU are left out, since a GPU gets others.
"""

import dataclasses
import os
import zlib
from collections import Counter

import pytest
from support.gpu_toolchains import ALL_TARGETS, amd_metadata, assert_launcher_fits, installed_target

from refluent.backends import target_named
from refluent.backends.cpu import CpuDevice
from refluent.backends.gpu.lanes import map_to_hardware
from refluent.compiler.c_printer import KERNEL_NAME, print_kernel
from refluent.compiler.errors import ToolchainError
from refluent.compiler.ir import Space
from refluent.shaped.kernels import Placement, TiledKernel
from refluent.simt.executable import Executable

ONE_IN = {"gfx942": 1, "gfx90a": 10, "gfx1100": 10, "sm_90": 5}
ONE_IN |= dict.fromkeys(("sm_75", "sm_80", "sm_89", "sm_100", "sm_120"), 29)
SAMPLE = int(os.environ.get("REFLUENT_TEST_ONE_IN", "1"))
BATCH = 50

compiled = Counter()


@dataclasses.dataclass
class Batch:
    """Kernels that wait to be compiled for one target, each with its source and its test."""

    target: object
    waiting: list = dataclasses.field(default_factory=list)
    seen: set = dataclasses.field(default_factory=set)

    def add(self, kernel, test):
        kernel = map_to_hardware(kernel, self.target.lanes)
        source = print_kernel(kernel)
        if source not in self.seen:
            self.seen.add(source)
            self.waiting.append((kernel, source, test))

    def flush(self):
        entries, self.waiting = self.waiting, []
        if not entries:
            return
        try:
            self.compile(entries)
        except (ToolchainError, AssertionError):
            for kernel, source, test in entries:
                try:
                    self.compile([(kernel, source, test)])
                except (ToolchainError, AssertionError) as error:
                    pytest.fail(f"{kernel.name}, from {test}, fails on {self.target.name}: {error}")
            raise
        compiled[self.target.name] += len(entries)

    def compile(self, entries):
        parts = [
            f"namespace n{number} {{\n{source.replace(KERNEL_NAME, f'k{number}')}}}\n"
            for number, (_, source, _) in enumerate(entries)
        ]
        binary = self.target.compile_source("".join(parts), contract=False).binary
        if self.target.name.startswith("gfx"):
            metadata = amd_metadata(binary)
            for number, (kernel, _, _) in enumerate(entries):
                assert_launcher_fits(kernel, self.target, metadata[f"k{number}"])


def fits_a_gpu(kernel):
    """One test of the CPU back end has more local memory than AMD allows a thread."""
    arrays = [array for array in kernel.arrays() if array.space is Space.LOCAL]
    return sum(array.shape[0].value * array.dtype.itemsize for array in arrays) < 2**17


class Collector:
    """Notes kernels during a test. They are compiled after it, so that it does not notice."""

    def __init__(self, patch):
        self.batches = [Batch(installed_target(name)) for name in ONE_IN]
        self.executables, self.others, self.last = [], [], None
        self.is_tiled_for_cpu = False
        initialise, load, tiled = Executable.__init__, CpuDevice.load, TiledKernel.__call__

        def note_tiled(kernel, *arguments):
            self.is_tiled_for_cpu = Placement.warps is not True  # See `tiled_for_warps`.
            try:
                return tiled(kernel, *arguments)
            finally:
                self.is_tiled_for_cpu = False

        def note_executable(executable, function, target, *options):
            initialise(executable, function, target, *options)
            if not target.capabilities.own_memory:
                self.executables.append((function, options))
                self.last = executable.lowered.kernel

        def note_load(device, kernel):
            if kernel is not self.last and not self.is_tiled_for_cpu:
                self.others.append(kernel)
            return load(device, kernel)

        patch.setattr(Executable, "__init__", note_executable)
        patch.setattr(CpuDevice, "load", note_load)
        patch.setattr(TiledKernel, "__call__", note_tiled)

    def after(self, test):
        gpu = target_named("gfx942")
        first = zlib.crc32(test.encode()) % SAMPLE
        sample, others = self.executables[first::SAMPLE], self.others[first::SAMPLE]
        kernels = [Executable(f, gpu, *options).lowered.kernel for f, options in sample] + others
        self.executables, self.others = [], []
        for number, kernel in enumerate(filter(fits_a_gpu, kernels)):
            lot = zlib.crc32(f"{test} {number}".encode())
            for batch in self.batches:
                if lot % ONE_IN[batch.target.name] == 0:
                    batch.add(kernel, test)
        self.flush(BATCH)

    def flush(self, at_least=0):
        for batch in self.batches:
            if len(batch.waiting) >= at_least:
                batch.flush()


@pytest.fixture(scope="session")
def _collector():
    with pytest.MonkeyPatch.context() as patch:
        collector = Collector(patch)
        yield collector
    collector.flush()


@pytest.fixture(autouse=ALL_TARGETS)
def _cross_compiled(request, _collector):
    yield
    _collector.after(request.node.nodeid)


def pytest_sessionfinish(session):
    if hasattr(session.config, "workeroutput"):
        session.config.workeroutput["compiled"] = dict(compiled)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    compiled.update(getattr(node, "workeroutput", {}).get("compiled", {}))


def pytest_terminal_summary(terminalreporter):
    counts = ", ".join(f"{count} for {name}" for name, count in compiled.items()) or "none"
    advice = "" if ALL_TARGETS else " (set REFLUENT_TEST_ALL_TARGETS=1; see docs/amd.md)"
    terminalreporter.write_line(f"The tests' kernels compiled for other targets: {counts}{advice}")
