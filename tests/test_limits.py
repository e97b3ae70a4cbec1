"""Memory and time at sizes well past the other tests'."""

import cProfile
import os
import pstats
import re
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch

import caffelike
from caffelike.data import datum
from caffelike.formats import lint
from tests.nets import PERCEPTRON, classify, conv, data, dense, dummy, given, layer
from tests.runs import TRAIN
from tests.workspace import write_records

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and rlimits")
ROOM = 500 << 20  # Of private memory, beyond what importing this build of torch takes.


def start_capped(*flags):
    import resource

    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    probe = [sys.executable, "-c", "import torch; print(open('/proc/self/status').read())"]
    status = subprocess.check_output(probe, text=True, env=environment)
    cap = int(re.search(r"VmData:\s+(\d+)", status)[1]) * 1024 + ROOM
    capped = partial(resource.setrlimit, resource.RLIMIT_DATA, (cap, cap))
    return subprocess.Popen(
        [*TRAIN, *flags], stderr=subprocess.PIPE, text=True, preexec_fn=capped, env=environment
    )


def test_a_prototxt_past_the_limit_is_refused(project):
    project.write(PERCEPTRON + " " * lint.MOST_CHARACTERS)
    assert "net.prototxt is past the limit of 32 MB" in project.refusal()


def test_a_net_that_cannot_fit_is_refused_before_it_is_filled(project):
    wide = "".join(dense(f"d{i + 1}", f"d{i}", 40_000) for i in range(200))
    project.write(dummy("d0", (2, 40_000)) + wide + layer("EuclideanLoss", "loss", "d200 d0"))
    message = project.refusal(code=4)
    assert re.search("layer 'd1'.* out of memory: the net needs at least .* iter_size", message)


@on_linux
def test_running_out_of_memory_gives_the_hint(project):
    project.write(data(batch=4000) + conv("wide", "data", 600) + classify("wide"))
    with start_capped() as run:
        log = run.stderr.read()
    assert run.returncode == 4
    assert re.search("out of memory.* iter_size", log.splitlines()[-1])
    assert "Traceback" not in log


@on_linux
def test_a_log_file_that_fills_up_does_not_end_the_training(project):
    def limit_files():
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    command = [*TRAIN, "--log=run.log", "--set=max_iter=100"]
    done = subprocess.run(command, capture_output=True, text=True, preexec_fn=limit_files)
    assert done.returncode == 0
    assert done.stderr.count("run.log, which ends here") == 1
    assert os.path.exists("run_iter_100.solverstate")


@pytest.mark.slow
@on_linux
def test_memory_stays_flat_over_100_000_iterations_of_600_000_images(project):
    images = np.random.RandomState(0).randint(256, size=(100, 1, 28, 28)).astype(np.uint8)
    records = [datum.encode(image, index % 5) for index, image in enumerate(images)]
    write_records("large", (records[index % 100] for index in range(600_000)))
    net = data(batch=10, transform="scale: 0.004 crop_size: 26").replace("data/colour", "large")
    project.write(net + classify("data"))
    peaks = []
    with start_capped("--set=max_iter=100001", "--set=display=10000") as run:
        for line in run.stderr:
            if re.search(r"Iteration \d+0000 \(", line):
                with open(f"/proc/{run.pid}/status") as status:
                    peaks.append(int(re.search(r"VmHWM:\s+(\d+)", status.read())[1]) * 1024)
    assert (run.returncode, len(peaks)) == (0, 10)
    assert peaks[-1] - peaks[0] < 10e6  # The database has 480 MB.


@pytest.mark.slow
def test_the_work_of_setting_up_grows_linearly_with_depth(project):
    """Calls are counted, since times are not repeatable."""

    def calls_per_layer(depth):
        data_flags = "--train data/large --test data/large --mean 0 --batch-size 1 --input-size 8"
        assert project.command("zoo", f"cifar-resnet-{depth}", *data_flags.split()).code == 0
        profile, solver = cProfile.Profile(), f"cifar-resnet-{depth}/solver.prototxt"
        profile.runcall(caffelike.load_solver, solver, device="cpu")
        return pstats.Stats(profile).total_calls / depth

    calls_per_layer(20)  # Imports.
    assert calls_per_layer(1202) == pytest.approx(calls_per_layer(110), rel=0.1)


@pytest.mark.slow
def test_a_model_of_2_gb_is_saved_and_loaded(project):
    project.write(given(x=(1, 25_000)) + dense("y", "x", 20_000, fillers=""))
    net = caffelike.load_net("net.prototxt").requires_grad_(False)
    marks = torch.arange(20_000.0)
    net.layers.y.weight[:, -1] = marks
    net.save_weights("large.caffemodel")
    assert os.path.getsize("large.caffemodel") > 2e9
    net.layers.y.weight.zero_()
    net.load_weights("large.caffemodel")
    os.remove("large.caffemodel")
    assert torch.equal(net.layers.y.weight.sum(1), marks)
