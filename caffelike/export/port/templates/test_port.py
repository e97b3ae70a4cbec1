"""A port's test_port.py. The port's own files and scale take the place of the first names."""

from pathlib import Path

import numpy as np
import torch

from caffelike.export.port.templates.preprocess import preprocess

Net = torch.nn.Identity
SCALE = 1.0
FOLDER = Path(__file__).parent


def stored(prefix: str) -> list[np.ndarray]:
    with np.load(FOLDER / "example.npz") as example:
        return [example[name] for name in example if name.startswith(prefix)]


def test_net() -> None:
    net = Net().eval()
    net.load_state_dict(torch.load(FOLDER / "weights.pt", weights_only=True))
    with torch.no_grad():
        result = net(*map(torch.from_numpy, stored("input")))
    outputs = result if isinstance(result, tuple) else [result]
    for found, expected in zip(outputs, stored("output"), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4 * abs(expected).max(initial=0.01))


def test_preprocess() -> None:
    """Versions of OpenCV differ by one pixel level."""
    found = preprocess(*stored("image"))
    np.testing.assert_allclose(found, stored("prepared"), atol=1.01 * SCALE)
