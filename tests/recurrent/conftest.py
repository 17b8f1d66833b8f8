import pytest
import torch
from support.recurrences import interpret_programs

from refluent.recurrent import cache
from refluent.recurrent.planning.plan import Signature
from refluent.shaped.kernels import Placement


@pytest.fixture
def interpreted(monkeypatch):
    """Runs fused cells' step programs by their reference, which spares a test the C compiler."""
    interpret_programs(monkeypatch)


@pytest.fixture
def planned_for_a_gpu(monkeypatch):
    """Has the CPU interpret the step programs that a GPU's wavefront would get."""
    interpret_programs(monkeypatch, "wavefront")
    monkeypatch.setattr(Signature, "is_for_cpu", False)


@pytest.fixture
def tiled_for_warps(monkeypatch):
    """Has the CPU run the kernels that a GPU would get."""
    monkeypatch.setattr(cache, "_entries", type(cache._entries)())
    monkeypatch.setattr(Placement, "warps", True)


@pytest.fixture
def doubles():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)
