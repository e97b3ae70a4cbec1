"""A plug-in's fields on a built-in data layer."""

import json
from pathlib import Path

import numpy as np
import pytest

import caffelike
from caffelike.formats.kinds import KINDS
from caffelike.layers.base import VARIANTS
from tests.nets import classify, data, layer
from tests.runs import results_from
from tests.workspace import colour_images, png


@pytest.fixture(autouse=True)
def padding(monkeypatch):
    def padded(image, rng, phase, pad=0, noise=0):
        noisy = image + noise * rng.random(image.shape) * (phase == "TRAIN")
        return np.pad(noisy, [(pad, pad), (pad, pad), (0, 0)])

    for kind in "Data", "ImageData":
        monkeypatch.setitem(VARIANTS, kind, list(VARIANTS[kind]))
        monkeypatch.setitem(KINDS, kind, KINDS[kind])
        caffelike.register_transform(kind)(padded)


def test_the_function_runs_before_the_fields_that_caffe_has(project):
    [image] = colour_images(1, 4, 5, seed=0)
    Path("a.png").write_bytes(png(image))
    Path("list.txt").write_text("a.png 0")
    blocks = 'image_data_param { source: "list.txt" pad: 1 batch_size: 2 }'
    blocks += " transform_param { mean_value: 3 }"
    project.write(layer("ImageData", "data", "", "data label", blocks))
    expected = np.pad(image, [(0, 0), (1, 1), (1, 1)]) - 3.0
    np.testing.assert_array_equal(caffelike.load_net("net.prototxt")()["data"], [expected] * 2)
    project.write(layer("ImageData", "data", "", "data label", blocks.replace("pad", "pud")))
    with pytest.raises(caffelike.InputError, match="padded has no argument pud"):
        caffelike.load_net("net.prototxt")


def test_a_run_resumes_exactly_and_the_other_commands_follow(project):
    project.write(data(transform="scale: 0.01 noise: 50 pad: 1") + classify("data", 5))
    unbroken = project.train(snapshot=2)
    resumed = project.train("-snapshot", "run_iter_2.solverstate")
    assert results_from(resumed, 2) == results_from(unbroken, 2)
    checked = project.command("check", "net.prototxt", "--json")
    assert not json.loads(checked.printed)["problems"]
    assert "4x3x14x12" in project.command("check", "net.prototxt").printed
    model = "--model=net.prototxt", "--weights=run_iter_4.caffemodel"
    assert project.command("evaluate", *model).code == 0
    Path("a.png").write_bytes(png(colour_images(1, 4, 5, seed=0)[0]))
    assert "data layer's noise, pad" in project.command("predict", *model, "a.png").log
