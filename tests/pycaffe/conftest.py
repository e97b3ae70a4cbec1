import pytest

from caffelike.layers import arrays


@pytest.fixture
def separate_host_memory(monkeypatch):
    """Arrays are copies of the tensors, as on a GPU."""
    monkeypatch.setattr(arrays, "on_host", lambda tensor: tensor.clone())


@pytest.fixture(autouse=True)
def default_threads(monkeypatch):
    """For the processes that a test starts, since one thread would hide a hang."""
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
