import os
import shutil

import pytest

from caffelike.paths import Paths
from tests import nets


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("/old/data/db", "/fast/db"),
        ("/old/nets/a.prototxt", "new/nets/a.prototxt"),
        ("/old", "new"),
        ("/older/db", "/older/db"),
        ("x/old/db", "x/old/db"),
        ("D:\\caffe\\data\\db", "win/data/db"),
        ("D:/caffe/data/", "win/data/"),
    ],
)
def test_the_longest_whole_prefix_is_mapped(written, expected):
    paths = Paths({"/old/": "new", "/old/data": "/fast", "D:\\caffe": "win"})
    assert paths.mapped(written) == expected


def test_path_map_reaches_every_path_of_a_run(project):
    project.train()
    net = nets.data(transform='mean_file: "data/colour.binaryproto" scale: 0.01')
    net += nets.dense("hidden", "data", 6) + nets.classify("hidden")
    project.write(net.replace('"data/', '"/gone/db/'))
    log = project.train(
        "--path-map=/gone=.", "--path-map", "/gone/db=data",
        net="/gone/net.prototxt", weights="/gone/run_iter_4.caffemodel",
        snapshot_prefix="/gone/out/a",
    )  # fmt: skip
    assert "Finetuning from ./run_iter_4.caffemodel" in log
    assert os.path.exists("out/a_iter_4.caffemodel")


def test_an_absent_input_is_looked_for_beside_the_file_that_names_it(project, data_folder):
    moved = project.folder / "moved"
    shutil.copytree(data_folder / "colour", moved / "db")
    (moved / "train.prototxt").write_text(nets.PERCEPTRON.replace("data/colour", "examples/x/db"))
    (moved / "s.prototxt").write_text(project.SOLVER.replace("net.prototxt", "train.prototxt"))
    result = project.command("train", "-solver", "moved/s.prototxt")
    assert result.code == 0
    assert "examples/x/db is not there; using moved/db" in result.log
    assert os.path.exists("run_iter_4.caffemodel")


def test_the_working_folder_comes_first(project):
    os.mkdir("moved")
    shutil.copy("solver.prototxt", "moved")
    (project.folder / "moved/net.prototxt").write_text("not a net")
    assert project.command("train", "-solver", "moved/solver.prototxt").code == 0


@pytest.mark.parametrize(
    ("prefix", "expected"),
    [("", "solver"), ("models", "models/solver"), ("new/", "new/solver"), ("a/b/c", "a/b/c")],
)
def test_snapshot_prefix(project, prefix, expected):
    os.mkdir("models")
    project.train(snapshot_prefix=prefix)
    assert os.path.exists(f"{expected}_iter_4.solverstate")
