"""Each type says truly whether it can be captured, and a capture is never needed."""

import itertools
import random
import runpy
import sys
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import caffelike
from caffelike.api import load_graph
from caffelike.errors import InputError, MachineError
from caffelike.layers.base import LAYER_TYPES, VARIANTS, Layer
from caffelike.layers.op import Op
from caffelike.net import interpreter
from caffelike.net.capture import tape
from caffelike.net.capture.runs import can_capture
from caffelike.net.module import Net
from caffelike.randomness.generators import Randomness
from caffelike.solvers import fused_rules, runner
from tests.layers.forks.cases import FORK_CASES
from tests.layers.forks.recorded_cases import GRADIENT_NETS, RECORDED_CASES
from tests.net.purity import impurity
from tests.nets import classify, data, dense, given, in_place, layer
from tests.parity.cases import CASES
from tests.runs import needs_compiler, weights_in
from tests.ssd.layer_cases import DEPLOYED_CASES, SSD_GRADIENT_NETS

NET = (
    data()
    + dense("hidden", "data", 6)
    + in_place("BatchNorm", "hidden")
    + layer("New", "new", "hidden")
    + in_place("Dropout", "new")
    + classify("new")
)


class New(nn.Module):
    def __init__(self, compute, randomness):
        super().__init__()
        self.compute, self.randomness, self.draw = compute, randomness, lambda: randomness.stream
        self.seen, self.last, self.plain = [], None, torch.zeros(())
        self.passes, self.own = 0, np.random.RandomState(1)
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        return self.compute(self, x)


class ClipsOnTheHost(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / (1 + max(gradient.abs().flatten().tolist()))


def carries(module, x):
    last, module.last = module.last, x.detach()
    return x if last is None else x + last


def warms_up(module, x):
    module.passes += 1
    return x * min(1, module.passes / 4)


def counts(module, x):
    module.seen.append(None)
    return x * 2 if len(module.seen) > 2 else x * 1


# What a new layer type computes, and why that cannot be captured.
IMPURE = {
    "branch": (lambda m, x: x * 2 if x[0, 0] > 0 else x * 3, "looks at values"),
    "mask": (lambda m, x: x * x[x > 0].mean(), "looks at values"),
    "numpy": (lambda m, x: x * float(x.detach().numpy().max()), "out of torch"),
    "asarray": (lambda m, x: x * float(np.asarray(x.detach()).max()), "out of torch"),
    "tolist": (lambda m, x: x * max(x[0].tolist()), "out of torch"),
    "backward": (lambda m, x: ClipsOnTheHost.apply(x), "out of torch"),
    "host": (lambda m, x: x * torch.from_numpy(m.own.rand(6)).to(x), "from the host"),
    "torch-draw": (lambda m, x: x * torch.rand_like(x), "draws"),
    "device-draw": (lambda m, x: x * m.randomness.fill_normal(torch.empty_like(x)), "draws"),
    "stream-draw": (lambda m, x: x * float(m.draw().uniform(1, 0, 1)[0]), "draws"),
    "python-draw": (lambda m, x: x * (1 + (random.random() > 0.5)), "draws"),
    "numpy-draw": (lambda m, x: x * np.random.rand(), "draws"),
    "own-draw": (lambda m, x: x * m.own.rand(), "its own attributes"),
    "carried": (carries, "its own attributes"),
    "counter": (warms_up, "its own attributes"),
    "list": (counts, "its own attributes"),
    "plain-tensor": (lambda m, x: x * m.plain.add_(1).clone(), "its own attributes"),
}
PURE = {
    "buffer": lambda m, x: x * m.total.add_(x.detach().abs().mean()).clone(),
    "index": lambda m, x: x[:, x.argsort(1)[0]],
}


@pytest.fixture
def define(project, monkeypatch):
    """Registers a layer type whose module computes this."""

    def register(compute):
        class NewType(Layer):
            is_capturable = compute in PURE.values()

            def lower(self, x):
                return Op(nn.Identity)

            def build(self, op, randomness):
                return New(compute, randomness)

        monkeypatch.setitem(LAYER_TYPES, "New", NewType)
        project.write(NET)

    return register


def trained(project, *flags, **fields):
    """The last snapshot, and what the process's generators draw next."""
    for seed in random.seed, np.random.seed, torch.manual_seed:
        seed(3)
    project.train("--overwrite", *flags, max_iter=6, momentum=0.9, **fields)
    draws = random.random(), np.random.rand(), torch.rand(()).item()
    return weights_in("run_iter_6.caffemodel"), draws


def assert_trains_as_without_a_tape(project, monkeypatch):
    found = trained(project)
    monkeypatch.setattr(runner, "_MOST_TAPED_VALUES", 0)
    assert found == trained(project)


PAIR, SCORES = given(x=(4, 1, 3, 3), y=(4, 1, 3, 3)), given(x=(4, 2), label=(4,))
WEIGHTED = "loss_param { weight_by_label_freqs: true class_weighting: [1, 2] }"
# The types for which no other test has a net of their own.
RARE_NETS = [
    given(x=(4, 2), label=(4,)) + layer("Accuracy", "it", "x label", "it per_class_accuracy"),
    PAIR + layer("Clip", "z", "x", rest="clip_param { min: 0 max: 1 }") + layer("Swish", "w", "y"),
    PAIR + layer("BatchNorm", "z", "x", rest="batch_norm_param { stats_batch_size: 2 }"),
    PAIR + layer("SmoothL1Loss", "z", "x y"),
    PAIR + layer("WeightedEuclideanLoss", "z", "x y x", rest="propagate_down: [true, true, false]"),
    PAIR + layer("TanH", "t", "x") + layer("AutoCrop", "z", "t x"),
    PAIR + layer("TanH", "t", "x") + layer("Crop", "z", "t x", rest='dialect: "hed"'),
    PAIR + layer("SigmoidCrossEntropyLoss", "z", "x y", rest='dialect: "hed"'),
    PAIR + layer("SigmoidCrossEntropyLoss", "z", "x y", rest='dialect: "rcf"'),
    SCORES + layer("CenterLoss", "z", "x label", rest="center_loss_param { num_output: 2 }"),
    SCORES + layer("SoftmaxWithLoss", "z", "x label", rest=WEIGHTED),
    SCORES + layer("SoftmaxWithLoss", "z", "x label", rest='dialect: "bottom-up-attention"'),
]


def built():
    randomness = Randomness(1)
    return Net(load_graph("net.prototxt", "TRAIN"), randomness, torch.device("cpu")), randomness


def impurity_of_the_new_layer():
    net, randomness = built()
    [step] = (step for step in net.graph.steps if step.name == "new")
    return impurity(net, step, randomness)


@pytest.mark.parametrize("kind", IMPURE)
def test_the_trial_finds_an_impure_type(define, kind):
    compute, reason = IMPURE[kind]
    define(compute)
    assert reason in impurity_of_the_new_layer()


def test_the_trial_finds_a_number_from_outside_the_module(define):
    clock = itertools.count()
    define(lambda m, x: x * next(clock))
    assert "operations differ from pass to pass" in impurity_of_the_new_layer()


def test_every_type_that_says_it_can_be_captured_passes_the_trial(project, data_folder):
    cases = [*FORK_CASES.values(), *RECORDED_CASES.values(), *DEPLOYED_CASES.values()]
    texts = ["force_backward: true " + case.net for case in cases if "source:" not in case.net]
    texts += ["force_backward: true " + net for net in RARE_NETS]
    texts += [*GRADIENT_NETS.values(), *SSD_GRADIENT_NETS.values()]
    groups = "layer", "activation", "shape", "spatial", "loss", "recurrent"
    writers = [partial(project.write, text) for text in texts]
    writers += [
        partial(case.write, project.folder, data_folder)
        for name, case in CASES.items()
        if name.startswith(groups)
    ]
    tried, impure = set(), {}
    for write in writers:
        write()
        net, randomness = built()
        for step in filter(can_capture, net.graph.steps):
            tried.add(type(step.layer))
            if reason := impurity(net, step, randomness):
                impure[type(step.layer).__name__] = reason
    assert not impure
    types = {*LAYER_TYPES.values(), *(kind for each in VARIANTS.values() for _, kind in each)}
    untried = [kind for kind in types - tried if kind.is_capturable and kind.varying_axis is None]
    assert not " ".join(kind.__name__ for kind in untried)


def test_a_type_that_cannot_be_captured_is_not(project, monkeypatch, define, tapes):
    define(carries)
    assert "layer 'new' (New) needs Python on every pass" in project.refusal("--compile")
    assert_trains_as_without_a_tape(project, monkeypatch)
    assert not tapes


@pytest.mark.parametrize("kind", PURE)
def test_a_pure_type_is_captured(project, monkeypatch, define, tapes, kind):
    define(PURE[kind])
    assert_trains_as_without_a_tape(project, monkeypatch)
    assert len(tapes) == 1


@pytest.mark.slow
@needs_compiler
def test_a_pure_type_is_compiled(define, monkeypatch):
    monkeypatch.setitem(PURE, "both", lambda m, x: PURE["index"](m, PURE["buffer"](m, x)))
    define(PURE["both"])
    solvers = [caffelike.load_solver("solver.prototxt", compile=flag) for flag in (True, False)]
    for solver in solvers:
        solver.step(3)
    torch.testing.assert_close(*(solver.net.state_dict() for solver in solvers))


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["buffer", "index", "carried", "device-draw"])
def test_a_cuda_graph_by_default_takes_the_pure_layers(project, define, graph_replays, kind):
    define(PURE.get(kind) or IMPURE[kind][0])
    flags = "--device=cuda", "--deterministic"
    run = partial(trained, project, *flags, test_iter=2, test_interval=3)
    eager = run("--nocuda-graph")
    assert not graph_replays
    assert run() == eager
    # Around the new layer are two runs. Each has two graphs in training, and one in the test net.
    # If it is pure, the two passes and the update have one graph each.
    assert len(set(graph_replays)) == (3 if kind in PURE else 6)
    assert "runs eagerly" not in project.train("--overwrite", *flags, max_iter=6)


def fail(*args, **kwargs):
    raise TypeError("this torch takes other arguments")


PRIVATE = [
    "torch.utils._python_dispatch.TorchDispatchMode",
    "torch._log_softmax",
    "torch._fused_sgd_",
    "torch._fused_adam_",
    "torch._inductor.standalone_compile",
]


@pytest.mark.parametrize("is_missing", [True, False], ids=["missing", "failing"])
@pytest.mark.parametrize("name", PRIVATE)
def test_a_run_needs_no_private_call(project, monkeypatch, request, name, is_missing):
    monkeypatch.setattr(runner, "_PASSES_BEFORE_TAPING", 1)
    request.addfinalizer(fused_rules._is_sound.cache_clear)
    kind = "Adam" if "adam" in name else "SGD"
    project.train(momentum=0.9, type=kind)
    assert fused_rules._is_sound(kind)
    fused_rules._is_sound.cache_clear()
    with monkeypatch.context() as patch:
        patch.setattr(name, fail)
        if is_missing:
            patch.delattr(name)
        project.train(momentum=0.9, type=kind, snapshot_prefix="without")
    nets = [
        caffelike.load_net("net.prototxt", weights=f"{prefix}_iter_4.caffemodel")
        for prefix in ("run", "without")
    ]
    torch.testing.assert_close(*(net.state_dict() for net in nets))


@pytest.mark.parametrize(
    "name", ["torch.utils._pytree", "torch.utils._pytree.register_pytree_node"]
)
def test_the_interpreter_is_imported_without_pytree(monkeypatch, name):
    monkeypatch.delattr(name)
    if name in sys.modules:
        monkeypatch.setitem(sys.modules, name, None)
    assert "Interpreter" in runpy.run_path(interpreter.__file__)


def test_a_tape_that_fails_halfway_leaves_no_trace(project, monkeypatch, define, tapes):
    define(PURE["buffer"])
    monkeypatch.setattr(tape, "_move_views", fail)
    assert "so it runs eagerly" in project.train()
    assert_trains_as_without_a_tape(project, monkeypatch)


def test_the_compiler_says_so_if_it_is_gone(project, monkeypatch):
    monkeypatch.delattr("torch._inductor.standalone_compile")
    assert "--compile failed" in project.refusal("--compile", code=MachineError.exit_code)


MODES = [
    pytest.param({}, id="eager"),
    pytest.param({"cuda_graph": True, "device": "cuda"}, marks=pytest.mark.cuda, id="graph"),
    pytest.param({"compile": True}, marks=[pytest.mark.slow, needs_compiler], id="compile"),
]


@pytest.mark.parametrize("iter_size", [1, 2])
@pytest.mark.parametrize("mode", MODES)
def test_hooks_fire_whenever_they_are_added(project, mode, iter_size):
    solver = caffelike.load_solver("solver.prototxt", {"iter_size": iter_size}, **mode)
    layers = solver.net.layers
    solver.step()
    for register in [
        solver.net.register_forward_hook,
        layers.data.register_forward_hook,
        layers.hidden.register_forward_pre_hook,
        layers.scores.register_full_backward_hook,
        layers.hidden.weight.register_hook,
        layers.hidden.bias.register_post_accumulate_grad_hook,
    ]:
        calls = []
        with register(lambda *_, calls=calls: calls.append(None)):
            solver.step(2)
        solver.step()
        assert len(calls) == 2 * iter_size
    plain = caffelike.load_solver(
        "solver.prototxt", {"iter_size": iter_size}, device=mode.get("device")
    )
    plain.step(solver.iteration)
    torch.testing.assert_close(solver.net.state_dict(), plain.net.state_dict())


@pytest.mark.parametrize("mode", MODES)
def test_a_replaced_module_is_refused_by_name(project, mode):
    solver = caffelike.load_solver("solver.prototxt", **mode)
    solver.step()
    solver.net.layers.hidden_tanh = nn.ReLU()
    with pytest.raises(InputError, match=r"hidden_tanh.*cannot train an edited layer"):
        solver.step()


def test_a_hook_on_every_module_is_refused_by_name(project):
    with (
        nn.modules.module.register_module_forward_hook(lambda *_: None),
        pytest.raises(InputError, match="--compile cannot be used: the net has hooks"),
    ):
        caffelike.load_solver("solver.prototxt", compile=True)
