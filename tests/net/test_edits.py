"""Replacing and editing a net's modules, and writing the result for Caffe."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import caffelike
from caffelike.errors import InputError
from tests import nets
from tests.export.conftest import real_forward  # noqa: F401
from tests.export.running import assert_close, run_onnx
from tests.nets import conv, dense, given, in_place, layer, pool

RATES = "param { lr_mult: 10 } param { lr_mult: 20 decay_mult: 0 }"
BODY = (
    conv("conv", "data", 4, "kernel_size: 3 pad: 1")
    + layer("BatchNorm", "norm", "conv", "conv")
    + layer("ReLU", "relu", "conv", "conv")
    + pool("pool", "conv", "pool: MAX kernel_size: 2 stride: 2")
    + layer("Dropout", "drop", "pool", "pool")
    + dense("fc", "pool", 5, rest=RATES)
)
DEPLOY = given(data=(2, 3, 8, 8)) + BODY
TRAINING = given(data=(2, 3, 8, 8), label=(2,)) + BODY + nets.softmax_loss("fc")
X = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
INPUTS = {"data": X, "label": torch.tensor([0.0, 2])}


def load(project, text=DEPLOY, phase="TEST"):
    torch.manual_seed(0)
    project.write(text)
    net = caffelike.load_net("net.prototxt", phase, seed=1)
    if "norm" in net.layers:
        for blob in net.layers.norm.parameters():
            blob.uniform_(0.5, 2)
    return net


def replacing(**makers):
    return lambda layers: layers.update({name: make() for name, make in makers.items()})


def used_norm():
    norm = nn.BatchNorm2d(4, eps=0.01)
    for tensor in (norm.weight.data, norm.bias.data, norm.running_mean, norm.running_var):
        tensor.uniform_(0.5, 2)
    return norm


def cut_classes(layers):
    layers.fc.weight, layers.fc.bias = (nn.Parameter(x[:3]) for x in layers.fc.parameters())


def dilate(layers):
    layers.conv.dilation = layers.conv.padding = (2, 2)
    layers.drop.p, layers.norm.eps = 0.25, 0.5


def prune_and_step(layers):
    prune.l1_unstructured(layers.fc, "weight", 0.5)
    layers.fc.weight_orig.data *= 2


EDITS = {
    "none": replacing(),
    "head": replacing(fc=lambda: nn.Linear(64, 3, bias=False)),
    "sequence": replacing(
        fc=lambda: nn.Sequential(nn.Dropout(0.2), nn.Linear(64, 7), nn.Tanh(), nn.Linear(7, 3))
    ),
    "no-head": replacing(fc=nn.Identity, drop=nn.Identity),
    "conv": replacing(conv=lambda: nn.Conv2d(3, 4, (1, 5), padding="same")),
    "deconv": replacing(pool=lambda: nn.ConvTranspose2d(4, 4, 1, padding=2, groups=2)),
    "leaky": replacing(relu=lambda: nn.LeakyReLU(0.1, inplace=True)),
    "prelu": replacing(relu=nn.PReLU, drop=lambda: nn.ELU(0.5), norm=nn.Sigmoid),
    "lrn": replacing(pool=lambda: nn.Sequential(nn.LocalResponseNorm(3, 0.5), nn.MaxPool2d(2))),
    "average": replacing(pool=lambda: nn.AvgPool2d(2)),
    "global": replacing(pool=lambda: nn.AdaptiveAvgPool2d(1), fc=lambda: nn.Linear(4, 2)),
    "norm": replacing(norm=used_norm),
    "cut": cut_classes,
    "settings": dilate,
    "pruned": prune_and_step,
    "parametrized": lambda layers: parametrizations.weight_norm(layers.conv),
}


@pytest.mark.parametrize("judge", ["ours", pytest.param("caffe", marks=pytest.mark.caffe)])
@pytest.mark.parametrize("edit", EDITS)
def test_the_written_files_give_the_edited_outputs(project, request, edit, judge):
    net = load(project)
    EDITS[edit](net.layers)
    net.eval()
    net.export("deploy.prototxt")
    net.export("net.caffemodel")
    expected, inputs = [[net(X)["fc"].detach().numpy()]], [{"data": X.numpy()}]
    if judge == "caffe":
        assert_close(request.getfixturevalue("real_forward")(inputs), expected)
        return
    net.export("net.onnx")
    assert_close(run_onnx(inputs), expected)
    net.save_prototxt("whole.prototxt")
    net.save_weights("whole.h5")
    again = caffelike.load_net("whole.prototxt", weights="whole.h5")
    assert_close([[again(X)["fc"].detach().numpy()]], expected)


def test_an_unedited_net_exports_what_the_command_does(project):
    net = load(project, TRAINING, "TRAIN")
    net.save_weights("all.caffemodel")
    for suffix in ("prototxt", "caffemodel", "onnx"):
        net.export(f"ours.{suffix}")
        flags = "--model", "net.prototxt", "--weights", "all.caffemodel"
        assert project.command("export", *flags, "-o", f"theirs.{suffix}").code == 0
        assert project.bytes_of(f"ours.{suffix}") == project.bytes_of(f"theirs.{suffix}")


def test_the_whole_prototxt_keeps_phases_and_rates(project):
    feeds = nets.data(rest=nets.TRAIN_ONLY) + nets.data(rest=nets.TEST_ONLY)
    project.write(feeds.replace("data/", "absent/") + BODY + nets.softmax_loss("fc"))
    net = caffelike.load_net("net.prototxt", "TRAIN", shape=(2, 3, 8, 8))
    net.layers.fc = nn.Linear(64, 3)
    net.save_prototxt("whole.prototxt")
    net.export("deploy.prototxt")
    text = " ".join(Path("whole.prototxt").read_text().split())
    assert all(part in text for part in (RATES, "num_output: 3", nets.TEST_ONLY))
    assert caffelike.load_net("deploy.prototxt")(X)["prob"].shape == (2, 3)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("relu", nn.GELU),
        ("relu", lambda: nn.Softplus(3)),
        ("relu", lambda: nn.MaxPool2d(1)),
        ("fc", lambda: Doubled(64, 3)),
        ("fc", lambda: nn.Linear(60, 3)),
        ("conv", lambda: nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect")),
        ("pool", lambda: nn.AvgPool2d(3, 2, 1, count_include_pad=False)),
        ("pool", lambda: nn.AdaptiveAvgPool2d(4)),
        ("norm", lambda: nn.BatchNorm2d(4, track_running_stats=False)),
        ("drop", nn.Dropout2d),
    ],
)
def test_what_caffe_cannot_express_is_refused_by_name(project, name, make):
    net = load(project)
    net.layers[name] = make()
    for write in (net.save_weights, net.save_prototxt, net.export):
        with pytest.raises(InputError, match=f"layer '{name}'"):
            write("out.caffemodel")
    assert not Path("out.caffemodel").exists()


def test_settings_of_a_fused_module_and_a_rounding_that_matters_are_written(project):
    body = layer("LRN", "lrn", "data") + pool("pool", "lrn", "kernel_size: 3 stride: 2")
    net = load(project, given(data=(2, 3, 8, 8)) + body)
    net.layers.lrn.alpha, net.layers.pool.ceil_mode = 3, False
    net.save_prototxt("new.prototxt")
    expected = nn.functional.max_pool2d(nn.functional.local_response_norm(X, 5, 3), 3, 2)
    for each in (net, caffelike.load_net("new.prototxt")):
        torch.testing.assert_close(each(X)["pool"], expected)


def test_a_layer_that_no_longer_fits_is_named(project):
    net = load(project)
    net.layers.pool = nn.MaxPool2d(4)
    with pytest.raises(InputError, match=r"layer 'fc'.* need 64 values"):
        net.save_weights("out.caffemodel")
    del net.layers.pool
    with pytest.raises(InputError, match="layer 'pool': it was deleted"):
        net(X)


@pytest.mark.parametrize("edit", ["head", "sequence", "norm", "cut"])
def test_an_edited_net_loads_its_own_weights(project, edit):
    net = load(project)
    EDITS[edit](net.layers)
    net.eval().save_weights("edited.caffemodel")
    by_file, by_dict = copy.deepcopy(net), copy.deepcopy(net)
    for other in (by_file, by_dict):
        for tensor in other.state_dict().values():
            tensor.zero_()
    by_file.load_weights("edited.caffemodel")
    by_dict.load_state_dict(net.state_dict())
    assert torch.equal(by_file(X)["fc"], net(X)["fc"])
    assert torch.equal(by_dict(X)["fc"], net(X)["fc"])


def test_loading_is_refused_only_where_it_cannot_take_effect(project):
    net = load(project)
    net.save_weights("old.caffemodel")
    net.layers.relu = nn.GELU()
    net.load_weights("old.caffemodel")
    prune.identity(net.layers.conv, "weight")
    with pytest.raises(InputError, match="layer 'conv': its weights are computed"):
        net.load_weights("old.caffemodel")
    prune.remove(net.layers.conv, "weight")
    net.layers.fc = nn.Linear(64, 3)
    with pytest.raises(InputError, match="layer 'fc', blob 0: its shape"):
        net.load_weights("old.caffemodel")


@pytest.mark.parametrize("both", [False, True])
def test_layers_stay_shared_only_if_their_weights_are(project, both):
    shared = 'param { name: "w" } param { name: "b" }'
    net = load(
        project, given(x=(2, 4)) + dense("a", "x", rest=shared) + dense("b", "x", rest=shared)
    )
    net.layers.a = nn.Linear(4, 5)
    if both:
        net.layers.b = net.layers.a
    net.save_prototxt("new.prototxt")
    net.save_weights("new.caffemodel")
    again, x = caffelike.load_net("new.prototxt", weights="new.caffemodel"), torch.randn(2, 4)
    assert (again.layers.a.weight is again.layers.b.weight) == both
    torch.testing.assert_close(dict(again(x)), dict(net(x)))


def test_a_module_that_works_in_place_spoils_no_other_reader(project):
    net = load(project, given(x=(2, 4)) + layer("TanH", "a", "x") + layer("AbsVal", "b", "x"))
    net.layers.a = nn.ReLU(inplace=True)
    assert torch.equal(net(-torch.ones(2, 4))["b"], torch.ones(2, 4))


def test_the_optimizer_trains_the_new_head_and_not_what_is_frozen(project):
    net = load(project, TRAINING, "TRAIN")
    net.layers.fc = head = nn.Sequential(nn.Linear(64, 3))
    optimizer, _ = caffelike.load_optimizer("solver.prototxt", net, {"weight_decay": 0.5})
    net.layers.conv.requires_grad_(False)
    net(**INPUTS).loss.backward()
    weight, bias = head.parameters()
    expected = [weight - 0.1 * (weight.grad + 0.5 * weight), bias - 0.2 * bias.grad]
    expected.append(net.layers.conv.weight.clone())
    optimizer.step()
    torch.testing.assert_close([weight, bias, net.layers.conv.weight], expected)


@pytest.mark.parametrize(
    "edit",
    [
        EDITS["head"],
        cut_classes,
        prune_and_step,
        lambda layers: setattr(layers.fc, "bias", nn.Parameter(torch.zeros(5))),
        lambda layers: layers.fc.requires_grad_(False),
    ],
)
def test_a_solver_refuses_an_edited_net_by_name(project, edit):
    project.write(TRAINING)
    solver = caffelike.load_solver("solver.prototxt")
    edit(solver.net.layers)
    for action in (solver.step, solver.solve, solver.test, solver.snapshot):
        with pytest.raises(InputError, match="layer 'fc': a Solver"):
            action()


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("under_solver", [False, True])
@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward_pre", "full_backward"])
def test_hooks_fire_on_every_layer(project, kind, under_solver):
    project.write(TRAINING)
    solver, seen = caffelike.load_solver("solver.prototxt"), []
    modules = {name: solver.net.layers[name] for name in ("conv", "norm", "relu", "pool", "fc")}
    modules |= {"net": solver.net} if "forward" in kind else {}
    for name, module in modules.items():
        getattr(module, f"register_{kind}_hook")(lambda *_, name=name: seen.append(name))
    if under_solver:
        solver.step(1, INPUTS)
    else:
        solver.net(**INPUTS).loss.backward()
    assert sorted(seen) == sorted(modules)


def test_a_net_in_double_precision_runs_and_is_written(project):
    net = load(project, DEPLOY + in_place("TanH", "fc"))
    net.layers.fc = nn.Linear(64, 3)
    expected = net(X)["fc"]
    torch.testing.assert_close(net.double()(X.double())["fc"], expected.double(), rtol=0, atol=1e-5)
    net.save_prototxt("new.prototxt")
    net.save_weights("new.caffemodel")
    assert torch.equal(
        caffelike.load_net("new.prototxt", weights="new.caffemodel")(X)["fc"], expected
    )


@pytest.mark.parametrize(
    "write",
    [
        lambda net: net.save_weights("a.caffemodel"),
        lambda net: net.save_prototxt("a.prototxt"),
        lambda net: net.export("b.prototxt"),
        lambda net: net.export("b.onnx"),
        repr,
    ],
    ids=["save_weights", "save_prototxt", "deploy", "onnx", "repr"],
)
@pytest.mark.parametrize("seed", [None, 1])
def test_writing_a_net_changes_nothing_about_its_training(project, write, seed):
    def train(between):
        torch.manual_seed(0)
        net = caffelike.load_net("net.prototxt", "TRAIN", seed=seed)
        net.layers.norm = nn.Sequential(nn.BatchNorm2d(4), nn.Dropout(0.2), nn.Dropout().eval())
        parametrizations.spectral_norm(net.layers.conv)
        net().loss.backward()
        between(net)
        net().loss.backward()
        modes = [module.training for module in net.modules()]
        gradients = [weight.grad for weight in net.parameters()]
        return modes, net.state_dict(), gradients, torch.get_rng_state()

    source = nets.data(transform="scale: 0.01 crop_size: 6 mirror: true")
    project.write(source + BODY + nets.softmax_loss("fc"))
    torch.testing.assert_close(train(write), train(lambda net: None), rtol=0, atol=0)
