"""Runs the Python in the README and the manual. The blocks of one page share a namespace."""

import doctest
import inspect
import math
import re
import runpy
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import refluent as rf
from refluent import simt

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    script = tmp_path / "page.py"
    script.write_text("\n".join(BLOCK.findall(page.read_text())))
    monkeypatch.chdir(tmp_path)
    assert runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]


# These show a line from inside a kernel, or from among other launches.
FRAGMENTS = {"Duplicated", "grad", "value_and_grad"}


def names_for_examples(module):
    """What an example may take as given."""
    model, x = rf.Dense(3, 1), torch.randn(4, 3)
    optimizer, data = torch.optim.SGD(model.parameters(), 0.1), [(x, x[:, :1])]
    rf.save("run.safetensors", {"model": model, "optimizer": optimizer, "step": 7})
    modules = {"np": np, "torch": torch, "nn": torch.nn, "F": torch.nn.functional, "math": math}
    training = {"model": model, "optimizer": optimizer, "data": data, "loader": data}
    training |= {"loss": lambda m, x, y: (m(x) - y).square().mean(), "validation_loss": lambda _: 1}
    arrays = {"x": torch.ones(5, requires_grad=True), "y": torch.empty(5), "array": np.ones(5)}
    return modules | vars(rf) | vars(module) | training | arrays | {"rf": rf, "simt": simt}


def test_the_docstrings_examples_run_and_give_what_they_show(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner(Shown())
    for module in (rf, rf.losses, rf.tree, simt):
        for name in sorted(set(module.__all__) - FRAGMENTS):
            if ">>>" in (text := inspect.getdoc(getattr(module, name)) or ""):
                given = names_for_examples(module)
                with warnings.catch_warnings(action="ignore"):
                    runner.run(doctest.DocTestParser().get_doctest(text, given, name, None, 0))
    assert runner.tries > 80
    assert not runner.failures


class Shown(doctest.OutputChecker):
    """An example need not show its output."""

    def check_output(self, want, got, flags):
        return not want or super().check_output(want, got, flags)
