"""The benchmark's Python data layers. Real pycaffe's Python 3.7 runs them too."""

import caffe
import numpy as np


class Batches(caffe.Layer):
    """The same batch each time. `param_str` is its shape."""

    def setup(self, bottom, top):
        self.random = np.random.RandomState(0)
        self.images = self.random.rand(*map(int, self.param_str.split())).astype("f4")

    def reshape(self, bottom, top):
        top[0].reshape(*self.images.shape)
        top[1].reshape(len(self.images))

    def forward(self, bottom, top):
        top[0].data[...], top[1].data[...] = self.images, 3


class ChangingSizes(Batches):
    """One image with a label for each pixel. Each side is up to a quarter shorter than given."""

    def reshape(self, bottom, top):
        height, width = (self.random.randint(n * 3 // 4, n + 1) for n in self.images.shape[1:])
        self.image = self.images[:, :height, :width]
        top[0].reshape(1, *self.image.shape)
        top[1].reshape(1, 1, height, width)

    def forward(self, bottom, top):
        top[0].data[...], top[1].data[...] = self.image, 3
