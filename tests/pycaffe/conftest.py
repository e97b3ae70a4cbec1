import os
import sys
from multiprocessing import spawn

import numpy as np
import pytest

from caffelike import glog
from caffelike.layers import arrays, base
from caffelike.pycaffe import process
from tests.pycaffe import reference


@pytest.fixture(autouse=True)
def untouched_process(monkeypatch, tmp_path):
    """Undo what scripts, Python layers and plug-ins do to the process."""
    modules, numpy_names, types = set(sys.modules), dict(vars(np)), dict(base.LAYER_TYPES)
    monkeypatch.setattr(process, "state", process.State())
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    if guard := sys.modules.get("lmdb._envid"):
        monkeypatch.setattr(guard, "env_keys", guard.env_keys)
    monkeypatch.setenv("PYTHONPATH", os.getenv("PYTHONPATH", ""))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)  # One thread would hide a child's hang.
    monkeypatch.setattr(spawn, "get_preparation_data", spawn.get_preparation_data)
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.setattr(glog.logger, "propagate", True)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    level = glog.logger.level
    with np.printoptions():
        yield
    glog.logger.setLevel(level)
    for name in set(sys.modules) - modules:
        file = getattr(sys.modules[name], "__dict__", {}).get("__file__") or ""
        is_users = file.startswith((str(tmp_path), str(reference.FOLDER)))
        if is_users or name.partition(".")[0] == "caffe":
            del sys.modules[name]
    for name in vars(np).keys() - numpy_names.keys():
        if not isinstance(vars(np)[name], type(np)):
            delattr(np, name)
    vars(np).update(numpy_names)
    base.LAYER_TYPES.clear()
    base.LAYER_TYPES.update(types)


@pytest.fixture
def separate_host_memory(monkeypatch):
    """Arrays are copies of the tensors, as on a GPU."""
    monkeypatch.setattr(arrays, "on_host", lambda tensor: tensor.clone())
