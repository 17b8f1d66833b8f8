import pytest

from refluent.compiler.passes import lowering
from refluent.simt import crowding, executable


@pytest.fixture(params=["as it is", "with the GPU's sums"])
def summing(request, device, monkeypatch):
    """Also runs, on the CPU, the passes that only GPUs get. The kernel must be a fresh one."""
    if request.param == "as it is":
        return
    if device.type != "cpu":
        pytest.skip("a GPU always has them")

    def lower(function, is_gpu):
        return lowering.lower(lowering.cooperate(function), is_gpu=is_gpu)

    monkeypatch.setattr(executable, "lower", lower)
    monkeypatch.setattr(crowding, "takes_copies", lambda target: True)
