import runpy

from support.scripts import ROOT


def test_the_demo_learns_on_a_fused_schedule(capsys):
    assert runpy.run_path(str(ROOT / "examples" / "digits.py"))["main"](epochs=3) > 0.9
    assert capsys.readouterr().out.split()[3] in ("cpu", "block", "cluster", "grid", "stepwise")
