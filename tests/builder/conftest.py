import pytest

from prebake.builder.executors.processes import Processes


@pytest.fixture
def one_process(monkeypatch):
    """Where a second worker would show nothing more, since each takes seconds to import torch."""
    monkeypatch.setattr("prebake.builder.executors.Processes", lambda devices: Processes(devices[:1]))
    return {"workers": 2, "device": "cpu"}
