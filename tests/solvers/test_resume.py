"""A resumed run equals an unbroken one, whatever came between."""

import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from caffelike.formats import binary
from tests.nets import PERCEPTRON, classify, conv, data, dense, pool
from tests.parity.cases import CASES
from tests.runs import RANDOM_NET, TRAIN, assert_resumes_exactly, results_from, weights_in

STOCHASTIC = data() + conv("c", "data") + pool("p", "c", "pool: STOCHASTIC kernel_size: 2")
STATEFUL = [name for name in CASES if name.startswith("source-")]
STATEFUL += ["recurrent-lstm", "recurrent-rnn-static", "in-place-sigmoid-dropout"]
NETS = {name: CASES[name].net for name in STATEFUL} | {"stochastic": STOCHASTIC + classify("p")}


@pytest.mark.parametrize("name", NETS)
def test_every_kind_of_state_is_restored(project, name):
    project.write(NETS[name])
    assert_resumes_exactly(project)


def test_from_hdf5(project):
    project.write(RANDOM_NET)
    assert_resumes_exactly(project, snapshot_format="HDF5")


def test_with_colour_noise(project):
    assert project.command("compute-image-mean", "data/colour", "--pca", "pca.json").code == 0
    assert_resumes_exactly(project, "--pca-noise", "pca.json")


def test_a_list_that_has_changed_starts_again(project):
    lines = project.bytes_of("data/uneven.txt").splitlines(keepends=True)
    Path("list.txt").write_bytes(b"".join(lines))
    project.write(NETS["source-images-shuffled"].replace("data/uneven.txt", "list.txt"))
    project.train()
    Path("list.txt").write_bytes(b"".join(lines[1:]))
    log = project.train("-snapshot", "run_iter_4.solverstate", max_iter=6)
    assert "starts again, since for the snapshot the list has changed" in log


class TestLatest:
    def test_without_a_snapshot_it_starts_afresh(self, project):
        log = project.train("--snapshot", "latest")
        assert "starting afresh" in log
        assert "Iteration 0 " in log

    def test_weights_count_only_for_a_fresh_start(self, project):
        project.train(snapshot_prefix="old")
        flags = "--snapshot", "latest", "--weights", "old_iter_4.caffemodel"
        unbroken = project.train(*flags[2:], max_iter=6, snapshot_prefix="unbroken")
        project.train(*flags)
        assert results_from(project.train(*flags, max_iter=6), 4) == results_from(unbroken, 4)

    def test_the_newest_goes_by_number(self, project):
        project.train(snapshot=1, max_iter=11, snapshot_prefix="a[1]")
        project.train(max_iter=30, snapshot_prefix="a[1]_other")
        log = project.train("--snapshot", "latest", max_iter=12, snapshot_prefix="a[1]")
        assert "Resuming from a[1]_iter_11.solverstate" in log

    @pytest.mark.parametrize("kind", ["caffemodel", "solverstate"])
    @pytest.mark.parametrize("share", [0, 0.5, None])
    def test_one_that_is_not_whole_is_passed_over(self, project, kind, share):
        project.train(snapshot=2)
        expected, name = project.bytes_of("run_iter_4.caffemodel"), f"run_iter_4.{kind}"
        os.remove(name) if share is None else os.truncate(name, int(os.path.getsize(name) * share))
        assert "Resuming from run_iter_2.solverstate" in project.train("--snapshot", "latest")
        assert project.bytes_of("run_iter_4.caffemodel") == expected

    def test_one_of_another_net_stops_the_run(self, project):
        project.train()
        project.write(PERCEPTRON.replace("num_output: 6", "num_output: 7"))
        assert "the net needs 7 x 360" in project.refusal("--snapshot", "latest")

    def test_after_the_folder_has_moved(self, project):
        project.train(snapshot_prefix="here/run")
        shutil.move("here", "there")
        log = project.train("--snapshot", "latest", snapshot_prefix="there/run", max_iter=5)
        assert "Iteration 4 " in log
        assert "Iteration 3 " not in log


@pytest.mark.skipif(os.name != "posix", reason="needs kill -9")
def test_kills_in_the_middle_of_snapshots_lose_nothing(project):
    """Nearly all of this run's time goes into its 12 MB snapshots."""
    project.write(data() + dense("hidden", "data", 4000) + classify("hidden"))
    fields = {"max_iter": 12, "snapshot": 1, "base_lr": 0.001, "momentum": 0.9}
    command = [*TRAIN, "--snapshot=latest", *(f"--set={name}={v}" for name, v in fields.items())]
    for iteration, drafts in [(2, 1), (5, 2)]:
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            old = set(Path().glob(".*.part"))
            assert any(f"run_iter_{iteration}.solverstate" in line for line in process.stderr)
            while len(set(Path().glob(".*.part")) - old) < drafts and process.poll() is None:
                time.sleep(0.0002)
            process.kill()
        for state in Path().glob("run_*.solverstate"):
            assert len(binary.read_state(str(state))[1]) == 4
        for model in Path().glob("run_*.caffemodel"):
            assert binary.read_model(str(model))[-1].name == "loss"
    project.train("--snapshot=latest", **fields)
    assert not list(Path().glob(".*.part*"))
    project.train(**fields | {"snapshot": 0, "snapshot_prefix": "unbroken"})
    assert weights_in("run_iter_12.caffemodel") == weights_in("unbroken_iter_12.caffemodel")
