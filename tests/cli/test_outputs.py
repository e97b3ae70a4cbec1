"""Every place that writes a file keeps links, FIFOs and open files, and loses nothing."""

import gc
import os
import stat
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import h5py
import pytest
import torch

import caffelike
from caffelike import files
from caffelike.export.port.templates.utils import save_new
from tests.nets import dummy, layer

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs FIFOs and links")

TRAIN = "train --solver solver.prototxt"
# A command, the file that it writes, and something that the file must then hold.
WRITERS = [
    ("upgrade net.prototxt out", "out", b"InnerProduct"),
    ("draw net.prototxt -o out.dot", "out.dot", b"digraph"),
    ("compute-image-mean data/colour out", "out", b"\x18\x0c\x20\x0a"),
    ("export --model net.prototxt --random-weights -o out.onnx", "out.onnx", b"scores"),
    ("shim .", "caffe", b"#!/bin/sh"),
    (f"{TRAIN} --log out", "out", b"Optimization Done"),
    (TRAIN, "run_iter_4.caffemodel", b"InnerProduct"),
    (TRAIN, "run_iter_4.solverstate", b"run_iter_4.caffemodel"),
]


@contextmanager
def link(name):
    os.mkdir("disk")
    Path("disk/target").write_text("old")
    os.symlink("disk/target", name)
    yield Path("disk/target").read_bytes
    assert os.path.islink(name)
    assert Path("disk/target.bak1").read_text() == "old"


@contextmanager
def fifo(name):
    os.mkfifo(name)
    reader, writer = os.open(name, os.O_RDONLY | os.O_NONBLOCK), os.open(name, os.O_WRONLY)
    os.set_blocking(reader, True)
    with open(reader, "rb") as file, ThreadPoolExecutor() as pool, open(writer, "wb") as held:
        content = pool.submit(file.read)
        yield lambda: held.close() or content.result()
    assert Path(name).is_fifo()


@contextmanager
def held_open(name):
    Path(name).write_text("old")
    with open(name, "rb") as file:
        yield file.read
    assert Path(f"{name}.bak1").read_text() == "old"


@pytest.mark.parametrize("stand_in", [link, fifo, held_open])
@pytest.mark.parametrize(("line", "name", "mark"), WRITERS)
def test_what_is_not_a_plain_file_is_written_through(project, stand_in, line, name, mark):
    with stand_in(name) as read:
        result = project.command(*line.split())
        assert result.code == 0, result.log
        assert mark in read()
    assert not list(Path().rglob(".caffelike*"))


def test_a_device_stays_a_device(project):
    try:
        os.mknod("null", stat.S_IFCHR | 0o666, os.stat(os.devnull).st_rdev)
        Path("null").write_text("")
    except PermissionError:
        pytest.skip("devices cannot be made here")
    project.train("--log", "null", "--overwrite")
    assert project.command("upgrade", "net.prototxt", "null").code == 0
    assert Path("null").is_char_device()


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_redirected_stdout_keeps_what_it_held(project):
    upgrade = [sys.executable, "-m", "caffelike", "upgrade", "net.prototxt"]
    expected = project.command(*upgrade[3:]).printed.encode()
    os.symlink("/proc/self/fd/1", "stdout")
    with open("all", "ab", buffering=0) as appended:
        appended.write(b"earlier\n")
        subprocess.run([*upgrade, "stdout"], stdout=appended, check=True)
    assert project.bytes_of("all") == b"earlier\n" + expected


def test_an_empty_file_that_the_calling_process_holds_is_filled(project):
    upgrade = [sys.executable, "-m", "caffelike", "upgrade", "net.prototxt"]
    with tempfile.NamedTemporaryFile(dir=".") as file:
        subprocess.run([*upgrade, file.name], check=True)
        assert file.read() == project.command(*upgrade[3:]).printed.encode()


def test_a_temporary_file_is_filled_each_time(project):
    net = caffelike.load_net("net.prototxt")
    net.save_weights("plain")
    with tempfile.NamedTemporaryFile(dir=".") as file:
        for _ in range(2):
            net.save_weights(file.name)
            assert os.pread(file.fileno(), 1 << 20, 0) == project.bytes_of("plain")
    assert not list(Path().glob("*.bak*"))


def test_a_private_file_stays_private(project):
    Path("out").write_text("old")
    os.chmod("out", 0o600)
    files.write_whole({"out": [b"new"]})
    assert stat.S_IMODE(os.stat("out").st_mode) == 0o600


def test_a_ports_snapshots_keep_a_link(project):
    with link("run.pt"):
        save_new({"iteration": 3}, Path("run.pt"))
        assert torch.load("disk/target") == {"iteration": 3}


def test_hdf5_output_keeps_a_link_and_replaces_only_its_own_closed_file(project):
    output = layer("HDF5Output", "out", "x y", "", 'hdf5_output_param { file_name: "out.h5" }')
    project.write(dummy("x", (2, 3)) + dummy("y", (2, 1)) + output)
    with link("out.h5"):
        for _ in range(3):
            caffelike.load_net("net.prototxt")()
            gc.collect()
    assert sorted(os.listdir("disk")) == ["target", "target.bak1"]
    nets = [caffelike.load_net("net.prototxt") for _ in range(2)]
    for net in (*nets, nets[0]):
        net()
    for name, rows in {"disk/target.bak2": 4, "disk/target": 2}.items():
        with h5py.File(name, locking=False) as file:
            assert len(file["data"]) == rows


def test_a_process_backs_up_only_what_others_wrote(project):
    net = caffelike.load_net("net.prototxt")
    for spelling in ("best", "./best", os.path.abspath("best")):
        net.save_weights(spelling)
    assert not Path("best.bak1").exists()
    Path("best").write_text("another program's")
    net.save_weights("best")
    assert project.bytes_of("best.bak1") == b"another program's"


def test_two_processes_on_one_prefix_lose_nothing_and_mix_no_pair(project):
    script = """if True:
        import sys
        from caffelike.files import write_whole
        print(flush=True)
        input()
        for number in range(150):
            content = [f"{sys.argv[1]} {number}".encode()]
            write_whole({f"m{number // 10}": content, f"s{number // 10}": content}, run=str(number))
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    runs = [subprocess.Popen([sys.executable, "-c", script, n], bufsize=0, **pipes) for n in "ab"]
    for run in runs:
        run.stdout.readline()
    for run in runs:
        run.stdin.write(b"\n")
    for run in runs:
        run.communicate()
    models = {path.name[1:]: path.read_text() for path in Path().glob("m[0-9]*")}
    assert len(set(models.values())) == 300
    assert models == {path.name[1:]: path.read_text() for path in Path().glob("s[0-9]*")}


def test_a_lock_left_by_a_kill_is_broken(project, monkeypatch):
    monkeypatch.setattr(files, "_LOCK_SECONDS", 0.01)
    Path(".caffelike.lock").touch()
    files.write_whole({"out": [b"new"]})
    assert project.bytes_of("out") == b"new"
    assert not Path(".caffelike.lock").exists()


@pytest.mark.parametrize("name", ["new.prototxt", "new.PBTXT", "new.txt"])
def test_upgrade_writes_no_binary_under_a_text_name(project, name):
    project.train()
    result = project.command("upgrade", "run_iter_4.caffemodel", name)
    assert result.code == 0
    assert 'type: "InnerProduct"' in Path(name).read_text()
    assert "blobs" not in Path(name).read_text()


class TestAFullDisk:
    """A limit on the size of files stands in for it."""

    def command(self, line, limit=0, **environment):
        import resource

        with open("printed", "wb") as stdout:
            return subprocess.run(
                [sys.executable, "-B", "-m", "caffelike", *line.split()],
                stdout=stdout,
                stderr=subprocess.PIPE,
                text=True,
                env=os.environ | environment,
                preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
            )

    @pytest.mark.parametrize(
        ("line", "unbuffered", "code"),
        [("--help", "", 4), ("upgrade net.prototxt", "1", 4), ("diff log log", "", 2)],
    )
    def test_behind_stdout(self, project, line, unbuffered, code):
        project.train("--log", "log")
        done = self.command(line, PYTHONUNBUFFERED=unbuffered)
        assert (done.returncode, done.stderr.count("\n")) == (code, 1)
        assert "cannot write to stdout" in done.stderr

    @pytest.mark.parametrize("limit", [0, 10])
    def test_behind_the_temporary_folder(self, project, limit):
        project.train("--log", "log")
        done = self.command("parse-log log .", limit)
        assert (done.returncode, done.stderr.count("\n")) == (4, 1)
        assert "temporary folder" in done.stderr
