"""A script's Python runs this as it starts, since the folder is first on its PYTHONPATH."""

import os
import pkgutil
import sys
from importlib import import_module

FOLDER = os.path.dirname(os.path.abspath(__file__))
# The socket to the engine is for this very process, and not for those that it starts.
INHERITED = {os.getpid(): os.environ.pop("CAFFELIKE_CONNECTION", None)}


class _Finder(object):
    """Scripts put their own python/caffe first on the path, and it has no compiled module."""

    def __init__(self, folder):
        self._importer = pkgutil.get_importer(folder)

    def find_module(self, name, path=None):
        return self._importer.find_module(name) if name == "caffe" else None

    def find_spec(self, name, path=None, target=None):
        return self._importer.find_spec(name) if name == "caffe" else None


others = [entry for entry in sys.path if os.path.abspath(entry) != FOLDER]
# The user's own interpreter may have a sitecustomize too, which this one hides.
hidden = [os.path.join(entry, "sitecustomize.py") for entry in others]
for file in list(filter(os.path.isfile, hidden))[:1]:
    import_module("runpy").run_path(file)

if sys.prefix == os.environ.get("CAFFELIKE_PREFIX") and not INHERITED[os.getpid()]:
    sys.meta_path.insert(0, _Finder(os.path.join(os.path.dirname(FOLDER), "importable")))
elif "CAFFELIKE_ENGINE" in os.environ:
    sys.meta_path.insert(0, _Finder(FOLDER))
    import_module("caffelike_startup")
else:  # Today's script has started another Python, which may have a real Caffe.
    sys.path[:] = others
