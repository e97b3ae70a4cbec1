"""With a solver. The mistakes in mistakes.py cover the commonest cases."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adagrad, Adam, AdamW, RMSprop, lr_scheduler

from caffelike.compare import compare
from caffelike.nn import optim
from tests.compare.originals import dims, layer, over


def dense(name, bottom, outputs, more=""):
    fields = f'num_output: {outputs} weight_filler {{ type: "gaussian" std: 0.1 }}'
    return layer(name, "InnerProduct", bottom, f"{more} inner_product_param {{ {fields} }}")


def data(*label):
    shapes = f"input_param {{ {dims((6, 20))} {dims(label or [6])} }}"
    return layer("data", "Input", "", shapes, 'data" top: "label')


BODY = dense("a", "data", 12) + over("a", "relu") + dense("b", "a", 6)
LOSS = layer("loss", "SoftmaxWithLoss", "b label")
NET = data() + BODY + LOSS
FIXED = 'base_lr: 0.01 lr_policy: "fixed" max_iter: 50'
NORMED = NET.replace(over("a", "relu"), over("a", "bn", "BatchNorm") + over("a", "relu"))


def port(*between):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(20, 12), *between, nn.ReLU(), nn.Linear(12, 6))
    for part in (module[0], module[-1]):
        nn.init.normal_(part.weight, std=0.1)
        nn.init.zeros_(part.bias)
    return module


@pytest.fixture
def causes(tmp_path):
    def run(net=NET, solver=FIXED, module=None, checked=True, **options):
        (tmp_path / "solver").write_text(f"net_param {{ {net} }} {solver}")
        result = compare(module or port(), solver=tmp_path / "solver", **options)
        # Each remedy for a known mistake must have been seen to work.
        assert all(found.checked for found in result.differences if found.cause) == checked
        return [(found.layer, found.cause) for found in result.differences]

    return run


def scheduled(optimizer, kind, *arguments):
    return optimizer, kind(optimizer, *arguments)


def ours(params, rule=optim.SGD):
    return optim.CaffeOptimizer([{"params": list(params), "lr": 0.01}], rule, momentum=0.9)


MULTISTEP = 'base_lr: 0.01 lr_policy: "multistep" gamma: 0.1 stepvalue: [20, 40] max_iter: 50'
MOMENTUM, DECAY = " momentum: 0.9", " weight_decay: 0.001"


@pytest.mark.parametrize(
    ("solver", "optimizer", "expected"),
    [
        (FIXED + MOMENTUM + DECAY, lambda params: SGD(params, 0.01, 0.9, weight_decay=0.001), []),
        (FIXED.replace("0.01", "1e-10"), lambda params: SGD(params, 1e-10), []),
        (FIXED + ' type: "AdaGrad"', lambda params: Adagrad(params, 0.01, eps=1e-8), []),
        (FIXED + ' type: "RMSProp"', lambda params: RMSprop(params, 0.01), []),
        (FIXED + ' type: "Adam"' + MOMENTUM, lambda params: ours(params, optim.ADAM), []),
        (MULTISTEP + MOMENTUM, ours, []),
        (
            MULTISTEP + MOMENTUM,
            lambda params: scheduled(ours(params), lr_scheduler.MultiStepLR, [20, 40]),
            [],
        ),
        (
            MULTISTEP + MOMENTUM,
            lambda params: scheduled(ours(params), lr_scheduler.MultiStepLR, [20, 41]),
            ["rate schedule"],
        ),
        (MULTISTEP + MOMENTUM, lambda params: SGD(params, 0.01, 0.9), ["momentum rule"]),
        (FIXED, lambda params: SGD(params, 0.1), ["base_lr"]),
        (FIXED + DECAY, lambda params: SGD(params, 0.01), ["weight_decay"]),
        (FIXED + MOMENTUM, lambda params: SGD(params, 0.01, 0.99), ["momentum"]),
        (FIXED + MOMENTUM, lambda params: SGD(params, 0.01, 0.9, nesterov=True), ["solver type"]),
        (FIXED + MOMENTUM, lambda params: SGD(params, 0.01, 0.9, dampening=0.9), [None]),
        (FIXED + ' type: "Adam"' + MOMENTUM, lambda params: Adam(params, 0.01), ["Adam epsilon"]),
        (
            FIXED + ' type: "Adam"' + MOMENTUM + DECAY,
            lambda params: AdamW(params, 0.01, weight_decay=0.001),
            ["Adam epsilon", "weight decay rule"],
        ),
        (FIXED, lambda model: SGD(model[-1].parameters(), 0.01), ["lr_mult"]),
    ],
)
def test_updates(causes, solver, optimizer, expected):
    assert causes(solver=solver, optimizer=optimizer) == [("a", cause) for cause in expected]


def test_a_frozen_layer(causes):
    net = NET.replace(dense("a", "data", 12), dense("a", "data", 12, "param { lr_mult: 0 } " * 2))
    options = {"loss": F.cross_entropy, "optimizer": lambda params: SGD(params, 0.01)}
    assert causes(net, **options) == [("a", "lr_mult")]
    module = port()
    module[0].requires_grad_(False)
    assert causes(net, module=module, **options) == []


EUCLIDEAN = data(6, 6) + BODY + layer("loss", "EuclideanLoss", "b label")
IGNORING = NET.replace('"SoftmaxWithLoss"', '"SoftmaxWithLoss" loss_param { ignore_label: 255 }')
TWO = NET + layer("side", "SoftmaxWithLoss", "a label", "loss_weight: 0.3")


def two_losses(weight):
    def loss(net, x, label):
        return F.cross_entropy(net(x), label) + weight * F.cross_entropy(net[:2](x), label)

    return loss


@pytest.mark.parametrize(
    ("net", "loss", "expected"),
    [
        (NET, lambda x, y: F.nll_loss(x.log_softmax(1), y), []),
        (NET, lambda x, y: F.cross_entropy(x, y, reduction="sum") / 6, []),
        (NET, lambda x, y: F.cross_entropy(x, y) / 3, [("loss", "loss normalization")]),
        (NET, nn.CrossEntropyLoss(label_smoothing=0.1), [("loss", None)]),
        (EUCLIDEAN, lambda x, y: (x - y).square().sum() / (2 * len(x)), []),
        (EUCLIDEAN, F.mse_loss, [("loss", "loss normalization")]),
        (IGNORING, nn.CrossEntropyLoss(ignore_index=255), []),
        (IGNORING, F.cross_entropy, [("loss", "ignore_label")]),
        (TWO, two_losses(0.3), []),
        (TWO, two_losses(1), [("side", "loss weight")]),
        (TWO, F.cross_entropy, [("side", "loss weight")]),
    ],
)
def test_losses(causes, net, loss, expected):
    assert causes(net, loss=loss) == expected


def test_a_wrong_loss_hides_no_wrong_gradient(causes):
    def loss(net, x, label):
        return F.cross_entropy(net[1:](net[0](x).detach()), label, reduction="sum")

    assert causes(loss=loss) == [("loss", "loss normalization"), ("a", "gradient")]


def test_a_remedy_that_is_not_enough_is_not_called_checked(causes):
    def loss(net, x, label):
        with torch.no_grad():
            hidden = net[0](x)
        return F.cross_entropy(net[1:](hidden), label, reduction="sum")

    assert causes(loss=loss, checked=False) == [("loss", "loss normalization"), ("a", "gradient")]
    module, options = port(), {"optimizer": lambda params: SGD(params, 0.01)}
    module[0].requires_grad_(False)  # No rate moves it.
    assert causes(module=module, checked=False, **options) == [("a", "lr_mult")]
    assert causes(module=module, loss=F.cross_entropy, **options) == [("a", "gradient")]
    assert not module[0].weight.requires_grad


def test_dropout(causes):
    dropping = NET.replace(over("a", "relu"), over("a", "relu") + over("a", "drop", "Dropout"))
    assert causes(dropping, module=port(nn.Dropout()), loss=F.cross_entropy) == []
    assert causes(dropping, module=port(nn.Dropout(0.2))) == [("drop", "Dropout ratio")]
    assert causes(dropping, module=port(nn.AlphaDropout())) == [("drop", "Dropout kind")]
    assert causes(dropping) == [("drop", "missing Dropout")]
    assert causes(module=port(nn.Dropout())) == [("a", "extra Dropout")]


def test_batch_norm(causes):
    options = {"loss": F.cross_entropy, "optimizer": lambda params: SGD(params, 0.01)}
    assert causes(NORMED, module=port(nn.BatchNorm1d(12, affine=False)), **options) == []
    assert causes(NORMED, module=port(nn.BatchNorm1d(12)), **options) == [("a", "extra parameter")]
    inverted = port(nn.BatchNorm1d(12, momentum=0.999, affine=False))
    assert causes(NORMED, module=inverted) == [("bn", "BatchNorm momentum")]
    frozen = NORMED.replace('"BatchNorm"', '"BatchNorm" batch_norm_param { use_global_stats: 1 }')
    assert causes(frozen, module=port(nn.BatchNorm1d(12))) == [("bn", "BatchNorm mode")]
    assert causes(NORMED, checked=False) == [("bn", "missing layer")]


def test_first_weights_of_the_right_size_but_another_distribution(causes):
    module = port()
    module[0].weight.data.bernoulli_().sub_(0.5).mul_(0.2)
    assert causes(module=module) == [("a", "first weights")]


def test_a_python_data_layer_needs_only_its_shapes(causes):
    python = layer("data", "Python", "", 'python_param { module: "absent" }', 'data" top: "label')
    shapes = {"data": (6, 20), "label": (6,)}
    assert causes(python + BODY + LOSS, shape=shapes, loss=F.cross_entropy) == []
