import csv
import json
import os
import re
import shutil
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caffelike.cli.sweep import _devices
from caffelike.data import datum
from caffelike.experiments.sweep import sweep_report
from caffelike.experiments.sweep.grid import Labels
from caffelike.experiments.sweep.store import locked
from caffelike.formats import prototxt
from caffelike.formats.schema import NetParameter, SolverParameter
from caffelike.logs import compare, read_log
from caffelike.solvers.loop import Solver
from tests import nets, workspace
from tests.conftest import Project
from tests.parity.cases import CASES
from tests.pycaffe.conftest import default_threads  # noqa: F401

SOLVER = Project.SOLVER + " test_iter: 2 test_interval: 2"
STORED = workspace.ROOT / "tests" / "stored" / "sweep-v1"


@pytest.fixture(autouse=True)
def _files(project, request, monkeypatch):
    project.write(solver=SOLVER)
    Path("adam.prototxt").write_text(SOLVER + ' type: "Adam" momentum: 0.9')
    if "curves" not in request.node.name:  # Drawing takes longer than all the rest.
        monkeypatch.setattr(sweep_report, "_pictures", lambda results: [])


def sweep(project, line="", code=0, folder="out"):
    result = project.command("sweep", "--solver", "solver.prototxt", *line.split(), "-o", folder)
    assert result.code == code, result.log
    return result


def rows(folder="out"):
    with open(f"{folder}/results.csv", newline="") as file:
        return list(csv.DictReader(file))


def read(path, kind=SolverParameter):
    return prototxt.read(str(path), kind)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def interrupt_after(monkeypatch, iterations):
    """As Ctrl-C does, in the sweep's so-many-th iteration."""
    iterate, count = Solver.iterate, iter(range(1, 1000))

    def counted(self, inputs):
        if next(count) == iterations:
            signal.raise_signal(signal.SIGINT)
        iterate(self, inputs)

    monkeypatch.setattr(Solver, "iterate", counted)


def test_a_grid_gives_rows_curves_and_the_numbers_of_a_plain_run(project):
    sweep(project, "--solver adam.prototxt --filler xavier --filler msra")
    table = rows()
    assert list(table[0]) == ["solver", "filler", "accuracy", "loss", "status", "folder"]
    assert [(row["solver"], row["filler"]) for row in table] == [
        (f"{solver}.prototxt", filler)
        for solver in ("solver", "adam")
        for filler in ("xavier", "msra")
    ]
    project.write(nets.PERCEPTRON.replace("xavier", "msra"), Path("adam.prototxt").read_text())
    plain = re.findall(r"Test net output #\d: \w+ = (\S+)", project.train())[-2:]
    assert [table[3]["accuracy"], table[3]["loss"]] == plain
    model = "out/adam_msra/snapshot_iter_4.caffemodel"
    assert project.command("diff", model, "run_iter_4.caffemodel", "--weight-tolerance=0").code == 0
    assert model in project.command("evaluate", "--solver=out/adam_msra/solver.prototxt").printed
    pictures = re.findall(r"\]\((.*)\)", Path("out/report.md").read_text())
    assert pictures == ["curves-xavier.png", "curves-msra.png"]
    assert all(Path("out", name).read_bytes().startswith(b"\x89PNG") for name in pictures)


def test_the_filler_changes_only_weights_that_start_afresh(project):
    frozen = nets.conv(
        "fixed", "data", rest="param { lr_mult: 0 }", fillers="weight_filler {value:1}"
    )
    scale = nets.in_place("Scale", "x", 'scale_param { filler { type: "uniform" } }')
    net = nets.data() + frozen + nets.conv("x", "fixed") + scale + nets.classify("x")
    project.write(net, SOLVER)
    sweep(project, "--filler gaussian:std=0.5 --dry-run")
    [cell] = Path("out").glob("*/")
    expected = net.replace('type: "xavier"', 'type: "gaussian" std: 0.5')
    expected = expected.replace("data/colour", os.path.abspath("data/colour"))
    assert read(cell / "net.prototxt", NetParameter) == prototxt.parse(expected, NetParameter, "")
    solver, original = read(cell / "solver.prototxt"), read("solver.prototxt")
    original.net, original.snapshot_prefix = solver.net, solver.snapshot_prefix
    assert solver == original


def test_fields_and_nets_are_axes_too(project):
    Path("wide.prototxt").write_text(nets.PERCEPTRON.replace("num_output: 6", "num_output: 9"))
    axes = "--net net.prototxt --net wide.prototxt --vary stepvalue=[1,2],[3] --vary gamma=0.5,0.25"
    sweep(project, f"{axes} --set lr_policy=multistep --seed 8 --dry-run")
    last = rows()[-1]
    assert len(rows()) == 8
    assert list(last)[:6] == ["solver", "filler", "net", "stepvalue", "gamma", "seed"]
    solver = read(f"out/{last['folder']}/solver.prototxt")
    assert (solver.stepvalue, solver.gamma, solver.random_seed) == ([3], 0.25, 8)
    assert "num_output: 9" in Path(solver.net).read_text()


def test_seeds_are_averaged_in_the_table_and_the_logs(project):
    sweep(project, "--vary base_lr=0,0.05 --seed 1,2,3")
    losses = [[float(row["loss"]) for row in rows()[at : at + 3]] for at in (0, 3)]
    lines = [line for line in Path("out/report.md").read_text().splitlines() if "± 0" in line]
    for line, values in zip(lines, losses, strict=True):
        mean, spread = map(float, re.findall(r"[\d.]+", line.split("|")[3]))
        assert mean == pytest.approx(statistics.mean(values), abs=1e-4)
        assert spread == pytest.approx(statistics.stdev(values), abs=1e-4)
        assert ("**" in line.split("|")[3]) == (values is min(losses, key=sum))
    logs = [read_log(f"out/{row['folder']}/train.log") for row in rows()[:3]]
    mean = sweep_report._mean([log.test for log in logs])
    assert mean.iteration.tolist() == [0, 2, 4]
    assert mean.outputs["loss"][-1] == pytest.approx(statistics.mean(losses[0]))


@pytest.mark.parametrize("jobs", [1, 2])
def test_the_precision_reaches_each_cell_and_cannot_change_later(project, jobs):
    sweep(project, f"--seed 1,2 --precision bf16 --jobs {jobs}")
    for row in rows():
        alone = project.train("--precision", "bf16", random_seed=row["seed"])
        assert (
            re.findall(r"Test net output #1: loss = (\S+)", alone)[-1] == f"{float(row['loss']):g}"
        )
    assert "another solver, net, data or precision" in sweep(project, "--seed 1,2", code=1).log


def test_a_cell_that_diverges_is_recorded_and_the_rest_go_on(project):
    project.write(nets.data() + nets.dense("x", "data") + nets.classify("x"), SOLVER)
    printed = sweep(project, "--vary base_lr=1e30,0.01").printed
    assert [(row["status"], bool(row["loss"])) for row in rows()] == [
        ("diverged", False),
        ("finished", True),
    ]
    assert "diverged" in printed
    before = contents("out")
    assert "Runs to train: 0 of 2" in sweep(project, "--vary base_lr=1e30,0.01").log
    assert contents("out") == before


def test_a_cell_that_fails_does_not_stop_the_rest_and_gets_another_try(project):
    Path("few.prototxt").write_text(nets.data() + nets.classify("data", classes=2))
    for due in 2, 1:
        log = sweep(project, "--net few.prototxt --net net.prototxt", code=1).log
        assert f"Runs to train: {due} of 2" in log
        assert "outside the 2 classes" in log
        assert [row["status"] for row in rows()] == ["failed", "finished"]


def test_every_cell_ends_with_a_test_and_a_snapshot(project):
    sweep(project, "--set max_iter=5 --set snapshot_after_train=false")
    log = read_log("out/solver/train.log")
    assert log.test.iteration[-1] == 5
    assert float(rows()[0]["loss"]) == log.test.outputs["loss"][-1]
    assert Path("out/solver/snapshot_iter_5.caffemodel").exists()


@pytest.mark.parametrize("iterations", [2, 4, 7])
def test_an_interrupted_sweep_ends_as_an_unbroken_one(project, monkeypatch, iterations):
    sweep(project, "--seed 1,2", folder="whole")
    interrupt_after(monkeypatch, iterations)
    sweep(project, "--seed 1,2", code=130)
    assert rows()[-1]["status"] == "pending"
    sweep(project, "--seed 1,2")
    assert rows() == rows("whole")
    logs = "".join(path.read_text() for path in Path("out").glob("*/train.log"))
    assert logs.count(", lr = ") == 8  # No iteration ran twice.
    assert not list(Path("out").rglob("*.bak*"))


def test_a_stored_sweep_of_format_1_goes_on_in_another_place(project):
    """It was stopped in its second cell, at iteration 3."""
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    assert "Runs to train: 2 of 3" in sweep(project, "--seed 1,2,3").log
    assert (
        "snapshot_iter_3.solverstate"
        in read_log("out/solver_seed-2/train.log").runs[1].resumed_from
    )
    sweep(project, "--seed 1,2,3", folder="whole")
    for resumed, whole in zip(rows(), rows("whole"), strict=True):
        assert float(resumed["loss"]) == pytest.approx(float(whole["loss"]), rel=1e-4)


def test_a_stored_sweep_of_a_forks_data_goes_on_and_then_notices_other_data(project):
    """Its fingerprints cover neither the list nor the filler of its Convolution3D."""
    shutil.copytree(STORED.with_name("sweep-v1-forks"), ".", dirs_exist_ok=True)
    flags = "--seed 1,2 --filler xavier"
    assert "Runs to train: 2 of 2" in sweep(project, flags).log
    assert [row["status"] for row in rows()] == ["finished"] * 2
    Path("pairs.txt").write_text("image.png image.png\n" * 3)
    assert "was set up with another solver, net, data" in sweep(project, flags, code=1).log


def test_a_sweep_can_gain_values_and_a_removed_cell_starts_afresh(project):
    sweep(project, "--seed 1")
    assert "Runs to train: 1 of 2" in sweep(project, "--seed 1,2").log
    table = rows()
    shutil.rmtree("out/solver_seed-1")
    assert "Runs to train: 1 of 2" in sweep(project, "--seed 1,2").log
    assert rows() == table


def other_data(project):
    Path("data").unlink()
    [image] = workspace.colour_images(1, 12, 10, seed=9)
    workspace.write_records("data/colour", [datum.encode(image, 0)])


@pytest.mark.parametrize(
    ("change", "line", "message"),
    [
        (None, "--seed 1 --set max_iter=6", "another solver, net, data or precision"),
        (None, "--seed 2", "has a run that this command lacks"),
        (None, "--seed 1 --filler msra", "has a run that this command lacks"),
        (lambda p: p.write(nets.PERCEPTRON.replace("TanH", "ReLU"), SOLVER), "--seed 1", "another"),
        (other_data, "--seed 1", "another solver, net, data or precision"),
        (lambda p: Path("out/solver_seed-1/net.prototxt").write_text(""), "--seed 1", "changed"),
        (lambda p: Path("out/sweep.json").write_text('{"format": 2}'), "--seed 1", "a later"),
        (lambda p: Path("out/sweep.json").write_text("[1]"), "--seed 1", "damaged"),
    ],
)
def test_a_folder_is_not_reused_for_other_settings(project, change, line, message):
    sweep(project, "--seed 1 --dry-run")
    if change:
        change(project)
    before = contents("out")
    assert message in sweep(project, line, code=1).last_line
    assert contents("out") == before


def test_the_users_files_in_the_folder_are_kept(project):
    Path("out/solver").mkdir(parents=True)
    for name in "solver/solver.prototxt", "results.csv":
        Path("out", name).write_text("mine")
    sweep(project)
    Path("out/report.md").write_text("mine")
    sweep(project)
    kept = {str(path) for path, content in contents("out").items() if content == b"mine"}
    assert kept == {"out/solver/solver.prototxt", "out/results.csv.bak1", "out/report.md.bak1"}


def test_two_sweeps_do_not_share_a_folder(project):
    with locked("out"):
        assert "another sweep is running" in sweep(project, code=1).last_line


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--vary base_rl=1,2", "did you mean 'base_lr'"),
        ("--vary type=SGD,Adamm", "did you mean 'Adam'"),
        ("--vary base_lr=1,1", "given twice"),
        ("--seed 1 --vary random_seed=2", "varied twice"),
        ("--seed 1 --set random_seed=2", "both set and varied"),
        ("--set snapshot_prefix=x", "each run's folder"),
        ("--filler he", "not one of"),
        ("--net none.prototxt", "not found"),
        ("--solver net.prototxt", "has no field"),
        ("--device meta", "cannot compute"),
        (" ".join(f"--vary {name}={','.join(map(str, range(30)))}" for name in "abc"), "limit"),
    ],
)
def test_a_fault_in_any_cell_is_found_before_anything_is_written(project, line, message):
    assert message in sweep(project, line, code=1).last_line
    assert not Path("out").exists()


def test_names_stay_text_in_the_table_the_report_and_the_curves(project):
    name = "=a|<b>*$x$"
    project.write(nets.PERCEPTRON.replace('top: "accuracy"', f'top: "{name}"'), SOLVER)
    shutil.copy("solver.prototxt", "@[a](b).prototxt")
    sweep(project, "--solver @[a](b).prototxt --vary clip_gradients=-1 --seed 1,2")
    second = rows()[2]
    assert (second["solver"], second["clip_gradients"]) == ("'@[a](b).prototxt", "-1")
    assert f"'{name}" in second
    text = Path("out/report.md").read_text()
    assert r"=a\|\<b\>\*\$x\$" in text
    assert r"\@\[a\](b)" in text


AWKWARD = st.text("aZ/., -_=\né\0", min_size=1)


@given(st.lists(AWKWARD, min_size=1, max_size=4, unique=True), AWKWARD)
def test_a_cells_folder_has_a_plain_name(solvers, value):
    points = [{"solver": solver, "filler": "", "type": value} for solver in solvers]
    for point in points:
        assert re.fullmatch(r"[a-z0-9_][a-z0-9._-]{0,99}", Labels(points).folder(point))


def test_jobs_take_turns_at_the_gpus(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setattr("caffelike.devices._trouble_with", lambda index: None)
    assert _devices("all", None, None) == ["cuda:0", "cuda:1"]
    assert _devices("1,0", None, 3) == ["cuda:1", "cuda:0", "cuda:1"]
    assert _devices(None, None, 2) == [None, None]


@pytest.mark.slow
def test_jobs_in_other_processes_give_the_same_results(project):
    sweep(project, "--seed 1,2", folder="alone")
    sweep(project, "--seed 1,2 --jobs 2")
    assert rows() == rows("alone")


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_the_cells_processes_snapshot_and_end_with_the_sweep(project, number):
    line = "sweep --solver solver.prototxt --seed 1,2 --jobs 2 --set max_iter=9999999 -o out"
    process = subprocess.Popen(
        [sys.executable, "-m", "caffelike", *line.split()],
        env=os.environ | {"PYTHONPATH": str(workspace.ROOT)},
        stderr=subprocess.PIPE,
    )
    while sum("lr =" in log.read_text() for log in Path("out").glob("*/train.log")) < 2:
        assert process.poll() is None
        time.sleep(0.1)
    process.send_signal(number)
    errors = process.communicate()[1]  # The pipe ends when the last process does.
    assert process.returncode == (-number if number == signal.SIGKILL else 128 + number)
    assert b"Traceback" not in errors
    assert len(list(Path("out").glob("*/snapshot_iter_*.solverstate"))) == 2


SPELLINGS = [
    name
    for name, case in CASES.items()
    if name.startswith(("field", "source", "format", "data", "loss-infogain"))
    and "weight_filler" in case.net
    and not case.flags
    and name != "field-no-display-or-test"  # Its log has nothing to compare.
]
QUICK = ["source-hdf5-files", "source-images", "source-windows", "loss-infogain-file"]


@pytest.mark.caffe
@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in SPELLINGS]
)
def test_real_caffe_reruns_a_cell_from_any_folder(project, data_folder, name):
    CASES[name].write(project.folder, data_folder)
    sweep(project, "--filler msra")
    cell = project.folder / "out" / "solver_msra"
    before = contents(cell)
    log = workspace.run_caffe(cell, ["train", "-solver", "solver.prototxt"])
    Path("caffe.log").write_text(log)
    theirs, ours = read_log("caffe.log"), read_log(cell / "train.log")
    assert compare(theirs, ours).consistent
    assert ours.train.loss.tolist() == pytest.approx(theirs.train.loss.tolist(), rel=1e-3)
    assert before.items() <= contents(cell).items()


def test_mapped_images_get_a_list_that_needs_no_map(project):
    lines = Path("data/even.txt").read_text().splitlines()
    Path("list.txt").write_text("".join(f"/old/{line}\n" for line in lines))
    block = 'image_data_param { source: "list.txt" batch_size: 2 }'
    source = nets.layer("ImageData", "data", "", "data label", block)
    project.write(source + nets.classify("data"), SOLVER)
    sweep(project, "--path-map /old=data/images --set base_lr=1e-9")
    project.train("--solver", "out/solver/solver.prototxt")
    assert json.loads(Path("out/solver/outcome.json").read_text())["status"] == "finished"
