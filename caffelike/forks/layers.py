"""Importing this registers the forks' layers."""

from caffelike.forks import (  # noqa: F401
    mobile,
    normalization,
    proposal,
    rcnn,
    readers,
    segmentation,
    ssd,
)
