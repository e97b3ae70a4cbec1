"""A small PoseNet and its data."""

import numpy as np

from caffelike.formats.schema import Datum
from tests.nets import data, dense, layer
from tests.workspace import colour_images, write_records

POSES = np.random.RandomState(0).randn(5, 3).astype(np.float32)
POSE_DATA = data("poses", batch=2).replace("data/", "")
POSE_NET = (
    POSE_DATA
    + layer("Slice", "parts", "label", "place turn", "slice_param { slice_point: 2 }")
    + dense("guess", "data", 2)
    + layer("EuclideanLoss", "loss", "guess place")
    + layer("Silence", "rest", "turn", "")
)


def write_poses(poses=POSES):
    pixels = [image.tobytes() for image in colour_images(len(poses), 4, 4, seed=0)]
    records = [
        Datum(channels=3, height=4, width=4, data=image, float_data=pose).SerializeToString()
        for image, pose in zip(pixels, poses, strict=True)
    ]
    write_records("poses", records)
