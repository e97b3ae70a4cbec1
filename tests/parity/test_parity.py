"""The same files in Caffe and in caffelike give the same log and the same snapshots."""

import pytest

from tests.parity.cases import CASES, NAMES
from tests.parity.merged_cases import MERGED
from tests.parity.outcome import RECORDED, Outcome, assert_same, run_ours
from tests.workspace import run_caffe

ON_CUDA = pytest.param("--device cuda --nocuda-graph", marks=pytest.mark.cuda, id="cuda")
ON_CPU = pytest.param("--device cpu", id="cpu")


@pytest.mark.parametrize("flags", [ON_CPU, ON_CUDA])
@pytest.mark.parametrize("name", NAMES)
def test_against_recorded_caffe(project, data_folder, name, flags):
    case = CASES[name]
    ours = run_ours(project, case, data_folder, flags)
    caffes = Outcome.load(name, case.fingerprint)
    assert_same(ours.sketched(), caffes, bit_for_bit=case.bit_for_bit)


@pytest.mark.caffe
@pytest.mark.parametrize("name", CASES)
def test_against_live_caffe(project, data_folder, name):
    case, folder = CASES[name], project.folder / "caffe"
    case.write(folder, data_folder)
    caffes = Outcome.collect(folder, run_caffe(folder, case.arguments))
    ours = run_ours(project, case, data_folder, "--device cpu")
    assert_same(ours, caffes, bit_for_bit=case.bit_for_bit)


def test_every_recording_has_a_case():
    recorded = {path.name.removesuffix(".json.gz") for path in RECORDED.glob("*.json.gz")}
    assert recorded == {*CASES, *MERGED}
