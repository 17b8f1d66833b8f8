"""The GPU compilers that tests use without a GPU, and what AMD's says about the code it made."""

import os
import struct

import pytest

from refluent.backends import target_named
from refluent.backends.gpu.faults import FAULTS_LAYOUT
from refluent.backends.gpu.launch import layout_of
from refluent.compiler.c_printer import checks
from refluent.compiler.errors import ToolchainError

ALL_TARGETS = os.environ.get("REFLUENT_TEST_ALL_TARGETS") == "1"


def missing(reason):
    """Skips the test, or fails it where every toolchain is meant to be installed."""
    (pytest.fail if ALL_TARGETS else pytest.skip)(reason)


def installed_target(name):
    target = target_named(name)
    try:
        target.compiler.version()
    except ToolchainError as error:
        missing(" ".join(str(error).splitlines()))
    return target


def amd_metadata(binary):
    """What an AMD code object records about each of its kernels, by name."""
    import msgpack  # Every test loads this module, and only those with AMD's compiler need it.

    owner = b"AMDGPU\0\0"
    start = binary.index(owner)
    _, size, _ = struct.unpack_from("<III", binary, start - 12)  # The header of an ELF note.
    note = msgpack.unpackb(binary[start + len(owner) :][:size])
    return {entry[".name"]: entry for entry in note["amdhsa.kernels"]}


def assert_launcher_fits(kernel, target, metadata):
    """The launcher packs each argument where the code expects it, for warps of the right width."""
    layout = layout_of(kernel)
    packed = [(0, struct.calcsize(FAULTS_LAYOUT))] if checks(kernel) else []
    for end in range(len(layout) - len(kernel.params), len(layout)):
        size = struct.calcsize(layout[end])
        packed.append((struct.calcsize(layout[: end + 1]) - size, size))
    explicit = [x for x in metadata.get(".args", ()) if not x[".value_kind"].startswith("hidden")]
    assert packed == [(x[".offset"], x[".size"]) for x in explicit]
    assert metadata[".wavefront_size"] == target.lanes
    assert metadata[".max_flat_workgroup_size"] == 1024
    assert metadata[".group_segment_fixed_size"] <= 16
