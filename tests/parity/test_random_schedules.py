"""Whatever falls due when, in runs long enough to reach every change of gear."""

import re
import shutil

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.parity.case import Case
from tests.parity.outcome import Outcome, assert_same, run_ours
from tests.workspace import run_caffe

few_examples = settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=8)
intervals = st.sampled_from([7, 49, 50, 60, 61, 99, 100, 101, 150, 200])
# These change the weights, and the others only what is shown or saved.
updates = st.fixed_dictionaries(
    {"iter_size": st.integers(1, 3), "clip_gradients": st.sampled_from([0.5, 3, -1])}
)
schedules = st.fixed_dictionaries(
    {
        "display": intervals,
        "test_interval": intervals,
        "snapshot": intervals | st.just(0),
        "average_loss": intervals | st.just(1),
    }
)


def case_of(fields):
    solver = " ".join(f"{name}: {value}" for name, value in fields.items())
    return Case(solver=f"max_iter: 210 base_lr: 0.0002 {solver}")


def run_afresh(project, case, data_folder):
    for old in project.folder.glob("run_iter_*"):
        old.unlink()
    return run_ours(project, case, data_folder, "--device cpu")


@pytest.mark.caffe
@settings(few_examples, max_examples=30)
@given(updates, schedules)
def test_against_live_caffe(project, data_folder, update, schedule):
    case, folder = case_of(update | schedule), project.folder / "caffe"
    shutil.rmtree(folder, ignore_errors=True)
    case.write(folder, data_folder)
    caffes = Outcome.collect(folder, run_caffe(folder, case.arguments))
    assert_same(run_afresh(project, case, data_folder), caffes)


@few_examples
@given(updates, schedules)
def test_a_schedule_changes_only_what_is_shown(project, data_folder, update, schedule):
    def losses(outcome):
        found = re.findall(r"Iteration (\d+) \(.*loss = (\S+)", "\n".join(outcome.log))
        return {int(iteration): float(loss) for iteration, loss in found}

    def clips(outcome):
        return [line for line in outcome.log if "Gradient clipping" in line]

    rare = run_afresh(project, case_of(update | schedule), data_folder)
    every = run_afresh(project, case_of(update | {"test_interval": 1000}), data_folder)
    assert rare.only("run_iter_210").digests == every.only("run_iter_210").digests
    assert clips(rare) == clips(every)
    each, window = list(losses(every).values()), schedule["average_loss"]
    means = {
        at: np.mean(each[max(0, at + 1 - window) : at + 1])
        for at in range(0, 210, schedule["display"])
    }
    assert losses(rare) == pytest.approx(means, rel=2e-5)  # The log has six digits.
