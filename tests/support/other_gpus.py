"""A pytest plugin with which a newer NVIDIA GPU passes for an older one: `--as-gpu sm_75`.

Refluent then sees that chip's capability, processors and shared memory, and compiles to its PTX. So
the code that such a chip would get runs, though PyTorch and Triton still see the real GPU.
"""

import pytest
from support.chips import CHIPS

from refluent.backends.cuda import CudaDevice, target
from refluent.backends.gpu.compiler import RuntimeCompiler


def pytest_addoption(parser):
    parser.addoption("--as-gpu", choices=["sm_75", "sm_80", "sm_89"], help=__doc__.splitlines()[0])


@pytest.fixture(scope="session", autouse=True)
def _as_another_gpu(request, tmp_path_factory):
    if not (name := request.config.getoption("--as-gpu")):
        yield
        return
    chip, attribute, build = CHIPS[name], CudaDevice.attribute, target.Nvrtc._build
    described = dict(zip(("major", "minor"), chip.capability, strict=True))
    described |= {"processors": chip.processors, "shared_bytes": chip.shared_bytes}

    def as_ptx(self, source, architecture, options, product="binary"):
        if architecture != name:
            return build(self, source, architecture, options, product)
        options = [x.replace(name, name.replace("sm", "compute")) for x in options]
        return RuntimeCompiler._build(self, source, name, options, "ptx")

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REFLUENT_CACHE_DIR", str(tmp_path_factory.getbasetemp().parent / name))
        patch.setattr(CudaDevice, "attribute", lambda self, x: described.get(x, attribute(self, x)))
        patch.setattr(target.Nvrtc, "_build", as_ptx)
        yield
