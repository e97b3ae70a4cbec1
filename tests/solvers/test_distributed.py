"""Several processes train as one would with their batches joined."""

import os
import re
import select
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
import torch

from caffelike.formats import binary
from tests.machines import two_machines
from tests.nets import classify, conv, data, dense, in_place, layer
from tests.runs import RANDOM_NET, TRAIN, assert_resumes_exactly, weights_in

TWO_CPUS = "--device", "cpu,cpu"
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there are not two GPUs")
FIELDS = {"momentum": 0.9, "weight_decay": 0.01, "iter_size": 2, "clip_gradients": 2, "max_iter": 7}


def of_three_sources(batch):
    images = 'source: "data/uneven.txt" root_folder: "data/images/" new_height: 5 new_width: 5'
    images = f"image_data_param {{ {images} batch_size: {batch} shuffle: true }}"
    rows = f'hdf5_data_param {{ source: "data/three_files.txt" batch_size: {batch} }}'
    return (
        data(batch=batch, tops="pixels class")
        + layer("ImageData", "images", "", "images kind", images + "transform_param { scale: .01 }")
        + layer("HDF5Data", "rows", "", "data label", rows)
        + layer("Silence", "quiet", "class kind", "")
        + conv("c", "pixels")
        + in_place("ReLU", "c")
        + "".join(dense(f"of_{blob}", blob, 3) for blob in ("c", "images", "data"))
        + layer("Concat", "all", "of_c of_images of_data")
        + classify("all")
    )


def values_in(path):
    return [blob.values for layer in binary.read_model(path) for blob in layer.blobs]


def train_apart(*flags, runner=TRAIN, **fields):
    overrides = [f"--set={name}={value}" for name, value in fields.items()]
    done = subprocess.run([*runner, *flags, *overrides], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stderr


TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]


@pytest.mark.parametrize(
    ("runner", "flags"),
    [
        (TRAIN, TWO_CPUS),
        pytest.param([*TORCHRUN, *TRAIN[1:]], (), marks=pytest.mark.slow),
        pytest.param(TRAIN, ("--gpu", "0,1"), marks=[pytest.mark.cuda, two_gpus]),
    ],
    ids=["gloo", "torchrun", "nccl"],
)
def test_two_ranks_equal_one_with_the_doubled_batch(project, runner, flags):
    project.write(of_three_sources(6))
    alone = project.train(**FIELDS, snapshot_prefix="alone")
    project.write(of_three_sources(3))
    together = train_apart(*flags, runner=runner, **FIELDS)
    found, expected = (
        list(map(float, re.findall(r"\), loss = (\S+)", log))) for log in (together, alone)
    )
    assert len(expected) == 7
    assert found == pytest.approx(expected, rel=2e-5)
    pairs = zip(*map(values_in, ("run_iter_7.caffemodel", "alone_iter_7.caffemodel")), strict=True)
    for ours, reference in pairs:
        np.testing.assert_allclose(ours, reference, rtol=1e-4, atol=1e-6)


@pytest.mark.slow
def test_two_ranks_go_on_alike_from_a_resident_database_and_a_tape(project):
    fields = {"max_iter": 70, "base_lr": 0.001}
    project.write(data(batch=6) + classify("data"))
    project.train(**fields, snapshot_prefix="alone")
    project.write(data(batch=3) + classify("data"))
    train_apart(*TWO_CPUS, **fields)
    found, expected = map(values_in, ("run_iter_70.caffemodel", "alone_iter_70.caffemodel"))
    for ours, reference in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, reference, rtol=1e-4, atol=1e-6)


@pytest.mark.slow
def test_two_ranks_resume_exactly(project, monkeypatch):
    project.write(RANDOM_NET)
    monkeypatch.setattr(project, "train", train_apart)
    assert_resumes_exactly(project, *TWO_CPUS)


@pytest.mark.skipif(sys.platform != "linux", reason="the ranks are found through /proc")
@pytest.mark.parametrize("victim", ["a rank", "the launcher"])
def test_all_ranks_stop_together(project, victim):
    command = [*TRAIN, *TWO_CPUS, "--set=max_iter=1000000", "--set=base_lr=0.001"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as run:
        next(line for line in run.stderr if "Iteration 3 " in line)
        ranks = Path(f"/proc/{run.pid}/task/{run.pid}/children").read_text().split()
        if victim == "a rank":
            os.kill(int(ranks[1]), signal.SIGKILL)
        else:
            run.terminate()
        rest = run.stderr.read()
    assert not any(Path("/proc", rank).exists() for rank in ranks)
    if victim == "a rank":
        assert run.returncode == 128 + signal.SIGKILL
        assert "another rank has stopped" in rest
    else:
        assert run.returncode == 128 + signal.SIGTERM
        assert len(list(project.folder.glob("run_iter_*.solverstate"))) == 1


ENDLESS = "--set=max_iter=100000000", "--set=base_lr=0.001"
# As a plug-in, this turns the watchdog's 45 seconds into 5.
IMPATIENT = """
from caffelike.solvers import watchdog
watchdog._PROBE_SECONDS, watchdog._PROBES, watchdog.GRACE_SECONDS = 1, 2, 2
"""


@pytest.fixture
def machines():
    if sys.platform != "linux":
        pytest.skip("only Linux has network namespaces")
    with two_machines() as pair:
        yield pair


class Job:
    """A torchrun on each machine."""

    def __init__(self, launchers, logs):
        self.launchers, self.logs = launchers, logs

    def log(self):
        return "".join(path.read_text() for path in self.logs)

    def wait_for(self, text):
        end = time.monotonic() + 180
        while text not in self.log():
            assert time.monotonic() < end, self.log()[-3000:]
            assert all(run.poll() is None for run in self.launchers), self.log()[-3000:]
            time.sleep(0.05)

    def ranks(self):
        """Their process ids, rank 0's first."""
        lists = [Path(f"/proc/{run.pid}/task/{run.pid}/children") for run in self.launchers]
        return [int(pid) for path in lists if path.exists() for pid in path.read_text().split()]

    def assert_stops_after(self, cut, count, seconds):
        handles = {pid: os.pidfd_open(pid) for pid in self.ranks()}
        assert len(handles) == count
        cut()
        end = time.monotonic() + seconds
        for pid, handle in handles.items():
            ended, _, _ = select.select([handle], [], [], max(0, end - time.monotonic()))
            os.close(handle)
            assert ended, self.log()[-3000:]
            [error] = re.findall(rf"^F\S+ \S+ +{pid} \S+ (.*)", self.log(), re.MULTILINE)
            assert error.startswith("another rank has stopped, or cannot be reached: ")
        assert self.launchers[0].wait(60) != 0
        assert re.search(r"exitcode *: 4\b", self.logs[0].read_text())


@contextmanager
def started(machines, *flags, each=1, port=29400):
    job = Job([], [Path(f"{port}-{machine.index}.log") for machine in machines])
    with ExitStack() as stack:
        for machine, path in zip(machines, job.logs, strict=True):
            command = machine.torchrun(port, f"--nproc-per-node={each}", *TRAIN[1:], *flags)
            log = stack.enter_context(path.open("w"))
            job.launchers.append(stack.enter_context(subprocess.Popen(command, stderr=log)))
        try:
            yield job
        finally:
            for pid in job.ranks():
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            for launcher in job.launchers:
                launcher.kill()


def last_snapshot():
    return max(int(path.stem.rpartition("_")[2]) for path in Path().glob("run_*.solverstate"))


@pytest.mark.slow
def test_a_silent_cut_stops_two_machines_within_a_minute_and_they_resume(project, machines):
    project.write(RANDOM_NET)
    flags = *ENDLESS, "--set=momentum=0.9", "--set=snapshot=10"
    with started(machines, *flags) as job:
        job.wait_for("Iteration 25 ")
        job.assert_stops_after(lambda: [m.lose_packets() for m in machines], 2, seconds=60)
    for machine in machines:
        machine.repair()
    last = last_snapshot()
    flags = *flags, f"--set=max_iter={last + 5}"
    with started(machines, *flags, "--snapshot=latest", port=29401) as job:
        assert [run.wait(180) for run in job.launchers] == [0, 0], job.log()[-3000:]
        assert f"Resuming from run_iter_{last}.solverstate" in job.log()
    train_apart(*TWO_CPUS, *flags, snapshot_prefix="unbroken")
    resumed, unbroken = (f"{name}_iter_{last + 5}.caffemodel" for name in ("run", "unbroken"))
    assert weights_in(resumed) == weights_in(unbroken)


@pytest.mark.slow
@pytest.mark.parametrize(("cut", "each"), [("lose_packets", 1), ("unplug", 2)])
def test_a_long_test_is_outwaited_until_the_link_is_cut(project, machines, cut, each):
    Path("impatient.py").write_text(IMPATIENT)
    fields = "snapshot=3", "test_interval=4", "test_iter=2000000000", "test_initialization=false"
    flags = *ENDLESS, "--plugin=impatient.py", *(f"--set={field}" for field in fields)
    with started(machines, *flags, each=each) as job:
        job.wait_for("Testing net")
        # Not even a rank 0 that runs no Python at all is taken for lost.
        os.kill(first := job.ranks()[0], signal.SIGSTOP)
        time.sleep(7)
        os.kill(first, signal.SIGCONT)
        assert "another rank" not in job.log()
        job.assert_stops_after(getattr(machines[1], cut), 2 * each, seconds=20)
    assert "Resuming from run_iter_3.solverstate" in project.train("--snapshot=latest")


@pytest.mark.slow
def test_a_rank_that_never_joins_is_not_waited_for(project):
    patch = "from caffelike.solvers import distributed\ndistributed._JOIN_SECONDS = 1"
    Path("impatient.py").write_text(patch)
    store = (project.folder / "store").as_uri()
    environment = os.environ | {"RANK": "0", "WORLD_SIZE": "2", "CAFFELIKE_RENDEZVOUS": store}
    command = [*TRAIN, "--plugin=impatient.py"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 4
    assert "not all ranks have joined" in done.stderr.splitlines()[-1]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no alarm")
def test_a_rank_that_hangs_while_it_exits_is_ended():
    script = """
import atexit, socket, time
atexit.register(time.sleep, 600)
with socket.create_server(("127.0.0.1", 0)) as server:
    with watchdog.watching([socket.create_connection(server.getsockname())]):
        raise watchdog.MachineError(watchdog.LOST)
"""
    done = subprocess.run([sys.executable, "-c", IMPATIENT + script], timeout=60)
    assert done.returncode == -signal.SIGALRM
