"""Scripts that train as Caffe's python/train.py does, with a process for each solver."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from caffelike import InputError
from caffelike import pycaffe as caffe
from tests.old_pythons import old_python
from tests.solvers.test_distributed import of_three_sources, values_in

SOLVER = " momentum: 0.9 weight_decay: 0.01 iter_size: 2 clip_gradients: 2 snapshot: 4"
SCRIPT = """import multiprocessing, sys, caffe
def solve(uid, rank):
    caffe.set_solver_count(2), caffe.set_solver_rank(rank), caffe.set_multiprocess(True)
    solver = caffe.SGDSolver("solver.prototxt")
    held = solver.net.params["scores"][0].data
    held += rank
    nccl = caffe.NCCL(solver, uid)
    nccl.bcast()
    solver.add_callback(nccl)
    solver.net.after_backward(nccl)
    solver.step(4)
    solver.net.save("rank%d" % rank)
if __name__ == "__main__":
    uid = caffe.NCCL.new_uid()
    kind = multiprocessing.get_context(sys.argv[1]) if sys.argv[1:] else multiprocessing
    ranks = [kind.Process(target=solve, args=(uid, rank)) for rank in range(2)]
    [rank.start() for rank in ranks], [rank.join() for rank in ranks]
    sys.exit(any(rank.exitcode for rank in ranks))"""


@pytest.mark.parametrize(
    "words",
    [
        "2.7",
        *(pytest.param(each, marks=pytest.mark.slow) for each in ("3.6", "today", "today spawn")),
    ],
)
def test_two_ranks_equal_one_with_the_doubled_batch(project, words):
    python, *method = words.split()
    if python != "today":
        old_python(python)
    project.write(of_three_sources(6), project.SOLVER + SOLVER)
    project.train(snapshot_prefix="alone")
    project.write(of_three_sources(3), project.SOLVER + SOLVER)
    Path("fit.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "caffelike", "run", "--python", python, "fit.py", *method]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr[-2000:]
    assert done.stderr.count("Iteration 3, lr") == done.stderr.count("scaffolding done") == 1
    assert not list(Path().glob("*.bak*"))  # Only one has written the snapshot.
    assert project.bytes_of("rank0") == project.bytes_of("rank1")
    found, expected = (values_in(f"{name}_iter_4.caffemodel") for name in ("run", "alone"))
    np.testing.assert_allclose(np.concatenate(found), np.concatenate(expected), atol=1e-5)


def test_one_rank_trains_as_a_plain_solver(project):
    solvers = plain, joined = [caffe.get_solver("solver.prototxt") for _ in range(2)]
    nccl = caffe.NCCL(joined, caffe.NCCL.new_uid())
    nccl.bcast()
    joined.add_callback(nccl)
    joined.net.after_backward(nccl)
    for solver in solvers:
        solver.step(3)
    np.testing.assert_allclose(*(each.net.params["hidden"][0].data for each in solvers), atol=1e-6)
    caffe.set_solver_rank(1)
    with pytest.raises(InputError, match="rank is 1, but solver_count is 1"):
        caffe.NCCL(plain, caffe.NCCL.new_uid())
