"""The forks' layers, by family. Importing a family registers its types."""

from caffelike.layers.forks import (  # noqa: F401
    annotated,
    edges,
    faces,
    label_maps,
    mat_write,
    mobile,
    multi_label,
    normalization,
    ohem,
    proposal,
    rcnn,
    readers,
    segmentation,
    sequences,
    ssd,
    ssd_training,
    volumes,
    yolo,
)
