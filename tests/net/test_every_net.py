"""What people do with any module works on every parity net of fixed shapes."""

import copy
import io

import pytest
import torch

import caffelike
from tests.parity.cases import CASES

# A Filter's tops have no fixed shape. The other groups repeat nets, and vary solvers or data.
GROUPS = ("layer", "activation", "shape", "spatial", "loss", "recurrent", "in-place", "net")
NAMES = [name for name in CASES if name.startswith(GROUPS) and name != "shape-filter"]
NAMES += ["model-lenet", "model-alexnet", "model-wrn-sgd-msra"]
SOFT_CONT = ("recurrent-lstm-soft-cont", "recurrent-unit")
USUAL = ("model-lenet", "model-alexnet", "model-wrn-sgd-xavier", "in-place-sibling-input")


def saved(net, inputs):
    torch.save(net, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def compiled(net, inputs):
    torch.compiler.reset()
    return torch.compile(net, backend="aot_eager", fullgraph=True)


WAYS = {
    "deepcopy": lambda net, inputs: copy.deepcopy(net),
    "save": saved,
    "fx": lambda net, inputs: torch.fx.symbolic_trace(net),
    "export": lambda net, inputs: torch.export.export(net, inputs).module(),
    "compile": compiled,
}


def load_with_inputs(project, data_folder, name):
    """Two like nets whose data layers have given way to inputs, and a real batch for them."""
    CASES[name].write(project.folder, data_folder)
    source = caffelike.load_net("net.prototxt", "TRAIN", seed=1)
    steps = [step for step in source.graph.steps if not (step.bottoms or step.layer.declared)]
    batch = {top.name: x for s in steps for top, x in zip(s.tops, s.run([]), strict=True)}
    constant = {top.name for step in steps if step.layer.is_traceable for top in step.tops}
    shapes = {name: tuple(x.shape) for name, x in batch.items() if name not in constant}
    nets = [caffelike.load_net("net.prototxt", "TRAIN", seed=1, shape=shapes) for _ in range(2)]
    for net in nets:
        for step in net.graph.steps:
            if step.layer.draws:  # Under tracing they would draw from torch's generator.
                step.module.eval()
    return *nets, tuple(batch[name] for name in nets[0].input_names)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n.startswith(USUAL) else pytest.mark.slow) for n in NAMES]
)
def test_it_gives_the_same_outputs_and_gradients(project, data_folder, name, way):
    net, twin, inputs = load_with_inputs(project, data_folder, name)
    other = WAYS[way](twin, inputs)
    found, expected = other(*inputs), net(*inputs)
    torch.testing.assert_close(dict(found), dict(expected), rtol=1e-4, atol=1e-5)
    # A traced net has true gradients where Caffe's are spoiled, and torch.fx gives a plain dict.
    is_spoiled = net.graph.overwrites.gradients or (way == "export" and name in SOFT_CONT)
    if way != "fx" and expected.loss.requires_grad and not is_spoiled:
        found.loss.backward()
        expected.loss.backward()
        theirs = dict(other.named_parameters(remove_duplicate=False))
        for key, weight in net.named_parameters():
            gradient = theirs.get(key, theirs.get(f"_orig_mod.{key}")).grad
            if weight.grad is not None:
                torch.testing.assert_close(gradient, weight.grad, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("name", ["model-lenet", "model-alexnet", "model-wrn-sgd-msra"])
def test_an_exported_net_has_a_free_batch_axis(project, data_folder, name):
    net, _, inputs = load_with_inputs(project, data_folder, name)
    free = {name: {0: torch.export.Dim("batch")} for name in net.eval().input_names}
    program = torch.export.export(net, inputs, dynamic_shapes=free).module()
    for size in (1, 3):
        fewer = [x[:size] for x in inputs]
        torch.testing.assert_close(program(*fewer).loss, net(*fewer).loss)
