"""The deploy net that is derived from a train/val net."""

import pytest

from caffelike.formats import prototxt
from caffelike.formats.schema import NetParameter
from tests.export.running import refusal, succeed
from tests.nets import (
    PERCEPTRON,
    TEST_ONLY,
    TRAIN_ONLY,
    classify,
    data,
    dense,
    given,
    in_place,
    layer,
    softmax_loss,
)
from tests.parity.more_layer_cases import of

SCORES = data() + dense("scores", "data")
INPUT, DENSE = "Input > data", "InnerProduct data > scores"
PROB = "Softmax scores > prob"


def derived(project, net, *flags):
    project.write(net)
    succeed(project, "export", "--model", "net.prototxt", "-o", "deploy.prototxt", *flags)
    return prototxt.read("deploy.prototxt", NetParameter)


def outline(net):
    return [" ".join([spec.type, *spec.bottom, ">", *spec.top]) for spec in net.layer]


DERIVATIONS = {
    "classifier": (data() + classify("data"), [INPUT, DENSE, PROB]),
    "loss of the train phase only": (
        SCORES
        + softmax_loss(rest=TRAIN_ONLY)
        + layer("Accuracy", "a", "scores label", rest=TEST_ONLY),
        [INPUT, DENSE, PROB],
    ),
    "data of the train phase only": (
        data(rest=TRAIN_ONLY) + classify("data"),
        [INPUT, DENSE, PROB],
    ),
    "softmax of its own": (
        SCORES + softmax_loss() + layer("Softmax", "p", "scores"),
        [INPUT, DENSE, "Softmax scores > p"],
    ),
    "two heads": (
        SCORES + softmax_loss() + dense("aux", "data") + softmax_loss("aux", name="aux_loss"),
        [
            *(INPUT, DENSE, "InnerProduct data > aux"),
            *("Softmax scores > scores_prob", "Softmax aux > aux_prob"),
        ],
    ),
    "prediction on the right": (
        data() + dense("scores", "data", 1) + layer("EuclideanLoss", "loss", "label scores"),
        [INPUT, DENSE],
    ),
    "labels worked on": (
        SCORES
        + of("Power", "shift: -1", "label", "from_0")
        + of("TanH", "", "label", "shown")
        + layer("SoftmaxWithLoss", "loss", "scores from_0"),
        [INPUT, DENSE, PROB],
    ),
    "label inside the data": (
        data(tops="both")
        + of("Slice", "slice_point: 2", "both", "data rest")
        + dense("scores", "data", 120)
        + layer("EuclideanLoss", "loss", "scores rest"),
        ["Input > both", "Slice both > data rest", DENSE, "Silence rest >"],
    ),
    "penalty": (
        SCORES + layer("Reduction", "r", "scores", rest="loss_weight: 0.1") + softmax_loss(),
        [INPUT, DENSE, PROB],
    ),
    "loss of a fork": (SCORES + layer("FocalLoss", "loss", "scores label"), [INPUT, DENSE]),
    "features stored": (
        SCORES
        + layer("HDF5Output", "out", "scores label", "", 'hdf5_output_param { file_name: "f" }'),
        [INPUT, DENSE],
    ),
    "deploy net": (
        given(data=(1, 3), unused=(1,)) + dense("scores", "data"),
        ["Input > data unused", DENSE, "Silence unused >"],
    ),
}


@pytest.mark.parametrize("name", DERIVATIONS)
def test_what_is_kept(project, name):
    net, expected = DERIVATIONS[name]
    deploy = derived(project, net)
    assert outline(deploy) == expected
    assert not any(spec.include or spec.loss_weight for spec in deploy.layer)


def test_outputs_cut_the_net(project):
    expected = [INPUT, "InnerProduct data > hidden", "TanH hidden > hidden"]
    assert outline(derived(project, PERCEPTRON, "--outputs", "hidden")) == expected
    arguments = ("export", "--model", "net.prototxt", "-o", "x.prototxt", "--outputs", "hiden")
    assert "did you mean 'hidden'" in refusal(project, *arguments)


def test_shapes_come_from_the_data_the_settings_or_a_flag(project):
    def shape(source, *flags):
        return list(
            derived(project, source + classify("data"), *flags).layer[0].input_param.shape[0].dim
        )

    assert shape(data()) == [4, 3, 12, 10]
    assert shape(data("absent", 7, "crop_size: 5 mean_value: [1, 2, 3]")) == [7, 3, 5, 5]
    assert shape(data("absent", 7), "--shape", "1,6,6") == [7, 1, 6, 6]
    assert shape(data(), "--shape", "data=1,3,12,10") == [1, 3, 12, 10]
    assert shape(layer("ForkData", "data", "", "data label"), "--shape", "2,9") == [2, 9]
    project.write(data("absent") + classify("data"))
    message = refusal(project, "export", "--model", "net.prototxt", "-o", "x.prototxt")
    assert "net.prototxt: layer 'data'" in message
    assert "--shape data=" in message


def test_a_solver_gives_its_test_net_and_stages_select(project):
    staged = in_place("ReLU", "scores", 'include { stage: "a" }')
    project.write(
        data(rest=TRAIN_ONLY)
        + data(batch=3, rest=TEST_ONLY)
        + dense("scores", "data")
        + staged
        + softmax_loss()
    )
    succeed(project, "export", "--solver", "solver.prototxt", "--stage", "a", "-o", "d.prototxt")
    deploy = prototxt.read("d.prototxt", NetParameter)
    assert outline(deploy) == [INPUT, DENSE, "ReLU scores > scores", PROB]
    assert deploy.layer[0].input_param.shape[0].dim[0] == 3


def test_the_net_itself_is_never_lost(project):
    succeed(project, "export", "--model", "net.prototxt", "-o", "net.prototxt")
    assert project.bytes_of("net.prototxt.bak1").decode() == PERCEPTRON
