"""Installing an old Python. A tiny installer stands in for conda-forge and PyPI."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from caffelike.compat import environments
from tests.old_pythons import FOLDER, old_python
from tests.projects.files import write

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="they are built for Linux")

# It says that it has started, and goes on once the pipe `go` is closed.
INSTALLER = """mkdir -p $0/lib/python2.7/site-packages $0/bin; ln -s /bin/true $0/bin/python
echo x >> $0/installs; echo x >> installs; echo > started; cat go"""
FIRST_RUN = f"""from caffelike.compat import environments as e
import logging; logging.basicConfig(level="INFO")
e._require_builds = lambda version: None
e._installers = lambda version: [["sh", "-c", {INSTALLER!r}, str(e.folder(version))]]
print(e.interpreter("2.7"))"""


@pytest.fixture
def folder(project, monkeypatch):
    monkeypatch.setenv(environments.FOLDER_VARIABLE, "pythons")
    return environments.folder("2.7")


@pytest.fixture
def start(folder):
    for name in ("started", "go"):
        os.mkfifo(name)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return lambda: subprocess.Popen([sys.executable, "-c", FIRST_RUN], **pipes)


def test_two_first_runs_install_once(folder, start):
    first = start()
    Path("started").read_text()
    second = start()
    assert "Waiting for another process" in second.stderr.readline()
    Path("go").write_text("")
    (printed, log), (also_printed, _) = first.communicate(), second.communicate()
    assert printed == also_printed == f"{folder}/bin/python\n"
    assert "downloads about" in log
    assert Path("installs").read_text() == "x\n"


def test_a_killed_run_is_waited_for_and_begun_again(folder, start):
    with start() as first:
        Path("started").read_text()
        first.send_signal(signal.SIGKILL)
    assert not environments.is_ready("2.7")
    second = start()
    assert "Waiting for another process" in second.stderr.readline()  # Its installer lives on.
    Path("go").write_text("")
    Path("started").read_text()
    Path("go").write_text("")
    second.communicate()
    assert environments.is_ready("2.7")
    assert (folder / "installs").read_text() == "x\n"


def test_a_failed_download_gives_one_message_and_leaves_nothing(project, folder, monkeypatch):
    fails = ["sh", "-c", f"mkdir {folder}; echo 'ERROR: no route'; echo more; exit 1"]
    monkeypatch.setattr(environments, "_require_builds", lambda version: None)
    monkeypatch.setattr(environments, "_installers", lambda version: [fails])
    write({"main.py": "print 1"})
    result = project.command("run", "main.py")
    assert (result.code, folder.exists()) == (4, False)
    assert "installed: no route. With a connection" in result.last_line
    assert "`caffelike env create 2.7`" in result.last_line


def test_a_platform_without_builds(project, folder, monkeypatch):
    monkeypatch.setattr(environments.platform, "machine", lambda: "aarch64")
    result = project.command("env", "create", "3.6")
    assert (result.code, result.log.count("\n")) == (4, 1)
    assert "--python PATH" in result.log


def test_showing_and_removing(project, folder):
    write({folder / "caffelike-ready": ""})
    shown = f"Python 2.7 is {folder}/bin/python\nPython 3.6 is not installed\n"
    assert project.command("env").printed == shown
    assert project.command("env", "remove", "2.7").printed == "Python 2.7 is not installed\n"
    assert not folder.exists()


def test_adding_a_package_keeps_the_others_versions(project, folder):
    pip = """#!/bin/sh
[ $4 = list ] && echo numpy==1.11.3 six==1.0 other==2 || { cat $7; echo "$9"; } > seen"""
    write({folder / "caffelike-ready": "", folder / "bin/python": pip})
    (folder / "bin/python").chmod(0o755)
    assert project.command("env", "add", "2.7", "Six>1").code == 0
    assert Path("seen").read_text() == "numpy==1.11.3\nSix>1\n"


@pytest.mark.parametrize("version", environments.PACKAGES)
def test_the_real_one_has_the_modules_that_check_counts_on(version):
    python, _ = old_python(version)
    assert python.is_relative_to(FOLDER)
    names = set(os.listdir(python.parents[1] / f"lib/python{version}/site-packages"))
    wanted = set(environments.MODULES) - {"lmdb"}
    assert not {name for name in wanted if not {name, f"{name}.py"} & names}
