"""Caffe's Python interface. After `install`, or under `caffelike run`, it is `import caffe`."""

from caffelike.formats.schema import TEST, TRAIN
from caffelike.layers.python import UserLayer as Layer
from caffelike.pycaffe import _caffe, classifier, coord_map, detector, draw, io, net_spec, proto
from caffelike.pycaffe import _caffe as pycaffe
from caffelike.pycaffe.classifier import Classifier
from caffelike.pycaffe.detector import Detector
from caffelike.pycaffe.installing import install
from caffelike.pycaffe.net import Net
from caffelike.pycaffe.net_spec import NetSpec, layers, params, to_proto
from caffelike.pycaffe.own_folder import attribute as __getattr__  # noqa: F401
from caffelike.pycaffe.process import (
    Timer,
    has_nccl,
    init_log,
    layer_type_list,
    log,
    set_device,
    set_logging_disabled,
    set_mode_cpu,
    set_mode_gpu,
    set_multiprocess,
    set_phase_test,
    set_phase_train,
    set_random_seed,
    set_solver_count,
    set_solver_rank,
    solver_count,
    solver_rank,
)
from caffelike.pycaffe.solver import (
    AdaDeltaSolver,
    AdaGradSolver,
    AdamSolver,
    NesterovSolver,
    RMSPropSolver,
    SGDSolver,
    get_solver,
)
from caffelike.pycaffe.unsupported import NCCL

__version__ = "1.0.0"
__all__ = [
    "NCCL",
    "TEST",
    "TRAIN",
    "AdaDeltaSolver",
    "AdaGradSolver",
    "AdamSolver",
    "Classifier",
    "Detector",
    "Layer",
    "NesterovSolver",
    "Net",
    "NetSpec",
    "RMSPropSolver",
    "SGDSolver",
    "Timer",
    "_caffe",
    "classifier",
    "coord_map",
    "detector",
    "draw",
    "get_solver",
    "has_nccl",
    "init_log",
    "install",
    "io",
    "layer_type_list",
    "layers",
    "log",
    "net_spec",
    "params",
    "proto",
    "pycaffe",
    "set_device",
    "set_logging_disabled",
    "set_mode_cpu",
    "set_mode_gpu",
    "set_multiprocess",
    "set_phase_test",
    "set_phase_train",
    "set_random_seed",
    "set_solver_count",
    "set_solver_rank",
    "solver_count",
    "solver_rank",
    "to_proto",
]
