import json
import math
import re
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

import caffelike
from caffelike.experiments.zoo.catalogue import generate
from caffelike.formats import prototxt
from caffelike.formats.schema import NetParameter, NetState, SolverParameter
from caffelike.graph.build import build_graph
from caffelike.graph.loader import define_net
from caffelike.logs import read_log
from caffelike.paths import Paths
from tests import workspace
from tests.parity.model_cases import WRN_SOLVERS
from tools.write_prototxt import selection

SAMPLE = "--train data/sample/train_lmdb --test data/sample/test_lmdb"


def deployed(name, **choices):
    net = prototxt.parse(generate(name, "", **choices)["deploy.prototxt"], NetParameter, name)
    return build_graph(define_net(net, NetState(), name, Paths()))


def learned(graph):
    owners = (parameter.uses[0] for parameter in graph.parameters)
    return sum(math.prod(use.blob.shape) for use in owners if use.learns)


def zoo(project, line):
    result = project.command("zoo", *line.split(), "-o", "m")
    assert result.code == 0, result.log


@pytest.mark.parametrize(
    ("name", "millions"),
    [
        ("alexnet", "61"),
        ("resnet-18", "11.7"),
        ("resnet-34", "21.8"),
        ("resnet-50", "25.6"),
        ("resnet-101", "44.5"),
        ("resnet-152", "60.2"),
        ("cifar-resnet-20", "0.27"),
        ("resnet-56", "0.85"),
        ("cifar-plain-56", "0.85"),
        ("cifar-resnet-110", "1.7"),
        pytest.param("cifar-resnet-1202", "19.4", marks=pytest.mark.slow),
        ("wrn-40-2", "2.2"),
        ("wrn-16-8", "11.0"),
        ("wrn-28-10", "36.5"),
    ],
)
def test_a_model_has_its_published_number_of_parameters(name, millions):
    digits = len(millions.partition(".")[2])
    assert f"{learned(deployed(name)) / 1e6:.{digits}f}" == millions


def test_the_small_models_have_the_parameters_of_their_layers():
    assert learned(deployed("perceptron")) == 785 * 60 + 61 * 10
    assert learned(deployed("lenet")) == 26 * 20 + 501 * 50 + 801 * 500 + 501 * 10


def test_shortcuts_cost_what_they_project():
    counts = {kind: learned(deployed("resnet-14", shortcut=kind)) for kind in "ABC"}

    def projections(*pairs):
        return sum((inputs + 2) * outputs for inputs, outputs in pairs)

    assert counts["A"] == learned(deployed("plain-14"))
    assert counts["B"] - counts["A"] == projections((16, 32), (32, 64))
    assert counts["C"] - counts["B"] == projections((16, 16), (16, 16), (32, 32), (64, 64))
    assert "Eltwise" not in {step.spec.type for step in deployed("plain-34").steps}


@pytest.mark.parametrize("side", [8, 9])
def test_shortcut_a_takes_every_other_pixel_and_pads_with_zeros(project, side):
    zoo(project, f"resnet-8 --input-size {side} --filler xavier")
    net = caffelike.load_net("m/deploy.prototxt", "TRAIN", seed=1)
    blobs = net.inspect({"data": torch.randn(2, 3, side, side)}, ["block1_1", "block2_1_padded"])
    expected = F.pad(blobs["block1_1"][:, :, ::2, ::2], (0, 0, 0, 0, 0, 16))
    assert torch.equal(blobs["block2_1_padded"], expected)


COSTS = {
    "quadratic": lambda z, hot: (z.sigmoid() - hot).square().sum() / 2,
    "cross-entropy": lambda z, hot: -F.logsigmoid(z * (2 * hot - 1)).sum(),
    "softmax": lambda z, hot: -(z.log_softmax(1) * hot).sum(),
    "hinge": lambda z, hot: (1 - z * (2 * hot - 1)).relu().sum(),
}


@pytest.mark.parametrize("cost", COSTS)
def test_each_cost_is_its_formula(project, cost):
    zoo(project, f"perceptron --cost {cost} {SAMPLE}")
    blobs = caffelike.load_net("m/train_val.prototxt", "TRAIN").inspect({}, ["scores", "label"])
    expected = COSTS[cost](blobs["scores"], F.one_hot(blobs["label"].long(), 10)) / 10
    assert blobs["loss"].item() == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize(
    "line",
    [
        "alexnet --activation tanh --input-size 67 --width-scale 0.1",
        "resnet-50 --shortcut A",
        "wrn-10-2 --dropout 0.3",
    ],
)
def test_no_model_falls_into_one_of_caffes_traps(project, line):
    zoo(project, line)
    report = json.loads(project.command("check", "m/deploy.prototxt", "--json").printed)
    assert report["problems"] == report["traps"] == []


@pytest.mark.parametrize(
    ("flags", "shape", "test_iter"),
    [
        ("--train data/large --test data/large --input-size 3,36,36", (3, 36, 36), 19),
        (
            "--backend leveldb --train data/level_train --test data/level_test --input-size 12,10",
            (3, 12, 10),
            7,
        ),
        (
            "--backend images --train data/from_root.txt --test data/from_root.txt "
            "--input-size 1,8,8 --resize 11",
            (1, 8, 8),
            7,
        ),
    ],
)
def test_the_data_options_give_a_run_whose_model_fits_the_deploy_net(
    project, flags, shape, test_iter
):
    zoo(project, f"wrn-10-1 --classes 5 --batch-size 2 --test-batch-size 1 {flags}")
    solver = caffelike.load_solver("m/solver.prototxt", device="cpu")
    assert solver.net.graph.steps[0].tops[0].shape == (2, *shape)
    assert solver.settings.test_iter == [test_iter]
    solver.step(1)
    net = caffelike.load_net("m/deploy.prototxt", weights=solver.snapshot()[0])
    assert net.graph.inputs[0].shape == (1, *shape)
    assert net(torch.zeros(1, *shape))["prob"].shape == (1, 5)


def test_the_filler_reaches_every_weight_that_is_learned():
    graph = deployed("resnet-8", filler="gaussian:std=0.25")
    blocks = {s.name: s.layer.param for s in graph.steps if s.spec.type[:4] in ("Conv", "Inne")}
    others = {name for name, block in blocks.items() if block.weight_filler.std != 0.25}
    assert others == {"block2_1_subsample", "block3_1_subsample"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("alexnt", "did you mean 'alexnet'"),
        ("resnet-21", "6n + 2"),
        ("wrn-20-2", "6n + 4"),
        ("resnet-999999998", "past the limit"),
        ("lenet --shortcut A", "no --shortcut"),
        ("plain-20 --shortcut A", "no --shortcut"),
        ("alexnet --cost hinge", "no --cost"),
        ("lenet --rules", "--rules is for"),
        ("alexnet --input-size 28", "too small"),
        ("lenet --filler he", "not one of"),
        ("lenet --mean 1,2,3", "does not suit 1 channels"),
        ("lenet --resize 32", "needs --backend images"),
        ("lenet --backend hdf5 --scale 2", "takes no --scale"),
        ("lenet --set base_rl=1", "did you mean 'base_lr'"),
        ("lenet --set type=Adagrad", "did you mean 'AdaGrad'"),
    ],
)
def test_a_choice_that_cannot_be_met_is_refused(project, line, message):
    result = project.command("zoo", *line.split(), "-o", "m")
    assert (result.code, Path("m").exists()) == (1, False)
    assert message in result.last_line


def test_an_edited_file_becomes_a_backup(project):
    zoo(project, "lenet")
    Path("m/solver.prototxt").write_text("mine")
    zoo(project, "lenet")
    assert Path("m/solver.prototxt.bak1").read_text() == "mine"


def test_the_files_in_prototxt_are_what_the_generators_write():
    """After a change, run `python -m tools.write_prototxt`."""
    files = selection()
    folders = {(workspace.ROOT / path).parent for path in files}
    present = [path for folder in folders for path in folder.glob("*.prototxt")]
    assert {str(path.relative_to(workspace.ROOT)): path.read_text() for path in present} == files


@pytest.mark.parametrize("kind", WRN_SOLVERS)
def test_the_wrn_study_has_the_published_settings(kind):
    path = workspace.ROOT / "prototxt" / "wrn-study" / f"{kind.lower()}.prototxt"
    solver = prototxt.read(str(path), SolverParameter)
    for field in ("net", "snapshot_prefix", "snapshot", "display", "test_iter", "test_interval"):
        solver.ClearField(field)
    published = SolverParameter(type=kind, lr_policy="fixed", max_iter=50_000)
    published.MergeFrom(prototxt.parse(WRN_SOLVERS[kind], SolverParameter, kind))
    assert solver == published


SMALL = [
    "lenet --input-size 3,44,40",
    *(f"perceptron --cost {cost} --input-size 3,44,40" for cost in COSTS),
    *(f"cifar-resnet-8 --shortcut {kind}" for kind in "ABC"),
    "wrn-10-2 --dropout 0.3",
]
LARGE = [
    *(f"alexnet --activation {kind}" for kind in ("relu", "tanh")),
    *(f"{kind}-{depth}" for kind in ("resnet", "plain") for depth in (18, 34, 50, 101, 152, 56)),
    "resnet-50 --shortcut A",
    "resnet-34 --shortcut C",
    "cifar-resnet-1202",
    "wrn-28-10",
    "wrn-16-4 --stem imagenet --input-size 224",
]
TINY_RUN = (
    "--set max_iter=2 --set display=1 --set test_iter=1 --set random_seed=1 --set iter_size=1"
)
TINY_RUN += " --set average_loss=1 --set snapshot_after_train=false --set solver_mode=CPU"


@pytest.mark.caffe
@pytest.mark.parametrize("line", SMALL)
def test_real_caffe_trains_a_model_as_we_do(project, line):
    sources = "--train data/large --test data/large --batch-size 4 --test-batch-size 1"
    zoo(project, f"{line} {sources} {TINY_RUN} --set base_lr=0.001")
    Path("caffe.log").write_text(
        workspace.run_caffe(".", ["train", "-solver", "m/solver.prototxt"])
    )
    project.command("train", "--solver", "m/solver.prototxt", "--log", "ours.log")
    theirs, ours = (read_log(name).train.loss.tolist() for name in ("caffe.log", "ours.log"))
    assert len(theirs) == 3
    assert ours == pytest.approx(theirs, rel=1e-4)


@pytest.mark.caffe
@pytest.mark.slow
@pytest.mark.parametrize("line", [*SMALL, *LARGE])
def test_real_caffe_builds_every_model_with_our_shapes(project, line):
    sources = "--backend images --train data/from_root.txt --test data/from_root.txt"
    zoo(project, f"{line} {sources} --batch-size 1 --test-batch-size 1 {TINY_RUN}")
    solver = Path("m/solver.prototxt").read_text().replace("max_iter: 2", "max_iter: 0")
    solver = re.sub(r"(?m)^(display|test_i\w+|snapshot):.*", "", solver)
    # With no iterations, Caffe builds the three nets and ends.
    solver += 'test_net: "m/deploy.prototxt" test_iter: [0, 0] test_interval: 1'
    Path("m/solver.prototxt").write_text(solver)
    theirs = workspace.run_caffe(".", ["train", "-solver", "m/solver.prototxt"])
    ours = project.command("train", "--solver", "m/solver.prototxt").log
    assert theirs.count("Network initialization done") == 3
    assert re.findall("Top shape: .*", ours) == re.findall("Top shape: .*", theirs)
