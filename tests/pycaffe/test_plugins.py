"""torch modules as layer types."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn

import caffelike
from caffelike import pycaffe as caffe
from tests.nets import classify, data, dense, given, in_place, layer
from tests.parity.outcome import Outcome, assert_same
from tests.runs import assert_resumes_exactly
from tests.workspace import ROOT

PLUGIN = """import caffelike, torch
from torch import nn

@caffelike.register_layer
class Leaky(nn.Module):
    def __init__(self, bottom_shapes, slope):
        super().__init__()
        self.slope = nn.Parameter(torch.full(bottom_shapes[0][1:2], slope))

    def forward(self, x):
        return torch.where(x > 0, x, x * self.slope)

@caffelike.register_layer("Entropy", loss=True)
class CrossEntropy(nn.Module):
    def forward(self, scores, labels):
        return nn.functional.cross_entropy(scores, labels.long())

@caffelike.register_layer
class Noisy(nn.Sequential):
    def __init__(self):
        super().__init__(nn.LazyLinear(6), nn.BatchNorm1d(6), nn.ReLU(True), nn.Dropout())
"""
ON_CUDA = pytest.param("cuda", marks=pytest.mark.cuda)


def settings(text):
    return f'python_param {{ param_str: "{text}" }}'


def trained(project, net, *flags, **fields):
    project.write(net)
    Path("plugin.py").write_text(PLUGIN)
    log = project.train("--plugin", "plugin.py", "--overwrite", *flags, momentum=0.9, **fields)
    return Outcome.collect(project.folder, log)


@pytest.mark.parametrize("device", ["cpu", ON_CUDA])
def test_plugins_train_as_the_built_in_layers_that_they_copy(project, device):
    def outcome(activation, fields, loss):
        net = data() + dense("a", "data") + layer(activation, "b", "a", "a", fields)
        net += dense("scores", "a") + layer(loss, "loss", "scores label")
        result = trained(project, net, "--device", device, weight_decay=0.1, iter_size=2)
        result.log, result.facts = [line for line in result.log if "solver.cpp:2" in line], {}
        return result

    rate = " param { lr_mult: 3 }"
    ours = outcome("Leaky", settings("{'slope': 0.25}") + rate, "Entropy")
    assert len(ours.log) > 8
    assert_same(ours, outcome("PReLU", rate, "SoftmaxWithLoss"))


@pytest.mark.parametrize("device", ["cpu", ON_CUDA])
def test_a_random_module_follows_the_seed_and_resumes(project, device):
    net = data() + dense("a", "data") + layer("Noisy", "b", "a") + classify("b")
    fields = {"snapshot": 2, "test_iter": 1, "test_interval": 2, "solver_mode": "GPU"}
    before = torch.get_rng_state()
    whole = trained(project, net, "--device", device, **fields)
    assert torch.equal(torch.get_rng_state(), before)
    resumed = trained(
        project, net, "--device", device, "--snapshot=run_iter_2.solverstate", **fields
    )
    resumed.log = whole.log
    assert_same(resumed, whole, bit_for_bit=device == "cpu")
    blobs = {key[-1]: v for key, v in whole.values.items() if "4.caffemodel b " in key}
    assert [values.size for values in blobs.values()] == [30, 6, 6, 6, 6, 6]
    assert blobs["4"].all()  # The running mean, which starts at zero.
    other = trained(project, net, "--device", device, random_seed=6, max_iter=2, base_lr=0)
    same = trained(project, net, "--device", device, max_iter=2, base_lr=0)
    assert other.digests["run_iter_2.caffemodel b 0"] != same.digests["run_iter_2.caffemodel b 0"]


def test_a_random_module_resumes_without_a_random_seed(project):
    project.write(data() + dense("a", "data") + layer("Noisy", "b", "a") + classify("b"))
    Path("plugin.py").write_text(PLUGIN)
    assert_resumes_exactly(project, "--plugin", "plugin.py", random_seed=-1)


def test_weight_decay_spares_a_modules_statistics(project):
    net = data() + dense("a", "data") + layer("Noisy", "b", "a") + classify("b")
    variances = [
        trained(project, net, max_iter=1, weight_decay=decay).values["run_iter_1.caffemodel b 5"]
        for decay in (0, 10)
    ]
    assert variances[0].tolist() == variances[1].tolist()


def test_check_knows_a_plugins_shapes(project):
    project.write(given(x=[7, 3]) + layer("Noisy", "y", "x"))
    Path("mine.py").write_text(PLUGIN)
    assert project.command("check", "net.prototxt").code == 1
    result = project.command("check", "net.prototxt", "--plugin", "mine.py")
    assert result.code == 0
    assert re.search(r"7 ?x ?6", result.printed)


def test_a_plugin_is_found_as_a_module_on_the_python_path(project):
    project.write(data() + dense("a", "data") + layer("Noisy", "b", "a") + classify("b"))
    Path("mine.py").write_text(PLUGIN)
    assert "Optimization Done" in project.train("--plugin", "mine", "--python-path", ".")


def test_a_module_that_works_in_place_spares_other_readers(project):
    caffelike.register_layer("Cut")(nn.ReLU)
    net = given(x=[2]) + layer("Cut", "y", "x", rest=settings("{'inplace': True}"))
    project.write(net + layer("AbsVal", "z", "x"))
    outputs = caffelike.load_net("net.prototxt")(torch.tensor([-1.0, 2, -3]))
    assert (outputs["y"].tolist(), outputs["z"].tolist()) == ([0, 2, 0], [1, 2, 3])


def test_a_replaced_buffer_is_kept_and_a_script_sees_it(project):
    @caffelike.register_layer
    class Total(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(1))

        def forward(self, x):
            if self.training:
                self.total = self.total + x.sum()
            return x * 3, x[:1]

    project.write("force_backward: true " + given(x=[2]) + layer("Total", "t", "x", "y z"))
    net = caffe.Net("net.prototxt", caffe.TRAIN)
    net.blobs["x"].reshape(4)
    net.reshape()
    assert net.blobs["y"].shape == [4]
    net.blobs["x"].data[...] = net.blobs["y"].diff[...] = net.blobs["z"].diff[...] = 1
    net.forward(), net.forward()
    assert net.params["t"][0].data.tolist() == [8]
    assert net.backward()["x"].tolist() == [4, 3, 3, 3]


@pytest.mark.parametrize(
    ("net", "plugin", "message"),
    [
        (in_place("Leaky", "a", settings("slope=1")), PLUGIN, "must be a dict"),
        (in_place("Leaky", "a", settings("{'slop': 1}")), PLUGIN, "argument 'slop'"),
        (layer("Noisy", "b", "a", "b c"), PLUGIN, "2 tops, so Noisy must return as many tensors"),
        (
            layer("Noisy", "b", "a", rest="param { lr_mult: 1 }" * 5),
            PLUGIN,
            "1.running_mean cannot",
        ),
        ("", PLUGIN.replace("Entropy", "ReLU", 1), "'ReLU' is built in"),
        ("", "import caffelike\ncaffelike.register_layer(len)", "subclass of torch.nn.Module"),
        ("", "x = 1\nx.y", "plugin.py, line 2"),
        ("", None, "--plugin plugin.py: there is no such file"),
    ],
)
def test_faults(project, net, plugin, message):
    project.write(data() + dense("a", "data") + net + classify("a"))
    if plugin:
        Path("plugin.py").write_text(plugin)
    assert message in project.refusal("--plugin", "plugin.py")


def test_the_example_in_the_docs_trains(project):
    page = (ROOT / "docs/plugins.md").read_text()
    Path("gate.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    gate = re.search(r'layer {\n  name: "gate".*?\n}\n', page, re.DOTALL)[0]
    project.write(data() + layer("TanH", "conv1", "data") + gate + classify("gated"))
    assert "Optimization Done" in project.train("--plugin", "gate.py")
