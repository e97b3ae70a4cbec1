"""Right ports in many styles pass, and their mistakes are found too."""

from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import caffelike
from caffelike.compare import compare
from tests.compare.originals import conv, dense, dims, layer, normed, over, pool

DATA = layer("data", "Input", "", f"input_param {{ {dims((2, 3, 8, 8))} }}")
NORMED = (
    conv("conv", "data", 4, 3)
    + over("conv", "bn", "BatchNorm")
    + over("conv", "scale", "Scale", "scale_param { bias_term: true }")
    + over("conv", "relu")
    + pool("pool", "conv", "MAX", 3, 2)
    + dense("fc", "pool", 36)
    + layer("prob", "Softmax", "fc")
)


class Port(nn.Module):
    """Has the given parts, and runs the given function."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


class FrozenNorm(nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("weight", "bias", "running_mean", "running_var"):
            self.register_buffer(name, torch.ones(4))

    def forward(self, x):
        scale = self.weight * (self.running_var + 1e-5).rsqrt()
        return x * scale.view(-1, 1, 1) + (self.bias - self.running_mean * scale).view(-1, 1, 1)


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.ones(4)), nn.Parameter(torch.ones(4))

    def forward(self, x):
        return x * self.a.view(1, 4, 1, 1).expand_as(x) + self.b.view(1, 4, 1, 1).expand_as(x)


class Product(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.w, self.b = nn.Parameter(torch.ones(36, 36)), nn.Parameter(torch.ones(36))

    def forward(self, x):
        return self.function(x.flatten(1), self.w) + self.b


@dataclass
class Result:
    scores: torch.Tensor


def port(before=None, after=None, **changes):
    parts = {
        "conv": nn.Conv2d(3, 4, 3),
        "norm": nn.BatchNorm2d(4),
        "pool": nn.MaxPool2d(3, 2, ceil_mode=True),
        "fc": nn.Sequential(nn.Flatten(), nn.Linear(36, 36)),
    }

    def function(m, x):
        scores = m.fc(m.pool(m.norm(m.conv(before(x) if before else x)).relu()))
        return after(scores) if after else scores

    return Port(function, **parts | changes)


def padded_pool(m, x):
    return F.max_pool2d(F.pad(x, (0, 1, 0, 1), value=-torch.inf), 3, 2, return_indices=True)[0]


STYLES = {
    "plain": port,
    "folded": lambda: port(norm=nn.Identity()),
    "no bias before BatchNorm": lambda: port(conv=nn.Conv2d(3, 4, 3, bias=False)),
    "a Scale of its own": lambda: port(
        norm=nn.Sequential(nn.BatchNorm2d(4, affine=False), Scale())
    ),
    "frozen BatchNorm": lambda: port(norm=FrozenNorm()),
    "padded by hand": lambda: port(pool=Port(padded_pool)),
    "convolution for InnerProduct": lambda: port(fc=nn.Conv2d(4, 36, 3)),
    "x @ w": lambda: port(fc=Product(lambda x, w: x @ w)),
    "x @ w.T": lambda: port(fc=Product(lambda x, w: x @ w.T)),
    "einsum": lambda: port(fc=Product(lambda x, w: torch.einsum("ni,oi->no", x, w))),
    "lazy": lambda: port(conv=nn.LazyConv2d(4, 3)),
    "double": lambda: port().double(),
    "DataParallel": lambda: nn.DataParallel(port()),
    "channels last": lambda: port(lambda x: x.permute(0, 3, 1, 2)),
    "flat": lambda: port(lambda x: x.view(len(x), 3, 8, 8) if x.shape[1] == 192 else None),
    "one image": lambda: port(lambda x: x.view(1, 3, 8, 8)),
    "through NumPy": lambda: port(lambda x: torch.from_numpy(x.numpy() * 1)),
    "dict": lambda: port(after=lambda x: {"features": x * 2, "prob": x.softmax(1)}),
    "tuple": lambda: port(after=lambda x: (x.argmax(1), [x])),
    "dataclass": lambda: port(after=Result),
    "log_softmax": lambda: port(after=lambda x: x.log_softmax(1)),
}


@pytest.fixture
def against(tmp_path):
    def run(layers, module, **options):
        (tmp_path / "net.prototxt").write_text(DATA + layers)
        return compare(module, model=tmp_path / "net.prototxt", **options)

    return run


def first(result):
    return result.first_difference.layer, result.first_difference.cause


@pytest.mark.parametrize("style", STYLES)
def test_a_right_port_passes(against, style):
    assert against(NORMED, STYLES[style]()).differences == []


@pytest.mark.slow
@pytest.mark.parametrize("style", STYLES)
def test_a_mistake_is_found_in_every_style(against, style):
    leaky = NORMED.replace('type: "ReLU"', 'type: "ReLU" relu_param { negative_slope: 0.1 }')
    assert first(against(leaky, STYLES[style]())) == ("relu", "activation slope")


@pytest.mark.parametrize(
    ("changes", "layer", "cause"),
    [
        ({"conv": nn.Conv2d(3, 4, 5, padding=1)}, "conv", "weight shape"),
        ({"conv": nn.Conv2d(3, 4, 3, bias=False), "norm": nn.Identity()}, "conv", "missing bias"),
        ({"norm": nn.BatchNorm2d(4, affine=False)}, "scale", "missing layer"),
        ({"norm": nn.BatchNorm2d(4, track_running_stats=False)}, "bn", "BatchNorm mode"),
        ({"fc": nn.Sequential(nn.Flatten(), nn.Linear(36, 36, bias=False))}, "fc", "missing bias"),
        ({"fc": nn.Flatten()}, "fc", "missing layer"),
        ({"after": lambda x: x / 2}, "prob", "extra scaling"),
        ({"after": torch.sin}, "prob", "extra operation"),
        ({"after": lambda x: x.softmax(1).log_softmax(1)}, "prob", "second softmax"),
        ({"pool": Port(lambda m, x: padded_pool(m, x.flip(2)))}, "pool", "extra operation"),
        ({"pool": nn.LPPool2d(2, 3, 2, ceil_mode=True)}, "pool", None),
        ({"fc": nn.Sequential(nn.Flatten(), nn.Linear(35, 36))}, "fc", None),
    ],
)
def test_other_mistakes(against, changes, layer, cause):
    assert first(against(NORMED, port(**changes))) == (layer, cause)


def test_the_remedy_for_a_port_that_prepares_its_input_works(against):
    def prepare(x):
        x = x[:, [2, 1, 0]]
        for channel, mean in enumerate((104, 117, 123)):
            x[:, channel].sub_(mean)
        return x * 0.017

    found = against(NORMED, port(prepare)).first_difference
    assert found.remedy.endswith("--rgb --mean 104,117,123 --scale 0.017.")
    assert against(NORMED, port(prepare), rgb=True, mean=[104, 117, 123], scale=0.017).consistent
    assert not against(NORMED, port(prepare), mean=[104, 117, 123], scale=0.017).consistent


def test_a_port_may_do_the_data_layers_work(tmp_path):
    fields = (
        'transform_param { scale: 0.25 mean_value: 9 } data_param { source: "x" batch_size: 2 }'
    )
    (tmp_path / "net").write_text(layer("data", "Data", "", fields) + NORMED)
    files = {"model": tmp_path / "net", "shape": (3, 8, 8)}
    assert compare(port(lambda x: (x - 9) / 4), **files).consistent
    assert first(compare(port(lambda x: (x - 8) / 4), **files)) == ("conv", "input mean")


def convs(*names, **options):
    return {name: nn.Conv2d(3, 3, 1, **options) for name in names}


@pytest.mark.parametrize(
    ("layers", "function", "matches"),
    [
        (  # By their places in the Concat.
            layer("y", "Concat", "a b"),
            lambda m, x: torch.cat([m.p(x), m.q(x)][::-1], 1),
            "qp",
        ),
        (  # By what follows.
            layer("y", "Sigmoid", "a"),
            lambda m, x: (m.p(x), m.q(x).sigmoid()),
            "qp",
        ),
        ("", lambda m, x: (m.p(x), m.q(x)), "pq"),  # By the order of execution.
    ],
)
def test_branches_of_one_shape(against, layers, function, matches):
    layers = conv("a", "data", 3, 1) + conv("b", "data", 3, 1) + layers
    result = against(layers, Port(function, **convs("p", "q")))
    assert result.consistent
    assert [result.matches[name][0] for name in "ab"] == [f"{x}.weight" for x in matches]


@pytest.mark.parametrize(
    ("function", "name", "cause"),
    [
        (lambda m, x: m.r(m.q(m.p(x))), "sum", "missing branch"),
        (lambda m, x: m.r(m.q(y := m.p(x)) * y), "sum", "Eltwise"),
        (lambda m, x: m.r(m.q(m.p(x)) + x), "sum", "wrong bottom"),
    ],
)
def test_mistakes_in_the_wiring(against, function, name, cause):

    layers = conv("a", "data", 3, 1) + conv("b", "a", 3, 1) + layer("sum", "Eltwise", "a b")
    module = Port(function, **convs("p", "q", "r"))
    assert first(against(layers + conv("c", "sum", 3, 1), module)) == (name, cause)


def test_a_folded_deconvolution(against):
    layers = normed("up", "data", 6, 3, 1).replace('"Convolution"', '"Deconvolution"')
    layers = layers.replace("num_output", "group: 3 num_output")
    assert against(layers, nn.ConvTranspose2d(3, 6, 3, padding=1, groups=3)).consistent


def test_a_mistake_that_hardly_shows_gets_no_other_mistakes_name(against):
    layers = layer("norm", "LRN", "data", "lrn_param { alpha: 0.0001 }") + conv("c", "norm", 3, 1)
    module = nn.Sequential(nn.LocalResponseNorm(5, 0.00002), nn.Conv2d(3, 3, 1))
    assert "alpha 2e-05" in against(layers, module).first_difference.explanation


def test_a_mistake_that_the_output_hides(against):
    layers = over("data", "relu") + conv("a", "data", 3, 1) + conv("b", "a", 3, 1)
    layers += layer("faint", "Power", "b", "power_param { scale: 1e-9 shift: 1 }")
    module = Port(lambda m, x: m.q(m.p(x.tanh())) * 1e-9 + 1, **convs("p", "q"))
    assert first(against(layers, module)) == ("relu", "other activation")


def test_the_module_and_the_random_state_are_left_alone(against):
    module = port()
    before, random = {k: x.clone() for k, x in module.state_dict().items()}, torch.get_rng_state()
    assert against(NORMED, module).consistent
    assert all(torch.equal(x, before[key]) for key, x in module.state_dict().items())
    assert module.training
    assert torch.equal(random, torch.get_rng_state())


def test_computed_weights_can_only_be_compared(against):
    module = port(conv=nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 4, 3)))
    with pytest.raises(caffelike.InputError, match="computed from others"):
        against(NORMED, module)
    assert against(NORMED, module, own_weights=True).consistent


def through_view(x):
    view = x.view(x.shape)
    x.mul_(2)
    return view


def assigning_data(x):
    x.data = x.data * 2
    return x


HIDDEN_EDITS = {
    ".data": lambda x: (x.data.mul_(2), x)[1],
    "assigned .data": assigning_data,
    "detach": lambda x: (x.detach().mul_(2), x)[1],
    "NumPy": lambda x: (x.numpy().__imul__(2), x)[1],
    "an earlier view": through_view,
}


@pytest.mark.parametrize("edit", HIDDEN_EDITS)
def test_an_edit_that_no_call_returns_is_a_difference(against, edit):
    double = HIDDEN_EDITS[edit]
    assert first(against(NORMED, port(after=double)))[0] == "prob"
    assert first(against(NORMED, port(after=lambda x: double(x.softmax(1)))))[0] == "prob"
    inner = nn.Sequential(nn.MaxPool2d(3, 2, ceil_mode=True), Port(lambda m, x: double(x)))
    assert first(against(NORMED, port(pool=inner)))[0] == "fc"


def test_a_port_may_do_a_layer_through_data(against):
    def rectified(m, x):
        (scores := m.fc(x.flatten(1))).data.clamp_(min=0)
        return scores

    layers = dense("fc", "data", 5) + over("fc", "relu")
    assert against(layers, Port(rectified, fc=nn.Linear(192, 5))).consistent


def test_comparing_leaves_a_port_as_it_was(against):
    def count(m, x):
        m.passes = m.passes + 1
        m.carried[False] = x
        return x + 0 * torch.rand(())

    counter = Port(count, carried={True: 1})
    counter.register_buffer("passes", torch.zeros((), dtype=torch.long))
    module, state = port(counter, counter=counter), torch.get_rng_state()
    weight = module.conv.weight.detach().clone()
    assert against(NORMED, module).consistent
    assert (counter.passes, counter.carried, counter.training) == (0, {True: 1}, True)
    assert torch.equal(module.conv.weight, weight)
    assert torch.equal(torch.get_rng_state(), state)


def causes(differences):
    return [(found.layer, found.cause, found.checked) for found in differences]


def test_all_differences_come_in_one_run_and_may_be_allowed(against):
    module = port(norm=nn.BatchNorm2d(4, 1e-3), pool=nn.MaxPool2d(3, 2), after=torch.tanh)
    expected = [
        ("bn", "BatchNorm eps", True),
        ("pool", "pooling rounding", True),  # It makes the pass fail in fc.
        ("prob", "extra activation", True),
    ]
    assert causes(against(NORMED, module).differences) == expected
    allow = [cause for _, cause, _ in expected]
    assert causes(against(NORMED, module, allow=allow[:2]).differences) == expected[2:]
    result = against(NORMED, module, allow=allow)
    assert (result.consistent, causes(result.allowed)) == (True, expected)


def test_an_allowed_cause_hides_no_other(against):
    unknown = port(norm=nn.BatchNorm2d(4, 1e-3), pool=nn.LPPool2d(2, 3, 2, ceil_mode=True))
    assert first(against(NORMED, unknown, allow=["BatchNorm eps"])) == ("pool", None)
    result = against(NORMED, port(conv=nn.Conv2d(3, 4, 5, padding=1)), allow=["weight shape"])
    assert causes(result.differences) == [("conv", "weight shape", False)]
    assert "Possible remedy" in result.as_text()


def test_a_port_for_transposed_images(against, tmp_path):
    layers = conv("conv", "data", 4, 3) + dense("fc", "conv", 3)
    parts = {"conv": nn.Conv2d(3, 4, 3), "fc": nn.Linear(144, 3)}
    model = tmp_path / "w.caffemodel"
    assert against(layers, Port(lambda m, x: m.fc(m.conv(x).flatten(1)), **parts), save=model).saved
    module = Port(lambda m, x: m.fc(m.conv(x).mT.flatten(1)), **parts)
    module.conv.weight.data = module.conv.weight.data.mT.contiguous()
    options = {"weights": model, "own_weights": True}
    found = against(layers, module, **options).differences
    assert causes(found) == [("conv", "transposed image", True)]
    module.fc.bias.data += 1
    result = against(layers, module, **options, allow=["transposed image"])
    assert causes(result.differences) == [("fc", "weights", True)]


@pytest.mark.parametrize(
    ("eps", "count", "cause"), [(0.001, 4, "BatchNorm eps"), (1e-5, 1, "BatchNorm scale factor")]
)
def test_a_batch_norm_that_is_folded_wrongly(against, tmp_path, eps, count, cause):
    layers = conv("a", "data", 3, 1) + over("a", "bn", "BatchNorm")
    (tmp_path / "net.prototxt").write_text(DATA + layers)
    net = caffelike.load_net(tmp_path / "net.prototxt", seed=0)
    for blob, value in zip(net.graph.steps[-1].blobs(), (0, 0.04, 4), strict=True):
        blob.data.fill_(value)
    net.save_weights(model := tmp_path / "w.caffemodel")
    weight, bias = (x.detach() / (0.04 / count + eps) ** 0.5 for x in net.graph.steps[-2].blobs())
    result = against(
        layers, nn.Conv2d(3, 3, 1), weights=model, state={"weight": weight, "bias": bias}
    )
    assert causes(result.differences) == [("bn", cause, True)]


HEADS = conv("a", "data", 3, 1) + conv("b", "data", 3, 1)


def test_heads_that_are_returned_apart(against):
    layers = HEADS + layer("y", "Concat", "a b")
    assert against(layers, Port(lambda m, x: (m.p(x), m.q(x)), **convs("p", "q"))).consistent
    stray = Port(lambda m, x: (m.p(x), m.q(x).relu_()), **convs("p", "q"))
    assert causes(against(layers, stray).differences) == [("b", "extra activation", True)]


def test_a_batch_that_either_net_fixes(against):
    def joined(rows):
        return lambda m, x: torch.cat([f(x).reshape(rows or len(x), -1) for f in (m.p, m.q)], 1)

    def layers(rows):
        fields = f"reshape_param {{ {dims((rows, -1))} }}"
        flat = "".join(layer(f"r{x}", "Reshape", x, fields) for x in "ab")
        return HEADS + flat + layer("y", "Concat", "ra rb")

    assert against(layers(1), Port(joined(0), **convs("p", "q")), shape=(1, 3, 8, 8)).consistent
    found = against(layers(0), Port(joined(1), **convs("p", "q"))).differences
    assert causes(found) == [("y", "fixed batch", True)]


def test_a_port_that_goes_on_past_the_last_layer(against):
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(144, 2))
    layers = conv("a", "data", 4, 3)
    assert causes(against(layers, module).differences) == [("a", "extra layers", True)]
    assert against(layers, module, allow=["extra layers"]).consistent


def test_a_rounding_that_shows_only_at_another_size(against):
    layers = conv("a", "data", 3, 1) + pool("pool", "a", "MAX", 2, 2)
    [found] = against(layers, nn.Sequential(nn.Conv2d(3, 3, 1), nn.MaxPool2d(2))).differences
    assert (found.cause, "9 x 10" in found.explanation) == ("pooling rounding", True)


def test_one_slope_for_all_channels(against):
    layers = conv("a", "data", 3, 1) + over("a", "prelu", "PReLU")
    result = against(layers, nn.Sequential(nn.Conv2d(3, 3, 1), nn.PReLU()))
    assert causes(result.differences) == [("prelu", "weight shape", True)]


def test_remedies_are_applied_while_the_pass_still_fails(against):
    slopes = over("data", "p", "PReLU") + conv("a", "data", 3, 1) + over("a", "q", "PReLU")
    layers = slopes + pool("pool", "a", "MAX", 3, 2) + dense("fc", "pool", 2)
    front = nn.PReLU(), nn.Conv2d(3, 3, 1), nn.PReLU(), nn.MaxPool2d(3, 2)
    found = against(layers, nn.Sequential(*front, nn.Flatten(), nn.Linear(48, 2))).differences
    assert [(x.layer, x.checked) for x in found] == [("p", True), ("q", True), ("pool", True)]


def test_a_kernel_that_is_no_parameter_is_not_called_missing(against):
    module = Port(lambda m, x: F.conv2d(x, m.kernel), kernel=torch.ones(3, 3, 1, 1))
    assert first(against(conv("a", "data", 3, 1), module)) == ("a", "constant weights")
