"""The layers for sequences, video, faces and YOLO export and port with the numbers of our pass."""

import pytest

from tests.export.running import (
    TRAINED,
    assert_close,
    assert_tidy,
    our_forward,
    prepare,
    run_onnx,
    run_port,
    succeed,
)
from tests.layers.forks.recorded_cases import RECORDED_CASES
from tests.nets import XAVIER, conv, given, layer

QUICK = ["lstm", "convolution-3d", "pooling-3d-average", "unit-weights", "nearest", "yolo3"]
DEPLOYED = [
    pytest.param(name, marks=() if name in QUICK else pytest.mark.slow)
    for name, case in RECORDED_CASES.items()
    if case.shapes and case.fork not in ("deeplab", "rfcn", "crnn")
]


def assert_both_agree(project, inputs, *flags):
    succeed(project, "export", *TRAINED, *flags, "-o", "net.onnx")
    succeed(project, "port", *TRAINED, "-o", "port")
    expected = our_forward(inputs, "net.prototxt")
    assert_close(run_onnx(inputs), expected)
    assert_close(run_port(inputs), expected)


@pytest.mark.parametrize("name", DEPLOYED)
def test_export_and_port_give_our_outputs(project, name):
    case = RECORDED_CASES[name]
    project.write(case.net)
    own = {blob: tensor.numpy() for blob, tensor in case.inputs().items()}
    assert_both_agree(project, [*prepare(), own])


def test_the_indicator_is_part_of_the_model(project):
    lstm = layer("LSTM", "z", "x y", rest=f"recurrent_param {{ num_output: 3 {XAVIER} }}")
    project.write(given(x=(3, 2, 4)) + RECORDED_CASES["indicator"].layers + lstm)
    inputs = prepare()
    assert list(inputs[0]) == ["x"]
    assert_both_agree(project, inputs)


@pytest.mark.slow
def test_a_whole_yolo_at_free_sizes(project):
    text = given(image=(2, 3, 64, 96)) + conv("coarse", "image", 16, "kernel_size: 32 stride: 32")
    text += layer("Upsample", "up", "coarse", rest="upsample_param { scale: 2 }")
    project.write(text + conv("fine", "up", 16, "kernel_size: 3") + RECORDED_CASES["yolo3"].layers)
    assert_both_agree(project, prepare(free_size=True), "--free-size", "--opset", "21")
    assert_tidy("port")
