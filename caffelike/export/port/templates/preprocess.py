"""A port's preprocess.py. Its constants are replaced by the net's own."""

import sys
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from caffelike.data.preparation import Preparation

LABELS: list[str] = []
MEAN = np.zeros((1, 1, 1), np.float32)
PREPARATION = Preparation((3, 224, 224), (256, 256), MEAN, 1)


def warn(text: str) -> None:
    print(text, file=sys.stderr)


def preprocess(*paths: str | Path) -> Tensor:
    """A batch with one item for each image file."""
    return torch.from_numpy(np.concatenate([PREPARATION.crops(str(path)) for path in paths]))
