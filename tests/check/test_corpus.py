"""Other people's projects, which lie outside this one."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

import caffelike
from caffelike.check.project import check_file
from caffelike.errors import InputError
from caffelike.formats import binary, prototxt, schema, upgrade
from caffelike.paths import Paths
from tests.corpus import CORPUS, VERDICTS
from tests.workspace import CAFFE_PREFIX

pytestmark = pytest.mark.shared
MODELS = {
    "slimnet": "Coderx7__SimpleNet/mnist_slim/train_test.prototxt "
    "slimnet_fx_310k_iter_39000.caffemodel",
    "svhn": "Coderx7__SimpleNet/svhn_slim/svhn_train_test.prototxt svhn_iter_102000.caffemodel",
    "cifar": "gujunli__OpenCL-CAFFE-Research/examples/cifar10/cifar10_quick.prototxt "
    "cifar10_quick_iter_5000",
    **{
        f"det{n}": f"kpzhang93__MTCNN_face_detection_alignment/det{n}.prototxt det{n}.caffemodel"
        for n in "123"
    },
}
PYCAFFE = """
import sys, caffe, numpy
net = caffe.Net("net.prototxt", sys.argv[1], caffe.TEST)
numpy.savez("outputs", **net.forward(**numpy.load("inputs.npz")))
"""


@pytest.mark.parametrize("name", [name for name in VERDICTS if VERDICTS[name].startswith("parses")])
def test_what_caffe_parses_is_read_and_upgraded(name):
    content, is_text = upgrade.upgraded_file(str(CORPUS / name))
    kind = schema.SolverParameter if name.startswith("solvers/") else schema.NetParameter
    assert is_text
    assert prototxt.parse(content.decode(), kind, name).ListFields()
    assert b"layers {" not in content


@pytest.mark.parametrize("name", [n for n in VERDICTS if (CORPUS / f"{n}.shapes.json").exists()])
def test_the_recorded_shapes(name):
    expected = json.loads((CORPUS / f"{name}.shapes.json").read_text())
    report = check_file(str(CORPUS / name), schema.NetState(phase=schema.TEST), Paths(), {})
    assert not report.errors
    steps = report.nets[0].graph.steps
    assert [[step.name, step.spec.type] for step in steps] == expected["layers"]
    assert {top.name: list(top.shape) for step in steps for top in step.tops} == expected["blobs"]
    blobs = {step.name: [list(blob.shape) for blob in step.layer.declared] for step in steps}
    assert {name: shapes for name, shapes in blobs.items() if shapes} == expected["params"]


def prepare(name, shape):
    """Write the model's net with an Input in place of its data layers. Return the weights."""
    net_file, weights = MODELS[name].split()
    net = prototxt.read(str(CORPUS / "models" / net_file), schema.NetParameter)
    for layer in net.layer:
        if layer.type == "Data":
            layer.type = "Input"
            layer.input_param.shape.add(dim=shape)
            layer.input_param.shape.add(dim=shape[:1])
            layer.ClearField("data_param"), layer.ClearField("transform_param")
    Path("net.prototxt").write_text(prototxt.render(net))
    return (CORPUS / "models" / net_file).with_name(weights)


@pytest.mark.caffe
@pytest.mark.parametrize("name", [name for name in MODELS if name != "slimnet"])
def test_a_trained_model_gives_caffes_output(project, name):
    weights = prepare(name, (2, 3, 32, 32))
    net, random = caffelike.load_net("net.prototxt", weights=weights), np.random.RandomState(0)
    spread = 1 if name.startswith("det") else 50
    inputs = {value.name: random.uniform(0, 1, value.shape) for value in net.graph.inputs}
    inputs["data"] = (inputs["data"] - 0.5) * spread
    np.savez("inputs", **inputs)
    command = [Path(CAFFE_PREFIX, "bin", "python"), "-c", PYCAFFE, weights]
    subprocess.run(command, check=True, capture_output=True)
    with torch.no_grad():
        found = net(**{name: torch.tensor(values).float() for name, values in inputs.items()})
    expected = np.load("outputs.npz")
    assert set(found) == set(expected)
    for blob, values in expected.items():
        assert np.linalg.norm(found[blob].numpy() - values) <= 1e-4 * np.linalg.norm(values)


def test_the_model_that_does_not_fit_its_net(project):
    weights = prepare("slimnet", (2, 1, 28, 28))
    message = "layer 'conv1', blob 0: its shape is 32 x 1 x 3 x 3, but the net needs 64 x 1 x 3 x 3"
    with pytest.raises(InputError, match=message):
        caffelike.load_net("net.prototxt", weights=weights)


def test_a_solverstate_of_2014_fits_its_net(project):
    weights = prepare("cifar", None)
    project.write(Path("net.prototxt").read_text())
    solver = caffelike.load_solver("solver.prototxt")
    solver.restore(f"{weights}.solverstate")
    assert solver.iteration == 5000
    assert binary.read_array(str(weights.with_name("mean.binaryproto"))).shape == (1, 3, 32, 32)
