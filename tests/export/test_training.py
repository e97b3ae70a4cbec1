"""A port's train.py follows Caffe's log and weights, in a process that has no caffelike."""

import inspect
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import caffelike
from caffelike.data import datum
from caffelike.data.transform import ImageTransform
from caffelike.export.port.checked import _load
from caffelike.formats.schema import BlobProto
from caffelike.nn import optim
from tests.export.running import assert_tidy, load_port, succeed
from tests.export.training import PORT, log_error, weight_error
from tests.nets import classify, conv, data, dense, given, layer
from tests.parity.case import Case
from tests.parity.cases import CASES
from tests.parity.model_cases import MODELS, WRN_SOLVERS, alexnet, wide_resnet
from tests.parity.outcome import Outcome, comparable_lines, sketch
from tests.workspace import run_caffe


def without_draws(net):
    net = re.sub(r'layer \{[^\n]*"Dropout"[^\n]*\n', "", net)
    return re.sub(r"crop_size: \d+ mirror: true", "", net)


NETS = {
    "lenet": MODELS["lenet"].net.replace("size: 64", "size: 8").replace("size: 100", "size: 8"),
    "alexnet": without_draws(alexnet()),
    "wrn": without_draws(wide_resnet("msra")).replace("data/large", "data/colour"),
}


@pytest.mark.caffe
@pytest.mark.parametrize(
    ("net", "solver"),
    [  # The quick run has each solver once, and each net twice.
        pytest.param(net, solver, marks=() if row == column % 3 else pytest.mark.slow)
        for row, net in enumerate(NETS)
        for column, solver in enumerate(WRN_SOLVERS)
    ],
)
def test_from_caffes_weights_under_each_solver(
    project, data_folder, run_training, record_property, net, solver
):
    case = Case(NETS[net], f'type: "{solver}" {WRN_SOLVERS[solver]}', "momentum weight_decay")
    case.write(project.folder, data_folder)
    caffelike.load_net("net.prototxt", "TRAIN", seed=3).save_weights("start.weights")
    log = run_caffe(project.folder, [*case.arguments, "-weights", "start.weights"])
    caffes = Outcome.collect(project.folder, log)
    succeed(project, *PORT, "--weights", "start.weights")
    record_property("log", log_error(comparable_lines(run_training()), caffes.log))
    record_property("weights", weight_error(project, caffes))


def _can_follow(name, case):
    """Whether it draws nothing, and has none of the differences that a port's README lists."""
    text = "".join(case.contents.values())
    draws = re.search(r"Dropout|mirror|crop_size|shuffle|DummyData|WindowData|DROPOUT", text)
    return not (draws or case.flags or name.startswith(_OTHERWISE))


_OTHERWISE = (
    *("in-place", "filler", "format", "net-shared-permissive", "layer-batchnorm-one-value"),
    *("net-shared-half-frozen", "net-force-backward", "layer-eltwise-max-ties"),
)
QUICK = (
    *("solver-sgd", "solver-adam", "policy-multistep-crowded", "policy-poly", "policy-sigmoid"),
    *("field-clip-iter-size-adam", "field-l1", "field-average-loss", "field-test-states"),
    *("net-loss-weights", "net-shared", "net-propagate-down", "net-layers-of-one-phase"),
    *("source-leveldb", "source-images", "source-hdf5-files", "source-encoded-colour"),
    *("data-floats", "layer-accuracy-per-class", "loss-hinge-l2", "loss-infogain-file"),
)
RECORDED = [
    pytest.param(name, marks=() if name in QUICK else pytest.mark.slow)
    for name, case in CASES.items()
    if _can_follow(name, case)
]


@pytest.mark.parametrize("name", RECORDED)
def test_from_a_seed_against_recorded_caffe(project, data_folder, run_training, name):
    """The port's first weights are those that Caffe draws from the solver's seed."""
    case = CASES[name]
    case.write(project.folder, data_folder)
    succeed(project, *PORT)
    caffes = Outcome.load(name, case.fingerprint)
    log_error(comparable_lines(run_training()), caffes.log)
    weight_error(project, caffes, sketch)
    assert_tidy("port")


@pytest.mark.slow
@pytest.mark.parametrize("name", [n for n, case in CASES.items() if not _can_follow(n, case)])
def test_the_other_cases_port_and_train(project, data_folder, run_training, name):
    case = replace(CASES[name], flags="")
    case.write(project.folder, data_folder)
    result = project.command(*PORT)
    if result.code:
        assert re.search("without training|computes nothing", result.last_line)
    else:
        run_training()
        assert_tidy("port")


def test_diff_takes_a_ports_log(project, run_training):
    longer = project.SOLVER.replace("max_iter: 4", "max_iter: 40")
    project.write(solver=longer + " test_iter: 2 test_interval: 10")
    Path("ours.log").write_text(project.train())
    succeed(project, *PORT)
    run_training()
    assert "lockstep" in succeed(project, "diff", "ours.log", "port/log").printed
    source = Path("port/train.py")
    source.write_text(source.read_text().replace("BASE_LR = 0.01", "BASE_LR = 0.001"))
    run_training()
    assert project.command("diff", "ours.log", "port/log").code == 1


FED_AT_RANDOM = (
    *("recurrent-lstm-static", "recurrent-lstm-exposed", "recurrent-rnn-static"),
    *("loss-contrastive", "loss-sigmoid-ignore", "loss-infogain-bottom", "activation-embed"),
)


@pytest.mark.parametrize("name", FED_AT_RANDOM)
def test_gradients_where_the_data_is_drawn(project, name):
    """On the same two batches they are ours, which the parity suite holds to Caffe's."""
    project.write(CASES[name].net)
    succeed(project, *PORT)
    script, port = load_script(), load_port().train()
    net = caffelike.load_net("net.prototxt", "TRAIN", seed=5)
    tops = [top.name for step in net.graph.steps if not step.bottoms for top in step.tops]
    for _ in range(2):
        ours = net.inspect({}, tops)
        loss = script["total_loss"](script["train_outputs"](port, *map(ours.get, tops)))
        torch.testing.assert_close(loss, ours.loss)
        (loss + ours.loss).backward()
    found = {key: weight.grad for key, weight in port.named_parameters()}
    torch.testing.assert_close(found, {key: net.layers.get_parameter(key).grad for key in found})


def load_script():
    return _load({path.name: path.read_text() for path in Path("port").glob("*.py")}, "port", {})


def losses(log):
    return re.findall(r"Iteration (\d+) \(.*loss = (\S+)", log)


def test_a_run_goes_on_from_a_snapshot_and_keeps_older_ones(project, run_training):
    """Each batch is the whole database, so that starting the data again changes nothing."""
    solver = ' momentum: 0.9 type: "Adam" snapshot: 2'
    project.write(
        data(batch=11) + classify("data"),
        project.SOLVER.replace('"fixed"', '"exp" gamma: 0.7') + solver,
    )
    succeed(project, *PORT)
    whole = losses(run_training())
    state = project.folder / "port/snapshots/run_iter_2.state"
    assert losses(run_training("--snapshot", state)) == whole[2:] != []
    first, second = (torch.load(f"port/snapshots/run_iter_4.pt{end}") for end in (".bak1", ""))
    torch.testing.assert_close(second, first, rtol=0, atol=0)


FILLERS = {
    "sparse": 'type: "gaussian" mean: 1 std: 0.5 sparse: 20',
    "uniform": 'type: "uniform" min: -1 max: 3',
    "unitball": 'type: "positive_unitball"',
    "xavier": 'type: "xavier" variance_norm: AVERAGE',
    "msra": 'type: "msra" variance_norm: FAN_OUT',
    "bilinear": 'type: "bilinear"',
}


def test_fill_draws_from_the_fillers_distributions(project, run_training):
    """The port's weights.pt has Caffe's own draws."""
    net = given(x=(1, 20, 5, 5))
    net += dense("turned", "x", 60, "transpose: true", fillers='weight_filler { type: "msra" }')
    for name, filler in FILLERS.items():
        net += conv(name, "x", 60, "kernel_size: 5", fillers=f"weight_filler {{ {filler} }}")
    project.write(net)
    succeed(project, *PORT)
    run_training("--fill", "--max-iter", 0)
    caffes, drawn = map(torch.load, ("port/weights.pt", "port/snapshots/run_iter_0.pt"))
    for name in [*FILLERS, "turned"]:
        found, expected = drawn[f"{name}.weight"], caffes[f"{name}.weight"]
        assert torch.allclose(found, expected) == (name == "bilinear")
        for measure in (torch.std, lambda t: t.abs().mean(), lambda t: t.gt(0).float().mean()):
            assert float(measure(found)) == pytest.approx(float(measure(expected)), rel=0.05), name


def test_random_crops_and_mirrors_are_windows_of_the_image(project):
    project.write(
        data(batch=11, transform="crop_size: 9 mirror: true mean_value: 1") + classify("data")
    )
    succeed(project, *PORT)
    source, scope = Path("port/train.py").read_text(), load_script()
    scope["random"].seed(0)
    image = np.arange(3 * 12 * 10).reshape(3, 12, 10)
    transform = scope["DataTransformer"](mean_values=[1], crop=9, random_crop=True, mirror=True)
    windows = [image[:, top : top + 9, left : left + 9] - 1 for top in range(4) for left in (0, 1)]
    expected = {tuple(w[..., ::way].ravel()) for w in windows for way in (1, -1)}
    assert {tuple(transform(image).ravel()) for _ in range(200)} == expected
    assert "DataTransformer(mean_values=[1], crop=9, random_crop=True, mirror=True)" in source


def test_a_leveldb_of_tables_and_a_log_is_read_in_order(project, run_training):
    """LevelDB's own library writes it, with records replaced and deleted on the way."""
    plyvel = pytest.importorskip("plyvel")
    with plyvel.DB("level", create_if_missing=True, write_buffer_size=1 << 16) as database:
        for index in [*range(60), *range(0, 60, 7)]:
            label = index + 100 * (database.get(b"%03d" % index) is not None)
            image = np.full((1, 100, 100), index, np.uint8)
            database.put(b"%03d" % index, datum.encode(image, label))
        database.delete(b"003")
    stale = {path: path.read_bytes() for path in Path("level").glob("*.ldb")}
    with plyvel.DB("level") as database:
        database.compact_range(start=b"000", stop=b"999")
        database.delete(b"004")
    # As a crash leaves them, with the deleted record. Only the manifest says that they are void.
    assert not all(map(Path.exists, stale))
    for path, content in stale.items():
        path.write_bytes(content)
    source = layer(
        "Data", "data", "", "data label", 'data_param { source: "level" batch_size: 61 }'
    )
    project.write(source + dense("y", "data") + layer("Silence", "hush", "y", ""))
    succeed(project, *PORT)
    labels = re.findall(r"label = (\d+)", run_training("--max-iter", 1))
    expected = [index + 100 * (index % 7 == 0) for index in range(60) if index not in (3, 4)]
    assert list(map(int, labels)) == expected + expected[:3]
    assert_tidy("port")


def test_a_run_that_diverges_stops_and_saves_nothing(project, run_training):
    solver = project.SOLVER.replace("base_lr: 0.01", "base_lr: 1e38")
    project.write(solver=solver + " weight_decay: 1")
    succeed(project, *PORT)
    assert re.search(r"The loss is (nan|inf) at iteration \d", run_training(code=3))
    source = Path("port/train.py")
    source.write_text(source.read_text().replace("1e38", "3e38 * 1e30"))
    assert "The weights are not finite" in run_training("--max-iter", 1, code=3)
    assert not Path("port/snapshots").exists()


@pytest.mark.parametrize(("name", "code"), [("SIGTERM", 143), ("SIGINT", 0)])
def test_a_signal_ends_the_run_with_a_snapshot(project, run_training, name, code):
    project.write(solver=project.SOLVER + " snapshot_after_train: false")
    succeed(project, *PORT)
    source = Path("port/train.py")
    sending = f"if iteration == 1: import signal; signal.raise_signal(signal.{name})\n        "
    source.write_text(source.read_text().replace("optimizer.step()", sending + "optimizer.step()"))
    assert run_training(code=code).endswith("Optimization stopped early.\n")
    assert torch.load("port/snapshots/run_iter_2.state")["iteration"] == 2


def test_a_snapshot_of_another_optimizer_is_refused(project, run_training):
    succeed(project, *PORT)
    net = load_port()
    torch.save(net.state_dict(), "other.pt")
    torch.save({"optimizer": torch.optim.SGD(net.parameters()).state_dict()}, "other.state")
    log = run_training("--snapshot", project.folder / "other.state", code=1)
    assert "is of another optimizer; --weights" in log


def test_a_mean_file_is_stored_beside_the_port_or_else_read_later(project, run_training):
    mean = np.random.default_rng(0).uniform(0, 255, (1, 3, 12, 10)).astype(np.float32)
    blob = BlobProto(shape={"dim": mean.shape}, data=mean.ravel()).SerializeToString()
    project.write(data(transform='mean_file: "mean.blob" scale: 0.01') + classify("data"))
    succeed(project, *PORT, "--shape", "3,12,10")
    Path("mean.blob").write_bytes(blob)
    expected = losses(project.train())
    assert "mean.npy" not in Path("port/train.py").read_text()
    Path("port").rename("late")
    succeed(project, *PORT)
    np.testing.assert_array_equal(np.load("port/mean.npy"), mean[0])
    stored = losses(run_training())
    np.testing.assert_allclose(np.float32(stored), np.float32(expected), rtol=1e-4)
    Path("port").rename("early"), Path("late").rename("port")
    assert losses(run_training("--weights", project.folder / "early/weights.pt")) == stored


def test_a_large_infogain_matrix_is_stored_beside_the_port(project, run_training):
    gains = np.random.default_rng(0).random((1, 1, 9, 9), np.float32)
    blob = BlobProto(shape={"dim": gains.shape}, data=gains.ravel())
    Path("gains.blob").write_bytes(blob.SerializeToString())
    block = 'infogain_loss_param { source: "gains.blob" }'
    net = data() + dense("y", "data", 9) + layer("InfogainLoss", "loss", "y label", rest=block)
    project.write(net, project.SOLVER + " test_iter: 1 test_interval: 2")
    expected = losses(project.train())
    succeed(project, *PORT)
    Path("gains.blob").unlink()
    assert [path.name for path in Path("port").glob("*.npy")] == ["gains.npy"]
    np.testing.assert_allclose(np.float32(losses(run_training())), np.float32(expected), rtol=1e-4)
    assert_tidy("port")


def test_a_port_has_only_the_code_that_its_solver_needs(project):
    succeed(project, *PORT)
    files = (path for path in Path("port").glob("*.py") if path.name != "preprocess.py")
    texts = {path.name: path.read_text() for path in files}
    assert len(texts["train.py"].splitlines()) < 160
    unused = r"ITER_SIZE|CLIP|MILESTONES|run_tests|adam\b|_policy\(|cv2|h5py|LevelDB|[Cc]affelike"
    unused += "|InputError|PoseNet|gains|class_weights"
    assert not re.findall(unused, "".join(texts.values()))
    assert inspect.getsource(optim.SGD.amounts) in texts["optimizer.py"]
    assert inspect.getsource(ImageTransform) in texts["dataloader.py"]
