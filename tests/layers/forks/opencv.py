"""OpenCV 4's reader of Caffe nets, in an environment of its own, as a reference."""

import re
import subprocess

import numpy as np

from tests.workspace import OPENCV4_PYTHON

_AXPY = re.compile(r'("Axpy"\s+bottom: "\S+")(\s+bottom: "\S+")(\s+bottom: "\S+")')
_SCRIPT = """
import sys, cv2, numpy
net = cv2.dnn.readNetFromCaffe("opencv.prototxt", "opencv.caffemodel")
net.enableWinograd(False)
net.enableFusion(False)
for name, values in numpy.load("inputs.npz").items():
    net.setInput(values, name)
numpy.save("output.npy", net.forward(sys.argv[1]))
"""


def run_opencv(text, net, inputs, layer):
    """The first top of `layer`, with the weights of our `net`."""
    with open("opencv.prototxt", "w") as file:
        # OpenCV scales Axpy's third bottom, where SENet's own layer and paper scale the second.
        file.write(_AXPY.sub(r"\1\3\2", text))
    net.save_weights("opencv.caffemodel", overwrite=True)
    np.savez("inputs.npz", **{name: tensor.numpy() for name, tensor in inputs.items()})
    done = subprocess.run([OPENCV4_PYTHON, "-c", _SCRIPT, layer], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return np.load("output.npy")


def detections(rows):
    """Without padding, and in one order."""
    rows = np.reshape(rows, (-1, 7))
    rows = rows[rows[:, 2] > 0]
    return rows[np.lexsort((-rows[:, 2], rows[:, 1], rows[:, 0]))]


def assert_close(found, expected):
    assert np.shape(found) == np.shape(expected)
    assert np.linalg.norm(found - expected) <= 1e-4 * np.linalg.norm(expected) > 0
