"""Nets and checks for training runs that several tests share."""

import re
import shutil
import sys

import pytest

from caffelike.formats import binary
from tests.nets import (
    classify,
    conv,
    data,
    dense,
    dummy,
    in_place,
    layer,
    pool,
)

RANDOM_NET = (
    data(transform="crop_size: 7 mirror: true scale: 0.004")
    + dense("hidden", "data", 8, "bias_term: false")
    + in_place("BatchNorm", "hidden")
    + in_place("Dropout", "hidden")
    + dummy("noise", (4, 8))
    + layer("Eltwise", "noisy", "hidden noise")
    + classify("noisy")
)
LONG_RUN = {
    "max_iter": 9, "type": "Adam", "momentum": 0.9, "average_loss": 4, "test_iter": 2,
    "test_interval": 2, "lr_policy": "multistep", "gamma": 0.5, "stepvalue": "2,7",
}  # fmt: skip
TRAIN = [sys.executable, "-m", "caffelike", "train", "-solver=solver.prototxt"]


def results_from(log, iteration):
    tail = log[log.index(f"Iteration {iteration}") :]
    return re.findall(r"\w+ = \S+", tail)


def assert_resumes_exactly(project, *flags, **fields):
    suffix = ".h5" if fields.get("snapshot_format") else ""
    unbroken = project.train(*flags, **LONG_RUN, **fields, snapshot=5)
    state = f"run_iter_5.solverstate{suffix}"
    resumed = project.train(*flags, "-snapshot", state, **LONG_RUN, **fields)
    assert results_from(resumed, 5) == results_from(unbroken, 5)
    name = f"run_iter_9.caffemodel{suffix}"
    assert weights_in(name) == weights_in(f"{name}.bak1")


def weights_in(path):
    return [[blob.values.tobytes() for blob in layer.blobs] for layer in binary.read_model(path)]


RESIDUAL = (
    data(transform="crop_size: 8 mirror: true scale: 0.01 mean_value: 120")
    + conv("a", "data", options="kernel_size: 3 pad: 1")
    + in_place("ReLU", "a")
    + conv("b", "a", options="kernel_size: 3 pad: 1 bias_term: false")
    + in_place("BatchNorm", "b")
    + in_place("Scale", "b", "scale_param { bias_term: true }")
    + layer("Eltwise", "sum", "a b")
    + in_place("ReLU", "sum")
    + pool("pooled", "sum", "pool: MAX kernel_size: 3 stride: 2")
    + in_place("Dropout", "pooled")
    + classify("pooled")
)
needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="there is no C++ compiler")
