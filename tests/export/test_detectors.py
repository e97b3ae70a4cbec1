"""Detectors without their suppression, and from their train nets alone."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import caffelike
from caffelike.check.deploy import derive_deploy
from caffelike.formats import prototxt, wire
from caffelike.formats.schema import NetParameter
from caffelike.net_source import NetSource
from tests.export.running import (
    TRAINED,
    assert_close,
    operators,
    prepare,
    refusal,
    run_onnx,
    succeed,
)
from tests.export.test_forks import CASES, FREE, arrays, detector
from tests.export.test_onnx import axes
from tests.nets import dense, given, layer, softmax_loss

EXPORT = ("export", *TRAINED, "--overwrite", "-o", "net.onnx")
DETECTORS = [n for n, x in CASES.items() if "DetectionOutput" in x.net and n != "nothing-detected"]


@pytest.mark.parametrize("name", DETECTORS)
def test_each_detection_is_among_the_candidates(project, name):
    project.write(CASES[name].net)
    prepare()
    inputs = arrays(CASES[name].inputs())
    succeed(project, *EXPORT)
    [[rows]] = run_onnx([inputs])
    succeed(project, *EXPORT, "--without-nms")
    [[boxes, scores, *labels]] = run_onnx([inputs])
    assert not {"NonMaxSuppression", "TopK", "Compress"} & set(operators())
    for image, label, score, *box in rows[0, 0]:
        image, label = int(image), int(label)
        own = boxes[image].reshape(boxes.shape[1], -1, 4)
        has_box = np.isclose(own[:, label % own.shape[1]], box).all(1)
        has_score = scores[image, :, 0 if labels else label] == score
        assert (has_box & has_score & (labels[0][image, :, 0] == label if labels else True)).any()


def test_a_detector_for_an_npu_has_only_fixed_shapes(project):
    project.write(detector())
    prepare()
    succeed(project, *EXPORT, "--without-nms", "--batch", "1", "--opset", "11", "--external-data")
    shapes = {"y_boxes": [1, 144, 4], "y_scores": [1, 144, 3]}
    assert axes(onnx.load("net.onnx").graph.output) == shapes
    assert "Shape" not in operators()


def test_proposals_cannot_be_left_out(project):
    project.write(FREE["faster-rcnn"])
    prepare()
    assert "--without-nms needs a net that ends in" in refusal(project, *EXPORT, "--without-nms")


def multibox_loss(name, bottoms, settings=""):
    block = f"multibox_loss_param {{ num_classes: 3 code_type: CENTER_SIZE {settings} }}"
    return layer("MultiBoxLoss", name, bottoms, rest=block)


BODY = detector().rpartition("layer {")[0]
SQUASHES = {
    "SOFTMAX": layer("Reshape", "a", "scores", rest="reshape_param { shape { dim: [0, -1, 3] } }")
    + layer("Softmax", "b", "a", rest="softmax_param { axis: 2 }")
    + layer("Flatten", "shares", "b"),
    "LOGISTIC": layer("Sigmoid", "shares", "scores"),
}
OUTPUT = """detection_output_param {
  num_classes: 3 code_type: CENTER_SIZE background_label_id: 1 keep_top_k: 200
  confidence_threshold: 0.01 nms_param { nms_threshold: 0.45 top_k: 400 }
}"""


@pytest.mark.parametrize("squash", SQUASHES)
def test_a_snapshot_of_ssd_alone_gives_the_detections_of_its_deploy_net(project, squash):
    output = layer("DetectionOutput", "y", "offsets shares boxes", rest=OUTPUT)
    project.write(BODY + SQUASHES[squash] + output)
    inputs = prepare()
    succeed(project, *EXPORT)
    expected = run_onnx(inputs)

    model = NetParameter.FromString(Path("net.caffemodel").read_bytes())
    del model.layer[[x.name for x in model.layer].index("scores") + 1 :]
    model.layer.add(name="label", type="Input", top=["label"]).input_param.shape.add(
        dim=[1, 1, 1, 8]
    )
    settings = f"conf_loss_type: {squash} background_label_id: 1"
    text = multibox_loss("loss", "offsets scores boxes label", settings)
    [loss] = prototxt.parse(text, NetParameter, "loss").layer
    block = loss.multibox_loss_param.SerializeToString()
    loss.ClearField("multibox_loss_param")
    # The fork stores the block as field 201.
    stored = loss.SerializeToString() + wire.varint(201 << 3 | 2) + wire.varint(len(block)) + block
    last = b"".join(wire.delimited(NetParameter, "layer", [stored]))
    Path("snapshot.caffemodel").write_bytes(model.SerializeToString() + last)
    succeed(project, "export", "--weights", "snapshot.caffemodel", "-o", "alone.onnx")
    assert_close(run_onnx(inputs, "alone.onnx"), expected)


def test_refinedets_two_losses_become_one_output(project):
    first = given(label=(1, 1, 1, 8), arm_loc=(2, 576), arm_conf=(2, 288))
    first += multibox_loss("arm_loss", "arm_loc arm_conf boxes label")
    bottoms = "offsets scores boxes label arm_conf arm_loc"
    project.write(BODY + first + multibox_loss("loss", bottoms, "objectness_score: 0.25"))
    deploy = derive_deploy(NetSource("net.prototxt").read("TEST"))
    output = deploy.net.layer[-1]
    assert deploy.outputs == ["detection_out"]
    assert output.bottom == ["offsets", "scores_flatten", "boxes", "arm_conf", "arm_loc"]
    assert output.detection_output_param.objectness_score == 0.25


def joined(first="", after=""):
    text = ""
    for name, rest in (("pos", first), ("neg", "")):
        rest += " data_param { source: 'data/colour' batch_size: 2 backend: LMDB }"
        text += layer("Data", name, "", f"{name} {name}_label", rest)
    text += layer("Concat", "data", "pos neg", rest="concat_param { axis: 0 }")
    text += layer("Concat", "label", "pos_label neg_label", rest="concat_param { concat_dim: 0 }")
    return text + dense("scores", "data") + after + softmax_loss()


@pytest.mark.parametrize("shape", ["3,12,10", "data=1,3,12,10"])
def test_a_batch_of_several_sources_is_one_input(project, shape):
    project.write(joined("transform_param { mirror: true }"))
    caffelike.load_net("net.prototxt", "TRAIN").save_weights("net.caffemodel")
    Path("data").unlink()
    succeed(project, "export", "--weights", "net.caffemodel", "--shape", shape, "-o", "net.onnx")
    assert axes(onnx.load("net.onnx").graph.input) == {"data": ["batch", 3, 12, 10]}


@pytest.mark.parametrize(
    "net",
    [
        joined("transform_param { scale: 0.5 }"),
        joined(after=layer("Slice", "halves", "data", "a b", "slice_param { axis: 0 }")),
    ],
    ids=["prepared-differently", "parted-again"],
)
def test_sources_that_the_net_tells_apart_stay_inputs(project, net):
    project.write(net)
    succeed(project, "export", "--model", "net.prototxt", "-o", "deploy.prototxt")
    assert [x.name for x in caffelike.load_net("deploy.prototxt").graph.inputs] == ["pos", "neg"]
