"""The faster ways give the numbers of the plain one, and so Caffe's."""

import pytest
import torch

import caffelike
from caffelike.data.feeds import ResidentFeed
from caffelike.layers import lrn, readers
from caffelike.net.capture import compiler
from caffelike.solvers import runner
from caffelike.solvers.rules import RULES
from tests.nets import classify, conv, data, layer, pool
from tests.runs import (
    LONG_RUN,
    RESIDUAL,
    assert_resumes_exactly,
    needs_compiler,
    results_from,
    weights_in,
)

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def losses(log):
    return [float(result.split()[-1]) for result in results_from(log, 0) if "loss" in result]


def test_fusions_change_no_gradient(project):
    project.write(RESIDUAL)
    plain, short = (caffelike.load_net("net.prototxt", "TRAIN", seed=1) for _ in range(2))
    plain.fusions = {}
    assert {step.name for step in short.fusions} == {
        "a_relu", "b_batchnorm", "b_scale", "sum_relu", "pooled"
    }  # fmt: skip
    torch.testing.assert_close(short.learn({}).loss, plain.learn({}).loss)
    for found, expected in zip(short.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close((found, found.grad), (expected, expected.grad))


@pytest.mark.parametrize("region", ["ACROSS_CHANNELS", "WITHIN_CHANNEL"])
def test_lrn_in_portions_changes_no_gradient(project, monkeypatch, region):
    norm = layer("LRN", "lrn", "a", rest=f"lrn_param {{ alpha: 0.5 norm_region: {region} }}")
    project.write(data(batch=5) + conv("a", "data") + norm + classify("lrn"))
    whole, parted = (caffelike.load_net("net.prototxt", "TRAIN", seed=1) for _ in range(2))
    whole.learn({})
    monkeypatch.setattr(lrn, "_VALUES_IN_CACHE", 700)  # Two items.
    parted.learn({})
    torch.testing.assert_close(*([w.grad for w in net.parameters()] for net in (parted, whole)))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "net",
    [
        data(transform=""),
        data(transform="crop_size: 7 mirror: true scale: 0.3 mean_value: [1.5, 2.25, 100.1]"),
        data(transform='mirror: true mean_file: "data/colour.binaryproto"'),
        data(batch=25, transform='crop_size: 9 mean_file: "data/colour.binaryproto" scale: 0.1'),
        data("floats", transform="crop_size: 3 mean_value: 0.3"),
        data("encoded_grey", transform="mirror: true force_color: true"),
    ],
    ids=range(6),
)
def test_a_resident_database_gives_the_same_batches(project, monkeypatch, net, device):
    project.write(net)

    def batches(place):
        module = caffelike.load_net("net.prototxt", "TRAIN", seed=3, device=place)
        return [{name: top.cpu() for name, top in module().items()} for _ in range(8)], module

    (expected, _), (streamed, _) = batches("cpu"), batches(device)
    monkeypatch.setattr(readers, "_BATCHES_BEFORE_RESIDING", 2)
    resident, module = batches(device)
    assert isinstance(module.layers.data.batches, ResidentFeed)
    torch.testing.assert_close([streamed, resident], [expected, expected], rtol=0, atol=0)


@pytest.mark.parametrize(
    "net",
    [
        RESIDUAL,
        data(transform="crop_size: 7") + layer("BatchNorm", "normal", "data") + classify("normal"),
        data(batch=3, transform="scale: 0.01") + classify("data"),
    ],
    ids=["residual", "sums over the batch", "several batches at once"],
)
def test_a_run_resumes_from_a_resident_database_and_a_tape(project, monkeypatch, net):
    monkeypatch.setattr(readers, "_BATCHES_BEFORE_RESIDING", 3)
    monkeypatch.setattr(runner, "_PASSES_BEFORE_TAPING", 3)
    project.write(net)
    assert_resumes_exactly(project)


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize(
    "flags",
    [
        "--device cpu",
        pytest.param("--device cuda --nocuda-graph", marks=pytest.mark.cuda),
        pytest.param("--device cuda --cuda-graph", marks=pytest.mark.cuda),
    ],
)
@pytest.mark.parametrize("iter_size", [1, 2], ids=["whole step", "pass alone"])
def test_compiling_changes_no_number(project, flags, iter_size):
    project.write(
        RESIDUAL.replace(classify("pooled"), layer("LRN", "lrn", "pooled") + classify("lrn"))
    )
    fields = LONG_RUN | {"iter_size": iter_size, "clip_gradients": 1}
    compiled = project.train(*flags.split(), "--compile", "--replay-dropout", **fields)
    plain = project.train("--replay-dropout", **fields)
    assert losses(compiled) == pytest.approx(losses(plain), rel=2e-4)


@pytest.mark.slow
@needs_compiler
def test_compiled_kernels_get_the_layout_that_they_expect():
    x = torch.arange(48.0).view(2, 3, 2, 4)
    function = compiler.compiled(lambda x: [x.sum((2, 3))], [x.clone()], [])
    assert torch.equal(function(x.to(memory_format=torch.channels_last))[0], x.sum((2, 3)))


@pytest.mark.parametrize("rule", RULES)
def test_the_compiler_gets_no_lists_to_fuse(project, monkeypatch, rule):
    """On a GPU, the parts of a fused list race, and BatchNorm's variance came out wrong."""
    graphs = []
    monkeypatch.setattr(
        "torch._inductor.standalone_compile",
        lambda graph, *_, **options: graphs.append(graph) or graph,
    )
    project.write(RESIDUAL)
    fields = {"type": rule, "max_iter": 3, "display": 1, "clip_gradients": 1, "base_lr": 1e-3}
    fields |= {"momentum": 0} if rule in ("AdaGrad", "RMSProp") else {}
    traced, plain = project.train("--compile", **fields), project.train(**fields)
    assert losses(traced) == pytest.approx(losses(plain), rel=2e-4)
    assert "_foreach_" not in graphs[0].code


def test_what_cannot_be_done_is_refused_by_name(project):
    stochastic = pool("p", "data", "pool: STOCHASTIC kernel_size: 2")
    project.write(data() + stochastic + classify("p"))
    assert "layer 'p' (Pooling) needs Python on every pass" in project.refusal("--compile")
    assert "--cuda-graph needs a GPU" in project.refusal("--cuda-graph")
    assert "tf32 needs a GPU" in project.refusal("--precision", "tf32")


@pytest.mark.parametrize("device", DEVICES)
def test_bfloat16_stays_near_float32(project, device):
    project.write(RESIDUAL)
    flags = "--device", device, "--replay-dropout"
    rough, exact = (losses(project.train(*flags, "--precision", p)) for p in ("bf16", "float32"))
    assert rough != exact
    assert rough == pytest.approx(exact, rel=8 * 2**-8)  # Eight roundings to eight bits.


def test_a_hook_on_the_whole_net_does_not_undo_bfloat16_in_silence(project):
    solver = caffelike.load_solver("solver.prototxt", precision="bf16")
    solver.net.register_forward_hook(lambda *_: None)
    with pytest.raises(caffelike.InputError, match="hooks must be on single layers"):
        solver.step()


@pytest.mark.parametrize("device", DEVICES)
def test_a_deterministic_run_repeats_itself(project, device):
    project.write(RESIDUAL)
    for _ in range(2):
        project.train("--device", device, "--deterministic")
    assert weights_in("run_iter_4.caffemodel") == weights_in("run_iter_4.caffemodel.bak1")
    assert not torch.are_deterministic_algorithms_enabled()
