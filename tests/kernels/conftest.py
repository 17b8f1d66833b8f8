import pytest
from support.gpu_passes import lower_as_for_a_gpu

from refluent.simt import executable, privatisation


@pytest.fixture(params=["as it is", "with the GPU's sums"])
def summing(request, device, monkeypatch):
    """Also runs, on the CPU, the passes that only GPUs get. The kernel must be a fresh one."""
    if request.param == "as it is":
        return
    if device.type != "cpu":
        pytest.skip("a GPU always has them")

    monkeypatch.setattr(executable, "lower", lower_as_for_a_gpu)
    monkeypatch.setattr(privatisation, "takes_copies", lambda target: True)


@pytest.fixture
def gradients(monkeypatch):
    """Collects the IR of new derivatives."""
    found, make = [], executable.Executable.__init__

    def spy(self, function, *arguments):
        make(self, function, *arguments)
        found.extend([function] * any(x.shadow_of for x in function.arrays()))

    monkeypatch.setattr(executable.Executable, "__init__", spy)
    return found
