"""Making exports and ports in the working folder, and running them as a user would."""

import runpy
import subprocess
from itertools import product

import numpy as np
import onnx
import onnxruntime
import torch

import caffelike
from caffelike.export.axes import Axes
from caffelike.export.project import Project, Request, quietly
from caffelike.export.samples import randomise_weights, samples
from caffelike.net.weights import load
from tests.workspace import ROOT

TOLERANCE = 1e-4
TRAINED = ("--model", "net.prototxt", "--weights", "net.caffemodel")
PORT = ("port", *TRAINED, "-o", "port")


def succeed(project, *arguments):
    result = project.command(*arguments)
    assert result.code == 0, result.log
    return result


def refusal(project, *arguments, code=1):
    result = project.command(*arguments)
    assert result.code == code, result.log
    return result.last_line


def prepare(model="net.prototxt", weights=None, free_size=False, **request):
    """Write net.caffemodel, of random weights unless given some. Return inputs of two sizes."""
    with quietly():
        project = Project(Request(str(model), **request))
        project.build()
        axes = Axes(project.plan())
        if free_size:
            axes.free_image_size()
        inputs = samples(axes)
        if weights:
            load(project.graphs, [str(weights)], warns=False)
        else:
            randomise_weights(axes, inputs[0])
        project.net.save_weights("net.caffemodel", overwrite=True)
    return [{value.name: tensor.numpy() for value, tensor in each.items()} for each in inputs]


def our_forward(inputs, net="deploy.prototxt"):
    results = []
    for each in inputs:
        module = caffelike.load_net(net)
        if module.graph.parameters:
            module.load_weights("net.caffemodel")
        with torch.no_grad():
            outputs = module.inspect({name: torch.from_numpy(a) for name, a in each.items()})
        results.append([tensor.numpy() for tensor in outputs.values()])
    return results


def run_onnx(inputs, path="net.onnx"):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    return [session.run(None, each) for each in inputs]


def operators(path="net.onnx"):
    return [node.op_type for node in onnx.load(path).graph.node]


def load_port(folder="port", weights="weights.pt"):
    net = runpy.run_path(f"{folder}/model.py")["Net"]()
    net.load_state_dict(torch.load(f"{folder}/{weights}", weights_only=True))
    return net.eval()


@torch.no_grad()
def run_port(inputs, folder="port"):
    net = load_port(folder)
    results = [net(*map(torch.from_numpy, each.values())) for each in inputs]
    return [[t.numpy() for t in (r if isinstance(r, tuple) else [r])] for r in results]


def assert_close(found, expected):
    """Each output of each pass is within the tolerance, as a share of its largest magnitude."""
    errors = [0]
    for our_pass, their_pass in zip(found, expected, strict=True):
        for ours, theirs in zip(our_pass, their_pass, strict=True):
            assert ours.shape == theirs.shape
            assert np.isfinite([ours, theirs]).all()
            size = max(np.abs(theirs).max(initial=0), 1e-30)
            errors.append(np.abs(ours - theirs).max(initial=0) / size)
    assert max(errors) <= TOLERANCE
    return float(max(errors))


def assert_tidy(folder):
    """Under ruff's default settings at 100 columns, and under this project's."""
    from ruff import find_ruff_bin  # A bare GPU machine collects these tests without it.

    settings = (["--isolated", "--line-length", "100"], ["--config", ROOT / "pyproject.toml"])
    for command, setting in product((["check"], ["format", "--diff"]), settings):
        arguments = [find_ruff_bin(), *command, *setting, "--no-cache", folder]
        done = subprocess.run(arguments, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
