"""`gradcheck --gpu`. No test here reads a database, so all run on a bare GPU machine."""

import json
from functools import partial

import pytest
import torch
from torch.nn import functional as F

from caffelike.cli import probes
from caffelike.cli.main import run
from tests.nets import XAVIER, conv, dense, dummy, given, in_place, layer, pool, softmax_loss

NET = "".join(
    [
        dummy("data", (4, 3, 14, 14)),
        dummy("label", (4,), 'type: "uniform" min: 0 max: 4.9'),
        conv("x", "data", 8),
        *(in_place(kind, "x") for kind in ("BatchNorm", "Scale", "ReLU")),
        layer("LRN", "norm", "x"),
        pool("average", "norm", "pool: AVE kernel_size: 3 stride: 2 pad: 1"),
        pool("sampled", "average", "pool: STOCHASTIC kernel_size: 2"),
        pool("largest", "sampled", "kernel_size: 3 stride: 2"),
        in_place("Dropout", "largest"),
        dense("scores", "largest"),
        softmax_loss(),
        layer("Accuracy", "accuracy", "scores label"),
    ]
)
RECURRENT = given(x=(3, 2, 4), cont=(3, 2))
RECURRENT += layer("LSTM", "y", "x cont", rest=f"recurrent_param {{ num_output: 5 {XAVIER} }}")


@pytest.fixture
def gradcheck(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def command(net, *flags):
        (tmp_path / "net.prototxt").write_text(net)
        code = run(["gradcheck", "--model", "net.prototxt", "--gpu", "0", *flags])
        captured = capsys.readouterr()
        assert captured.out, captured.err
        return code, captured.out

    return command


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def plant(request, monkeypatch):
    """Replaces torch functions in the GPU's net alone. A net on the CPU can stand in for that."""
    load, kernels = probes._load, {}

    def load_planted(source, device, **settings):
        is_gpu = device != "cpu"
        probe = load(source, request.param if is_gpu else device, **settings)

        def run_planted(run, bottoms):
            with monkeypatch.context() as patch:
                for name, kernel in kernels.items():
                    patch.setattr(F, name, kernel)
                return run(bottoms)

        for step in probe.net.graph.steps if is_gpu else []:
            step.run = partial(run_planted, step.run)
        return probe

    def replace(name, spoil):
        right = getattr(F, name)
        kernels[name] = lambda *arguments, **named: spoil(right(*arguments, **named))

    monkeypatch.setattr(probes, "_load", load_planted)
    return replace


def rows(printed, verdict):
    findings = json.loads(printed)["gradients"]
    return {(row["layer"], row["blob"]) for row in findings if row["verdict"] == verdict}


@pytest.mark.parametrize(
    ("net", "some"),
    [
        (NET, {("data", "top data"), ("x", "gradient (weight)"), ("loss", "gradient scores")}),
        (RECURRENT, {("y", "top y"), ("y", "gradient x"), ("y", "gradient (hidden_weight)")}),
    ],
    ids=["images", "recurrent"],
)
def test_right_kernels_agree_without_any_excuse(gradcheck, plant, net, some):
    code, printed = gradcheck(net, "--json")
    assert code == 0, rows(printed, "wrong")
    assert some < rows(printed, "ok")
    assert not any(row["vague"] for row in json.loads(printed)["gradients"])


def test_a_wrong_backward_kernel_is_named_alone(gradcheck, plant):
    def shifted(top):
        top.register_hook(lambda gradient: gradient.roll(1, -1))
        return top

    plant("avg_pool2d", shifted)
    code, printed = gradcheck(NET.replace('"LRN"', '"TanH"'), "--json")
    assert (code, rows(printed, "wrong")) == (1, {("average", "gradient norm")})


def test_one_wrong_output_does_not_spread_to_later_layers(gradcheck, plant):
    plant("log_softmax", lambda top: top + 0.01)
    plant("max_pool2d", lambda top: top * 1.01)
    code, printed = gradcheck(NET)
    assert (code, printed.splitlines()[-1]) == (1, "Different on cuda:0: largest, loss")


def test_a_kernel_that_gives_nan_is_wrong_and_later_layers_are_unchecked(gradcheck, plant):
    plant("avg_pool2d", lambda top: top * torch.nan)
    net = (
        given(x=(2, 3, 6, 6)) + pool("y", "x", "pool: AVE kernel_size: 2") + layer("TanH", "z", "y")
    )
    code, printed = gradcheck(net)
    assert code == 1
    assert printed.splitlines()[-2:] == ["Different on cuda:0: y", "Unchecked: z"]


NOISY = """
import torch, caffelike

@caffelike.register_layer
class Noisy(torch.nn.Dropout):
    pass
"""


def test_a_plug_in_that_draws_random_numbers_is_no_fault(gradcheck, plant, tmp_path):
    (tmp_path / "noisy.py").write_text(NOISY)
    plant("dropout", lambda top: top.flip(0))  # A GPU's generator gives another mask.
    net = given(x=(4, 9)) + layer("Noisy", "y", "x")
    code, printed = gradcheck(net, "--plugin", "noisy.py")
    assert code == 0
    assert printed.endswith("0 agree with the CPU's, and 2 are too vague to tell.\n")
    plant("dropout", lambda top: top * torch.nan)
    assert gradcheck(net, "--plugin", "noisy.py")[0] == 1
