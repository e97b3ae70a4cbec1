"""What NVCaffe and Intel's Caffe add to the data layers and the solver."""

from caffelike.forks.nvidia import solver  # noqa: F401
