"""A net follows torch's generator, and torch.utils.checkpoint can repeat its passes."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import caffelike
from caffelike.errors import InputError
from caffelike.layers.base import LAYER_TYPES
from caffelike.randomness.stream import RandomStream
from tests.nets import conv, data, dense, dummy, given, layer, pool
from tests.parity.source_cases import hdf5

SHAPE = (4, 3, 6, 6)
X = torch.randn(SHAPE, generator=torch.Generator().manual_seed(0))
START = given(x=SHAPE) + conv("conv", "x") + layer("Sigmoid", "y", "conv")
DRAWING = {
    "Dropout": layer("Dropout", "z", "y"),
    "unscaled": layer("Dropout", "z", "y", rest="dropout_param { scale_train: false }"),
    "STOCHASTIC": pool("z", "y", "pool: STOCHASTIC kernel_size: 2 stride: 2"),
    "DummyData": dummy("noise", (4, 4, 4, 4)) + layer("Eltwise", "z", "y noise"),
    "plug-in": layer("Jitter", "z", "y"),
}


class Jitter(nn.Module):
    def forward(self, x):
        return x * torch.rand_like(x)


@pytest.fixture(autouse=True)
def jitter():
    caffelike.register_layer(Jitter)
    torch.manual_seed(0)
    yield
    del LAYER_TYPES["Jitter"]


def load(project, layers, seed=None):
    project.write(layers)
    return caffelike.load_net("net.prototxt", "TRAIN", seed=seed)


def drawing(project, kind, seed=None):
    return load(project, START + DRAWING[kind] + dense("out", "z"), seed)


@pytest.mark.parametrize("kind", DRAWING)
def test_weights_and_draws_follow_torchs_generator(project, kind):
    def run(seed):
        torch.manual_seed(seed)
        net = drawing(project, kind)
        return net, net(X)["out"]

    (net, first), (_, again), (other, _) = run(1), run(1), run(2)
    assert torch.equal(first, again)
    assert not torch.equal(net.layers.conv.weight, other.layers.conv.weight)
    state = torch.get_rng_state()
    with torch.random.fork_rng([]):
        forked = net(X)["out"]
    assert torch.equal(net(X)["out"], forked)
    assert not torch.equal(net(X)["out"], forked)
    torch.set_rng_state(state)
    assert torch.equal(net(X)["out"], forked)


def test_without_a_seed_the_masks_are_torchs_own(project):
    net = load(project, given(y=SHAPE) + DRAWING["Dropout"])
    with torch.random.fork_rng([]):
        expected = nn.Dropout(0.5)(X)
    assert torch.equal(net(X)["z"], expected)


def test_with_a_seed_the_masks_are_caffes_whatever_torchs_seed(project):
    net, stream = load(project, given(y=SHAPE) + DRAWING["Dropout"], 7), RandomStream(7)
    for _ in range(3):
        mask = torch.from_numpy(stream.bernoulli(X.numel(), 0.5)).view(SHAPE)
        assert torch.equal(net(X)["z"], X * mask * 2)


@pytest.mark.parametrize(
    "source",
    [data(transform="crop_size: 3 mirror: true"), hdf5("one_file", "batch_size: 8 shuffle: true")],
    ids=["crops", "shuffle"],
)
def test_data_follows_torchs_seed(project, source):
    def batch(seed):
        torch.manual_seed(seed)
        return load(project, source)()["data"]

    assert torch.equal(batch(1), batch(1))
    assert not torch.equal(batch(1), batch(2))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("kind", DRAWING)
def test_checkpoint_gives_the_plain_gradient_and_leaves_later_draws(project, kind, seed, reentrant):
    def run(net, call):
        torch.manual_seed(3)
        x = X.clone().requires_grad_()
        losses = [call(lambda x: net(x)["out"], x).square().sum() for _ in range(2)]
        for loss in losses:
            loss.backward()
        return x.grad, [weight.grad for weight in net.parameters()], net(X)["out"]

    net = drawing(project, kind, seed)
    expected = run(copy.deepcopy(net), lambda function, x: function(x))
    found = run(net, lambda function, x: checkpoint(function, x, use_reentrant=reentrant))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def backward_through_checkpoint(function, x, **options):
    checkpoint(function, x.clone().requires_grad_(), **options).square().sum().backward()


def test_a_seeded_net_refuses_a_checkpoint_that_does_not_rewind(project):
    net = drawing(project, "Dropout", 1)
    with pytest.raises(InputError, match=r"'z'.*preserve_rng_state"):
        backward_through_checkpoint(
            lambda x: net(x)["out"], X, use_reentrant=False, preserve_rng_state=False
        )


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_never_reads_another_batch(project, reentrant):
    net = load(project, data(tops="data") + dense("out", "data"))
    with pytest.raises(InputError, match=r"'data'.*give its tops as inputs"):
        backward_through_checkpoint(lambda x: net()["out"], X, use_reentrant=reentrant)
    batch = net.layers.data()[0]
    net.zero_grad()
    backward_through_checkpoint(lambda x: net(data=x)["out"], batch, use_reentrant=reentrant)
    torch.testing.assert_close(net.layers.out.bias.grad, 2 * net(data=batch)["out"].sum(0))


def test_checkpoint_repeats_a_recurrent_layer_only_from_a_fresh_start(project):
    block = 'recurrent_param { num_output: 2 weight_filler { type: "xavier" } }'
    net = load(project, given(x=(4, 3, 6), cont=(4, 3)) + layer("RNN", "y", "x cont", rest=block))
    plain, x, cont = copy.deepcopy(net), X[..., 0], torch.ones(4, 3)
    fresh = cont.index_fill(0, torch.tensor(0), 0)
    plain(x, fresh)["y"].square().sum().backward()
    backward_through_checkpoint(lambda x: net(x, fresh)["y"], x, use_reentrant=False)
    torch.testing.assert_close(net.layers.y.weight.grad, plain.layers.y.weight.grad)
    with pytest.raises(InputError, match="goes on from its last pass"):
        backward_through_checkpoint(lambda x: net(x, cont)["y"], x, use_reentrant=False)
