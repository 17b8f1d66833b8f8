import pytest
from support.recurrences import interpret_programs


@pytest.fixture
def interpreted(monkeypatch):
    """Runs fused cells' step programs by their reference, which spares a test the C compiler."""
    interpret_programs(monkeypatch)
