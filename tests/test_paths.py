import os
import shutil

import pytest

from caffelike.errors import InputError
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


def touch(*names):
    for name in names:
        os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
        open(name, "w").close()


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("/gone/train/list.txt", "/gone/val/list.txt"),
        ("D:\\train\\list.txt", "D:\\val\\list.txt"),
        ("list.txt", "val/list.txt"),
        ("val/list.txt", "./list.txt"),
        ("/list.txt", "list.txt"),
    ],
)
def test_two_paths_never_lead_to_one_file(project, first, second):
    touch("list.txt")
    paths = Paths().named_by("solver.prototxt")
    paths.find(first)
    with pytest.raises(InputError, match=r"would both be .*list.txt; .*--path-map"):
        paths.named_by("net.prototxt").find(second)


def test_one_old_root_must_explain_all_that_is_dropped(project):
    touch("new/nets/a", "new/nets/b", "new/nets/db/b", "new/nets/c")
    paths = Paths().named_by("new/nets/solver.prototxt")
    assert paths.find("/old/nets/a") == paths.find("/old//nets/./a") == "new/nets/a"
    assert paths.named_by("new/nets/db/net").find("/old/nets/db/b") == "new/nets/db/b"
    assert paths.find("b") == "new/nets/b"
    with pytest.raises(InputError, match=r"no one old root .*--path-map"):
        paths.find("/elsewhere/c")


def test_each_project_has_an_old_root_of_its_own(project):
    touch("list.txt")
    paths = Paths()
    for written in ("/one/list.txt", "/two/list.txt"):
        assert paths.named_by("net.prototxt").find(written) == "list.txt"


def test_the_entries_of_lists_stay_apart(project):
    touch("0.png", "1.png")
    paths = Paths().named_by("net.prototxt")
    with pytest.raises(InputError, match=r"'/gone/dog/0.png' is not found.*--path-map"):
        paths.find_all(["/gone/cat/0.png", "/gone/dog/0.png"])
    assert paths.find_all(["0.png", "1.png"]) == ["0.png", "1.png"]
    with pytest.raises(InputError, match="would both be"):
        paths.find_all(["/gone/val/1.png"])


def test_no_phase_takes_the_data_of_another(project):
    project.train()
    os.symlink("data/colour", "db")
    net = nets.data("train/db", rest=nets.TRAIN_ONLY) + nets.PERCEPTRON.replace(
        nets.data(), nets.data("val/db", rest=nets.TEST_ONLY)
    )
    project.write(net)
    assert "would both be db" in project.refusal()
    test = ["test", "-model", "net.prototxt", "-weights", "run_iter_4.caffemodel"]
    assert "would both be db" in project.command(*test).last_line
    assert "would both be db" in project.command("check", "net.prototxt").printed
    project.train("--path-map=data/train=.", "--path-map=data/val=.", test_iter=1, test_interval=2)


def test_a_long_list_is_sampled_and_moved_as_a_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("caffelike.paths._MOST_CHECKED", 3)
    written = [f"/old/{number}.png" for number in range(8)]
    for number in (0, 3, 6):
        (tmp_path / f"{number}.png").touch()
    found = Paths().find_all(written, str(tmp_path))
    assert list(found) == [str(tmp_path / f"{number}.png") for number in range(8)]
    (tmp_path / "6.png").unlink()
    with pytest.raises(InputError, match=r"6\.png"):
        Paths().find_all(written, str(tmp_path))
