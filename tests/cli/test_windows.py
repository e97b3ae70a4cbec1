"""What can be tried of Windows on any system."""

import ast
import os
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from caffelike import errors, load_net
from caffelike.experiments.sweep.store import locked_by_worker
from tests.workspace import ROOT

POSIX_ONLY = {
    *["curses", "fcntl", "grp", "posix", "pty", "pwd", "readline", "resource", "termios", "tty"],
    *(f"os.{name}" for name in ["fork", "getuid", "killpg", "mkfifo", "pread", "setsid", "uname"]),
    *(f"signal.SIG{name}" for name in ["ALRM", "CHLD", "HUP", "KILL", "PIPE", "QUIT", "USR1"]),
}
# These serve old Pythons, which are refused first on any system but Linux.
FOR_LINUX = ["pycaffe.bridge", "pycaffe.engine", "pycaffe.remote"]
SWEEP = "sweep --solver solver.prototxt --seed 1,2 -o out"


def names_in(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            yield f"{node.value.id}.{node.attr}"


def test_the_package_names_nothing_that_only_posix_has():
    planted = "import fcntl\nfrom os import fork\nsignal.SIGHUP"
    assert POSIX_ONLY.intersection(names_in(planted)) == {"fcntl", "os.fork", "signal.SIGHUP"}
    package = ROOT / "caffelike"
    exempt = {package / f"{name.replace('.', '/')}.py" for name in FOR_LINUX}
    exempt |= {package / "compat/environments.py", *package.glob("pycaffe/client/**/*.py")}
    paths = set(package.rglob("*.py")) - exempt
    assert not [(p, n) for p in paths for n in names_in(p.read_bytes()) if n in POSIX_ONLY]


@pytest.fixture
def windows(monkeypatch):
    monkeypatch.setattr(errors, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.delattr(signal, "SIGHUP", raising=False)
    monkeypatch.delattr(os, "sysconf", raising=False)
    for name in ["fcntl", *(f"caffelike.{name}" for name in FOR_LINUX)]:
        monkeypatch.setitem(sys.modules, name, None)


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("shim out", "shim"),
        (f"{SWEEP} --jobs 2", "sweep with several --jobs or GPUs"),
        ("train --solver solver.prototxt --device cpu,cpu", "train on several devices"),
    ],
)
def test_what_cannot_work_says_so_by_name(project, windows, line, name):
    result = project.command(*line.split())
    assert (result.code, os.path.exists("out")) == (4, False)
    assert f" {name} does not work on Windows" in result.last_line


def test_training_and_a_sweep_of_one_job_work(project, windows):
    project.train()
    assert project.command(*SWEEP.split()).code == 0


def test_a_python_layer_for_our_own_python_works(project, windows, monkeypatch):
    Path("twice.py").write_text(
        "import caffe\n"
        "class Twice(caffe.Layer):\n"
        "    def reshape(self, bottom, top): top[0].reshape(1)\n"
        "    def forward(self, bottom, top): top[0].data[...] = 2 * int(f'{self.param_str}')\n"
    )
    block = 'python_param { module: "twice" layer: "Twice" param_str: "21" }'
    Path("twice.prototxt").write_text(f'layer {{ name: "t" type: "Python" top: "t" {block} }}')
    monkeypatch.syspath_prepend(".")
    assert load_net("twice.prototxt", device="cpu")()["t"].item() == 42


def test_a_worker_of_a_killed_sweep_keeps_the_folder(project):
    with locked_by_worker("out", 1):
        assert "another sweep is running" in project.command(*SWEEP.split()).last_line
    assert project.command(*SWEEP.split(), "--dry-run").code == 0
