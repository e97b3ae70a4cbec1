"""Exports give onnxruntime's results in OpenCV 5 and OpenVINO, in opsets 11 and 13."""

import sys

import cv2
import numpy as np
import onnx
import pytest

from caffelike.export.to_onnx import checked
from tests.export.running import TRAINED, assert_close, prepare, run_onnx, succeed
from tests.export.test_forks import CASES, FREE, arrays, detector
from tests.export.test_layers import NETS

EXPORT = ("export", *TRAINED, "-o", "net.onnx")
ALL = NETS | {name: case.net for name, case in CASES.items()}
ALL |= {f"free-{name}": net for name, net in FREE.items()}
# Each stands for something that one of the runtimes gets wrong unless it is avoided.
QUICK = {"boxes-inside-out", "detection-sized", "free-ssd", "lstm-plain", "proposal"}
# The table in docs/export.md names these.
FOUR_AXES = {"spatial-convolution-4d", "spatial-deconvolution-4d"}
needs_opencv_5 = pytest.mark.skipif(cv2.getVersionMajor() < 5, reason="needs OpenCV 5")


def in_opencv(inputs):
    net = cv2.dnn.readNetFromONNX("net.onnx")
    names = [output.name for output in onnx.load("net.onnx").graph.output]
    for each in inputs:
        for name, array in each.items():
            net.setInput(array, name)
        yield [array.copy() for array in net.forward(names)]


def in_openvino(inputs):
    sys.modules["openvino_telemetry"] = None  # Or importing openvino would report to Intel.
    core = pytest.importorskip("openvino").Core()
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    model = core.compile_model("net.onnx", "CPU", settings)
    return [model(each).to_tuple() for each in inputs]


WRONG = {
    in_opencv: {*FOUR_AXES, "roi-pooling", "free-faster-rcnn"},
    in_openvino: {*FOUR_AXES, "argmax-ties", "scores-tie"},
}


@needs_opencv_5
@pytest.mark.parametrize(
    ("name", "opset"),
    [
        pytest.param(name, opset, marks=[] if name in QUICK else pytest.mark.slow)
        for name in ALL
        for opset in (11, 13)
    ],
)
def test_other_runtimes_agree(project, name, opset):
    project.write(ALL[name])
    is_free = name.startswith("free-")
    inputs = prepare(free_size=is_free) + ([arrays(CASES[name].inputs())] if name in CASES else [])
    log = succeed(project, *EXPORT, "--opset", opset, *["--free-size"] * is_free).log
    assert ("OpenCV" in log) == (name in WRONG[in_opencv])
    for run, wrong in WRONG.items():
        if name not in wrong:
            assert_close(run(inputs), run_onnx(inputs))


@needs_opencv_5
@pytest.mark.parametrize("run", WRONG)
@pytest.mark.parametrize("threshold", [0, 99])
def test_a_free_size_detector_with_one_row(project, run, threshold):
    net = detector().replace("confidence_threshold: 0.3", f"confidence_threshold: {threshold}")
    project.write(net.replace("aspect_ratio: 2", "").replace(": 12", ": 4").replace(": 9 ", ": 3 "))
    prepare()
    succeed(project, *EXPORT, "--free-size")
    random = np.random.default_rng(0)
    inputs = [{"image": random.standard_normal((1, 3, 4, 4), np.float32)} for _ in range(6)]
    expected = run_onnx(inputs)
    assert any(rows.shape == (1, 1, 1, 7) for [rows] in expected)
    assert_close(run(inputs), expected)


@needs_opencv_5
def test_export_warns_where_opencv_differs(project, monkeypatch):
    class Wrong:
        def setInput(self, array, name):  # noqa: N802
            self.array = array

        def forward(self, names):
            return [self.array]

    project.write(NETS["negative-slope"])
    prepare()
    monkeypatch.setattr(checked.cv2.dnn, "readNetFromONNX", lambda path: Wrong())
    assert "differs from onnxruntime on this file" in succeed(project, *EXPORT).log
