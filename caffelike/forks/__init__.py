"""A folder for each fork of Caffe, or family of forks. Importing one registers what it adds.

Every command imports these packages, so their `__init__.py` files import no torch, NumPy,
protobuf or OpenCV.
"""

from importlib import import_module

from caffelike import hooks
from caffelike.forks import unsupported  # noqa: F401

# Where the variants or dialects of two forks both fit a layer, the earlier fork wins.
FORKS = "edges ssd yolo faces posenet rcnn segmentation sequences mobile volumes batch_norms nvidia"

for fork in FORKS.split():
    hooks.LAYER_MODULES.append(f"{__name__}.{fork}.layers")
    import_module(f"{__name__}.{fork}")
