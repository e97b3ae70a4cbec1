from itertools import count

import pytest

from caffelike.logs import read_log


@pytest.fixture
def saved(tmp_path):
    """Text or bytes to a file's path."""
    numbers = count()

    def save(content, name=None):
        path = tmp_path / (name or f"{next(numbers)}.log")
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.fixture
def read(saved):
    return lambda content: read_log(saved(content))
