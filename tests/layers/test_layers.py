"""Behaviour that Caffe 1.0 cannot vouch for: that of master, and its bugs mended."""

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis import given as for_all
from hypothesis import strategies as st
from torch.nn import functional as F

import caffelike
from tests.nets import TEST_ONLY, conv, dense, dummy, given, in_place, layer, pool


@pytest.fixture
def build(project):
    def build(text, phase="TRAIN"):
        project.write(text)
        return caffelike.load_net("net.prototxt", phase, seed=0)

    return build


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=150)
@for_all(
    channels=st.integers(1, 9), outputs=st.integers(1, 9), groups=st.integers(1, 3),
    kernel=st.integers(1, 3), stride=st.integers(1, 3), pad=st.integers(0, 1),
    height=st.integers(3, 14), width=st.integers(3, 14),
)  # fmt: skip
def test_fast_convolution_equals_the_plain_one_in_double(
    build, channels, outputs, groups, kernel, stride, pad, height, width
):
    """The channels-last kernels are torch's least trodden, and have had wrong gradients."""
    shape = (4, channels * groups, height, width)
    options = f"kernel_size: {kernel} stride: {stride} pad: {pad} group: {groups}"
    net = build(given(x=shape) + conv("y", "x", outputs * groups, options))
    random = torch.Generator().manual_seed(0)
    operands = [torch.randn(shape, generator=random).requires_grad_(), *net.parameters()]
    found = net(operands[0])["y"]
    expected = F.conv2d(*(operand.double() for operand in operands), stride, pad, 1, groups)
    pull = torch.randn(found.shape, generator=random)
    torch.testing.assert_close(
        [found, *torch.autograd.grad(found, operands, pull)],
        [expected.float(), *torch.autograd.grad(expected, operands, pull.double())],
        rtol=1e-4,
        atol=1e-4,
    )


def test_accuracy_counts_ties_against_the_label_and_all_ignored_as_zero(build):
    settings = "accuracy_param { ignore_label: 9 }"
    net = build(given(x=(2, 3), y=(2,)) + layer("Accuracy", "a", "x y", rest=settings))
    scores = torch.tensor([[0.0, 1, 1], [0, 0, 1]])
    assert net(scores, torch.tensor([2.0, 2]))["a"] == 0.5
    assert net(scores, torch.tensor([9.0, 9]))["a"] == 0


def test_bilinear_of_size_3_is_symmetric(build):
    net = build(
        given(x=(1, 1, 3, 3)) + conv("y", "x", 1, fillers='weight_filler { type: "bilinear" }')
    )
    ramp = torch.tensor([0.5, 1, 0.5])
    assert torch.equal(net.layers.y.weight[0, 0], torch.outer(ramp, ramp))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("kernel_size: 2 stride: 2 round_mode: FLOOR", [[-1, -3], [-11, -13]]),
        ("kernel_size: 2 stride: 2 round_mode: FLOOR pool: AVE", [[-4, -6], [-14, -16]]),
        ("kernel_size: 1 stride: 3", [[-1, -4, 0], [-16, -19, 0], [0, 0, 0]]),
        ("kernel_size: 1 stride: 3 pool: AVE", [[-1, -4, 0], [-16, -19, 0], [0, 0, 0]]),
    ],
)
def test_floor_pooling_and_empty_windows(build, options, expected):
    net = build(given(x=(1, 1, 5, 5)) + pool("y", "x", options))
    assert net(-torch.arange(1.0, 26).view(1, 1, 5, 5))["y"][0, 0].tolist() == expected


def test_in_place_sum_keeps_its_first_input(build):
    net = build(given(a=(1,), b=(1,)) + layer("Eltwise", "sum", "a b", "a"))
    assert net(torch.tensor([1.0]), torch.tensor([2.0]))["a"] == 3


def test_constant_dummy_data_does_not_compound(build):
    net = build(
        dummy("x", (1,), "value: -8") + in_place("ReLU", "x", "relu_param { negative_slope: 0.5 }")
    )
    assert [net()["x"].item() for _ in range(2)] == [-4, -4]


def test_softmax_loss_gives_probabilities_as_a_second_top(build):
    net = build(given(x=(1, 2), y=(1,)) + layer("SoftmaxWithLoss", "loss", "x y", "loss p"))
    outputs = net(torch.tensor([[1.0, 3]]).log(), torch.zeros(1))
    assert outputs["p"][0].tolist() == pytest.approx([0.25, 0.75])
    assert outputs.loss.exp().item() == pytest.approx(4)


@pytest.mark.parametrize(("weight", "expected"), [("", 2), ("loss_weight: 3", 6)])
def test_a_loss_that_is_read_again_counts_once(build, weight, expected):
    loss = layer("EuclideanLoss", "loss", "a b", rest=weight)
    net = build(given(a=(1, 1), b=(1, 1)) + loss + layer("TanH", "shown", "loss"))
    assert net(torch.full((1, 1), 2.0), torch.zeros(1, 1)).loss == expected


def test_batchnorm_takes_one_axis(build):
    net = build(given(x=(2,)) + layer("BatchNorm", "y", "x", rest="batch_norm_param { eps: 0 }"))
    assert net(torch.tensor([1.0, 5]))["y"].tolist() == [-1, 1]
    assert [blob.item() for blob in net.parameters()] == [3, 8, 1]


def solver_with_test_net(project, text):
    project.write(text)
    return caffelike.load_solver("solver.prototxt", {"test_iter": 1, "test_interval": 1})


def test_a_test_only_layer_follows_the_parameter_that_it_names(project):
    shared = 'param { name: "w" }'
    text = (
        given(x=(1, 2))
        + dense("probe", "x", rest=f"{shared} {TEST_ONLY}")
        + dense("y", "x", rest=shared)
    )
    solver = solver_with_test_net(project, text)
    assert solver.test_nets[0].layers.probe.weight is solver.net.layers.y.weight


def test_layers_of_one_name_keep_their_own_weights(project):
    text = given(x=(1, 5)) + dense("y", "x") + dense("z", "y").replace('name: "z"', 'name: "y"')
    solver = solver_with_test_net(project, text)
    loaded = caffelike.load_net("net.prototxt", weights=solver.snapshot()[0])
    for net in (solver.test_nets[0], loaded):
        torch.testing.assert_close(net.state_dict(), solver.net.state_dict(), rtol=0, atol=0)


def value_and_slope(net, x):
    x = torch.tensor(x, dtype=torch.float32, requires_grad=True)
    [y] = net(x).values()
    return y.detach(), torch.autograd.grad(y.sum(), x)[0]


def test_clip_passes_gradients_on_its_bounds_and_in_place_everywhere(build):
    block, x = "clip_param { min: -1 max: 2 }", [-3, -1, 0, 2, 5]
    y, slope = value_and_slope(build(given(x=(5,)) + layer("Clip", "y", "x", rest=block)), x)
    assert (y.tolist(), slope.tolist()) == ([-1, -1, 0, 2, 2], [0, 1, 1, 1, 0])
    _, slope = value_and_slope(build(given(x=(5,)) + in_place("Clip", "x", block)), x)
    assert slope.tolist() == [1] * 5


@pytest.mark.parametrize("beta", [1, 0.3])
@pytest.mark.parametrize("factor", [None, 2])
def test_swish_reads_its_top_as_a_later_layer_leaves_it(build, beta, factor):
    net = given(x=(3,)) + in_place("Swish", "x", f"swish_param {{ beta: {beta} }}")
    if factor:
        net += in_place("Scale", "x", f"scale_param {{ num_axes: 0 filler {{ value: {factor} }} }}")
    x, factor = torch.tensor([-2, 0, 1.5]), factor or 1
    gate = 1 / (1 + torch.exp(-beta * x))
    top = factor * x * gate
    expected = top, factor * (beta * top + gate * (1 - beta * top))
    torch.testing.assert_close(value_and_slope(build(net), x.tolist()), expected)


def test_stochastic_pooling_samples_by_value_and_tests_by_expectation(build):
    """The second window hangs over the edge, and the third has only zeros."""
    net = build(given(x=(1, 1, 1, 5)) + pool("y", "x", "pool: STOCHASTIC kernel_size: 2 stride: 2"))
    count, row = 4000, [1, 3, 0, 0, 5]
    y, slope = value_and_slope(net, [[[row]]] * count)
    assert y[:, 0, 0, 1:].unique(dim=0).tolist() == [[0, 5]]
    # Four standard deviations.
    assert (y[:, 0, 0, 0] == 3).float().mean().item() == pytest.approx(0.75, abs=0.03)
    assert torch.equal(slope[:, 0, 0, :2], (y[:, 0, 0, :1] == torch.tensor([1, 3])).float())
    assert value_and_slope(net.eval(), [[[row]]])[0].flatten().tolist() == [2.5, 0, 5]


def test_power_has_a_gradient_at_zero(build):
    net = build(given(x=(2,)) + layer("Power", "y", "x", rest="power_param { power: 3 }"))
    assert value_and_slope(net, [0, 2])[1].tolist() == [0, 12]


def test_a_filter_may_keep_nothing(build):
    text = given(x=(2, 3), label=(2,), keep=(2,)) + layer(
        "Filter", "f", "x label keep", "some kept"
    )
    net = build(text + dense("scores", "some") + layer("SoftmaxWithLoss", "loss", "scores kept"))
    loss = net(torch.ones(2, 3), torch.zeros(2), torch.zeros(2)).loss
    loss.backward()
    assert loss == 0 == net.layers.scores.weight.grad.abs().sum()


def test_a_parameter_layer_sums_its_gradient_over_passes(build):
    net = build(layer("Parameter", "p", rest="loss_weight: 3 parameter_param { shape { dim: 2 } }"))
    for _ in range(2):
        net().loss.backward()
    assert net.layers.p.weight.grad.tolist() == [6, 6]


def test_batchnorm_divides_its_statistics_by_the_third_blob(build):
    blobs = " ".join(f"blobs {{ shape {{ dim: 1 }} data: {v} }}" for v in (999 * 2, 999 * 16, 999))
    block = f"batch_norm_param {{ eps: 9 }} {blobs}"
    net = build(given(x=(1, 1)) + layer("BatchNorm", "y", "x", rest=block), "TEST")
    assert net(torch.tensor([[12.0]]))["y"].item() == pytest.approx((12 - 2) / 5)
