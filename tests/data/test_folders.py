"""Data sets made from a folder for each class, and their label maps."""

import os
import shutil
from pathlib import Path

import pytest

import caffelike
from caffelike.data import datum
from caffelike.data.database import all_records, open_database
from tests.nets import classify, layer
from tests.workspace import colour_images, png, run_caffe

[PIXELS] = colour_images(1, 4, 4, seed=0)


def put(*names, content=png(PIXELS)):  # noqa: B008
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content)


def convert(project, line):
    result = project.command("convert-imageset", "--noshuffle", *line.split())
    assert result.code == 0, result.last_line
    return [line.partition("] ")[2] for line in result.log.splitlines() if line[0] == "W"]


def labels_in(database):
    records = all_records(open_database(database))
    return {os.fsdecode(record[0][9:]): datum.decode(record, "")[1] for record in records}


def reading(database, phase, label="label"):
    block = f'data_param {{ source: "{database}" backend: LMDB batch_size: 1 }}'
    tops = "data label" if label == "label" else f"more {label}"
    return layer("Data", label, "", tops, f"{block} include {{ phase: {phase} }}")


class TestImages:
    FOUND = ("cat/1.jfif", "cat/2", "cat/3.php", "cat/deep/4.PNG", "dog/linked/5.png", "fox/5.png")

    @pytest.fixture(autouse=True)
    def folders(self, project):
        put(*(f"root/{name}" for name in self.FOUND[:4]), "elsewhere/5.png")
        Path("root/dog").mkdir()
        Path("root/dog/linked").symlink_to("../../elsewhere")
        Path("root/fox").symlink_to("../elsewhere")

    @pytest.mark.parametrize("flags", ["", "--encoded", "--encoded --gray"])
    def test_any_name_and_linked_folders(self, project, flags):
        assert convert(project, f"root db {flags}") == []
        assert labels_in("db") == dict(zip(self.FOUND, [0, 0, 0, 0, 1, 2], strict=True))

    @pytest.mark.caffe
    def test_caffe_makes_the_same_records_from_a_list(self, project):
        convert(project, "root db")
        Path("list.txt").write_text("".join(map("{} {}\n".format, self.FOUND, "000012")))
        run_caffe(project.folder, ["root/", "list.txt", "caffes"], "convert_imageset")
        ours, caffes = (list(all_records(open_database(name))) for name in ("db", "caffes"))
        assert ours == caffes

    def test_all_that_is_left_out_is_named(self, project):
        put("root/loose.png", "root/cat/.6.png")
        put("root/__MACOSX/cat/._1.jpg", "root/bee/notes.txt", content=b"text")
        Path("root/cat/up").symlink_to("..")
        Path("root/dog/unmounted").symlink_to("../../absent")
        assert sorted(convert(project, "root db")) == [
            "Left out files outside the classes' folders: root/loose.png",
            "Left out files that are not images: root/bee/notes.txt, root/dog/unmounted",
            "Left out folders without images, which are no classes: root/__MACOSX, root/bee",
            "Left out hidden files and folders: root/__MACOSX/cat/._1.jpg, root/cat/.6.png",
            "Left out links to folders that hold them: root/cat/up",
        ]
        assert Path("db.labels.txt").read_text() == "cat\ndog\nfox\n"
        assert tuple(labels_in("db")) == self.FOUND

    def test_an_image_of_a_kind_that_cannot_be_read_fails_the_command(self, project):
        put("root/cat/phone.HEIC", content=b"\0\0\0\x18ftypheic")
        result = project.command("convert-imageset", "root", "db")
        assert (result.code, "db lacks 1 of the 7 images" in result.last_line) == (1, True)


class TestLabelMaps:
    TESTS = " test_iter: 1 test_interval: 1"
    DISAGREE = "1 is 'b' in train_db.labels.txt, but 'c' in val_db.labels.txt"

    @pytest.fixture(autouse=True)
    def databases(self, project):
        put(*(f"{folder}/0.png" for folder in ("train/a", "train/b", "train/c", "val/a", "val/c")))
        convert(project, "train train_db")
        self.net = reading("train_db", "TRAIN") + reading("val_db/", "TEST") + classify("data")
        project.write(self.net, project.SOLVER + self.TESTS)

    @pytest.mark.parametrize("text", ["a\nb\nc\n", "\ufeffa\r\nb \r\nc", "\na\nb\nc\n\n"])
    def test_a_given_map_keeps_the_numbers(self, project, text):
        Path("map.txt").write_bytes(text.encode())
        convert(project, "val val_db --labels map.txt")
        assert labels_in("val_db") == {"a/0.png": 0, "c/0.png": 2}
        assert Path("val_db.labels.txt").read_text() == "a\nb\nc\n"
        project.train()

    def test_names_that_are_spelled_in_other_ways(self, project):
        gbk = os.fsdecode("\u732b".encode("gbk"))
        put("one/b/0.png", "one/caf\u00e9/0.png", f"one/{gbk}/0.png")
        put("two/cafe\u0301/0.png", f"two/{gbk}/0.png")
        convert(project, "one one_db")
        convert(project, "two two_db --labels one_db.labels.txt")
        assert list(labels_in("two_db").values()) == [1, 2]

    @pytest.mark.parametrize(
        ("text", "message"),
        [
            ("a\nC\n", "it has no class 'c', which is a folder of val; did you mean 'C'?"),
            ("a\nc\nc\n", "2 classes have the name 'c'"),
            ("a\n\nc\n", "a blank line between two classes"),
        ],
    )
    def test_a_map_that_does_not_fit(self, project, text, message):
        Path("map.txt").write_text(text)
        result = project.command("convert-imageset", "val", "val_db", "--labels", "map.txt")
        assert (result.code, f"map.txt: {message}" in result.last_line) == (1, True)
        assert not list(Path().glob("val_db*"))

    @pytest.mark.parametrize(
        "line",
        [
            "check solver.prototxt",
            "train --solver solver.prototxt",
            "sweep --solver solver.prototxt --dry-run -o out",
            "zoo lenet --train train_db --test val_db -o out",
        ],
    )
    def test_commands_stop_when_the_maps_disagree(self, project, line):
        convert(project, "val val_db")
        result = project.command(*line.split())
        assert result.code == 1
        assert self.DISAGREE in result.log + result.printed
        assert not Path("out").exists()

    def test_the_map_of_a_linked_database_is_found(self, project):
        convert(project, "val store")
        Path("val_db").symlink_to("store")
        with pytest.raises(caffelike.InputError, match=r"but 'c' in .*store\.labels\.txt"):
            caffelike.load_solver("solver.prototxt")

    def test_a_last_class_that_is_missing_moves_no_label(self, project):
        shutil.move("val/c", "val/b")
        convert(project, "val val_db")
        project.train()

    def test_a_second_task_has_classes_of_its_own(self, project):
        convert(project, "val val_db --labels train_db.labels.txt")
        put("colours/c/0.png", "colours/red/0.png")
        convert(project, "colours colour_db")
        project.write(reading("colour_db", "TRAIN", "colour") + self.net)
        project.train()
        convert(project, "val twin_db")
        project.write(reading("twin_db", "TRAIN", "twin") + self.net)
        assert "the label maps disagree" in project.refusal()
