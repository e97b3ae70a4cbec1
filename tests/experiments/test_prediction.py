"""`predict` gives an image the same scores in a batch as alone."""

import json
from pathlib import Path

import numpy as np
import pytest

from caffelike import load_net
from caffelike.experiments import prediction
from caffelike.net.classifier import Classifier
from tests.nets import conv, dense, given, in_place, layer
from tests.workspace import colour_images, png

FILES = [f"{at}.png" for at in range(6)]
MEASURING = in_place("BatchNorm", "a", "batch_norm_param { use_global_stats: false }")
ONE_ROW = layer("Reshape", "row", "a", rest="reshape_param { shape { dim: 1 dim: 144 } }")


@pytest.fixture
def batches(project, monkeypatch):
    for at, file in enumerate(FILES):
        Path(file).write_bytes(png(colour_images(1, 8, 8, seed=at)[0]))
    sizes, call = [], Classifier.__call__
    monkeypatch.setattr(prediction, "_MOST_IMAGES_AT_ONCE", 4)
    monkeypatch.setattr(Classifier, "__call__", lambda c, x: sizes.append(len(x)) or call(c, x))
    return sizes


def predict(project, ending, *arguments):
    project.write(given(x=[1, 3, 8, 8]) + conv("a", "x") + ending)
    load_net("net.prototxt", seed=1).save_weights("w.caffemodel", overwrite=True)
    flags = ["--model=net.prototxt", "--weights=w.caffemodel", "--scale=0.01", "--json"]
    result = project.command("predict", *flags, *arguments)
    lines = map(json.loads, result.printed.splitlines())
    return result, [[entry["score"] for entry in line["predictions"]] for line in lines]


@pytest.mark.parametrize(
    ("ending", "flags", "sizes"),
    [
        (dense("y", "a"), [], [1, 4, 2]),
        (dense("y", "a"), ["--oversample", "--resize=10"], [10, 40, 20]),
        (MEASURING + dense("y", "a"), [], [1, 4, 1, 1, 1, 1, 1]),
        (ONE_ROW + dense("y", "row"), [], [1, 4, 1, 1, 1, 1, 1]),
    ],
    ids=["plain", "oversampled", "mixes its images", "written for one image"],
)
def test_batches_change_no_score(project, batches, ending, flags, sizes):
    _, together = predict(project, ending, *flags, *FILES)
    assert batches == sizes
    alone = [predict(project, ending, *flags, file)[1][0] for file in FILES]
    np.testing.assert_allclose(together, alone, atol=1e-5)


@pytest.mark.parametrize("damaged", [2, 5])
def test_the_images_before_a_damaged_one_are_predicted(project, batches, damaged):
    Path(FILES[damaged]).write_bytes(b"no image")
    result, scores = predict(project, dense("y", "a"), *FILES)
    assert (result.code, len(scores)) == (1, damaged)
    assert FILES[damaged] in result.last_line
