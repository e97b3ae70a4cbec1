"""Caffe's other programs: the same flags give the same files and lines."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from PIL import Image

import caffelike
from caffelike.data import datum
from caffelike.data.database import all_records, open_database
from caffelike.formats import prototxt
from caffelike.formats.schema import Datum, NetParameter
from tests.nets import PERCEPTRON, conv, data, dense, given, layer
from tests.parity.outcome import assert_same_log, comparable_lines
from tests.parity.source_cases import SHARING, V0, V1
from tests.workspace import colour_images, png, run_caffe


def records(path):
    return list(all_records(open_database(str(path))))


def succeed(project, line):
    result = project.command(*line.split())
    assert result.code == 0, result.log
    return result


def lines_of(log, source):
    return [line for line in comparable_lines(log) if line.startswith(source)]


@pytest.mark.caffe
class TestAgainstCaffe:
    def caffe(self, project, line):
        program, *arguments = line.split()
        return run_caffe(project.folder, arguments, program)

    @pytest.mark.parametrize("extra", ["", "debug_info: true"])
    def test_test(self, project, extra):
        project.write(SHARING + layer("Softmax", "shown", "scores") + extra)
        project.train()
        flags = "test -model net.prototxt -weights run_iter_4.caffemodel -iterations 3 -stage a"
        logs = succeed(project, flags).log, self.caffe(project, f"caffe {flags}")
        assert_same_log(*map(comparable_lines, logs))

    def test_time(self, project):
        flags = "time -model net.prototxt -iterations 2"
        logs = succeed(project, flags).log, self.caffe(project, f"caffe {flags}")
        ours, caffes = (re.sub(r"\S+ ms\.|Initial loss: \S+", "", log) for log in logs)
        assert comparable_lines(ours) == comparable_lines(caffes)

    @pytest.mark.parametrize(
        "flags",
        [
            "",
            "-gray -backend leveldb",
            "--resize_height=5 --resize_width=16 -check_size",
            "-encode_type png -resize_height 6 -resize_width 6",
        ],
    )
    def test_convert_imageset(self, project, flags):
        Path("list.txt").write_bytes(b"gone.png 1\n" + project.bytes_of("data/uneven.txt"))
        line = f"convert_imageset {flags} data/images/ list.txt"
        logs = (
            succeed(project, f"{line} ours --skip-unreadable").log,
            self.caffe(project, f"{line} db"),
        )
        assert lines_of(logs[0], "convert") == lines_of(logs[1], "convert")
        found, expected = records("ours"), records("db")
        if "png" in flags:  # The compression differs with OpenCV's version.
            found, expected = (
                [(r[0], datum.decode(r, "")[0].tolist(), datum.decode(r, "")[1]) for r in side]
                for side in (found, expected)
            )
        assert found == expected

    @pytest.mark.parametrize("name", ["sample/train_lmdb", "floats", "encoded_grey", "level_test"])
    def test_compute_image_mean(self, project, name):
        line = f"compute_image_mean -backend {'leveldb' if 'level' in name else 'lmdb'} data/{name}"
        logs = succeed(project, f"{line} ours").log, self.caffe(project, f"{line} caffes")
        assert project.bytes_of("ours") == project.bytes_of("caffes")
        assert lines_of(logs[0], "compute_image_mean.cpp:11") == lines_of(
            logs[1], "compute_image_mean.cpp:11"
        )

    def test_convert_cifar(self, project):
        rows = np.random.RandomState(0).randint(256, size=(10000, 3073), dtype=np.uint8)
        rows[:, 0] %= 10
        rows.tofile("test_batch.bin")
        for number in range(1, 6):
            os.link("test_batch.bin", f"data_batch_{number}.bin")
        os.mkdir("caffes")
        self.caffe(project, "convert_cifar_data . caffes leveldb")  # As one record of a log.
        succeed(project, "convert_cifar_data . ours lmdb")
        for part, count in {"train": 50000, "test": 10000}.items():
            ours = open_database(f"ours/cifar10_{part}_lmdb")
            caffes = open_database(f"caffes/cifar10_{part}_leveldb")
            assert len(ours) == len(caffes) == count
            assert ours.read(b"09990", 20) == caffes.read(b"09990", 20)

    def test_extract_features(self, project):
        """`c` is written over through a Flatten, and Caffe stores what is then in it."""
        flat = layer("Flatten", "f", "c") + layer("ReLU", "relu", "f", "f")
        project.write(data() + conv("c", "data") + flat + dense("y", "f"))
        project.train()
        line = (
            "extract_features run_iter_4.caffemodel net.prototxt c,y,label {0}c,{0}y,{0}l 3 leveldb"
        )
        succeed(project, line.format("our_"))
        self.caffe(project, line.format("caffe_"))
        for blob in "cyl":
            for ours, caffes in zip(records(f"our_{blob}"), records(f"caffe_{blob}"), strict=True):
                assert (ours[0], len(ours[1])) == (caffes[0], len(caffes[1]))
                found, expected = (datum.decode(record, "")[0] for record in (ours, caffes))
                assert np.linalg.norm(found - expected) <= 1e-4 * np.linalg.norm(expected)

    def test_hdf5_output(self, project):
        block = 'hdf5_output_param { file_name: "out.h5" }'
        project.write(data() + layer("HDF5Output", "out", "data label", "", block))
        line = "train -solver solver.prototxt"
        Path("solver.prototxt").write_text('net: "net.prototxt" max_iter: 1 lr_policy: "fixed"')
        logs = self.caffe(project, f"caffe {line}"), succeed(project, line).log
        assert lines_of(logs[0], "hdf5_output") == lines_of(logs[1], "hdf5_output")
        with h5py.File("out.h5", locking=False) as ours, h5py.File("out.h5.bak1") as caffes:
            assert all(np.array_equal(ours[name], caffes[name]) for name in ("data", "label"))

    @pytest.mark.parametrize(
        "text", [V0, V1, 'input: "x" input_dim: [1, 2, 3, 4]', PERCEPTRON], ids="01im"
    )
    def test_upgrade(self, project, text):
        project.write(text, "solver_type: ADAGRAD base_lr: 1e-3")
        Path("net.bin").write_bytes(prototxt.read("net.prototxt", NetParameter).SerializeToString())
        for line in [
            "upgrade_net_proto_text net.prototxt",
            "upgrade_solver_proto_text solver.prototxt",
            "upgrade_net_proto_binary net.bin",
        ]:
            succeed(project, f"{line} ours")
            self.caffe(project, f"{line} caffes")
            assert project.bytes_of("ours") == project.bytes_of("caffes")

    def test_caffe_resumes_from_our_hdf5_snapshot(self, project):
        project.write(SHARING)
        project.train(snapshot_format="HDF5", max_iter=2)
        line = "train -solver solver.prototxt -snapshot run_iter_2.solverstate.h5"
        log = self.caffe(project, f"caffe {line}")
        with h5py.File("run_iter_2.solverstate.h5", "r+") as file:
            del file["caffelike_run"]  # So that we too start the data again.
        assert_same_log(
            lines_of(succeed(project, line).log, "solver.cpp:2"), lines_of(log, "solver.cpp:2")
        )


class TestConvertImageset:
    @pytest.fixture(autouse=True)
    def classes(self, project):
        self.pixels = colour_images(12, 4, 4, seed=0)
        for index, image in enumerate(self.pixels):
            path = Path("root", ["ant", "bee fly", "wasp"][index // 4], f"{index:02}.PNG")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(png(image))
        for stray in ("root/ant/Thumbs.db", "root/ant/._00.PNG", "root/notes.txt"):
            Path(stray).write_text("stray")

    def test_a_folder_for_each_class_is_shuffled(self, project):
        succeed(project, "convert-imageset root db --seed 1")
        assert Path("db.labels.txt").read_text() == "ant\nbee fly\nwasp\n"
        indices = [int(key[-6:-4]) for key, _ in records("db")]
        assert indices != sorted(indices) == list(range(12))
        for index, record in zip(indices, records("db"), strict=True):
            image, label = datum.decode(record, "")
            assert (image.tolist(), label) == (self.pixels[index].tolist(), index // 4)

    def test_encoded_keeps_the_file(self, project):
        succeed(project, "convert-imageset root db -encoded -noshuffle")
        assert Datum.FromString(records("db")[0][1]).data == project.bytes_of("root/ant/00.PNG")

    def test_an_image_left_out_is_named_and_fails_the_command(self, project):
        Path("root/ant/00.PNG").write_text("broken")
        result = project.command("convert-imageset", "root", "db")
        assert result.code == 1
        assert "root/ant/00.PNG: it is not an image" in result.log
        assert "db lacks 1 of the 12 images" in result.last_line
        assert len(records("db")) == 11

    def test_no_database_is_replaced_or_left_half_made(self, project):
        succeed(project, "convert-imageset root db")
        before = records("db")
        assert "db already exists" in project.command("convert-imageset", "root", "db").last_line
        assert records("db") == before
        Path("root/wasp/99.png").write_bytes(png(self.pixels[0, :, 1:]))
        result = project.command("convert-imageset", "-check_size", "-noshuffle", "root", "other")
        assert "99.png is 3 x 3 x 4, but the first is 3 x 4 x 4" in result.last_line
        assert (
            "absent.txt" in project.command("convert-imageset", "root", "absent.txt", "other").log
        )
        assert not list(Path().glob("other*")) + list(Path().glob(".*part"))


class TestPredict:
    @pytest.fixture(autouse=True)
    def deployed(self, project):
        head = dense("scores", "data") + layer("Softmax", "p", "scores")
        project.write(given(data=(10, 3, 8, 8)) + head)
        self.net = caffelike.load_net("net.prototxt", seed=0)
        self.net.save_weights("w")
        self.image = colour_images(7, 12, 10, seed=5)[0]

    def predict(self, project, flags):
        return succeed(
            project, f"predict -model net.prototxt -weights w data/images/even0.png {flags}"
        ).printed

    def scores(self, project, flags):
        found = json.loads(self.predict(project, f"--json {flags}"))["predictions"]
        assert [entry["score"] for entry in found] == sorted(
            (e["score"] for e in found), reverse=True
        )
        return [entry["score"] for entry in sorted(found, key=lambda entry: entry["index"])]

    def test_images_are_prepared_as_by_a_data_layer(self, project):
        Path("fed.prototxt").write_text(
            layer(
                "ImageData", "data", "", "data label",
                'image_data_param { source: "data/from_root.txt" } transform_param { crop_size: 8 '
                'scale: 0.01 mean_file: "data/colour.binaryproto" }',
            )
        )  # fmt: skip
        expected = self.net(caffelike.load_net("fed.prototxt")()["data"])["p"][0].tolist()
        found = self.scores(project, "--mean data/colour.binaryproto --scale 0.01")
        assert found == pytest.approx(expected)

    def test_oversampling_averages_ten_crops(self, project):
        image = (self.image - np.array([100, 110, 120]).reshape(3, 1, 1)) * 0.01
        crops = [
            image[:, y : y + 8, x : x + 8] for y, x in [(0, 0), (0, 2), (4, 0), (4, 2), (2, 1)]
        ]
        batch = torch.tensor(np.array(crops), dtype=torch.float32)
        expected = self.net(torch.cat([batch, batch.flip(3)]))["p"].mean(0).tolist()
        found = self.scores(project, "--mean 100,110,120 --scale 0.01 --resize 12,10 --oversample")
        assert found == pytest.approx(expected, rel=1e-5)

    def test_labels_are_printed(self, project):
        Path("labels.txt").write_bytes(b"\xef\xbb\xbfa\r\nb\r\nc\r\nd d\r\ne\r\n")
        scores = self.scores(project, "--scale 0.01")
        lines = self.predict(project, "--scale 0.01 --labels labels.txt --top-k 1").splitlines()
        best = ["a", "b", "c", "d d", "e"][np.argmax(scores)]
        assert lines[1:] == [f'{max(scores):.4f} - "{best}"']


@pytest.mark.skipif(os.name != "posix", reason="the launchers are shell scripts")
@pytest.mark.parametrize("is_real", [False, pytest.param(True, marks=pytest.mark.caffe)])
@pytest.mark.parametrize(
    ("flag", "size"),
    [("-noencoded", (32, 16)), ("-encode_type=jpg", (32, 16)), ("-encoded", (16, 32))],
)
def test_a_photo_is_turned_where_caffe_turns_it(project, is_real, flag, size):
    tags = Image.Exif()
    tags[0x112] = 6
    Image.new("RGB", (32, 16)).save("a.jpg", exif=tags)
    Path("list.txt").write_text("a.jpg 0\n")
    if is_real:
        run_caffe(project.folder, [flag, "./", "list.txt", "db"], "convert_imageset")
    else:
        succeed(project, f"convert_imageset {flag} ./ list.txt db")
    assert datum.decode(records("db")[0], "")[0].shape == (3, *size)


def test_an_old_script_runs_through_the_launchers(project):
    Path("build/tools").mkdir(parents=True)
    Path("build/tools/caffe").write_text("the original")
    Path("click.py").write_text("raise SystemExit('the project shadows a module')")
    succeed(project, "shim build/tools")
    succeed(project, "shim build/tools")
    assert [path.read_text() for path in Path("build/tools").glob("*.bak*")] == ["the original"]
    script = """set -e
        GLOG_logtostderr=1 build/tools/convert_imageset.bin --shuffle data/images/ data/even.txt db
        build/tools/compute_image_mean -backend=lmdb db mean.binaryproto
        ./build/tools/caffe train --solver=solver.prototxt"""
    net = PERCEPTRON.replace("data/colour", "db")
    project.write(net.replace("mean_value: 120", 'mean_file: "mean.binaryproto"'))
    environment = {**os.environ, "PYTHONPATH": str(Path(caffelike.__file__).parent.parent)}
    subprocess.run(["sh", "-c", script], check=True, env=environment)
    assert Path("run_iter_4.caffemodel").exists()


def test_device_query(project):
    log = succeed(project, "device_query").log
    assert ("Total global memory" if torch.cuda.is_available() else "no CUDA GPU") in log
    assert "GPU 99 was asked for" in project.command("device_query", "-gpu", "99").last_line


def test_an_empty_file_is_not_upgraded(project):
    project.write("# Nothing.")
    result = project.command("upgrade", "net.prototxt")
    assert (result.code, result.printed) == (1, "")
    assert "net.prototxt: the file is empty" in result.last_line


def test_a_list_with_accents_needs_no_utf8_locale(project):
    Path("café.png").write_bytes(project.bytes_of("data/images/even0.png"))
    Path("list.txt").write_bytes("café.png 3".encode())
    plain = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "caffelike", "convert-imageset", "./", "list.txt", "db"]
    subprocess.run(command, env=plain, check=True, capture_output=True)
    assert open_database("db", "lmdb").read(b"", 1)[0][0][0] == "00000000_café.png".encode()
