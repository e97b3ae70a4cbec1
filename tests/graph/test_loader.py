"""Reading a net, with its data or with shapes in their place."""

import pytest
import torch

import caffelike
from caffelike.formats.schema import TRAIN
from caffelike.graph.build import build_graph
from tests.nets import TEST_ONLY, TRAIN_ONLY, classify, data, dummy, given, layer
from tests.parity.source_cases import hdf5, listed

CROPPED = data("absent", transform='crop_size: 6 mean_file: "absent.binaryproto"')
MEMORY = "memory_data_param { batch_size: 2 channels: 1 height: 3 width: 3 }"
PYTHON = layer("Python", "data", "", "data label", 'python_param { module: "absent" layer: "L" }')


def test_a_graph_keeps_the_upgraded_definition_and_its_state(project):
    old = 'input: "x" input_shape { dim: 1 dim: 2 } state { level: 1 stage: "a" }'
    project.write(old + layer("TanH", "y", "x") + layer("ReLU", "z", "x", rest=TEST_ONLY))
    graph = caffelike.load_net("net.prototxt", "TRAIN", level=2, stages=["b"]).graph
    net, state, source, *_ = graph.definition
    assert [spec.type for spec in net.layer] == ["Input", "TanH", "ReLU"]
    assert (state.phase, state.level, state.stage) == (TRAIN, 2, ["a", "b"])
    assert source == "net.prototxt"
    assert [step.name for step in build_graph(graph.definition).steps] == ["input", "y"]


def test_a_solver_is_no_net(project):
    with pytest.raises(caffelike.InputError, match=r"solver\.prototxt is a solver"):
        caffelike.load_net("solver.prototxt")


@pytest.mark.parametrize(
    ("source", "shape", "expected"),
    [
        (CROPPED, (3, 12, 10), [(4, 3, 6, 6), (4,)]),
        (CROPPED, torch.Size([2, 1, 7, 7]), [(2, 1, 7, 7), (2,)]),
        (CROPPED, {"data": [2, 5], "label": [2, 1]}, [(2, 5), (2, 1)]),
        (listed("batch_size: 3 new_height: 5 new_width: 4", name="no"), {}, [(3, 3, 5, 4), (3,)]),
        (hdf5("absent", "batch_size: 4"), (8, 2, 3), [(8, 2, 3), (8,)]),
        (layer("MemoryData", "data", "", "data label", MEMORY), {}, [(2, 1, 3, 3), (2,)]),
        (given(data=(2, 3), label=(2, 1)), (5, 4), [(5, 4), (5, 1)]),
        (PYTHON, {"data": (2, 3), "label": (2,)}, [(2, 3), (2,)]),
    ],
)
def test_shapes_stand_in_for_data(project, source, shape, expected):
    project.write(source + classify("data"))
    net = caffelike.load_net("net.prototxt", "TRAIN", shape=shape)
    assert net.input_names == ["data", "label"]
    assert [value.shape for value in net.graph.inputs] == expected
    net(torch.rand(expected[0]), torch.zeros(expected[1])).loss.backward()
    assert net.layers.scores.weight.grad.any()


def test_a_net_with_inputs_computes_what_the_net_with_data_does(project):
    sources = data("absent", rest=TRAIN_ONLY) + data(rest=TEST_ONLY)
    offset = dummy("offset", (4, 3, 12, 10), "value: 1") + layer("Eltwise", "sum", "data offset")
    project.write(sources + offset + classify("sum"))
    fed = caffelike.load_net("net.prototxt")
    fed.save_weights("model.caffemodel")
    expected = fed.inspect({}, ["data", "label"])
    for phase in ("TRAIN", "TEST"):
        net = caffelike.load_net(
            "net.prototxt", phase, shape=(3, 12, 10), weights="model.caffemodel"
        )
        assert net(expected["data"], expected["label"]).loss == expected.loss


@pytest.mark.parametrize(
    ("source", "shape", "message"),
    [
        (CROPPED, {}, "net.prototxt: layer 'data': its settings do not tell the shape of 'data'"),
        (PYTHON, (2, 3), "do not tell the shape of 'label'"),
        (CROPPED, {"date": (2, 3)}, "there is no input 'date'; did you mean 'data'"),
        (CROPPED, (2, -3), "each dim must be positive"),
    ],
)
def test_shapes_that_do_not_suffice(project, source, shape, message):
    project.write(source + classify("data"))
    with pytest.raises(caffelike.InputError, match=message):
        caffelike.load_net("net.prototxt", shape=shape)
