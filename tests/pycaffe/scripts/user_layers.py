"""Python layers, in the ways in which people write them."""

import ast

import caffe
import numpy as np


class Rings(caffe.Layer):
    """A data layer that draws its batch, of a varying size, in reshape."""

    def setup(self, bottom, top):
        settings = ast.literal_eval(self.param_str)
        self.size = settings["batch"] + (self.phase == caffe.TEST)
        np.random.seed(settings["seed"])
        top[2].reshape(3)
        top[2].data[...] = [1, 2, 0.5]  # Only ever written here.

    def reshape(self, bottom, top):
        self.labels = np.random.randint(3, size=self.size + np.random.randint(2))
        top[0].reshape(len(self.labels), 4)
        top[1].reshape(len(self.labels))

    def forward(self, bottom, top):
        top[0].data[...] = np.random.randn(top[0].num, 4) + self.labels[:, None]
        top[1].data[...] = self.labels.astype(np.float)

    def backward(self, top, propagate_down, bottom):
        pass


class Gain(caffe.Layer):
    """Has blobs of its own: it adds to the diff of one, and replaces that of the other."""

    def setup(self, bottom, top):
        self.blobs.add_blob(bottom[0].channels)
        self.blobs.add_blob(1)
        self.blobs[0].data[...] = np.linspace(0.5, 1.5, bottom[0].channels)
        self.blobs[1].data[0] = 0.25

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = bottom[0].data * self.blobs[0].data + self.blobs[1].data

    def backward(self, top, propagate_down, bottom):
        self.blobs[0].diff[...] += (top[0].diff * bottom[0].data).sum(0)
        self.blobs[1].diff[...] = top[0].diff.sum()
        if propagate_down[0]:
            bottom[0].diff[...] = top[0].diff * self.blobs[0].data


class Squash(caffe.Layer):
    """Takes its gradient from its top, and so can run in place."""

    def setup(self, bottom, top):
        pass

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].data.shape)

    def forward(self, bottom, top):
        top[0].data[...] = np.tanh(bottom[0].data)

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = top[0].diff * (1 - top[0].data ** 2)


class Jitter(caffe.Layer):
    """In place, with a backward that leaves the diff as it comes."""

    def setup(self, bottom, top):
        pass

    def reshape(self, bottom, top):
        self.noise = np.random.randn(*bottom[0].shape) * 0.1

    def forward(self, bottom, top):
        top[0].data[...] += self.noise

    def backward(self, top, propagate_down, bottom):
        pass


class WeightedSquares(caffe.Layer):
    """A loss that ignores its top's diff, and counts its passes in a frozen blob."""

    def setup(self, bottom, top):
        if len(bottom) != 3:
            raise ValueError("scores, labels and class weights, please")
        self.blobs.add_blob(1)

    def reshape(self, bottom, top):
        top[0].reshape(1)

    def forward(self, bottom, top):
        scores, labels, weights = (bottom[index].data for index in range(3))
        self.error = (scores - np.eye(3)[labels.astype(np.int)]) * weights
        top[0].data[0] = (self.error**2).sum() / (2 * bottom[0].num)
        self.blobs[0].data[...] += 1

    def backward(self, top, propagate_down, bottom):
        print("backward", list(propagate_down))
        bottom[0].diff[...] = self.error * bottom[2].data / bottom[0].num


class Watch(caffe.Layer):
    """Has no top."""

    def setup(self, bottom, top):
        print("set up in phase", self.phase, self.type, repr(self.param_str), len(top))

    def reshape(self, bottom, top):
        pass

    def forward(self, bottom, top):
        print("labels", bottom[0].data.astype(int).tolist())
