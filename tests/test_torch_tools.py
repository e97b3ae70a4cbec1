"""torch's tools give a net the results of an equal plain module, or they raise."""

import copy
import pickle
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import func, nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune
from torch.optim import swa_utils
from torch.testing import assert_close

import caffelike
from caffelike.errors import InputError
from tests.net.test_every_net import load_with_inputs
from tests.nets import conv, data, dense, given, in_place, layer, pool, softmax_loss

INPUTS = given(data=(4, 3, 6, 6), label=(4,))
NET = (
    INPUTS
    + conv("conv", "data", 4, "kernel_size: 3 pad: 1")
    + in_place("ReLU", "conv")
    + pool("pool", "conv", "pool: MAX kernel_size: 2 stride: 2")
    + layer("LRN", "lrn", "pool", rest="lrn_param { local_size: 3 alpha: 2 }")
    + dense("fc", "lrn")
    + softmax_loss("fc")
)
NORMED = given(data=(4, 3, 6, 6)) + layer("BatchNorm", "norm", "data")
X = torch.randn(4, 3, 6, 6, generator=torch.Generator().manual_seed(0))
LABELS = torch.tensor([0.0, 2, 4, 1])


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleDict({"conv": nn.Conv2d(3, 4, 3, padding=1), "fc": nn.Linear(36, 5)})

    def forward(self, data, label):
        x = F.local_response_norm(F.max_pool2d(self.layers.conv(data).relu(), 2), 3, alpha=2)
        return {"loss": F.cross_entropy(self.layers.fc(x.flatten(1)), label.long())}


def load(project, layers):
    project.write(layers)
    return caffelike.load_net("net.prototxt", "TRAIN", seed=1)


@pytest.fixture
def pair(project):
    net, plain = load(project, NET), Plain()
    plain.load_state_dict(net.state_dict())
    return net, plain


def gradients(module, x=X, labels=LABELS):
    loss = module(x, labels)["loss"]
    loss.backward()
    return loss, {name: weight.grad for name, weight in module.named_parameters()}


def loss_at(module):
    """The loss as a function, and other weights than the module's own."""

    def loss(weights, x=X, labels=LABELS):
        return func.functional_call(module, weights, (x, labels))["loss"]

    return loss, {name: 2 * weight.detach() for name, weight in module.named_parameters()}


def functional_gradients(module):
    loss, weights = loss_at(module)
    return func.grad(loss)(weights)


def per_sample_gradients(module):
    loss, weights = loss_at(module)
    return torch.vmap(func.grad(loss), (None, 0, 0))(weights, X[:, None], LABELS[:, None])


def ensemble(module):
    loss, weights = loss_at(module)
    return torch.vmap(loss)({name: torch.stack([x, -x]) for name, x in weights.items()})


def gradient_penalty(module):
    x = X.clone().requires_grad_()
    [slopes] = torch.autograd.grad(module(x, LABELS)["loss"], x, create_graph=True)
    return torch.autograd.grad(slopes.square().sum(), list(module.parameters()))


def after_inference_mode(module):
    with torch.inference_mode():
        loss = module(X, LABELS)["loss"]
    return loss, gradients(module)


def frozen(module):
    module.layers.conv.requires_grad_(False)
    return gradients(module)


def assigned(module):
    module.load_state_dict(loss_at(module)[1], assign=True)
    return gradients(module)


def averaged(module):
    average = swa_utils.AveragedModel(module)
    for _ in range(2):
        average.update_parameters(module)
        module.load_state_dict(loss_at(module)[1])
    return gradients(average)


def changed(change):
    def run(module):
        change(module.layers.conv)
        return gradients(module)

    return run


TOOLS = {
    "functional_call": lambda module: loss_at(module)[0](loss_at(module)[1]),
    "grad": functional_gradients,
    "per-sample gradients": per_sample_gradients,
    "ensemble": ensemble,
    "jacrev": lambda module: func.jacrev(lambda x: module(x, LABELS)["loss"])(X),
    "jvp": lambda module: func.jvp(lambda x: module(x, LABELS)["loss"], (X,), (X.flip(0),)),
    "double backward": gradient_penalty,
    "deepcopy": lambda module: gradients(copy.deepcopy(module)),
    "pickle": lambda module: gradients(pickle.loads(pickle.dumps(module))),
    "float64": lambda module: gradients(module.to(torch.float64), X.double()),
    "channels last": lambda module: gradients(module.to(memory_format=torch.channels_last)),
    "inference_mode": after_inference_mode,
    "requires_grad_": frozen,
    "assign": assigned,
    "AveragedModel": averaged,
    "DataParallel": lambda module: gradients(nn.DataParallel(module, device_ids=[0])),
    "compile": lambda module: gradients(torch.compile(module, backend="eager", fullgraph=True)),
    "prune": changed(lambda conv: prune.l1_unstructured(conv, "weight", 0.5)),
    "weight_norm": changed(parametrizations.weight_norm),
    "forward hook": changed(lambda conv: conv.register_forward_hook(lambda *call: call[2] * 3)),
    "tensor hook": changed(lambda conv: conv.weight.register_hook(torch.neg)),
}


@pytest.mark.parametrize("tool", TOOLS)
def test_a_tool_gives_what_it_gives_a_plain_module(pair, tool):
    if tool == "DataParallel" and torch.cuda.is_available():
        pytest.skip("it would move the module to the GPU")
    assert_close(*map(TOOLS[tool], pair))


def test_autocast_rounds_as_in_a_plain_module(pair):
    def run(module):
        with torch.autocast("cpu", torch.bfloat16):
            loss = module(X, LABELS)["loss"]
        return loss.float(), torch.autograd.grad(loss, module.layers.fc.weight)

    # bfloat16 has 8 bits, and the two LRNs round at different places.
    assert_close(*map(run, pair), rtol=2**-6, atol=2**-8)


def run_rank(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=60), 2, rank)
    # The first rank's weights must replace the second's.
    net = caffelike.load_net("net.prototxt", "TRAIN", seed=1 + rank)
    wrapped = nn.parallel.DistributedDataParallel(net)
    wrapped(X[rank::2], LABELS[rank::2]).loss.backward()
    torch.save({name: weight.grad for name, weight in net.named_parameters()}, f"{rank}.pt")
    torch.save(caffelike.load_net("fed.prototxt", "TRAIN")()["data"], f"records{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it names Linux's loopback interface")
def test_two_ranks_share_the_records_and_get_the_whole_gradient(project, pair, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    Path("fed.prototxt").write_text(data(batch=4))
    torch.multiprocessing.spawn(run_rank, (project.folder,), 2)
    alone = caffelike.load_net("fed.prototxt", "TRAIN")
    records = torch.cat([alone()["data"].clone() for _ in range(2)])
    assert_close(
        [torch.load(f"records{rank}.pt") for rank in (0, 1)], [records[::2], records[1::2]]
    )
    assert_close([torch.load(f"{rank}.pt") for rank in range(2)], [gradients(pair[1])[1]] * 2)


def test_replicas_for_several_gpus_are_refused(pair):
    with pytest.raises(InputError, match="use DistributedDataParallel"):
        pair[0]._replicate_for_data_parallel()


def test_tools_for_torchs_batch_norm_refuse_caffes(project):
    net = load(project, NORMED)
    with pytest.raises(AttributeError, match="convert_sync_batchnorm"):
        nn.SyncBatchNorm.convert_sync_batchnorm(net)
    with pytest.raises(TypeError, match="update_bn"):
        swa_utils.update_bn([X], net)
    net.layers.norm = nn.BatchNorm2d(3)
    swa_utils.update_bn([X], net)
    net = nn.SyncBatchNorm.convert_sync_batchnorm(net).eval()
    assert type(net.layers.norm) is nn.SyncBatchNorm
    assert_close(net(X)["norm"], F.batch_norm(X, X.mean((0, 2, 3)), X.var((0, 2, 3))))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_modes_switch_batch_norm(project):
    net = load(project, NORMED).requires_grad_()
    assert_close(net(X)["norm"], F.batch_norm(X, None, None, training=True))
    expected = F.batch_norm(2 * X, X.mean((0, 2, 3)), X.var((0, 2, 3)))
    assert_close(net.eval()(2 * X)["norm"], expected)
    assert_close(torch.jit.trace(net.layers.norm, X)(2 * X), expected)


def test_batch_norm_refuses_sums_that_16_bits_cannot_hold(project):
    net = load(project, NORMED)
    with pytest.raises(RuntimeError, match="need float32"):
        copy.deepcopy(net).bfloat16()(X.bfloat16())
    net.layers.norm.count.fill_(1024)
    net.layers.norm.variance_sum.fill_(1024 * 256)
    top = copy.deepcopy(net).eval().bfloat16()(X.bfloat16())["norm"]
    assert_close(top, X.bfloat16() / 16)
    with pytest.raises(RuntimeError, match="need float32"):
        net.eval().half()(X.half())


PAIRS = layer("ContrastiveLoss", "y", "x other unlike", rest="contrastive_loss_param { margin: 9 }")
SECOND_DERIVATIVES = {
    "LRN": layer("LRN", "y", "x", rest="lrn_param { local_size: 3 alpha: 2 }"),
    "LRN within": layer("LRN", "y", "x", rest="lrn_param { alpha: 2 norm_region: WITHIN_CHANNEL }"),
    "MVN": layer("MVN", "y", "x"),
    "ContrastiveLoss": PAIRS,
    "CenterLoss": layer("CenterLoss", "y", "x unlike", rest="center_loss_param { num_output: 2 }"),
}


@pytest.mark.parametrize("kind", SECOND_DERIVATIVES)
def test_a_gradient_of_our_own_has_a_true_derivative(project, kind):
    shape = (2, 4, 1, 1) if "Loss" in kind else (1, 2, 2, 2)
    net = load(project, given(x=shape, other=shape, unlike=(2,)) + SECOND_DERIVATIVES[kind])
    x = X.flatten()[:8].view(shape).double().requires_grad_()
    others, _ = (torch.zeros_like(x), torch.zeros(2)), net.double()
    assert torch.autograd.gradgradcheck(lambda x: net(x, *others)["y"], x)


def test_what_has_no_second_derivative_refuses_create_graph(project):
    spoiled = dense("y", "x") + in_place("Sigmoid", "y") + in_place("Dropout", "y")
    net = load(project, given(x=(4, 108)) + spoiled)
    with pytest.raises(InputError, match="create_graph"):
        torch.autograd.grad(net(X)["y"].sum(), net.layers.y.weight, create_graph=True)
    lstm = layer("LSTM", "y", "x cont", rest="recurrent_param { num_output: 2 }")
    net = load(project, given(x=X.shape, cont=(4, 3)) + lstm)
    top = net(X, torch.full((4, 3), 0.5))["y"]
    with pytest.raises(RuntimeError, match="create_graph"):
        torch.autograd.grad(top.sum(), net.layers.y.weight, create_graph=True)


def test_a_gradient_that_needs_the_modules_own_weights_refuses_others(project, data_folder):
    net, _, inputs = load_with_inputs(project, data_folder, "in-place-sibling-dense")
    weights = {name: x.requires_grad_() for name, x in loss_at(net)[1].items()}
    with pytest.raises(InputError, match="functional_call"):
        func.functional_call(net, weights, inputs).loss.backward()


MISNAMED = {
    "attribute": (lambda net, new: setattr(net.layers, "fc_", new), "did you mean 'fc'"),
    "item": (lambda net, new: net.layers.__setitem__("FC", new), "did you mean 'fc'"),
    "add_module": (lambda net, new: net.layers.add_module("head", new), "'head' is not a layer"),
    "update": (lambda net, new: net.layers.update({"head": new}), "'head' is not a layer"),
    "on the net": (lambda net, new: setattr(net, "fc", new), r"assign net.layers\['fc'\]"),
    "added to the net": (lambda net, new: net.add_module("head", new), "net.head"),
    "all layers": (lambda net, new: setattr(net, "layers", nn.ModuleDict()), "net.layers"),
    "weight of the net": (lambda net, new: setattr(net, "weight", new.weight), "net.weight"),
    "weight as a layer": (lambda net, new: setattr(net.layers, "fc", new.weight), "be a module"),
    "weight": (lambda net, new: setattr(net.layers.fc, "weights", new.weight), "mean 'weight'"),
    "deleted": (lambda net, new: net.layers.pop("fc"), "it was deleted"),
}


@pytest.mark.parametrize("way", MISNAMED)
def test_a_part_that_would_never_run_is_refused(pair, way):
    edit, message = MISNAMED[way]

    def edit_and_run(net):
        edit(net, nn.Linear(36, 7))
        net(X, LABELS)

    with pytest.raises(InputError, match=message):
        edit_and_run(copy.deepcopy(pair[0]))


def test_a_deleted_layer_and_a_missing_bias_can_be_given(project):
    net = load(project, given(x=X.shape) + dense("fc", "x", options="bias_term: false", fillers=""))
    net.layers.fc.bias = nn.Parameter(torch.ones(5))
    assert_close(net(X)["fc"], torch.ones(4, 5))
    del net.layers.fc
    net.layers.fc = head = nn.Linear(108, 7)
    assert_close(net(X)["fc"], head(X.flatten(1)))
