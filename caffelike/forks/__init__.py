"""The layers and settings of Caffe's forks. Importing this registers them."""

from caffelike.forks import (  # noqa: F401
    mobile,
    normalization,
    proposal,
    rcnn,
    readers,
    segmentation,
    ssd,
)
