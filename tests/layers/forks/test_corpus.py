"""The corpus's nets for forks, with seeded weights."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import caffelike
from caffelike.data import datum
from caffelike.formats import binary
from tests.corpus import CORPUS, VERDICTS
from tests.layers.forks.corpus import NETS, seeded
from tests.layers.forks.opencv import assert_close, detections, run_opencv
from tests.workspace import colour_images, write_records

pytestmark = pytest.mark.shared


@pytest.mark.opencv
@pytest.mark.parametrize(("name", "contrast"), [("mobilenet-ssd", 50), ("vgg-ssd", 1)])
def test_ssd_gives_opencvs_detections(project, name, contrast):
    net, inputs = seeded(name)
    inputs["data"] *= contrast
    expected = detections(run_opencv(NETS[name].read_text(), net, inputs, "detection_out"))
    assert (
        len(set(expected[:, 2])) == len(expected) > 9
    )  # Among tied scores, rounding would choose.
    assert_close(detections(net(**inputs)["detection_out"].numpy()), expected)


@pytest.mark.opencv
@pytest.mark.parametrize(
    ("name", "scores"), [("se-resnet", "classifier"), ("xception", "classifier")]
)
def test_a_classifier_gives_opencvs_scores(project, name, scores):
    net, inputs = seeded(name)
    expected = run_opencv(NETS[name].read_text(), net, inputs, scores)
    assert_close(net.inspect(inputs, [scores])[scores].numpy(), expected)


def test_faster_rcnn_runs():
    net, inputs = seeded("faster-rcnn")
    inputs["im_info"] = torch.tensor([[*inputs["data"].shape[2:], 1.0]])
    outputs = net.inspect({**inputs, "data": inputs["data"] / 50}, ["rois"])
    regions = outputs["rois"]
    assert 1 < len(regions) == len(outputs["cls_prob"]) == len(outputs["bbox_pred"]) <= 300
    assert 0 <= regions.min() <= regions.max() < max(inputs["data"].shape)
    torch.testing.assert_close(outputs["cls_prob"].sum(1), torch.ones(len(regions)))


def test_nvcaffes_resnet_trains_a_step(project):
    write_records("db", [datum.encode(image, 7) for image in colour_images(3, 256, 300, seed=0)])
    Path("mean").write_bytes(b"".join(binary.blob_chunks(np.full((1, 3, 256, 256), 128, "f4"))))
    text = re.sub(r"batch_size: \d+", "batch_size: 2", NETS["nvcaffe"].read_text())
    project.write(text)
    moved = {
        "/data/imagenet/train-c2lmdb-480": "db",
        "/data/imagenet/imagenet_256x256_mean.binaryproto": "mean",
    }
    solver = caffelike.load_solver("solver.prototxt", path_map=moved)
    before = solver.net.layers.conv1.weight.clone()
    assert solver.step() == pytest.approx(np.log(1000), rel=0.2)
    assert not torch.equal(solver.net.layers.conv1.weight, before)


# Files that need a stage to be whole, or that are broken in every Caffe.
STAGES = {"mnist_autoencoder.": "test-on-test", "lstm_RGB.": "test-on-test"}
BROKEN = {"_bigger_train.prototxt_": "mirror", "DropoutAll": "bottom 'data'"}
# The solvers' nets are not beside them in the corpus, and Python-driven solvers have no max_iter.
EXCUSED = re.compile(r": (train_|test_)?net: .* is not found|max_iter is missing")


def problems_of(project, name):
    stages = [
        f"--stage={stage}" for part, stage in STAGES.items() if part in name and "nets/" in name
    ]
    report = json.loads(project.command("check", CORPUS / name, "--json", *stages).printed)
    if any("--phase TRAIN includes" in problem for problem in report["problems"]):
        report = json.loads(
            project.command("check", CORPUS / name, "--json", "--phase=TRAIN").printed
        )
    return [problem for problem in report["problems"] if not EXCUSED.search(problem)]


def test_every_file_is_accepted_or_its_unsupported_items_are_named(project):
    """The counts are those of the manual."""
    accepted = {"nets": 0, "solvers": 0}
    for name in (name for name in VERDICTS if not name.startswith("models/")):
        problems = problems_of(project, name)
        accepted[name.partition("/")[0]] += not problems
        excuse = next((text for part, text in BROKEN.items() if part in name), "it comes from")
        assert not problems or any(excuse in problem for problem in problems), (name, problems)
        assert not problems or "builds" not in VERDICTS[name]
        assert not [problem for problem in problems if "has no field" in problem], problems
    manual = (Path(__file__).parents[3] / "docs/forks.md").read_text()
    assert f"| caffelike accepts | {accepted['nets']} | {accepted['solvers']} |" in manual
