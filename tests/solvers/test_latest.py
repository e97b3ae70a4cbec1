"""`--snapshot latest` continues this run, and no other."""

import os
import shutil
from pathlib import Path

import pytest

import caffelike
from tests.runs import LONG_RUN, RANDOM_NET, results_from

LATEST = "--snapshot=latest"
STORED = Path(__file__).parents[1] / "stored/v1"


def on_disk():
    return {p: (p.stat().st_mtime_ns, p.is_file() and p.read_bytes()) for p in Path().rglob("*")}


def age(pattern, seconds):
    for path in Path().glob(pattern):
        os.utime(path, (path.stat().st_mtime - seconds,) * 2)


@pytest.mark.parametrize("kind", ["BINARYPROTO", "HDF5"])
@pytest.mark.parametrize("today", [{}, {"base_lr": 0.001}, {"random_seed": 6}])
def test_an_older_longer_run_is_passed_over_whatever_the_files_times(project, today, kind):
    fields = {"snapshot": 2, "snapshot_format": kind, "max_iter": 8}
    project.train(**fields)
    unbroken = project.train(**fields | today, snapshot_prefix="unbroken")
    project.train(**fields | today | {"max_iter": 3})
    age("run_iter_[23].*", 1000)
    resumed = project.train(LATEST, **fields | today)
    assert "Resuming from run_iter_3.solverstate" in resumed
    assert results_from(resumed, 3) == results_from(unbroken, 3)


def test_two_runs_on_one_prefix_each_find_their_own(project):
    rates = (0.01, 0.001)
    for rate in rates:
        project.train(base_lr=rate)
    for rate in rates:
        unbroken = project.train(base_lr=rate, max_iter=6, snapshot_prefix="unbroken")
        resumed = project.train(LATEST, base_lr=rate, max_iter=6)
        assert results_from(resumed, 4) == results_from(unbroken, 4)
        assert "Iteration 3 " not in resumed


def test_runs_that_differ_only_in_their_first_weights_are_told_apart(project):
    for seed in (1, 2):
        project.train(random_seed=seed, snapshot_prefix=seed)
    first, second = (f"--weights={seed}_iter_4.caffemodel" for seed in (1, 2))
    project.train(LATEST, first)
    assert "of another run" in project.refusal(LATEST, second)
    project.train(second, max_iter=2)
    for flags, iteration in [([first], 4), ([], 2), ([second], 3)]:
        log = project.train(LATEST, *flags, max_iter=max(iteration, 3))
        assert f"Resuming from run_iter_{iteration}." in log


def test_a_backup_is_never_resumed_with_another_runs_model(project):
    project.train()
    project.train(base_lr=0.001)
    os.remove("run_iter_4.caffemodel.bak1")
    assert "can resume from none" in project.refusal(LATEST, max_iter=6)


def test_backups_alone_are_no_snapshots(project):
    project.train()
    project.train()
    for kind in ("caffemodel", "solverstate"):
        os.remove(f"run_iter_4.{kind}")
    assert "starting afresh" in project.train(LATEST)


def test_a_run_may_change_its_settings_and_change_them_back(project):
    project.train()
    assert "other settings; going on" in project.train(LATEST, base_lr=0.001, max_iter=6)
    assert "Resuming from run_iter_6.solverstate" in project.train(LATEST, max_iter=8)


def test_a_run_that_branched_from_a_named_snapshot_goes_on_from_its_branch(project):
    project.train(snapshot=2, max_iter=8)
    project.train("--snapshot=run_iter_2.solverstate", base_lr=0.001, max_iter=3)
    assert "Resuming from run_iter_3." in project.train(LATEST, base_lr=0.001, max_iter=8)


@pytest.mark.parametrize(
    "fields", [{"base_lr": 0.001}, {"random_seed": 6, "max_iter": 8}, {"max_iter": 3}]
)
def test_another_runs_snapshots_stop_a_new_run(project, fields):
    project.train()
    before = on_disk()
    assert "of another run" in project.refusal(LATEST, **fields)
    assert on_disk() == before


@pytest.mark.parametrize("kind", ["caffemodel", "solverstate"])
@pytest.mark.parametrize("share", [0, 0.5, None])
def test_snapshots_of_which_none_is_usable_stop_the_run(project, kind, share):
    project.train()
    name = f"run_iter_4.{kind}"
    os.remove(name) if share is None else os.truncate(name, int(os.path.getsize(name) * share))
    assert "can resume from none" in project.refusal(LATEST)


@pytest.mark.parametrize("kind", ["caffemodel", "solverstate"])
def test_an_older_run_does_not_stand_in_for_a_damaged_one(project, kind):
    project.train()
    age("run_*", 1000)
    project.train(max_iter=2)
    os.truncate(f"run_iter_2.{kind}", 0)
    assert "can resume from none" in project.refusal(LATEST)


@pytest.mark.parametrize("prefix", ["./s/m", "s//m", "s/./m", "s/../s/m", "link/m", "~/s/m"])
def test_however_the_prefix_is_spelled(project, monkeypatch, prefix):
    monkeypatch.setenv("HOME", os.getcwd())
    project.train(snapshot_prefix="s/m")
    os.symlink("s", "link")
    before = on_disk()
    assert "m_iter_4.solverstate" in project.train(LATEST, snapshot_prefix=prefix)
    assert on_disk() == before


@pytest.mark.parametrize("flag", [LATEST, "--snapshot=run_iter_4.solverstate"])
@pytest.mark.parametrize("interval", [0, 2, 3])
def test_restarting_a_finished_run_changes_nothing(project, flag, interval):
    project.train(snapshot=interval)
    before = on_disk(), os.stat(".").st_mtime_ns
    assert "Optimization Done" in project.train(flag, snapshot=interval)
    assert (on_disk(), os.stat(".").st_mtime_ns) == before


def test_weights_changed_after_a_restore_are_saved(project):
    project.train()
    solver = caffelike.load_solver("solver.prototxt")
    solver.restore_latest()
    solver.net.layers.scores.bias.data += 1
    solver.solve()
    net = caffelike.load_net("net.prototxt", weights="run_iter_4.caffemodel")
    assert net.layers.scores.bias.tolist() == solver.net.layers.scores.bias.tolist()


def test_a_restart_adds_to_its_log(project):
    logs = [project.train(LATEST, "--log=train.log", max_iter=end) for end in (2, 4)]
    assert project.bytes_of("train.log").decode() == "\n".join(logs)


def test_in_one_process_only_a_run_with_other_settings_makes_backups(project):
    for rate in (0.01, 0.01, 0.001):
        caffelike.load_solver("solver.prototxt", {"base_lr": rate}).solve()
    assert {path.suffix for path in Path().glob("run_*.bak*")} == {".bak1"}


class TestStatesWithoutAnIdentity:
    """As Caffe writes them, and as our first release did."""

    @pytest.fixture(autouse=True)
    def stored(self, project):
        project.write(RANDOM_NET)
        shutil.copytree(STORED, ".", dirs_exist_ok=True, copy_function=shutil.copy)

    def test_they_are_resumed_and_stay_part_of_the_run(self, project):
        named = project.train("-snapshot=run_iter_4.solverstate", **LONG_RUN, snapshot_prefix="x")
        for _ in range(2):
            assert results_from(project.train(LATEST, **LONG_RUN), 4) == results_from(named, 4)
            assert "Resuming from run_iter_9." in project.train(LATEST, **LONG_RUN)
            os.truncate("run_iter_9.caffemodel", 10)

    @pytest.mark.parametrize(("seconds", "expected"), [(1000, 4), (0.1, 7), (-1000, 7)])
    def test_the_time_tells_an_older_run(self, project, seconds, expected):
        for kind in ("caffemodel", "solverstate"):
            shutil.copy2(f"run_iter_4.{kind}", f"run_iter_7.{kind}")
        age("run_iter_7.*", seconds)
        assert f"Resuming from run_iter_{expected}." in project.train(LATEST, **LONG_RUN)


class TestHome:
    @pytest.fixture(autouse=True)
    def home(self, project, monkeypatch):
        os.mkdir("home")
        monkeypatch.setenv("HOME", os.path.abspath("home"))

    def test_a_prefix_goes_there(self, project):
        project.train(snapshot_prefix="~/runs/m")
        assert Path("home/runs/m_iter_4.solverstate").exists()
        assert not Path("~").exists()

    def test_an_unknown_user_is_refused(self, project):
        assert "no home folder ~nobody-here" in project.refusal(snapshot_prefix="~nobody-here/m")

    def test_snapshots_in_a_folder_named_tilde_are_still_found(self, project):
        project.train(snapshot_prefix="./~/m")
        assert "Resuming from ~/m_iter_4" in project.train(LATEST, snapshot_prefix="~/m")
