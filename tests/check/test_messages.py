"""What `check` and a run say of a fork's files."""

import json
from pathlib import Path

import pytest

from caffelike.errors import did_you_mean
from tests import nets
from tests.nets import TRAIN_ONLY, conv, data, dense, given, layer

X = given(x=(1, 2, 4, 4))
OLD = 'input: "x" input_dim: [1, 2, 4, 4] layers { name: "y" bottom: "x" top: "y" %s }'


def check(project, file="net.prototxt"):
    return json.loads(project.command("check", file, "--json").printed)


@pytest.mark.parametrize(
    ("word", "name", "is_typo"),
    [
        *[("Downsample", "Upsample", False), ("Flip", "Clip", False)],
        *[("CtcLoss", "CenterLoss", False), ("Pooling3D", "Pooling", False)],
        *[("SELU", "ELU", False), ("SoftmaxCrossEntropyLoss", "SigmoidCrossEntropyLoss", False)],
        *[("Convolutoin", "Convolution", True), ("Pool", "Pooling", True)],
        *[("inner_product", "InnerProduct", True), ("num_outputs", "num_output", True)],
    ],
)
def test_a_name_is_suggested_only_for_a_likely_typo(word, name, is_typo):
    assert bool(did_you_mean(word, [name])) == is_typo


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (X + layer("Correlation", "y", "x x"), "optical flow, which is out of scope"),
        (layer("VideoData", "y"), "video decoding, which is out of scope"),
        (X + layer("MultiStageMeanfield", "y", "x"), "dense CRF inference, which is out of scope"),
        (OLD % "type: DENSE_CRF", "type 'DENSE_CRF' is not supported; it is for dense CRF"),
        (OLD % "type: SOME_FORKS", "type 'SOME_FORKS' is not supported"),
        (OLD % 'type: "ReLU"', "write 'layer'"),
        (X + dense("y", "x", "${NUM_LABELS}"), "num_output: ${NUM_LABELS} is a template"),
        (X + dense("y", "x", "$N$"), "num_output: $N$ is a template"),
        (X + dense("y", "x", "{{ n }}"), "num_output: {{ n }} is a template"),
        (X + dense("y", "x", "%d"), "num_output: %d is a template"),
        (X + dense("y", "x", "CLASSES"), "num_output: CLASSES is a template"),
        (X + "${LAYERS}", "${LAYERS} is a template"),
        (X + conv("y", "x", options="kernel_size: 1 pad: -1"), "pad takes a whole number from 0"),
        (X + dense("y", "x", ""), "num_output has no value before weight_filler"),
        (X + dense("y", "x", "2 num_output: 3"), "num_output is given twice"),
    ],
    ids=lambda value: "" if "input" in value or "layer {" in value else value,
)
def test_one_cause_gives_one_message(project, text, message):
    project.write(text)
    [problem] = check(project)["problems"]
    assert message in problem
    assert message in project.refusal()


def test_a_list_of_devices_hides_no_other_error(project):
    net = X + layer("Odd", "y", "x") + layer("Odd", "z", "y")
    project.write(net, f"device_id: [0,1]\nrichness: 2\n{project.SOLVER}")
    devices, richness, odd = check(project, "solver.prototxt")["problems"]
    assert "solver.prototxt:1: device_id takes one value" in devices
    assert "solver.prototxt:2: richness is not supported; it comes from TSN" in richness
    assert "layer 'y' (and 1 more): type 'Odd' is not supported" in odd


def test_a_forks_data_layer_takes_one_record_as_its_shape(project):
    project.write(data(transform="crop_size: 6 jitter: 2") + conv("y", "data"))
    report = project.command("check", "net.prototxt", "--shape=3,9,9", "--json").printed
    assert json.loads(report)["blobs"]["y"] == [4, 4, 4, 4]


def test_what_holds_for_several_layers_is_shown_once(project):
    project.write(X + layer("Eltwise", "y", "x") + layer("Eltwise", "z", "y"))
    printed = project.command("check", "net.prototxt").printed
    assert printed.count("takes at least 2") == printed.count("(and in 1 more layer)") == 1


def test_a_field_of_another_type_hides_no_other_error(project):
    loss = layer("EuclideanLoss", "y", "x x", rest="loss_param { class_weighting: 1 }")
    project.write(X + loss + layer("Odd", "z", "x"))
    weighting, odd = check(project)["problems"]
    assert "EuclideanLoss does not support class_weighting" in weighting
    assert "type 'Odd'" in odd


def test_a_template_in_a_string_is_a_warning(project):
    project.write(data("${SET}"))
    assert "net.prototxt:1: ${SET} is a template" in check(project)["traps"][0]


def test_a_bottom_of_another_phase_is_named_as_one(project):
    project.write(data(rest=TRAIN_ONLY) + data(tops="typo label") + dense("y", "data"))
    assert "but of layer 'data', which --phase TRAIN includes" in check(project)["problems"][0]


@pytest.mark.parametrize("command", ["check", "run"])
def test_matcaffe_is_refused_by_name(project, command):
    Path("demo.m").write_text("net = caffe.Net(model, weights, 'test');")
    result = project.command(command, "demo.m")
    assert result.code == 1
    assert "matcaffe is out of scope" in result.printed + result.log


@pytest.mark.parametrize("rule", [TRAIN_ONLY, "exclude { phase: TEST }"])
def test_a_net_with_only_training_data_is_read_in_train(project, rule):
    project.write(data(rest=rule) + dense("y", "data"))
    assert check(project)["problems"] == []
    assert project.command("check", "net.prototxt", "--phase=TEST").code == 1


def test_a_wrong_number_of_propagate_down_is_one_error(project):
    project.write(nets.given(x=[2, 3]) + nets.dense("y", "x", rest="propagate_down: [true, true]"))
    result = project.command("check", "net.prototxt")
    assert result.code == 1
    assert "one propagate_down for each bottom" in result.printed
