import pytest

from refluent.compiler import pipeline
from refluent.compiler.capabilities import GPU
from refluent.simt import executable, privatisation


@pytest.fixture(params=["as it is", "with the GPU's sums"])
def summing(request, device, monkeypatch):
    """Also runs, on the CPU, the passes that only GPUs get. The kernel must be a fresh one."""
    if request.param == "as it is":
        return
    if device.type != "cpu":
        pytest.skip("a GPU always has them")

    def lower(function, target, few_threads, *options):
        return pipeline.lower(
            pipeline.arrange_accesses(function, GPU, True), target, False, *options
        )

    monkeypatch.setattr(executable, "lower", lower)
    monkeypatch.setattr(privatisation, "takes_copies", lambda target: True)
