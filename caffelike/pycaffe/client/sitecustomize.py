"""An old Python runs this as it starts, since the folder is first on its PYTHONPATH."""

import os
import pkgutil
import sys
from importlib import import_module

FOLDER = os.path.dirname(os.path.abspath(__file__))
# The socket to the engine is for this very process, and not for those that it starts.
INHERITED = {os.getpid(): os.environ.pop("CAFFELIKE_CONNECTION", None)}


class _Finder(object):
    """Scripts put their own python/caffe first on the path, and it has no compiled module."""

    def find_module(self, name, path=None):
        return pkgutil.get_importer(FOLDER).find_module(name) if name == "caffe" else None

    def find_spec(self, name, path=None, target=None):
        return pkgutil.get_importer(FOLDER).find_spec(name) if name == "caffe" else None


def _run_the_hidden_one():
    """The user's own interpreter may have a sitecustomize too."""
    others = [entry for entry in sys.path if os.path.abspath(entry) != FOLDER]
    for file in (os.path.join(entry, "sitecustomize.py") for entry in others):
        if os.path.isfile(file):
            return import_module("runpy").run_path(file)
    return None


_run_the_hidden_one()
if sys.prefix != os.environ.get("CAFFELIKE_PREFIX") or INHERITED[os.getpid()]:
    sys.meta_path.insert(0, _Finder())
    import_module("caffelike_startup")
