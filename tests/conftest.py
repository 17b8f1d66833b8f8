import gc

import pytest
import torch

pytest_plugins = ["support.cross_compiling", "support.other_gpus"]

DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]


def pytest_collection_finish():
    """Spares the collector of cycles from searching every imported module again and again."""
    gc.freeze()


@pytest.fixture(params=DEVICES)
def device(request):
    """Runs a test once on every device present."""
    return torch.device(request.param)


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return torch.device("cuda")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
