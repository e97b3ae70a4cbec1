"""Data sources, beyond what the parity suite holds against Caffe."""

import os
import shutil
from pathlib import Path

import cv2
import h5py
import numpy as np
import pytest
import torch

import caffelike
from caffelike.data import hdf5_rows
from caffelike.data.database import all_records, open_database, write_database
from caffelike.errors import InputError
from tests.nets import classify, data, dummy, layer
from tests.parity.source_cases import SOURCES, fed, hdf5, source
from tests.workspace import colour_images, png


def listing(folder):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.iterdir()}


class TestLevelDB:
    def test_it_gives_the_records_that_leveldb_does_and_changes_nothing(self, leveldb_with_history):
        folder, expected = leveldb_with_history
        assert {".ldb", ".log"} <= {path.suffix for path in folder.iterdir()}
        before, database = listing(folder), open_database(str(folder))
        assert list(all_records(database)) == expected
        assert len(database) == len(expected)
        records, following, wraps = database.read(expected[-2][0], 3)
        assert (records, following, wraps) == ([*expected[-2:], expected[0]], expected[1][0], 1)
        assert listing(folder) == before

    def test_leveldb_reads_what_we_write(self, tmp_path, monkeypatch):
        plyvel = pytest.importorskip("plyvel")
        # So many tables that the manifest needs several blocks.
        monkeypatch.setattr("caffelike.data.leveldb.writer._BLOCK_SIZE", 1000)
        monkeypatch.setattr("caffelike.data.database._BYTES_PER_WRITE", 2000)
        records = [(b"%08d" % n + b"k" * 400, bytes([n]) * n) for n in range(250)]
        write_database(str(tmp_path / "db"), records, "leveldb")
        assert list(all_records(open_database(str(tmp_path / "db")))) == records
        database = plyvel.DB(str(tmp_path / "db"), paranoid_checks=True)
        assert list(database.iterator(verify_checksums=True)) == records
        assert database.get(records[77][0]) == records[77][1]
        database.close()

    def test_the_train_and_test_nets_may_share_one(self, project):
        project.write(data("level_train").replace("backend: LMDB", "") + classify("data"))
        assert "Test net output" in project.train(test_iter=1, test_interval=1)

    @pytest.mark.parametrize(
        ("name", "backend", "advice"),
        [("colour", "", "LMDB"), ("level_train", "backend: LMDB", "LEVELDB")],
    )
    def test_the_wrong_backend(self, project, name, backend, advice):
        project.write(data(name).replace("backend: LMDB", backend) + classify("data"))
        before = listing(Path("data", name))
        assert f"set backend to {advice}" in project.refusal()
        assert listing(Path("data", name)) == before

    def test_an_empty_one(self, tmp_path):
        write_database(str(tmp_path / "db"), [], "leveldb")
        with pytest.raises(InputError, match="db: it holds no records"):
            open_database(str(tmp_path / "db"))


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
@pytest.mark.parametrize("name", ["colour", "level_train"])
def test_a_database_needs_no_write_permission(project, name):
    folder = shutil.copytree(Path("data", name), project.folder / "db")
    for path in [*folder.iterdir(), folder]:
        path.chmod(0o555)
    # The modules that the child needs are loaded before it gives up root's rights.
    expected = open_database(f"data/{name}").read(b"", 3)
    project.folder.chmod(0o755)
    if (child := os.fork()) == 0:
        try:
            if os.getuid() == 0:
                os.setuid(65534)
            os._exit(0 if open_database("db").read(b"", 3) == expected else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    folder.chmod(0o755)


class TestImageLists:
    NAMES = ("a.png", "b c.png", "sub/caf\u00e9.png")

    @pytest.fixture(autouse=True)
    def images(self, project):
        Path("sub").mkdir()
        self.pixels = colour_images(3, 4, 5, seed=0)
        for name, image in zip(self.NAMES, self.pixels, strict=True):
            Path(name).write_bytes(png(image))
        project.write(source("ImageData", "image_data_param", 'source: "list.txt" batch_size: 3'))

    def load(self, content, phase="TRAIN"):
        Path("list.txt").write_bytes(content.encode() if isinstance(content, str) else content)
        return caffelike.load_net("net.prototxt", phase)()

    @pytest.mark.parametrize(
        "form",
        [
            "{} 0\n{} 1\n{} -2",
            "\ufeff{} 0\r\n{} 1\r\n{} -2\r\n",
            "{}\t0\r{}\t1\r{}\t-2\r",
            "\n{}  0 \n\n \n  {} +1\t\n{} -2.0\n\n",
        ],
    )
    @pytest.mark.parametrize("slash", ["/", "\\"])
    def test_a_list_as_people_save_it(self, project, form, slash):
        batch = self.load(form.format(*self.NAMES).replace("/", slash))
        assert batch["data"].tolist() == self.pixels.tolist()
        assert batch["label"].tolist() == [0, 1, -2]
        assert project.command("convert-imageset", "./", "list.txt", "db").code == 0
        project.write(data("x", 3, "").replace("data/x", "db"))
        torch.testing.assert_close(dict(caffelike.load_net("net.prototxt")()), dict(batch))

    @pytest.mark.parametrize(
        ("content", "message"),
        [
            ("a.png 0\na.png cat", "list.txt:2: the label 'cat' is not a whole number"),
            ("a.png 2.7", "the label '2.7'"),
            ("a.png 0\n\na.png", "list.txt:3: 'a.png' needs a space and a label"),
            ("a.png", "needs a space and a label"),
            ("a.png 0".encode("utf-16"), "UTF-16"),
            ("\n", "list.txt: the file is empty"),
        ],
    )
    def test_an_unclear_list(self, project, content, message):
        with pytest.raises(InputError, match=message):
            self.load(content)
        result = project.command("convert-imageset", "./", "list.txt", "db")
        assert result.code == 1
        assert message in result.last_line
        assert not Path("db").exists()

    def test_a_list_without_labels_serves_for_testing(self, caplog):
        assert self.load("a.png\n", "TEST")["label"].tolist() == [0, 0, 0]
        assert "has no labels" in caplog.text

    def test_a_missing_image_is_found_before_training(self):
        with pytest.raises(InputError, match=r"list\.txt: 'gone\.png' is not found"):
            self.load("a.png 0\n" * 99 + "gone.png 1")

    def test_a_file_that_is_no_image(self):
        with pytest.raises(InputError, match=r"net\.prototxt: it is not an image"):
            self.load("a.png 0\nnet.prototxt 1")

    def test_a_cut_jpeg_is_named(self, caplog):
        content = cv2.imencode(".jpg", colour_images(1, 64, 64, 0)[0].T)[1].tobytes()
        Path("cut.jpg").write_bytes(content[: len(content) // 2])
        assert self.load("cut.jpg 0")["data"].shape == (3, 3, 64, 64)
        assert "cut.jpg is cut short" in caplog.text

    def test_paths_of_another_machine(self, project):
        Path("list.txt").write_text("".join(f"/gone/{name} 1\n" for name in self.NAMES))
        for path_map in ({"/gone": "."}, None):
            batch = caffelike.load_net("net.prototxt", path_map=path_map)()
            assert batch["data"].tolist() == self.pixels.tolist()


class TestHDF5:
    def test_a_large_file_is_read_batch_by_batch_with_the_same_result(self, project, monkeypatch):
        project.write(SOURCES["hdf5-files-shuffled"].net)
        project.train(snapshot_prefix="held")
        monkeypatch.setattr(hdf5_rows, "MOST_HELD_VALUES", 0)
        project.train()
        assert project.bytes_of("run_iter_4.caffemodel") == project.bytes_of(
            "held_iter_4.caffemodel"
        )

    @pytest.mark.parametrize(
        ("datasets", "message"),
        [
            ({"data": [[1]], "labels": [1]}, "no dataset 'label', only ['data', 'labels']"),
            ({"data": [[1]], "label": [1, 2]}, "the same number of rows"),
            ({"data": [[1]], "label": [1]}, "its rows differ from those of data/rows0.h5"),
            ({"data": [[1]], "label": [b"cat"]}, "not numbers"),
        ],
    )
    def test_a_bad_file_is_found_before_training(self, project, datasets, message):
        with h5py.File("bad.h5", "w") as file:
            file.update(datasets)
        Path("list.txt").write_text("data/rows0.h5\r\nbad.h5\r\n")
        project.write(fed(hdf5("x", "batch_size: 1").replace("data/x", "list")).net)
        refusal = project.refusal()
        assert "layer 'data': bad.h5: " in refusal
        assert message in refusal

    def test_output_gathers_every_batch_and_spares_an_old_file(self, project):
        Path("out.h5").write_text("old")
        block = 'hdf5_output_param { file_name: "out.h5" }'
        project.write(data(transform="") + layer("HDF5Output", "out", "data label", "", block))
        project.train(display=0, max_iter=2)
        with h5py.File("out.h5", locking=False) as file:
            assert np.array_equal(file["data"], colour_images(11, 12, 10, seed=1)[:8])
            assert file["label"].shape == (8, 1, 1, 1)
        assert project.bytes_of("out.h5.bak1") == b"old"

    def test_a_snapshot_takes_slashes_in_names_but_no_name_twice(self, project):
        net = dummy("data", (2, 3)) + dummy("label", (2,), "value: 1") + classify("data")
        project.write(net.replace('name: "scores"', 'name: "a/b"'))
        project.train(snapshot_format="HDF5")
        assert "No weights" not in project.train("-weights", "run_iter_4.caffemodel.h5")
        project.write(net.replace('name: "scores"', 'name: "loss"'))
        result = project.attempt(snapshot_format="HDF5")
        assert "a name of its own" in result.last_line
        assert "Iteration" not in result.log


def test_memory_data_goes_round_what_it_is_fed(project):
    settings = "batch_size: 2 channels: 1 height: 1 width: 3"
    project.write(source("MemoryData", "memory_data_param", settings))
    assert "MemoryData has no data" in project.refusal()
    net, images = caffelike.load_net("net.prototxt"), np.arange(12.0).reshape(4, 1, 1, 3)
    with pytest.raises(InputError, match="whole batches"):
        net.layers.data.feed(images[:3], np.arange(3))
    net.layers.data.feed(images, np.arange(4))
    for start in (0, 2, 0):
        batch = net()
        assert batch["data"].tolist() == images[start : start + 2].tolist()
        assert batch["label"].tolist() == [[[[start]]], [[[start + 1]]]]


def test_colour_noise_follows_the_pixels_covariance_and_leaves_the_crops(project):
    assert project.command("compute-image-mean", "data/sample/train_lmdb", "--pca=grey").code == 0
    assert "reads images of 1 channels" in project.refusal("--pca-noise=grey")
    mixing = np.array([[1, 0, 0], [0.8, 0.2, 0], [0.5, 0, 0.5]])
    images = np.einsum("dc,nchw->ndhw", mixing, colour_images(9, 6, 6, 0)).astype(np.uint8)
    records = [(b"%d" % n, caffelike.data.datum.encode(image, 0)) for n, image in enumerate(images)]
    write_database("db", records)
    assert project.command("compute-image-mean", "db", "--pca=pca.json").code == 0
    project.write(data("x", 4000, "crop_size: 2 mirror: true scale: 2").replace("data/x", "db"))
    plain, noisy = (
        caffelike.load_solver("solver.prototxt", pca_noise=file).net()["data"]
        for file in (None, "pca.json")
    )
    shifts = (noisy - plain).flatten(2) / 2
    assert shifts.std(2).max() < 1e-4
    pixels = np.cov(images.transpose(1, 0, 2, 3).reshape(3, -1) / 255, bias=True)
    expected = (0.1 * 255) ** 2 * pixels @ pixels
    # Four standard errors of a variance, from 4000 draws.
    assert np.cov(shifts[:, :, 0].T) == pytest.approx(expected, abs=0.09 * expected.max())
