"""Writes a Caffe original and its port, with one mistake or none, and compares them."""

import runpy
from pathlib import Path

import torch

import caffelike
from caffelike.compare import compare
from tests.compare import originals

PORTS = Path(__file__).parent / "ports"


def write_port(folder, name, old="", new=""):
    source = (PORTS / f"{name}.py").read_text()
    assert old in source
    (folder / "mine.py").write_text(source.replace(old, new, 1))
    return folder / "mine.py"


def load_port(folder, name, old="", new=""):
    """The module, and all that its file defines."""
    torch.manual_seed(0)
    names = runpy.run_path(str(write_port(folder, name, old, new)))
    net = names["Net"]
    return (net if isinstance(net, torch.nn.Module) else net()), names


_MODELS = {}


def write_model(folder, name):
    """Return the flags' values, and the blobs by layer. BatchNorm's count is not 1."""
    model, weights = folder / "deploy.prototxt", folder / "w.caffemodel"
    model.write_text(originals.deploy(name))
    if name not in _MODELS:
        net = caffelike.load_net(model, seed=1)
        generator = torch.Generator().manual_seed(0)
        blobs = {step.name: [x.detach() for x in step.blobs()] for step in net.graph.steps}
        for step in net.graph.steps:
            for blob in (x for x in blobs[step.name] if x.ndim == 1):
                least = -0.2 if step.spec.type in ("Convolution", "InnerProduct") else 0.5
                blob.uniform_(least, least + 0.4, generator=generator)
        net.save_weights(weights, overwrite=True)
        _MODELS[name] = weights.read_bytes(), blobs
    weights.write_bytes(_MODELS[name][0])
    return {"model": model, "weights": weights}, _MODELS[name][1]


def write_solver(folder, name):
    (folder / "train.prototxt").write_text(originals.train(name))
    text = f'net: "{folder / "train.prototxt"}" random_seed: 1 {originals.SOLVERS[name]}'
    (folder / "solver.prototxt").write_text(text)
    return folder / "solver.prototxt"


def forward(folder, name, old="", new=""):
    return compare(load_port(folder, name, old, new)[0], **write_model(folder, name)[0])


def state(folder, name, old="", new=""):
    net, names = load_port(folder, name, old, new)
    files, blobs = write_model(folder, name)
    return compare(net, **files, state=names["convert"](blobs))


def training(folder, name, old="", new=""):
    net, names = load_port(folder, name, old, new)
    solver = write_solver(folder, name)
    return compare(net, solver=solver, loss=names["loss"], optimizer=names["make_optimizer"])
