"""Several processes train as one would with their batches joined."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from caffelike.formats import binary
from tests.nets import classify, conv, data, dense, in_place, layer
from tests.test_resume import assert_resumes_exactly
from tests.test_snapshots import RANDOM_NET, TRAIN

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


def test_two_ranks_go_on_alike_from_a_resident_database_and_a_tape(project):
    fields = {"max_iter": 70, "base_lr": 0.001}
    project.write(data(batch=6) + classify("data"))
    project.train(**fields, snapshot_prefix="alone")
    project.write(data(batch=3) + classify("data"))
    train_apart(*TWO_CPUS, **fields)
    found, expected = map(values_in, ("run_iter_70.caffemodel", "alone_iter_70.caffemodel"))
    for ours, reference in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, reference, rtol=1e-4, atol=1e-6)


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
