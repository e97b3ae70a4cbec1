"""Data that changes under a run. `pycaffe/scripts/rewriting.py` has what needs no waiting."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import wait
from pathlib import Path

import h5py
import pytest

import caffelike
from caffelike.data import hdf5_rows
from caffelike.data.database import open_database, write_database
from tests.parity.source_cases import source
from tests.pycaffe.reference import run_real

IMAGES = source("ImageData", "image_data_param", 'source: "list.txt" batch_size: 1')
# What Caffe's passes get, if the image is given the value n just before pass n.
SEEN = [0, 0, 0, 0, 2, 3, 4, 5]
PICTURE = b"P5 1 1 255 "


@pytest.fixture
def image_list(project):
    Path("image.pgm").write_bytes(PICTURE + b"\0")
    Path("list.txt").write_text("image.pgm 0")
    project.write(IMAGES)


def test_images_are_read_as_far_ahead_as_in_caffe(image_list):
    net, seen = caffelike.load_net("net.prototxt", "TRAIN"), []
    for value in range(1, 9):
        wait(net.graph.steps[0].layer.batches._ahead)
        Path("image.pgm").write_bytes(PICTURE + bytes([value]))
        seen.append(net()["data"].max().item())
    assert seen == SEEN


@pytest.mark.caffe
def test_how_far_ahead_caffe_reads(project, image_list):
    code = f"""import caffe, pathlib, time
net = caffe.Net("net.prototxt", caffe.TRAIN)
for value in range(1, 9):
    time.sleep(0.3)
    pathlib.Path("image.pgm").write_bytes({PICTURE} + bytes([value]))
    print(int(net.forward()["data"].max()))"""
    assert list(map(int, run_real(project.folder, "python", "-c", code).stdout.split())) == SEEN


def write_rows(name, data):
    with h5py.File(name, "w") as file:
        file.update({"data": data, "label": [0] * len(data)})


def hdf5_net(project, names):
    write_rows("a.h5", [[1], [2]]), write_rows("b.h5", [[3]])
    Path("list.txt").write_text(names)
    project.write(source("HDF5Data", "hdf5_data_param", 'source: "list.txt" batch_size: 1'))
    return caffelike.load_net("net.prototxt", "TRAIN")


def test_an_hdf5_file_whose_rows_have_changed_in_size(project):
    net = hdf5_net(project, "a.h5 b.h5")
    net()
    write_rows("b.h5", [[3, 4]])
    with pytest.raises(caffelike.InputError, match=r"b\.h5: .* its rows differ"):
        net()


def test_an_hdf5_file_that_is_too_large_to_hold_must_not_change(project, monkeypatch):
    monkeypatch.setattr(hdf5_rows, "MOST_HELD_VALUES", 0)
    net = hdf5_net(project, "a.h5")
    assert net()["data"].item() == 1
    os.replace("b.h5", "a.h5")
    with pytest.raises(caffelike.InputError, match=r"a\.h5: it has changed while it was read"):
        net()


def test_an_lmdb_that_is_written_to_stops_its_reader(project):
    write_database("db", [(b"a", b"1")])
    database = open_database("db")
    os.utime("db/data.mdb")
    assert database.read(b"", 1)[0] == [(b"a", b"1")]
    code = "import lmdb\nwith lmdb.open('db').begin(write=True) as t: t.put(b'b', b'2')"
    subprocess.run([sys.executable, "-c", code], check=True)
    for _ in range(2):
        with pytest.raises(caffelike.InputError, match="db was written to during the run"):
            database.read(b"", 1)
        assert len(open_database("db")) == 2


def test_a_leveldb_that_is_replaced_stops_its_reader(project):
    write_database("db", [(b"a", b"1")], "leveldb")
    database = open_database("db")
    shutil.rmtree("db")
    write_database("db", [(b"a", b"2")], "leveldb")
    with pytest.raises(caffelike.InputError, match="db: it was replaced during the run"):
        database.read(b"", 1)


def test_a_new_lmdb_may_get_the_inode_of_an_old_lock_file(project):
    for name in "ab":
        write_database(name, [(b"key", name.encode())])
    first = open_database("a")
    os.replace("a/lock.mdb", "b/lock.mdb")
    assert [db.read(b"", 1)[0][0][1] for db in (first, open_database("b"))] == [b"a", b"b"]


def test_an_lmdb_is_read_on_while_others_change_only_its_length(project):
    write_database("db", [(b"a", b"1")])
    database = open_database("db")
    size = database.opened.size
    for map_size in 1 << 26, 1 << 16:
        code = (
            f"import lmdb\nwith lmdb.open('db', {map_size}, writemap=True).begin(write=True): pass"
        )
        subprocess.run([sys.executable, "-c", code], check=True)
        assert os.path.getsize("db/data.mdb") == map_size
        assert database.read(b"", 1)[0] == [(b"a", b"1")]
        assert open_database("db").opened.size == size


def test_an_lmdb_that_is_cut_short_stops_its_reader(project):
    write_database("db", [(b"a", b"1")])
    database = open_database("db")
    os.truncate("db/data.mdb", 0)
    with pytest.raises(caffelike.InputError, match="db was written to during the run"):
        database.read(b"", 1)
