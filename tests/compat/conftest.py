import signal

import pytest

from tests.conftest import Project
from tests.pycaffe.conftest import default_threads  # noqa: F401


@pytest.fixture
def project(tmp_path, data_folder, monkeypatch, capfd):
    """It also sees what other processes print."""
    (tmp_path / "data").symlink_to(data_folder)
    monkeypatch.chdir(tmp_path)
    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    handler = signal.getsignal(signal.SIGTERM)
    yield Project(tmp_path, capfd)
    signal.signal(signal.SIGTERM, handler)
