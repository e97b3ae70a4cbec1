"""Other people's nets and trained models export and port with real Caffe's numbers."""

import os
import shutil

import numpy as np
import onnx
import pytest

import caffelike
from tests.export.running import (
    assert_close,
    assert_tidy,
    prepare,
    run_onnx,
    run_port,
    succeed,
)
from tests.workspace import SHARED

pytestmark = [pytest.mark.shared, pytest.mark.caffe]

CORPUS = SHARED / "corpus"
MTCNN, CIFAR = "kpzhang93__MTCNN_face_detection_alignment", "gujunli__OpenCL-CAFFE-Research"
# The sixth model does not fit the net beside it, in Caffe either.
SLIM = "Coderx7__SimpleNet/mnist_slim/slimnet_fx_310k_iter_39000.caffemodel"
MODELS = {
    **{f"{MTCNN}/det{n}.caffemodel": f"det{n}.prototxt" for n in (1, 2, 3)},
    f"{CIFAR}/examples/cifar10/cifar10_quick_iter_5000": "cifar10_quick.prototxt",
    "Coderx7__SimpleNet/svhn_slim/svhn_iter_102000.caffemodel": "svhn_train_test.prototxt",
}
# Caffe has written shapes for the nets that it builds.
BUILT = [
    str(path.relative_to(CORPUS)).removesuffix(".shapes.json")
    for path in sorted(CORPUS.glob("nets/**/*.shapes.json"))
]


def assert_as_caffe(project, real_forward, record_property, net, weights=None, shape=()):
    inputs = prepare(net, weights, shapes={"": shape} if shape else {})
    model = ("--model", net, *(["--shape", str(shape)] if shape else []))
    succeed(project, "export", *model, "-o", "deploy.prototxt")
    model += ("--weights", weights or "net.caffemodel")
    succeed(project, "export", *model, "-o", "net.onnx")
    succeed(project, "port", *model, "-o", "port")
    if weights:
        shutil.copy(weights, "net.caffemodel")
    expected = real_forward(inputs)
    record_property("onnx", assert_close(run_onnx(inputs), expected))
    record_property("port", assert_close(run_port(inputs), expected))
    record_property("batches", [len(next(iter(each.values()))) for each in inputs])
    for large in ("net.caffemodel", "net.onnx", "port/weights.pt"):
        os.remove(large)
    assert_tidy("port")


@pytest.mark.parametrize("name", MODELS)
def test_trained_models(project, real_forward, record_property, name):
    weights = CORPUS / "models" / name
    shape = (3, 32, 32) if "svhn" in name else ()
    net = weights.with_name(MODELS[name])
    assert_as_caffe(project, real_forward, record_property, net, weights, shape)


@pytest.mark.parametrize("name", [*MODELS, SLIM])
def test_trained_models_without_their_nets(project, real_forward, record_property, name):
    """Caffe runs the published net, or the recovered one where the published does not fit."""
    shutil.copy(CORPUS / "models" / name, "net.caffemodel")
    net = (CORPUS / "models" / name).with_name(MODELS[name]) if name in MODELS else "net.caffemodel"
    shape = ["--shape", "3,32,32"] if "svhn" in name else []
    shape = ["--shape", "1,28,28"] if name == SLIM else shape
    succeed(project, "export", "--model", net, *shape, "-o", "deploy.prototxt")
    (theirs,) = caffelike.load_net("deploy.prototxt").graph.inputs
    size = ",".join(map(str, theirs.shape[1:]))
    succeed(project, "export", "--weights", "net.caffemodel", "--shape", size, "-o", "net.onnx")
    (ours,) = onnx.load("net.onnx").graph.input
    images = np.random.RandomState(0).uniform(-1, 1, (2, *theirs.shape[1:])).astype(np.float32)
    expected, found = real_forward([{theirs.name: images}]), run_onnx([{ours.name: images}])
    # A train net has its own names for the outputs, and det2's has one more. Their sizes differ.
    by_size = {output.size: output for output in found[0]}
    matched = [by_size[output.size] for output in expected[0]]
    record_property("onnx", assert_close([matched], expected))


@pytest.mark.slow
@pytest.mark.parametrize("name", BUILT)
def test_nets_that_caffe_builds(project, real_forward, record_property, name):
    assert_as_caffe(project, real_forward, record_property, CORPUS / name)
