"""Small nets on the CPU are replayed from a tape, with the same result to the bit."""

import numpy as np
import pytest
import torch

import caffelike
from caffelike.data import datum
from caffelike.data.database import write_database
from caffelike.net.capture import tape
from caffelike.solvers import runner
from tests.layers.forks.cases import FORK_CASES, IMAGES
from tests.nets import classify, data, dense, dummy, layer
from tests.parity.cases import CASES, NEED_PYTHON, SOLVER_CASES_AND_SLOWLY_THE_REST
from tests.parity.outcome import Outcome, assert_same
from tests.runs import LONG_RUN, RESIDUAL, results_from, weights_in


def of_forks(layers, shape=IMAGES):
    """With a learned bottom, so that the backward pass counts too."""
    loss = layer(
        "Reduction", "loss", "y", rest="loss_weight: 1e-4 reduction_param { operation: SUMSQ }"
    )
    return dummy("drawn", shape) + layer("Scale", "x", "drawn") + layers + loss


FORK_NETS = {
    name: of_forks(case.layers, case.shapes["x"])
    for name, case in FORK_CASES.items()
    if list(case.shapes) == ["x"]
}
FORK_NETS["center-loss"] = (
    data()
    + dense("x", "data")
    + layer("CenterLoss", "loss", "x label", rest="center_loss_param { num_output: 5 }")
)

# They take no step, look into every pass, or never meet their first shape again.
WITHOUT_TAPE = {name for name in CASES if name.startswith("filler-")}
WITHOUT_TAPE |= {"format-debug-info", "data-mixed-sizes-one-by-one"}


@pytest.mark.parametrize("name", SOLVER_CASES_AND_SLOWLY_THE_REST)
def test_a_tape_changes_no_bit(project, data_folder, monkeypatch, tapes, name):
    case = CASES[name]
    case.write(project.folder, data_folder)
    taped = Outcome.collect(project.folder, project.command(*case.arguments).log)
    assert bool(tapes) == (name not in NEED_PYTHON | WITHOUT_TAPE)
    monkeypatch.setattr(runner, "_MOST_TAPED_VALUES", 0)
    plain = Outcome.collect(project.folder, project.command(*case.arguments).log)
    assert_same(taped, plain, bit_for_bit=True)
    assert_same(taped.sketched(), Outcome.load(name, case.fingerprint))


@pytest.mark.parametrize("precision", ["float32", "bf16"])
def test_the_train_and_test_nets_get_tapes(project, monkeypatch, tapes, precision):
    project.write(RESIDUAL)
    taped = project.train("--precision", precision, **LONG_RUN)
    monkeypatch.setattr(runner, "_MOST_TAPED_VALUES", 0)
    plain = project.train("--precision", precision, **LONG_RUN)
    assert len(tapes) == 2
    assert results_from(taped, 0) == results_from(plain, 0)
    assert weights_in("run_iter_9.caffemodel") == weights_in("run_iter_9.caffemodel.bak1")


def test_a_tape_finds_a_label_out_of_range(project, tapes):
    late = [
        (b"%02d" % at, datum.encode(np.ones((1, 2, 2), "u1"), at // 9 * 77)) for at in range(10)
    ]
    write_database("late", late)
    project.write(data(batch=2).replace("data/colour", "late") + classify("data"))
    assert "label 77 is outside the" in project.refusal(
        max_iter=6, test_initialization=False, test_interval=9
    )
    assert tapes


def test_the_library_makes_no_tape_so_hooks_see_every_pass(project, tapes):
    solver, passes = caffelike.load_solver("solver.prototxt"), []
    solver.net.layers.loss.register_forward_hook(lambda *_: passes.append(solver.iteration))
    solver.step(4)
    assert passes == [0, 1, 2, 3]


def test_a_tiny_net_gives_its_threads_back(project, monkeypatch):
    counts = []
    monkeypatch.setattr(torch, "get_num_threads", lambda: 7)
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    project.train()
    assert counts == [1, 7]


@pytest.mark.parametrize("name", FORK_NETS)
def test_the_forks_layers_on_a_tape(project, monkeypatch, tapes, name):
    project.write(FORK_NETS[name])
    project.train(snapshot_prefix="taped")
    assert tapes
    monkeypatch.setattr(runner, "_MOST_TAPED_VALUES", 0)
    project.train()
    assert weights_in("taped_iter_4.caffemodel") == weights_in("run_iter_4.caffemodel")


def test_a_function_that_looks_at_values_still_does():
    replay = tape.taped(lambda x: [x * 2 if x.sum() > 0 else x * 3], [torch.ones(1)], [])
    assert [replay(torch.tensor([x]))[0].item() for x in (1.0, -1.0)] == [2, -3]


def test_a_constant_that_is_added_to_starts_afresh_on_every_pass():
    replay = tape.taped(lambda x: [torch.ones_like(x).add_(x).cumsum(0)[1:]], [torch.ones(2)], [])
    assert [replay(torch.tensor([x, x]))[0].item() for x in (1.0, 4.0)] == [4, 10]
