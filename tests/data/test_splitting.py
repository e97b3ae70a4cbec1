"""convert-imageset --validation, and what zoo takes from the data."""

import shutil
from collections import Counter
from pathlib import Path

import pytest

from caffelike.data import contents, datum
from caffelike.data.database import all_records, open_database
from caffelike.formats import prototxt
from caffelike.formats.schema import NetParameter, SolverParameter
from tests.workspace import colour_images, png, write_records

SIZES = {"ant": 40, "bee": 10, "fly": 2, "moth": 1}


@pytest.fixture
def photos(project):
    for seed, (name, count) in enumerate(SIZES.items()):
        Path("photos", name).mkdir(parents=True)
        for at, image in enumerate(colour_images(count, 4, 4, seed)):
            Path("photos", name, f"{at}.png").write_bytes(png(image))
    return project


def split(project, *flags):
    """The labels by file, of the training set and of the validation set."""
    for name in "train", "val":
        shutil.rmtree(name, ignore_errors=True)
    result = project.command("convert-imageset", "photos", *flags, "train", "--validation=val")
    assert result.code == 0, result.last_line
    return [
        {record[0][9:].decode(): datum.label_of(record, name) for record in all_records(database)}
        for name in ("train", "val")
        for database in [open_database(name)]
    ]


def test_each_class_gives_its_share_under_one_map(photos):
    train, val = split(photos)
    assert Counter(val.values()) == {0: 8, 1: 2, 2: 1}
    assert Counter((train | val).values()) == dict(enumerate(SIZES.values()))
    assert not train.keys() & val.keys()
    maps = {Path(f"{name}.labels.txt").read_text() for name in ("train", "val")}
    assert maps == {"ant\nbee\nfly\nmoth\n"}
    assert Counter(split(photos, "--validation-share=0.9")[1].values()) == {0: 36, 1: 9, 2: 1}


def test_only_the_seed_moves_an_image_to_the_other_set(photos):
    _, val = split(photos)
    assert split(photos, "--gray", "--noshuffle")[1] == val
    assert split(photos, "--seed=2")[1] != val
    files = sorted(Path("photos").glob("*/*"), reverse=True)
    lines = [f"{f.parent.name}/{f.name} {list(SIZES).index(f.parent.name)}\n" for f in files]
    Path("list.txt").write_text("".join(lines))
    assert split(photos, "list.txt")[1] == val


def test_copies_of_a_file_stay_in_one_set(photos):
    shutil.copytree("photos/ant", "photos/ant/again")
    shutil.copytree("photos/bee", "photos/fly/misfiled")
    train, val = ({Path("photos", name).read_bytes() for name in part} for part in split(photos))
    assert len(val) >= 10
    assert not train & val


@pytest.mark.parametrize(
    "flags", ["--validation=./train", "--validation=photos", "--validation=val --check_size"]
)
def test_a_failure_leaves_neither_database(photos, flags):
    Path("photos/ant/large.png").write_bytes(png(colour_images(1, 5, 5, 0)[0]))
    assert photos.command("convert-imageset", "photos", "train", *flags.split()).code
    assert not [*Path().glob("train*"), *Path().glob("val*")]


def zoo(project, line, shapes, count=10):
    for name, labels in {"train": [0, 6], "val": [1] * count}.items():
        images = [colour_images(1, *shape[1:], 0)[0][: shape[0]] for shape in shapes] * len(labels)
        write_records(name, map(datum.encode, images, labels))
    return project.command("zoo", *line.split(), "--train=train", "--test=val", "-o=m")


@pytest.mark.parametrize(
    ("line", "shapes", "expected"),
    [
        ("lenet", [(3, 40, 30)], (3, 40, 30)),
        ("resnet-8", [(3, 40, 40)], (3, 32, 32)),
        ("resnet-8", [(1, 64, 48)], (1, 64, 48)),
        ("resnet-8", [(3, 24, 30), (3, 40, 24)], (3, 24, 24)),
        ("resnet-8 --nocrop", [(3, 40, 40)], (3, 40, 40)),
        ("resnet-8 --input-size 56", [(1, 64, 64)], (1, 56, 56)),
    ],
)
def test_zoo_takes_the_classes_and_the_size_from_the_data(project, line, shapes, expected):
    assert zoo(project, line, shapes).code == 0
    deploy = prototxt.read("m/deploy.prototxt", NetParameter)
    assert tuple(deploy.layer[0].input_param.shape[0].dim[1:]) == expected
    assert deploy.layer[-2].inner_product_param.num_output == 7
    assert project.command("check", "m/solver.prototxt").code == 0


@pytest.mark.parametrize(("count", "batch"), [(120, 120), (1001, 91), (211, 1), (7, 7)])
def test_zoo_counts_each_test_image_once(project, count, batch):
    zoo(project, "perceptron", [(1, 2, 2)], count)
    net = prototxt.read("m/train_val.prototxt", NetParameter)
    [iterations] = prototxt.read("m/solver.prototxt", SolverParameter).test_iter
    assert (net.layer[1].data_param.batch_size, iterations) == (batch, count / batch)


@pytest.mark.parametrize(
    ("line", "shapes", "problem"),
    [
        ("lenet --classes 5", [(1, 28, 28)], "--classes is 5, but the data has 7"),
        ("lenet --input-size 32", [(1, 28, 28)], "cannot give an input of 1 x 32 x 32"),
        ("lenet", [(1, 28, 28), (1, 30, 28)], "--resize_height"),
    ],
)
def test_zoo_refuses_what_the_data_contradicts(project, line, shapes, problem):
    assert problem in zoo(project, line, shapes).last_line


def test_zoo_lowers_no_class_count_on_part_of_the_labels(project, monkeypatch):
    monkeypatch.setattr(contents, "_MOST_BYTES_READ", 1)
    assert "Taking 10 classes" in zoo(project, "lenet", [(1, 28, 28)]).log
