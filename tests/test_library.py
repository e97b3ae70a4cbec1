import copy
import io
import re

import pytest
import torch
from torch.nn import functional as F

import caffelike
from caffelike.net.weights import tensor_of
from tests.nets import conv, dense, given, in_place, layer, pool
from tests.parity.cases import CASES
from tests.parity.outcome import Outcome, assert_same

DEPLOY = (
    given(image=(1, 3, 8, 8))
    + conv("conv.1", "image")
    + layer("ReLU", "train", "conv.1", "conv.1")
    + layer("Dropout", "drop", "conv.1")
    + pool("mean", "drop", "pool: AVE global_pooling: true")
    + dense("scores", "mean")
)


@pytest.fixture
def deploy(project):
    project.write(DEPLOY)
    return caffelike.load_net("net.prototxt", seed=1)


def test_a_net_is_a_module_whose_shapes_follow_the_input(deploy):
    first, last = deploy.layers.conv_1, deploy.layers.scores
    assert list(deploy.state_dict()) == [
        f"layers.{name}.{blob}" for name in ("conv_1", "scores") for blob in ("weight", "bias")
    ]
    assert (deploy.input_names, deploy.output_names) == (["image"], ["scores"])
    for shape in [(1, 3, 8, 8), (5, 3, 11, 6)]:
        image = torch.randn(shape)
        features = F.conv2d(image, first.weight, first.bias).relu()
        expected = F.linear(features.mean((2, 3)), last.weight, last.bias)
        torch.testing.assert_close(deploy(image)["scores"], expected)
        inner = deploy.inspect({"image": image}, ["conv.1"])["conv.1"]
        torch.testing.assert_close(inner, features)
        assert inner.is_contiguous()


def test_a_loss_of_the_users_own_has_true_gradients(deploy):
    image = torch.randn(2, 3, 5, 5, dtype=torch.float64, requires_grad=True)
    deploy.double()
    assert torch.autograd.gradcheck(lambda x: deploy(image=x)["scores"], image)


def test_train_and_eval_switch_dropout(deploy):
    image = torch.randn(4, 3, 8, 8)
    steady = deploy(image)["scores"]
    assert not torch.equal(deploy.train()(image)["scores"], steady)
    assert torch.equal(copy.deepcopy(deploy).eval()(image)["scores"], steady)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "input 'image' is missing"),
        ({"image": torch.ones(1, 2, 8, 8)}, "'conv.1': it takes 3 chan.* is 1 x 2 x 8 x 8"),
        ({"image": torch.ones(1, 3, 8, 8), "imag": torch.ones(1)}, "did you mean 'image'"),
    ],
)
def test_bad_inputs_are_named(deploy, inputs, message):
    with pytest.raises(caffelike.InputError, match=message):
        deploy(**inputs)
    assert deploy(torch.ones(1, 3, 8, 8))["scores"].shape == (1, 5)


def test_an_in_place_layer_leaves_the_callers_tensor_alone(project):
    project.write(given(x=(3,)) + in_place("ReLU", "x"))
    x = torch.tensor([-1.0, 0, 2])
    assert caffelike.load_net("net.prototxt")(x)["x"].tolist() == [0, 0, 2]
    assert x[0] == -1


def test_weights_make_a_round_trip(deploy):
    deploy.save_weights("deploy.caffemodel")
    again = caffelike.load_net("net.prototxt", weights="deploy.caffemodel", seed=2)
    torch.testing.assert_close(again.state_dict(), deploy.state_dict(), rtol=0, atol=0)


OWN_LOOP_CASES = [name for name in CASES if re.match("solver|policy|field-(iter|clip|l1)", name)]


@pytest.mark.parametrize("name", OWN_LOOP_CASES)
def test_a_loop_of_the_users_own_ends_on_caffes_weights(project, data_folder, name):
    case = CASES[name]
    case.write(project.folder, data_folder)
    solver = caffelike.load_solver("solver.prototxt", device="cpu")
    net, iterations = solver.net, solver.settings.max_iter
    optimizer, scheduler = caffelike.load_optimizer("solver.prototxt", net)
    assert isinstance(optimizer, torch.optim.Optimizer)
    assert isinstance(scheduler, torch.optim.lr_scheduler.LRScheduler)
    for iteration in range(iterations):
        optimizer.zero_grad()
        for _ in range(optimizer.iter_size):
            net().loss.backward()
        optimizer.step()
        scheduler.step()
        if iteration == 2:
            optimizer, scheduler = through_a_checkpoint(net, optimizer, scheduler)
    model = f"run_iter_{iterations}.caffemodel"
    net.save_weights(model)
    assert_same(
        Outcome.collect(project.folder, "").sketched(),
        Outcome.load(name, case.fingerprint).only(model),
    )


def through_a_checkpoint(net, *parts):
    file = io.BytesIO()
    torch.save([part.state_dict() for part in parts], file)
    file.seek(0)
    fresh = caffelike.load_optimizer("solver.prototxt", net)
    for part, state in zip(fresh, torch.load(file, weights_only=True), strict=True):
        part.load_state_dict(state)
    return fresh


def test_load_net_with_a_seed_starts_where_the_solver_does(project):
    net = caffelike.load_net("net.prototxt", "TRAIN", seed=5)
    solver = caffelike.load_solver("solver.prototxt")
    assert net().loss.item() == solver.step()


def test_stepping_in_pieces_equals_solving(project):
    overrides = {"momentum": 0.9, "test_iter": 1, "test_interval": 3, "display": None}
    pieces, whole = (caffelike.load_solver("solver.prototxt", overrides) for _ in range(2))
    for iterations in (1, 3):
        pieces.step(iterations)
    whole.solve()
    assert pieces.iteration == whole.iteration == 4
    for ours, theirs in zip(pieces.net.graph.parameters, whole.net.graph.parameters, strict=True):
        assert torch.equal(tensor_of(ours), tensor_of(theirs))


def test_a_solver_can_be_fed(project):
    net = given(x=(2, 1), y=(2, 1)) + dense("guess", "x", 1, "bias_term: false", fillers="")
    project.write(net + layer("EuclideanLoss", "loss", "guess y"))
    solver = caffelike.load_solver("solver.prototxt", {"base_lr": 0.1})
    x = torch.tensor([[1.0], [3.0]])
    # With w = 0 and y = 2x, the loss is (4 + 36) / 4 and the gradient -(2 + 18) / 2.
    assert solver.step(1, {"x": x, "y": 2 * x}) == 10
    assert solver.net.layers.guess.weight.item() == pytest.approx(1)
