"""The stepwise schedule's kernels, through each vendor's real compiler."""

import pytest
import torch
from support.gpu_toolchains import amd_metadata, assert_launcher_fits, installed_target
from support.step_programs import EXAMPLES, attention

from refluent.compiler.capabilities import GPU
from refluent.compiler.passes.optimise import optimise
from refluent.compiler.pipeline import lower
from refluent.recurrent.schedules.stepwise.addresses import writer_kernel
from refluent.recurrent.schedules.stepwise.kernels import build_kernels
from refluent.recurrent.schedules.stepwise.layout import StepwiseLayout


@pytest.mark.parametrize("name", ["sm_90", "gfx942"])
def test_kernels_compile(name):
    target = installed_target(name)
    layout = StepwiseLayout(attention(300, torch.bfloat16).program, lambda dtype: dtype, 132)
    for function in (writer_kernel(), *(kernel.function for kernel in build_kernels(layout))):
        kernel = lower(optimise(function), GPU).kernel
        binary = target.compile(kernel).binary
        assert binary.startswith(b"\x7fELF")
        if name.startswith("gfx"):
            (metadata,) = amd_metadata(binary).values()
            assert_launcher_fits(kernel, target, metadata)


@pytest.mark.parametrize("write", EXAMPLES)
def test_kernels_are_lowered_for_a_gpu_though_their_grid_has_no_bounds(write):
    layout = StepwiseLayout(write(1100, torch.float32).program, lambda dtype: dtype, 132)
    for kernel in build_kernels(layout):
        lowered = lower(optimise(kernel.function), GPU)
        assert set(lowered.params) <= set(kernel.function.params)
        assert any(op.name == "store" for op in lowered.kernel.body.walk())
