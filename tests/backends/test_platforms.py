"""Other systems and GPUs, as far as they can be simulated or compiled for here."""

import math
import os
import shutil
import subprocess
import sys

import pytest
import torch
from support.cpu_toolchains import use_toolchain

import refluent as rf
from refluent import simt
from refluent.backends import cache
from refluent.backends.cpu import threads, toolchain
from refluent.backends.cpu.toolchain import Toolchain, find_toolchain, zig_command
from refluent.backends.cuda.target import CudaTarget, Nvrtc, find_nvrtc
from refluent.compiler.errors import ToolchainError

needs_zig = pytest.mark.skipif(not zig_command(), reason="needs ziglang")
KERNEL = 'extern "C" __global__ void add(double* x) { atomicAdd(x, 1.0); }'


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("REFLUENT_CACHE_DIR", str(tmp_path / "cache"))


def waiting_sum(x, flag, total):
    while simt.atomic.add(flag, 0, 0):
        pass
    tile, t = simt.shared.array(8, x.dtype), simt.threadIdx.x
    tile[t] = math.exp(x[t]) * math.lgamma(x[t] + 3) + x[t] % 0.3
    simt.syncthreads()
    simt.atomic.add(total, 0, tile[7 - t] + round(x[t]))


@needs_zig
@pytest.mark.parametrize(
    ("target", "magic"),
    [
        ("aarch64-linux-gnu", b"\x7fELF"),
        ("aarch64-macos", b"\xcf\xfa\xed\xfe"),
        ("x86_64-windows-gnu", b"\x64\x86"),
    ],
)
def test_the_cpu_s_code_compiles_for_other_systems(target, magic, monkeypatch):
    use_toolchain(monkeypatch, "plain")
    sources, compile = [threads.runtime_source(4)], Toolchain.compile
    with monkeypatch.context() as patch:
        patch.setattr(Toolchain, "compile", lambda *a: (sources.append(a[1]), compile(*a))[1])
        x, total = torch.rand(8, requires_grad=True), torch.zeros(1)
        simt.jit(waiting_sum)[1, 8](x, torch.zeros(1, dtype=torch.int32), total)
        total.backward()
    other = Toolchain((*zig_command(), "-c", "-target", target), 4)
    sources = [x for x in sources if "RF_LANES 4" in x]
    assert len(sources) >= 3
    assert all(other.compile(x, ("-O1",)).startswith(magic) for x in sources)


@pytest.mark.usefixtures("empty_cache")
def test_the_cache_on_windows_serves_its_user_alone(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.delattr(os, "geteuid")

    def as_user(name, code):
        cache._secret.cache_clear()  # As in a new process.
        monkeypatch.setattr(cache, "user_cache_folder", lambda _: str(tmp_path / name))
        return cache.cached(("key",), lambda: code)

    assert as_user("first", b"code") == b"code"
    next(cache.directory().glob("*.refluent")).chmod(0o666)
    assert as_user("first", b"built again") == b"code"
    assert as_user("second", b"its own") == b"its own"


def test_a_compiler_s_path_keeps_its_backslashes_on_windows(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr(shutil, "which", str)
    monkeypatch.setenv("CC", r'"C:\Program Files\gcc.exe" -IC:\include')
    assert find_toolchain.__wrapped__().command[:2] == (
        r"C:\Program Files\gcc.exe",
        r"-IC:\include",
    )


@pytest.mark.parametrize(("status", "chosen"), [(0, "/usr/bin/gcc"), (2, "zig")])
def test_apple_s_stub_is_no_compiler(status, chosen, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(shutil, "which", "/usr/bin/{}".format)
    monkeypatch.setattr(subprocess, "run", lambda a, **_: subprocess.CompletedProcess(a, status))
    monkeypatch.setattr(toolchain, "zig_command", lambda: ["zig", "cc"])
    assert find_toolchain.__wrapped__().command[0] == chosen


def test_a_stock_layer_runs_when_the_compiler_fails(monkeypatch):
    def fail(*_):
        raise ToolchainError("out of cheese")

    monkeypatch.setattr(Toolchain, "compile", fail)
    ours, theirs, x = rf.GRU(13, 19), torch.nn.GRU(13, 19), torch.randn(40, 3, 13)
    theirs.load_state_dict(ours.state_dict())
    torch.testing.assert_close(ours(x), theirs(x))


@pytest.fixture
def old_nvrtc(empty_cache, monkeypatch):
    try:
        find_nvrtc()
    except ToolchainError:
        pytest.skip("needs NVRTC")
    monkeypatch.setattr(Nvrtc, "architectures", lambda _: ["sm_75", "sm_80"])


@pytest.mark.usefixtures("old_nvrtc")
def test_a_gpu_that_nvrtc_does_not_know():
    def binary(name):
        return CudaTarget(name).compile_source(KERNEL).binary

    assert binary("sm_89") == binary("sm_80")
    assert b".target sm_80" in binary("sm_90")
    with pytest.raises(ToolchainError, match=r"too old: it is sm_52.*at least sm_75"):
        binary("sm_52")


@pytest.mark.usefixtures("old_nvrtc")
def test_a_kernel_runs_from_ptx(gpu):
    @simt.jit
    def triple(x):
        x[simt.grid(1)] *= 3.0625

    triple.forall(5)(x := torch.ones(5, device=gpu))
    assert x.tolist() == [3.0625] * 5
