import signal

import pytest

from caffelike.compat import project as projects
from tests.pycaffe.conftest import default_threads  # noqa: F401


@pytest.fixture(autouse=True)
def no_open_projects(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))
    monkeypatch.setattr(projects, "_opened", {})
    handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, handler)
