"""The product's own old Pythons. All tests share one copy of each, in the user's cache."""

import os
from functools import cache

import pytest

from caffelike.compat import environments
from caffelike.errors import MachineError

# Some tests move the rest of the cache.
os.environ[environments.FOLDER_VARIABLE] = str(environments.folder("2.7").parent)


@cache
def _why_absent(version):
    try:
        environments.interpreter(version)
    except MachineError as error:
        return str(error)
    return ""


def old_python(version):
    """The interpreter of "2.7" or "3.6", and its variables. CI installs both before any test."""
    if reason := _why_absent(version):
        pytest.skip(reason)
    return environments.interpreter(version), environments.variables()
