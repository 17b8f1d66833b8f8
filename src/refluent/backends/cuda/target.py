"""Compiling for NVIDIA GPUs with NVRTC."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from collections.abc import Iterator, Sequence
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path

import torch

from refluent.backends.base import Compiled
from refluent.backends.cuda.yields import without_yields
from refluent.backends.gpu import GpuTarget
from refluent.backends.gpu.compiler import RuntimeCompiler, compiler_signatures
from refluent.backends.gpu.library import Library, Signatures, find_library
from refluent.compiler.errors import ToolchainError

# From here on, a name such as sm_90a unlocks the chip's own features.
_FIRST_WITH_OWN_FEATURES = 90
_OLDEST = 60  # The first that adds doubles atomically.


class Nvrtc(RuntimeCompiler):
    name = "NVRTC"
    signatures: Signatures = {  # noqa: RUF012
        **compiler_signatures("nvrtc", "CUBIN"),
        "ptx_size": ("nvrtcGetPTXSize", [c_void_p, POINTER(c_size_t)]),
        "ptx": ("nvrtcGetPTX", [c_void_p, c_char_p]),
        "architecture_count": ("nvrtcGetNumSupportedArchs", [POINTER(c_int)]),
        "architectures": ("nvrtcGetSupportedArchs", [POINTER(c_int)]),
    }

    @functools.cached_property
    def library(self) -> Library:
        # NVRTC opens this by its bare name, which works only once it is loaded.
        if builtins := find_library([self.path.parent], ["libnvrtc-builtins.so.*"]):
            ctypes.CDLL(str(builtins))
        return Library(self.path, self.signatures)

    def architectures(self) -> list[str]:
        numbers = (c_int * self.library.get("architecture_count", c_int))()
        self.library("architectures", numbers)
        specific = [f"sm_{number}a" for number in numbers if number >= _FIRST_WITH_OWN_FEATURES]
        return [f"sm_{number}" for number in numbers] + specific

    def _build(
        self, source: str, architecture: str, options: Sequence[str], product: str = "binary"
    ) -> bytes:
        """A GPU that is newer than this NVRTC gets the code of an older one.

        Machine code serves the later chips of its generation. For others the driver compiles PTX.
        """
        known = [int(x[3:]) for x in self.architectures() if x[3:].isdigit()]
        if not architecture[3:].isdigit():
            return super()._build(source, architecture, options)
        number, oldest = int(architecture[3:]), max(_OLDEST, min(known))
        if number < oldest:
            raise ToolchainError(
                f"The GPU is too old: it is {architecture}, and with NVRTC {self.version()} "
                f"kernels need at least sm_{oldest}.",
                remedy=f"Run on the CPU. From sm_{_OLDEST} on, a PyTorch for CUDA 12 will serve.",
            )
        nearest = max(x for x in known if x <= number)
        kind, product = ("sm", product) if nearest // 10 == number // 10 else ("compute", "ptx")
        options = [x.replace(architecture, f"{kind}_{nearest}") for x in options]
        return super()._build(source, f"sm_{nearest}", options, product)


@functools.cache
def find_nvrtc() -> Nvrtc:
    """PyTorch's own NVRTC, or else a toolkit's. One of PyTorch's CUDA version suits the driver."""
    major = (torch.version.cuda or "").partition(".")[0]
    for version in (major, ""):
        patterns = [f"libnvrtc.so.{version}*", f"nvrtc64_{version}*_0.dll"]
        if path := find_library(_folders(), patterns):
            return Nvrtc(path)
    raise ToolchainError(
        "NVRTC, which compiles for NVIDIA GPUs, was not found.",
        remedy="Install a CUDA build of PyTorch, or run `pip install nvidia-cuda-nvrtc`.",
    )


def _folders() -> Iterator[Path]:
    torch_folder = Path(torch.__file__).parent
    yield torch_folder / "lib"
    for packages in (torch_folder.parent, *map(Path, filter(None, sys.path))):
        yield from sorted(packages.glob("nvidia/*/lib"))
    toolkits = os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")
    for root in filter(None, (*toolkits, sys.prefix, "/usr/local/cuda")):
        yield from (Path(root, name) for name in ("lib64", "lib", "bin"))
    yield from Path("/usr/lib").glob("*-linux-gnu")


class CudaTarget(GpuTarget):
    """An NVIDIA architecture, such as `sm_90`."""

    lanes = 32
    dialect = Path(__file__).with_name("dialect.cuh")

    def __init__(self, name: str) -> None:
        self.name = name

    @property
    def compiler(self) -> Nvrtc:
        return find_nvrtc()

    def options(self, contract: bool) -> list[str]:
        return [f"--gpu-architecture={self.name}", f"--fmad={str(contract).lower()}"]

    def never_waiting(self, compiled: Compiled) -> Compiled:
        return Compiled(compiled.source, without_yields(compiled.binary, self.name))
