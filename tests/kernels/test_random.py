"""A few random kernels. `PYTHONPATH=tests python -m support.random_kernels 0 1000` runs more."""

from dataclasses import replace

import pytest
from support.random_kernels.checks import Disagreement, check
from support.random_kernels.generator import generate
from support.scripts import run_python


@pytest.mark.parametrize("seed", range(2, 10))
def test_every_way_of_running_a_random_kernel_agrees(seed, device):
    check(generate(seed), device, seed)


@pytest.mark.parametrize("seed", [20458, 20511])
def test_kernels_that_nvidias_compiler_gets_wrong_if_it_sees_their_truncations(seed, gpu):
    check(generate(seed), gpu, seed)


def test_a_race_does_not_pass():
    program = generate(0)
    racing = replace(program, source=program.source.replace("result[i] =", "result[0] = i +"))
    with pytest.raises(Disagreement, match="interpreter"):
        check(racing, "cpu", 0)


def test_the_command_for_long_runs():
    assert "{'agreed': 1}" in run_python("-m", "support.random_kernels", 3, 1).stdout
