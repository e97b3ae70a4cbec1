import os
import shutil
import signal
import sys
import zlib
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis.internal.conjecture import providers

from caffelike import glog
from caffelike.cli.main import run
from caffelike.compat import cache, environments, interpreters
from caffelike.data import feeds
from caffelike.formats.kinds import KINDS
from caffelike.layers import base
from caffelike.net.capture import tape
from caffelike.pycaffe import process
from caffelike.pycaffe.client.caffelike_startup import patching
from caffelike.solvers import runner
from tests import nets, old_pythons, simulated_gpu, without_lmdb, workspace

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")
# Hypothesis also draws constants from the modules imported so far, which no seed can fix.
providers.is_local_module_file = lambda path: False
# A shell starts a background job with SIGINT ignored, and the tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)

if not workspace.is_installed("lmdb"):
    sys.modules["caffelike.data.lmdb"] = without_lmdb

SCRIPTS = workspace.ROOT / "tests/pycaffe/scripts"
NEEDS = {
    "caffe": (workspace.CAFFE_PREFIX, "CAFFE_PREFIX does not name an installation of real Caffe"),
    "cuda": (torch.cuda.is_available(), "there is no GPU"),
    "leveldb": (workspace.HAS_LEVELDB, "cramjam or google-crc32c is not installed"),
    "opencv": (workspace.OPENCV4_PYTHON, "OPENCV4_PYTHON does not name a Python with OpenCV 4"),
    "shared": (workspace.SHARED.is_dir(), "../shared, which holds the corpus, is absent"),
}


def pytest_addoption(parser):
    parser.addoption(
        "--simulate-gpu", action="store_true", help="Run the tests marked cuda on CPU tensors."
    )
    parser.addoption("--share", metavar="K/N", help="Run share K, from 0, of N equal shares.")


def pytest_collection_modifyitems(config, items):
    """A test's name decides its share, so adding a test moves no other."""
    if share := config.getoption("share"):
        index, count = map(int, share.split("/"))
        items[:] = [item for item in items if zlib.crc32(item.nodeid.encode()) % count == index]


def pytest_runtest_setup(item):
    for marker, (present, reason) in NEEDS.items():
        is_simulated = marker == "cuda" and item.config.getoption("simulate_gpu")
        if item.get_closest_marker(marker) and not (present or is_simulated):
            pytest.skip(reason)


@pytest.fixture(autouse=True)
def simulation(request):
    with pytest.MonkeyPatch.context() as monkeypatch:
        if request.config.getoption("simulate_gpu") and request.node.get_closest_marker("cuda"):
            simulated_gpu.simulate(monkeypatch)
        yield


@pytest.fixture(autouse=True)
def untouched_process(monkeypatch, tmp_path_factory):
    """Undo what scripts, Python layers and plug-ins do to the process."""
    modules, numpy_names, types = set(sys.modules), dict(vars(np)), dict(base.LAYER_TYPES)
    kinds = dict(KINDS)
    monkeypatch.setenv(environments.FOLDER_VARIABLE, str(old_pythons.FOLDER))
    monkeypatch.setattr(cache, "home", lambda: tmp_path_factory.getbasetemp() / "cache")
    monkeypatch.setattr(interpreters, "_in_use", {})
    monkeypatch.setattr(process, "state", process.State())
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    if guard := sys.modules.get("lmdb._envid"):
        monkeypatch.setattr(guard, "env_keys", guard.env_keys)
    for name in ("PYTHONPATH", "CAFFELIKE_DEVICE", "CAFFELIKE_PATH_MAP"):
        monkeypatch.setenv(name, os.getenv(name, ""))
    monkeypatch.setenv(environments.SETTINGS, "{}")
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.setattr(glog.logger, "propagate", True)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    level = glog.logger.level
    with np.printoptions():
        yield
    feeds._wait_for_all()  # Or a reader would go on in the next test's folder.
    patching.undo()
    glog.logger.setLevel(level)
    for name in set(sys.modules) - modules:
        file = getattr(sys.modules[name], "__dict__", {}).get("__file__") or ""
        is_users = file.startswith((str(tmp_path_factory.getbasetemp()), str(SCRIPTS)))
        if is_users or name.partition(".")[0] == "caffe":
            del sys.modules[name]
    for name in vars(np).keys() - numpy_names.keys():
        if not isinstance(vars(np)[name], type(np)):
            delattr(np, name)
    vars(np).update(numpy_names)
    base.LAYER_TYPES.clear()
    base.LAYER_TYPES.update(types)
    KINDS.clear()
    KINDS.update(kinds)


@pytest.fixture
def tapes(monkeypatch):
    """Those that have been made. Each net gets one for its second pass."""
    made = []

    def taped(*arguments):
        made.append(tape.taped(*arguments))
        return made[-1]

    monkeypatch.setenv("CAFFELIKE_DEVICE", "cpu")  # Only there, and most solvers ask for a GPU.
    monkeypatch.setattr(runner, "taped", taped)
    monkeypatch.setattr(runner, "_PASSES_BEFORE_TAPING", 1)
    return made


@pytest.fixture
def graph_replays(monkeypatch):
    """Each CUDA graph, as often as it has been replayed."""
    replay, graphs = torch.cuda.CUDAGraph.replay, []

    def counted(graph):
        graphs.append(id(graph))
        replay(graph)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", counted)
    return graphs


@pytest.fixture(scope="session")
def data_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    workspace.make_data(folder)
    shutil.copytree(workspace.ROOT / "tests/parity/recorded/by_caffe", folder / "by_caffe")
    return folder


@dataclass
class Result:
    code: int
    log: str
    printed: str

    @property
    def last_line(self):
        return self.log.splitlines()[-1]


class Project:
    """A user's Caffe project in the working folder."""

    SOLVER = 'net: "net.prototxt" base_lr: 0.01 lr_policy: "fixed" max_iter: 4 display: 1 '
    SOLVER += 'random_seed: 5 snapshot_prefix: "run" solver_mode: CPU'

    def __init__(self, folder, capsys):
        self.folder, self.capsys = folder, capsys
        self.write()

    def write(self, net=nets.PERCEPTRON, solver=SOLVER):
        (self.folder / "net.prototxt").write_text(net)
        (self.folder / "solver.prototxt").write_text(solver)

    def command(self, *arguments):
        code = run(list(map(str, arguments)))
        captured = self.capsys.readouterr()
        return Result(code, captured.err, captured.out)

    def attempt(self, *arguments, **fields):
        overrides = [f"--set={name}={value}" for name, value in fields.items()]
        return self.command("train", "--solver", "solver.prototxt", *arguments, *overrides)

    def train(self, *arguments, **fields):
        result = self.attempt(*arguments, **fields)
        assert result.code == 0, result.last_line
        return result.log

    def refusal(self, *arguments, code=1, **fields):
        """The one message with which the run ends."""
        result = self.attempt(*arguments, **fields)
        assert result.code == code, result.last_line
        assert [line for line in result.log.splitlines() if line[:1] == "F"] == [result.last_line]
        return result.last_line.partition("] ")[2]

    def bytes_of(self, name):
        return (self.folder / name).read_bytes()


@pytest.fixture
def project(tmp_path, data_folder, monkeypatch, capsys):
    (tmp_path / "data").symlink_to(data_folder)
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path, capsys)


@pytest.fixture(scope="session")
def leveldb_with_history(tmp_path_factory):
    """Written by LevelDB itself: tables on several levels, a log, overwrites and deletions."""
    plyvel = pytest.importorskip("plyvel")
    folder, random = tmp_path_factory.mktemp("level") / "db", np.random.RandomState(0)
    database = plyvel.DB(str(folder), create_if_missing=True, write_buffer_size=1 << 16)
    for round_ in range(4):
        with database.write_batch() as batch:
            for key in (b"key%04d" % number for number in random.randint(200, size=120)):
                if random.rand() < 0.2:
                    batch.delete(key)
                else:
                    batch.put(key, random.bytes(random.randint(20)) * random.randint(1, 150))
        if round_ == 1:
            database.compact_range()
    records = list(database)
    database.close()
    return folder, records
