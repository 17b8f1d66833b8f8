import runpy

import pytest
from support.scripts import ROOT


def test_the_speaker_classifier_reaches_96_percent():
    example = runpy.run_path(str(ROOT / "examples" / "speakers.py"))
    if example["importlib"].util.find_spec("sktime") is None:
        pytest.skip("the data comes inside sktime")
    assert example["main"]() >= 0.96
