"""The forks' layers, against what their own forks gave."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import caffelike
from tests.layers.forks.recorded_cases import RECORDED_CASES, write_label_maps

RECORDED = Path(__file__).parent / "recorded"


def our_results(project, case):
    """Under the names that the recordings have."""
    project.write(case.net)
    dialect = "rcf" if case.fork == "rcf" else None
    net = caffelike.load_net("net.prototxt", case.phase, seed=7, dialect=dialect)
    step, inputs = net.graph.steps[-1], case.inputs()
    # A data layer must leave the same draws to the fillers.
    found = {"next_draw": step.layer.stream.raw(1) % 100_000} if "Data" in case.layers else {}
    if case.backward:
        inputs["x"].requires_grad_()
    for number in range(case.passes):
        tops = net(**inputs)
        found |= {f"pass{number}_top{at}": tops[name] for at, name in enumerate(step.spec.top)}
    if case.backward:
        tops["y"].backward(torch.arange(tops["y"].numel()).cos().view_as(tops["y"]))
        found["bottom_diff0"] = inputs["x"].grad
        for at, blob in enumerate(step.layer.declared):
            found |= {
                f"blob{at}": step.parameter(blob),
                f"blob_diff{at}": step.parameter(blob).grad,
            }
    return {name: np.array(value.tolist()) for name, value in found.items()}


@pytest.mark.parametrize("name", RECORDED_CASES)
def test_against_the_fork(project, name):
    case = RECORDED_CASES[name]
    if "Data" in case.layers:
        write_label_maps(project.folder)
    found = our_results(project, case)
    with np.load(RECORDED / f"{case.fork}.npz") as file:
        expected = {key.split()[1]: file[key] for key in file if key.split()[0] == name}
    assert found.keys() == expected.keys()
    for key, values in expected.items():
        assert found[key].shape == values.shape, key
        np.testing.assert_allclose(found[key], values, rtol=1e-5, atol=1e-5, err_msg=key)


@pytest.mark.parametrize("name", [name for name, case in RECORDED_CASES.items() if case.backward])
def test_against_finite_differences(project, name):
    project.write(RECORDED_CASES[name].net)
    result = project.command("gradcheck", "--model", "net.prototxt", "--samples", 4, "--json")
    verdicts = {row["verdict"] for row in json.loads(result.printed)["gradients"]}
    assert set() < verdicts <= {"ok", "caffe"}
