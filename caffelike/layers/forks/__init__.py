"""The forks' layers, by family. Importing a family registers its types."""

from caffelike.layers.forks import (  # noqa: F401
    edges,
    mobile,
    multi_label,
    normalization,
    proposal,
    rcnn,
    readers,
    segmentation,
    ssd,
)
