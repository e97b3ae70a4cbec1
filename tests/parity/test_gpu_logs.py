"""In GPU mode, the cases that Caffe's GPU code changes give the numbers of a real GPU run.

by_gpu.txt has each loss and output that BVLC's master, with cuDNN 9, logged on an H100.
"""

import re

import pytest

from tests.parity.cases import CASES
from tests.parity.outcome import LOG_TOLERANCE, RECORDED

ROWS = map(str.split, (RECORDED / "by_gpu.txt").read_text().splitlines())
LOGGED = {name: list(map(float, numbers)) for name, *numbers in ROWS}
# docs/differences.md says why these differ from the GPU.
NOT_FOLLOWED = {
    "data-mixed-sizes-one-by-one",
    *("loss-sigmoid-ignore", "loss-sigmoid-full", "loss-contrastive-legacy"),
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name", LOGGED)
def test_against_a_recorded_gpu_run(project, data_folder, name, device):
    CASES[name].write(project.folder, data_folder)
    log = project.train(*CASES[name].flags.split(), "-gpu", "0", "--device", device)
    ours = list(map(float, re.findall(r"(?:, loss|net output #\d+: \S+) = (\S+)", log)))
    assert len(ours) == len(LOGGED[name])
    if name in NOT_FOLLOWED:
        assert ours != pytest.approx(LOGGED[name], rel=LOG_TOLERANCE, abs=0)
    else:
        assert ours == pytest.approx(LOGGED[name], rel=LOG_TOLERANCE, abs=0)


def test_a_model_is_tested_in_the_mode_that_trained_it(project, data_folder):
    """Only GPU mode uses this LRN's k."""
    CASES["layer-lrn-within"].write(project.folder, data_folder)
    project.train("-gpu", "0", "--device", "cpu", max_iter=0, snapshot_after_train="true")
    test = "test -model net.prototxt -weights run_iter_0.caffemodel -iterations 2 --device cpu"
    on_gpu, on_cpu = (
        float(re.findall(r"\] loss = (\S+)", project.command(*line.split()).log)[-1])
        for line in (f"{test} -gpu 0", test)
    )
    assert on_gpu == pytest.approx(LOGGED["layer-lrn-within"][1], rel=LOG_TOLERANCE) != on_cpu
