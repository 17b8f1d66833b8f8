"""A few random kernels. `PYTHONPATH=tests python -m support.random_kernels 0 1000` runs more."""

import math
import re
from dataclasses import replace

import pytest
import torch
from support.gpu_toolchains import installed_target
from support.language import define
from support.random_kernels.checks import Disagreement, check
from support.random_kernels.generator import generate
from support.random_kernels.program import NUMBERS
from support.random_kernels.variations import vary
from support.scripts import run_python


@pytest.mark.parametrize("seed", [2, 3, 4, 5, 6, 8, 35])
def test_every_way_of_running_a_random_kernel_agrees(seed, device):
    check(vary(generate(seed), seed), device, seed)


@pytest.mark.parametrize("seed", [20458, 20511])
def test_kernels_that_nvidias_compiler_gets_wrong_if_it_sees_their_truncations(seed, gpu):
    check(generate(seed), gpu, seed)


@pytest.mark.parametrize("seed", [801089, 801708])
def test_kernels_that_nvidias_compiler_gets_wrong_if_they_yield(seed, gpu):
    check(vary(generate(seed), seed), gpu, seed, only="reverse mode")


def keeps_half_of_a_minimum(binary):
    """Whether sm_90 code has a VIMNMX, and soon after it a PRMT that copies half of its result."""
    return any(
        binary[at] == 0x48 and binary[at + 2] == copy[1][0]
        for copy in re.finditer(rb"\x16..(.)\x10\x76\0\0", binary, re.DOTALL)
        for at in range(copy.start() - 128, copy.start(), 16)
    )


def test_hiding_truncations_spares_a_minimum_from_the_assemblers_mistake():
    target, program = installed_target("sm_90"), generate(20458)
    tensors = [x.laid_out(x.draw(torch.Generator())) for x in program.arguments]
    kernel = define(program.source, math=math)
    compiled = kernel.compile(*tensors, *NUMBERS.values(), target="sm_90")
    assert not keeps_half_of_a_minimum(compiled.binary)
    if target.compiler.version() == "13.0":
        seen = compiled.source.replace("#define RF_HAS_LOW_WORD", "")
        options = ["-std=c++17", *target.options(contract=False)]
        assert keeps_half_of_a_minimum(target.compiler.compile(seen, "sm_90", options))


def test_a_race_does_not_pass():
    program = generate(0)
    racing = replace(program, source=program.source.replace("result[i] =", "result[0] = i +"))
    with pytest.raises(Disagreement, match="interpreter"):
        check(racing, "cpu", 0)


def test_the_command_for_long_runs():
    assert (
        "{'agreed': 1}"
        in run_python("-m", "support.random_kernels", 84, 1, "--only", "values").stdout
    )
