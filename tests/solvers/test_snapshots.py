import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

import caffelike
from caffelike.formats.schema import NetParameter, StoredState
from caffelike.solvers import events
from tests.nets import PERCEPTRON, TEST_ONLY, data, dense
from tests.pycaffe.conftest import default_threads  # noqa: F401
from tests.runs import LONG_RUN, RANDOM_NET, TRAIN, results_from


def test_a_resumed_run_equals_an_unbroken_one(project):
    project.write(RANDOM_NET)
    unbroken = project.train(**LONG_RUN, snapshot=4)
    resumed = project.train("-snapshot", "run_iter_4.solverstate", **LONG_RUN)
    assert results_from(resumed, 4) == results_from(unbroken, 4)
    for name in ("run_iter_9.caffemodel", "run_iter_9.solverstate"):
        assert project.bytes_of(name) == project.bytes_of(f"{name}.bak1")


def test_a_stop_during_a_test_resumes_exactly(project):
    project.write(RANDOM_NET)
    overrides = {**LONG_RUN, "test_iter": [2, 2], "snapshot_prefix": "cut"}
    unbroken, cut = (caffelike.load_solver("solver.prototxt", overrides) for _ in range(2))
    unbroken.step(9)
    cut.listeners.append(lambda e: e == events.TestStarted(4, net=1) and cut.request_stop())
    cut.solve()
    resumed = caffelike.load_solver("solver.prototxt", overrides)
    resumed.restore("cut_iter_4.solverstate")
    resumed.step(5)
    assert resumed.test() == unbroken.test()


def test_the_stored_format_version_1_resumes(project):
    """tests/stored/v1 holds RANDOM_NET at iteration 4 of LONG_RUN, as version 1 wrote it."""
    project.write(RANDOM_NET)
    stored = Path(__file__).parents[1] / "stored/v1/run_iter_4.solverstate"
    unbroken, resumed = project.train(**LONG_RUN), project.train("-snapshot", stored, **LONG_RUN)
    found, expected = (
        [float(r.split()[-1]) for r in results_from(log, 4)] for log in (resumed, unbroken)
    )
    assert found == pytest.approx(expected, rel=2e-4)


def test_a_later_format_version_is_refused(project):
    project.train()
    state = StoredState.FromString(project.bytes_of("run_iter_4.solverstate"))
    state.run.version = 99
    Path("run_iter_4.solverstate").write_bytes(state.SerializeToString())
    assert "version is 99" in project.refusal("-snapshot", "run_iter_4.solverstate")


def test_resuming_on_other_data_starts_that_data_afresh(project):
    project.train()
    project.write(PERCEPTRON.replace("data/colour", "data/colour_test"))
    log = project.train("-snapshot", "run_iter_4.solverstate", max_iter=5)
    assert "no position in data/colour_test" in log


def test_a_moved_or_backed_up_state_finds_its_own_model(project):
    project.train(snapshot=2)
    expected = project.bytes_of("run_iter_4.caffemodel")
    os.mkdir("moved")
    for kind in ("caffemodel", "solverstate"):
        shutil.copy(f"run_iter_2.{kind}", "moved")
    project.train(snapshot=2, random_seed=6)
    for state in ("moved/run_iter_2.solverstate", "run_iter_2.solverstate.bak1"):
        project.train("-snapshot", state, "--overwrite")
        assert project.bytes_of("run_iter_4.caffemodel") == expected


def test_files_in_the_way_become_numbered_backups(project):
    Path("run_iter_4.caffemodel").write_text("original")
    assert (
        "Moved the existing run_iter_4.caffemodel to run_iter_4.caffemodel.bak1" in project.train()
    )
    project.train()
    project.train("--overwrite")
    assert project.bytes_of("run_iter_4.caffemodel.bak1") == b"original"
    assert sorted(path.name.removeprefix("run_iter_4.") for path in Path().glob("run_*")) == [
        "caffemodel", "caffemodel.bak1", "caffemodel.bak2", "solverstate", "solverstate.bak2",
    ]  # fmt: skip


def test_an_unwritable_prefix_is_found_before_training(project):
    result = project.attempt(snapshot_prefix="net.prototxt/run")
    assert result.code == 4
    assert "cannot write to snapshot_prefix 'net.prototxt/run'" in result.last_line
    assert "Iteration" not in result.log


@pytest.mark.skipif(os.name != "posix", reason="needs a file size limit")
def test_a_failed_write_leaves_the_old_snapshot_and_nothing_else(project):
    import resource

    project.train()
    before = {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}
    limit = len(project.bytes_of("run_iter_4.caffemodel")) + 100  # Adam's state is twice that.
    done = subprocess.run(
        [*TRAIN, "--overwrite", "--set=type=Adam"],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
        env={**os.environ, "PYTHONDONTWRITEBYTECODE": "1"},
    )
    assert done.returncode == 4
    assert done.stderr.endswith("cannot write run_iter_4.solverstate: File too large\n")
    assert {path: path.read_bytes() for path in Path().iterdir() if path.is_file()} == before


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
@pytest.mark.parametrize("stop", ["SIGINT", "SIGTERM"])
def test_signals_snapshot_and_stop(project, stop):
    command = [*TRAIN, "--set=max_iter=99999999", "--set=display=50"]
    command.append("--set=snapshot_after_train=false")
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:

        def read_until(text):
            assert any(text in line for line in process.stderr)

        read_until("Iteration 50, lr")
        process.send_signal(signal.SIGHUP)
        read_until("Snapshotting solver state")
        read_until(", lr = ")
        process.send_signal(getattr(signal, stop))
        assert "Optimization stopped early." in process.stderr.read()
    assert process.returncode == 128 + getattr(signal, stop)
    assert len(list(Path().glob("run_iter_*.solverstate"))) == 2


class TestWeights:
    @pytest.fixture(autouse=True)
    def trained(self, project):
        project.train(snapshot_prefix="old")

    def test_the_solver_field_does_what_the_flag_does(self, project):
        by_flag = project.train("-weights", "old_iter_4.caffemodel", weights="overruled")
        by_field = project.train(weights="old_iter_4.caffemodel")
        assert results_from(by_flag, 0) == results_from(by_field, 0)
        assert results_from(by_flag, 0) != results_from(project.train(), 0)

    def test_a_snapshot_overrules_the_solver_field(self, project):
        log = project.train("-snapshot", "old_iter_4.solverstate", weights="absent")
        assert "Finetuning" not in log

    def test_layers_of_the_test_net_alone_are_loaded_too(self, project):
        project.write(
            PERCEPTRON.replace('name: "scores"', 'name: "new"')
            + dense("scores", "hidden", rest=TEST_ONLY).replace('top: "scores"', 'top: "old"')
        )
        overrides = {"weights": "old_iter_4.caffemodel", "test_iter": 1, "test_interval": 1}
        solver = caffelike.load_solver("solver.prototxt", overrides)
        stored = NetParameter.FromString(project.bytes_of("old_iter_4.caffemodel")).layer[3]
        assert solver.test_nets[0].layers.scores.bias.tolist() == list(stored.blobs[1].data)

    def test_layers_left_unloaded_are_listed(self, project):
        project.write(PERCEPTRON.replace('name: "scores"', 'name: "new"'))
        log = project.train("-weights", "old_iter_4.caffemodel")
        assert "No weights were loaded for these layers: new\n" in log
        assert "no weights for these layers: new" in project.refusal(
            "-snapshot=old_iter_4.solverstate"
        )

    @pytest.mark.parametrize(
        ("net", "message"),
        [
            (data() + dense("other", "data"), "none of its layers with weights"),
            (
                data() + dense("hidden", "data", 7),
                "blob 0: its shape is 6 x 360, but the net needs 7",
            ),
            (data() + dense("hidden", "data", 6, "bias_term: false"), "has 2 blobs, but needs 1"),
        ],
    )
    def test_a_model_that_does_not_fit(self, project, net, message):
        project.write(net)
        refusal = project.refusal("-weights", "old_iter_4.caffemodel")
        assert refusal.startswith("old_iter_4.caffemodel: ")
        assert message in refusal

    @pytest.mark.parametrize("layers", [0, 1, 2, 3])
    def test_a_model_cut_between_two_layers(self, project, layers):
        model = NetParameter.FromString(project.bytes_of("old_iter_4.caffemodel"))
        del model.layer[layers:]
        model.DiscardUnknownFields()  # The record, which comes last.
        os.truncate("old_iter_4.caffemodel", model.ByteSize())
        log = project.attempt("-weights", "old_iter_4.caffemodel", snapshot_prefix="new").log
        assert ("these layers: scores\n" if layers > 1 else "none of its layers") in log
        assert "scores" in project.refusal("-snapshot", "old_iter_4.solverstate")

    def test_a_good_state_with_an_empty_model(self, project):
        os.truncate("old_iter_4.caffemodel", 0)
        assert "caffemodel: the file is empty" in project.refusal(
            "-snapshot=old_iter_4.solverstate"
        )

    @pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.999])
    @pytest.mark.parametrize(
        ("flag", "kind"), [("-weights", "caffemodel"), ("-snapshot", "solverstate")]
    )
    def test_a_file_cut_short(self, project, flag, kind, share):
        name = f"old_iter_4.{kind}"
        os.truncate(name, int(os.path.getsize(name) * share))
        assert re.match(f"{name}: .*(empty|cut short)", project.refusal(flag, name))

    def test_a_state_of_another_solver_type(self, project):
        refusal = project.refusal("-snapshot", "old_iter_4.solverstate", type="Adam")
        assert "4 history blobs, but this net needs 8 under Adam" in refusal

    def test_the_two_kinds_of_file_mixed_up(self, project):
        assert "not a solverstate" in project.refusal("-snapshot", "old_iter_4.caffemodel")
        assert project.refusal("-weights", "old_iter_4.solverstate").startswith("old_iter_4.solv")
