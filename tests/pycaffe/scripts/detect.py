"""Classify windows with a Detector, with and without context."""

import caffe
import numpy as np
from caffe import layers as L
from common import filled, show, write


class Image(np.ndarray):
    """Takes the float indices of Detector.crop, as NumPy did when that was written."""

    def __getitem__(self, index):
        return np.asarray(self)[tuple(slice(int(part.start), int(part.stop)) for part in index)]


caffe.set_random_seed(1)
n = caffe.NetSpec()
n.data = L.Input(shape={"dim": [2, 3, 15, 15]})
n.fc = L.InnerProduct(n.data, **filled(num_output=4))
caffe.Net(write("deploy.prototxt", n.to_proto()), caffe.TEST).save("model.caffemodel")
mean = np.random.RandomState(0).rand(3, 15, 15) * 255
settings = {"mean": mean, "raw_scale": 255, "input_scale": 0.02, "channel_swap": (2, 1, 0)}
windows = np.array([[10, 12, 30, 29], [0, 1, 17, 40], [25, 20, 44, 43]])

detector = caffe.Detector("deploy.prototxt", "model.caffemodel", **settings)
for found in detector.detect_windows([("pictures/colour.png", windows)]):
    show(f"{found['filename']} {found['window']}", found["prediction"])

image = caffe.io.load_image("pictures/colour.png").view(Image)
for given in ({}, settings):
    detector = caffe.Detector("deploy.prototxt", "model.caffemodel", context_pad=2, **given)
    for window in windows:
        show(f"around {window}", detector.crop(image, window).astype(float))
