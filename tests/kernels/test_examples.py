import runpy
from functools import partial

import pytest
from support.kernels import check_derivatives, doubles
from support.scripts import ROOT


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


@pytest.mark.parametrize(("rows", "columns"), [(5, 7), (1, 1), (67, 2)])
def test_soft_dtw_matches_plain_pytorch(rows, columns, device, soft_dtw):
    ours, plain = (partial(soft_dtw[name], gamma=0.7) for name in ("soft_dtw", "plain_soft_dtw"))
    check_derivatives(ours, plain, doubles(2, rows, 3), doubles(2, columns, 3), device=device)


def test_the_soft_dtw_average_keeps_the_peak(soft_dtw):
    assert soft_dtw["main"]() == pytest.approx(1, abs=0.1)


@pytest.fixture(scope="module")
def soft_dtw():
    return example("soft_dtw")


def test_gradient_descent_improves_the_stereo_match(tmp_path):
    pytest.importorskip("skimage")
    image = pytest.importorskip("matplotlib.image")
    errors = example("stereo")["main"](scale=4, steps=80, picture=tmp_path / "stereo.png")
    assert errors["gradient descent"] < min(3.5, errors["search"] - 0.1)
    assert image.imread(tmp_path / "stereo.png").std() > 0.1


def test_the_waveform_inversion_finds_the_lens():
    misfit, error = example("waveform")["main"](iterations=25)
    assert misfit < 0.05 and error < 0.7


def test_the_spiking_network_reads_digits():
    pytest.importorskip("sklearn")
    assert example("spiking")["main"](epochs=6) > 0.9


def test_the_beam_gives_up_its_stiffness(tmp_path):
    pytest.importorskip("matplotlib")
    found = example("soft_body")["main"](steps=150, picture=tmp_path / "beam.png")
    assert found == pytest.approx(300, rel=0.01)


def test_molecules_conserve_their_energy(tmp_path):
    pytest.importorskip("matplotlib")
    drift, exchange = example("molecules")["main"](side=8, steps=100, picture=tmp_path / "gas.png")
    assert drift < 0.02 * exchange


def test_gaussians_come_to_look_like_the_photograph(tmp_path):
    pytest.importorskip("skimage")
    pytest.importorskip("matplotlib")
    first, last = example("gaussians")["main"](64, 300, 50, picture=tmp_path / "fit.png")
    assert last > first + 10
