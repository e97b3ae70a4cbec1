"""What NVCaffe and Intel's Caffe add to the data layers and the solver."""

from caffelike import hooks
from caffelike.forks.nvidia import solver  # noqa: F401

hooks.LAYER_MODULES += [f"{__name__}.layers"]
