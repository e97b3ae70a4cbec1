"""The ways that a GPU takes give the plain ways' numbers, in few calls and without waiting."""

from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import caffelike
from caffelike.forks.ssd.nn import MultiBoxLoss, PriorBox
from caffelike.formats.schema import SolverParameter
from caffelike.nn.optim import RuleSettings
from caffelike.runtime import true_float32
from caffelike.solvers import fused_rules
from caffelike.solvers.update import update_group
from tests import nets
from tests.simulated_gpu import synchronizes

pytestmark = pytest.mark.cuda


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.kernels, self.waits = Counter(), 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.kernels[operation.overloadpacket.__name__] += not operation.is_view
        self.waits += synchronizes(operation, args)
        return operation(*args, **kwargs or {})


def load(project, text):
    project.write(text)
    return caffelike.load_net("net.prototxt", "TRAIN", device="cuda", seed=1)


def draw(net, *shape):
    torch.manual_seed(sum(shape))
    return torch.randn(shape).to(net.placement)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_lrn_sums_its_neighbours_once_in_each_pass(project, layout):
    block = "lrn_param { local_size: 5 alpha: 0.5 k: 2 }"
    net = load(project, nets.given(x=(2, 7, 3, 3)) + nets.layer("LRN", "y", "x", rest=block))
    x = draw(net, 2, 7, 3, 3).contiguous(memory_format=layout).requires_grad_()
    with true_float32(), Calls() as calls:
        y = net.run({"x": x})["y"]
        [gradient] = torch.autograd.grad(y, x, x)
    expected = torch.nn.functional.local_response_norm(x, 5, alpha=0.5, k=2)
    torch.testing.assert_close([y, gradient], [expected, *torch.autograd.grad(expected, x, x)])
    assert y.stride() == gradient.stride() == x.stride()
    assert calls.kernels["convolution"] == 2


@pytest.mark.parametrize("gpu_mode", [False, True])
@pytest.mark.parametrize("steps", [1, 12])
def test_an_lstm_with_resets_and_fractions_in_cont(project, steps, gpu_mode):
    shapes = {"x": (steps, 3, 5), "cont": (steps, 3), "static": (3, 2)}
    block = f"recurrent_param {{ num_output: 4 {nets.XAVIER} }}"
    text = nets.given(**shapes) + nets.layer("LSTM", "y", " ".join(shapes), rest=block)
    fast, plain = load(project, text), load(project, text)
    [step], module = fast.fusions, plain.layers["y"]
    step.module.gpu_mode = module.gpu_mode = gpu_mode
    ways = {plain: module, fast: lambda *bottoms: fast.fusions[step](bottoms)[0]}
    inputs = {name: draw(fast, *shape) for name, shape in shapes.items()}
    inputs["cont"] = (inputs["cont"] + 0.5).clamp(0, 1)
    leaves, pull = (
        [inputs[name].requires_grad_() for name in ("x", "static")],
        draw(fast, steps, 3, 4),
    )
    for _ in range(2):  # The second pass starts from the state that the first has left.
        results = []
        for net, way in ways.items():
            with Calls() as calls:
                y = way(*inputs.values())
                results.append([y, *torch.autograd.grad(y, [*leaves, *net.parameters()], pull)])
        torch.testing.assert_close(*results, rtol=1e-5, atol=2e-6)
        assert not calls.waits
        assert calls.kernels.total() <= 14 * steps + 70


@pytest.mark.parametrize("is_captured", [False, True])
@pytest.mark.parametrize("rate", [0.0, 1e-9, 0.01])
def test_sgd_keeps_any_rate_inside_the_momentum(project, rate, is_captured):
    net = load(project, nets.given(x=(1,)))
    weight, gradient, velocity = draw(net, 3, 100)
    velocity *= rate or 1
    moved = 0.9 * velocity.double() + rate * (gradient.double() + 0.1 * weight)
    expected = weight - moved
    settings = RuleSettings(weight.new_tensor(rate) if is_captured else rate, 0.9, 0.999, 0, 1e-8)
    assert fused_rules._is_sound("SGD", weight.device)
    with Calls() as calls:
        update_group(SolverParameter(), [weight], [gradient], [[velocity]], settings, 0.1)
    torch.testing.assert_close(velocity, moved.float(), rtol=1e-6, atol=1e-6 * rate)
    torch.testing.assert_close(weight, expected.float())
    assert (calls.kernels["_fused_sgd_"], calls.waits) == (1, 0)


def test_a_fused_kernel_that_ignores_the_rate_is_not_used(monkeypatch):
    sgd = torch._fused_sgd_
    monkeypatch.setattr(torch, "_fused_sgd_", lambda *lists, grad_scale, **k: sgd(*lists, **k))
    assert not fused_rules._is_sound.__wrapped__("SGD")


@pytest.mark.parametrize("side", [3, 5], ids=["declared", "reshaped"])
def test_priors_come_from_no_host(project, side):
    block = "prior_box_param { min_size: 7 }"
    text = nets.given(a=(1, 1, 3, 3), b=(1, 1, 31, 29))
    net = load(project, text + nets.layer("PriorBox", "y", "a b", rest=block)).half().float()
    cells, image = draw(net, 1, 1, side, side), draw(net, 1, 1, 31, 29)
    for _ in range(2):
        with Calls() as calls:
            priors = net.run({"a": cells, "b": image})["y"]
        assert torch.equal(priors, PriorBox([7], [], [], net.layers["y"].variances)(cells, image))
        assert not calls.waits
        assert (calls.kernels.total() <= 2) == (side == 3)
        priors.zero_()


def test_multibox_loss_takes_no_more_calls_for_more_images(project):
    text = nets.given(offsets=(1, 80), scores=(1, 60), priors=(1, 2, 80), truth=(1, 1, 3, 8))
    block = "multibox_loss_param { num_classes: 3 }"
    net = load(
        project, text + nets.layer("MultiBoxLoss", "y", "offsets scores priors truth", rest=block)
    )
    corners = draw(net, 20, 2).sigmoid() / 2
    boxes = torch.cat([corners, corners + 0.4], 1)
    priors, counts = torch.stack([boxes, boxes * 0 + 0.1]).view(1, 2, -1), []
    for items in 1, 8:
        # Two objects of each image are the same, so one is outbid on a tie.
        rows = [[n, 1, 0, *boxes[at].tolist(), 0] for n in range(items) for at in (0, 0, 5)]
        leaves = [draw(net, items, width).requires_grad_() for width in (80, 60)]
        bottoms = *leaves, priors, boxes.new_tensor([[rows]])
        with Calls() as calls:
            loss = net.layers["y"](*bottoms)
            found = [loss, *torch.autograd.grad(loss, leaves)]
        expected = MultiBoxLoss(3)(*bottoms)
        torch.testing.assert_close(found, [expected, *torch.autograd.grad(expected, leaves)])
        counts.append((calls.kernels.total(), calls.waits))
    assert counts[0] == counts[1]
    assert counts[0][1] <= 5
