"""What `import caffe` gives, in every Python."""

from __future__ import absolute_import

from . import _caffe, classifier, coord_map, detector, draw, io, net_spec, proto
from . import _caffe as pycaffe
from ._caffe import *
from .classifier import Classifier
from .detector import Detector
from .net_spec import NetSpec, layers, params, to_proto

__version__ = "1.0.0"
__all__ = [
    "NCCL", "TEST", "TRAIN", "AdaDeltaSolver", "AdaGradSolver", "AdamSolver", "Classifier",
    "Detector", "Layer", "NesterovSolver", "Net", "NetSpec", "RMSPropSolver", "SGDSolver", "Timer",
    "_caffe", "classifier", "coord_map", "detector", "draw", "get_solver", "has_nccl", "init_log",
    "io", "layer_type_list", "layers", "log", "net_spec", "params", "proto", "pycaffe",
    "set_device", "set_logging_disabled", "set_mode_cpu", "set_mode_gpu", "set_multiprocess",
    "set_phase_test", "set_phase_train", "set_random_seed", "set_solver_count", "set_solver_rank",
    "solver_count", "solver_rank", "to_proto",
]  # fmt: skip
