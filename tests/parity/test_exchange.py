"""Real Caffe takes the files that we write."""

import gzip

import pytest

from caffelike.data.database import open_database
from tests.parity.case import Case
from tests.parity.outcome import Outcome, assert_same
from tests.parity.solver_cases import VARIED
from tests.workspace import SAMPLE, run_caffe

pytestmark = pytest.mark.caffe


@pytest.mark.parametrize("kind", ["SGD", "AdaDelta", "Adam"])
@pytest.mark.parametrize(
    "flag", ["-snapshot run_iter_3.solverstate", "-weights run_iter_3.caffemodel"]
)
def test_caffe_goes_on_from_our_snapshot_as_from_its_own(project, data_folder, kind, flag):
    solver = f'type: "{kind}" lr_policy: "multistep" gamma: 0.5 stepvalue: [1, 4]'
    first, second = Case(VARIED, f"{solver} max_iter: 3"), Case(VARIED, solver, flags=flag)
    own = project.folder / "caffe"
    first.write(project.folder, data_folder)
    project.train("--device", "cpu")
    first.write(own, data_folder)
    run_caffe(own, first.arguments)
    outcomes = []
    for folder in (project.folder, own):
        second.write(folder, data_folder)
        outcomes.append(Outcome.collect(folder, run_caffe(folder, second.arguments)))
    assert_same(*outcomes)


def test_convert_mnist_writes_the_records_that_caffes_tool_does(project):
    names = ["test-images-idx3-ubyte", "test-labels-idx1-ubyte"]
    for name in names:
        (project.folder / name).write_bytes(gzip.decompress((SAMPLE / f"{name}.gz").read_bytes()))
    run_caffe(project.folder, [*names, "caffes"], "convert_mnist_data")
    assert project.command("convert_mnist_data", *names, "ours", "-backend=lmdb").code == 0
    assert open_database("ours").read(b"", 1001) == open_database("caffes").read(b"", 1001)
