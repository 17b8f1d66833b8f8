import runpy

import pytest
from support.scripts import ROOT


@pytest.mark.filterwarnings("ignore:rf.gpu found no GPU")
def test_the_example_learns_and_saves_a_picture(tmp_path):
    image = pytest.importorskip("matplotlib.image")
    main = runpy.run_path(str(ROOT / "examples" / "autoencoder.py"))["main"]
    error, baseline = main(["--epochs", "5", "--picture", str(tmp_path / "digits.png")])
    assert error < 0.75 * baseline
    assert image.imread(tmp_path / "digits.png").shape[:2] == (2 * 60, 12 * 60)
