"""Odd projects that Caffe runs to a sound result. The expected numbers are Caffe 1.0's."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import caffelike
from caffelike.errors import InputError
from tests.conftest import Project
from tests.nets import (
    PERCEPTRON,
    TEST_ONLY,
    classify,
    data,
    dense,
    dummy,
    given,
    in_place,
    layer,
    pool,
)
from tests.workspace import CAFFE_PREFIX

GBK = os.fsdecode("模型".encode("gbk"))
NET = 'net: "net.prototxt" random_seed: 5 solver_mode: CPU '
TESTING = NET + "test_iter: 1 test_interval: 9 snapshot_after_train: false "
TRAINING = TESTING + "base_lr: 0.01 max_iter: 4 display: 1 "
FIXED = TRAINING + 'lr_policy: "fixed" '


def write(net=PERCEPTRON, solver=Project.SOLVER):
    Path("net.prototxt").write_bytes(os.fsencode(net))
    Path("solver.prototxt").write_bytes(os.fsencode(solver))


def last_loss(log):
    return float(re.findall(r"loss = (\S+)", log)[-1])


@pytest.fixture(params=["caffelike", pytest.param("caffe", marks=pytest.mark.caffe)])
def run(request, project):
    """Gives a command's log. Real Caffe passes each test that uses this, too."""

    def ours(line):
        result = project.command(*line.split())
        assert result.code == 0, result.last_line
        return result.log

    def theirs(line):
        done = subprocess.run([f"{CAFFE_PREFIX}/bin/caffe", *line.split()], capture_output=True)
        assert done.returncode == 0, done.stderr[-2000:]
        return done.stderr.decode(errors="replace")

    return ours if request.param == "caffelike" else theirs


@pytest.mark.parametrize(
    ("solver", "loss"),
    [
        (TESTING + "max_iter: 0", 1.67846),
        (TESTING, 1.67846),
        (TESTING + 'max_iter: 0 lr_policy: "step"', 1.67846),
        (TRAINING + 'lr_policy: "step" stepsize: 4', 1.71242),
        (TRAINING + 'lr_policy: "multistep" stepvalue: 4', 1.71242),
        (FIXED + 'regularization_type: "none"', 1.71242),
        (FIXED + 'snapshot_prefix: "D:/old/m"', 1.71242),
    ],
)
def test_solver_fields_that_the_run_never_reads(run, solver, loss):
    write(solver=solver)
    assert last_loss(run("train -solver solver.prototxt")) == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize(
    ("net", "loss"),
    [
        (
            data(transform="scale: 0.01 force_color: true force_gray: true") + classify("data"),
            1.42986,
        ),
        (data() + pool("p", "data", "kernel_size: 2 kernel_h: 5") + classify("p"), 2.11439),
        (
            data()
            + in_place("Dropout", "data", "dropout_param { dropout_ratio: 1 } " + TEST_ONLY)
            + classify("data"),
            1.57457,
        ),
        (
            data()
            + layer("Scale", "s", "data", rest='scale_param { num_axes: 0 filler { type: "msra" }}')
            + classify("s"),
            1.61188,
        ),
    ],
    ids=["force_color", "kernel_h", "dropout_ratio", "scalar filler"],
)
def test_odd_layer_fields(run, net, loss):
    write(net, FIXED)
    assert last_loss(run("train -solver solver.prototxt")) == pytest.approx(loss, rel=1e-5)


def test_a_field_is_checked_once_it_is_read(project):
    write(solver=NET + 'base_lr: 0.01 lr_policy: "step" stepsize: 3')
    solver = caffelike.load_solver("solver.prototxt")
    solver.step(3)
    with pytest.raises(InputError, match="needs gamma"):
        solver.step()
    assert "needs gamma" in project.refusal(max_iter=4)
    with pytest.raises(InputError, match="lr_policy is missing"):
        caffelike.load_solver("solver.prototxt", {"lr_policy": None}).step()

    write(data() + in_place("Dropout", "data", "dropout_param { dropout_ratio: 1 }"))
    with pytest.raises(InputError, match="dropout_ratio"):
        caffelike.load_net("net.prototxt").train()()

    write(data("encoded", transform="force_color: true force_gray: true"))
    assert "force_color or force_gray, not both" in project.refusal()


def test_an_input_may_leave_its_batch_size_to_the_script(project):
    write(given(x=(0, 3)) + dense("y", "x", 2))
    net = caffelike.load_net("net.prototxt")
    assert net(net.layers.y.weight.new_ones(4, 3))["y"].shape == (4, 2)


def test_check_passes_a_solver_that_a_script_steps(project):
    write(solver=NET + 'base_lr: 0.01 lr_policy: "fixed"')
    result = project.command("check", "solver.prototxt")
    assert result.code == 0
    assert "only a script can step this solver" in result.printed


@pytest.mark.parametrize(
    "line",
    [
        "train -model absent -solver solver.prototxt -iterations 1 -phase TEST",
        "-v 0 -colorlogtostderr train -solver=solver.prototxt -logbufsecs=0 --nodrop_log_memory",
        "train -flagfile flags",
    ],
)
def test_flags_that_train_does_not_read(run, line):
    write(solver=FIXED)
    Path("flags").write_bytes(b"# Monday\r\n--solver=solver.prototxt\r\n\r\n-iterations=1\r\n")
    assert last_loss(run(line)) == pytest.approx(1.71242, rel=1e-5)


def test_flags_that_test_does_not_read(run):
    run("train -solver solver.prototxt")
    line = "test -model net.prototxt -weights run_iter_4.caffemodel -iterations 1"
    log = run(f"{line} -solver absent -snapshot absent -phase TRAIN -sigint_effect none")
    assert last_loss(log) == pytest.approx(1.30165, rel=1e-5)


def test_an_unread_flag_is_named_and_belongs_to_caffes_commands_alone(project):
    assert "--model has no effect on train" in project.train("-model", "x")
    assert project.command("check", "net.prototxt", "-snapshot", "x").code == 2


def test_a_model_that_holds_only_the_first_layers(run):
    write(data() + dense("hidden", "data", 6))
    run("train -solver solver.prototxt")
    write(solver=FIXED.replace("random_seed: 5", "random_seed: 6"))
    log = run("train -solver solver.prototxt -weights run_iter_4.caffemodel")
    assert last_loss(log) == pytest.approx(1.80412, rel=1e-5)


def test_a_net_without_weights_takes_any_model(run):
    run("train -solver solver.prototxt")
    write(dummy("loss", (1,), "value: 3"))
    assert last_loss(run("test -model net.prototxt -weights run_iter_4.caffemodel")) == 3


def test_two_weighted_layers_with_one_name_get_a_warning(project):
    write(PERCEPTRON.replace('name: "scores"', 'name: "hidden"'))
    warning = "2 layers with weights are named 'hidden'"
    assert warning in project.train()
    assert warning in project.command("check", "net.prototxt").printed
    write(PERCEPTRON.replace('name: "hidden_tanh"', 'name: "hidden"'))
    assert "are named" not in project.train()


class TestStringsThatAreNotUtf8:
    NET = (
        PERCEPTRON.replace("data/", f"{GBK}/")
        .replace("hidden", GBK)
        .replace('type: "TanH"', f'type: "TanH" include {{ stage: "{GBK}" }}')
    )
    SOLVER = Project.SOLVER.replace('"run"', f'"{GBK}/run" snapshot: 2')
    TRAIN = f"train -solver solver.prototxt -stage {GBK}"

    @pytest.fixture(autouse=True)
    def folder(self, project, data_folder):
        shutil.copytree(data_folder / "colour", f"{GBK}/colour")
        write(self.NET, self.SOLVER)

    @pytest.mark.parametrize("kind", ["BINARYPROTO", "HDF5"])
    def test_paths_names_and_stages(self, run, kind):
        write(self.NET, f"{self.SOLVER} snapshot_format: {kind}")
        suffix = ".h5" if kind == "HDF5" else ""
        log = run(self.TRAIN)
        assert last_loss(log) == pytest.approx(1.71242, rel=1e-5)
        assert r'snapshot_prefix: "\304\243\320\315/run"' in log
        os.rename(f"{GBK}/run_iter_2.solverstate{suffix}", f"renamed{suffix}")
        assert "Iteration 2 " in run(f"{self.TRAIN} -snapshot renamed{suffix}")

    @pytest.mark.parametrize("kind", ["BINARYPROTO", "HDF5"])
    def test_a_model_keeps_its_names(self, project, run, kind):
        project.train("-stage", GBK, snapshot_format=kind)
        model = f"{GBK}/run_iter_4.caffemodel" + (".h5" if kind == "HDF5" else "")
        log = run(f"test -model net.prototxt -weights {model} -stage {GBK} -iterations 1")
        assert last_loss(log) == pytest.approx(1.30165, rel=1e-5)

    def test_escapes_mean_the_same_bytes(self, run):
        write(self.NET.replace(GBK, r"\304\243\xd0\315"), self.SOLVER)
        assert last_loss(run(self.TRAIN)) == pytest.approx(1.71242, rel=1e-5)

    @pytest.mark.parametrize("value", [f"{GBK}/b", f'"{GBK}/b"', f"/old/{GBK}/b"])
    def test_set_and_path_map(self, project, value):
        project.train(f"--path-map=/old/{GBK}={GBK}", snapshot_prefix=value)
        assert os.path.exists(f"{GBK}/b_iter_4.solverstate")
        log = project.train("--snapshot=latest", snapshot_prefix=f"{GBK}/b", max_iter=6)
        assert r"\xd0\xcd/b_iter_4.solverstate" in log
        assert "starts again" not in log

    def test_upgrade_keeps_the_bytes(self, project):
        assert r'name: "\304\243\320\315"' in project.command("upgrade", "net.prototxt").printed
        project.train()
        assert (
            project.command("upgrade", f"{GBK}/run_iter_4.caffemodel", "new.caffemodel").code == 0
        )
        assert b"\n\x04" + os.fsencode(GBK) in project.bytes_of("new.caffemodel")

    def test_a_python_layer_gets_a_path_that_it_can_open(self, project):
        Path("opener.py").write_text(
            "import os, caffe\n"
            "class Opener(caffe.Layer):\n"
            "    def setup(self, bottom, top): os.mkdir(self.param_str)\n"
            "    def reshape(self, bottom, top): top[0].reshape(1)\n"
            "    def forward(self, bottom, top): pass\n"
        )
        block = f'python_param {{ module: "opener" layer: "Opener" param_str: "{GBK}/made" }}'
        write(layer("Python", "x", rest=block))
        project.train("--python-path", ".")
        assert os.path.isdir(f"{GBK}/made")

    def test_extract_features(self, project):
        project.train()
        line = f"extract-features {GBK}/run_iter_4.caffemodel net.prototxt {GBK} {GBK}/out 1 lmdb"
        assert project.command(*line.split()).code == 0
        assert os.path.exists(f"{GBK}/out/data.mdb")

    def test_a_sweep(self, project):
        result = project.command("sweep", "--solver", "solver.prototxt", "-o", f"{GBK}/out")
        assert result.code == 0, result.last_line
        assert len(list(Path(GBK).glob("out/*/*_iter_4.caffemodel"))) == 1
