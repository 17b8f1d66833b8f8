"""Rules about the source as a whole."""

import ast
import graphlib
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

SOURCE = Path(__file__).parent.parent / "src" / "refluent"
FILES = sorted(SOURCE.rglob("*.py"))

# A part may import itself and the parts on lower levels.
LEVELS = [
    {"compiler"},
    {"_torch_private"},
    {"backends", "tree"},
    {"runtime"},
    {"shaped"},
    {"simt", "recurrent", "layers", "losses", "gradients", "saving"},
    {"training", "_operators", "_samples"},
    {"__init__", "__main__"},
]
LEVEL = {part: level for level, parts in enumerate(LEVELS) for part in parts}


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("part", sorted(LEVEL))
def test_imports_point_one_way(part):
    files = [x for x in FILES if x.relative_to(SOURCE).parts[0].removesuffix(".py") == part]
    assert files
    for file in files:
        for name in imports(file):
            package, _, rest = name.partition(".")
            other = rest.partition(".")[0]
            assert (part, package) != ("compiler", "torch"), file
            if package == "refluent" and other in LEVEL and other != part:
                assert LEVEL[other] < LEVEL[part], f"{file} imports {name}"


def test_no_modules_import_each_other():
    modules = {".".join(x.relative_to(SOURCE.parent).with_suffix("").parts): x for x in FILES}
    graph = {
        name: {y for x in imports(file) for y in (x, x.rpartition(".")[0]) if y in modules}
        for name, file in modules.items()
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(modules)


def test_a_public_class_name_means_one_thing():
    names = [name for x in FILES for name in re.findall(r"^class ([A-Z]\w*)", x.read_text(), re.M)]
    assert [name for name, count in Counter(names).items() if count > 1] == []


def test_every_part_has_a_level():
    assert {x.relative_to(SOURCE).parts[0].removesuffix(".py") for x in FILES} == set(LEVEL)


def test_private_pytorch_interfaces_stay_in_one_module():
    private = re.compile(r"\btorch(\.\w+)*\._[A-Za-z]|\._(version|base|parameters|modules)\b")
    assert [x.name for x in FILES if private.search(x.read_text())] == ["_torch_private.py"]


def test_importing_touches_no_device_and_no_compiler():
    script = """
import sys, torch
from refluent import *
late = ("refluent.backends.cuda", "refluent.backends.hip", "torch._dynamo")
assert not torch.cuda.is_initialized()
assert not [name for name in late if name in sys.modules], sys.modules.keys() & late
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=SOURCE.parent)


def test_first_calls_import_none_of_what_takes_pytorch_seconds():
    script = """
import sys, torch, refluent as rf
xs = torch.randn(3, 2, 4, requires_grad=True)
rf.LSTM(4, 4)(xs)[0].sum().backward()
rf.Recurrence(lambda x, h: (x + h.flip(0)).softmax(0))(xs, xs[0])[0].sum().backward()
assert not sys.modules.keys() & {"sympy", "torch._dynamo"}
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=SOURCE.parent)
