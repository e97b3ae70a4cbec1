"""Train a net of Python layers from a script."""

import caffe
import numpy as np
import python_net  # noqa: F401
from common import show, show_net, write

solver = caffe.get_solver("solver.prototxt")
print([type(layer).__name__ for layer in solver.net.layers if layer.type == "Python"])
show_net("at the start", solver.net)
solver.step(2)
solver.net.layers[0].size = 7
solver.net.params["gain"][0].data[0] = -1
solver.step(1)
show_net("stepped", solver.net)
show_net("tested", solver.test_nets[0])
solver.net.save("python.caffemodel")
show("loaded", caffe.Net("net.prototxt", "python.caffemodel", caffe.TEST).forward()["loss"])


class Picky(caffe.Layer):
    def setup(self, bottom, top):
        if self.param_str:
            raise KeyError(self.param_str)

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = 1 / int(bottom[0].data.sum())


TEXT = """input: "x" input_shape { dim: 2 }
layer { name: "y" type: "Python" bottom: "x" top: "y"
        python_param { module: "__main__" layer: "Picky" param_str: "WORD" } }"""
try:
    caffe.Net(write("picky.prototxt", TEXT), caffe.TEST)
except KeyError as error:
    print("refused", error)
net = caffe.Net(write("picky.prototxt", TEXT.replace("WORD", "")), caffe.TEST)
try:
    net.forward()
except ZeroDivisionError:
    print("divided by zero")
show("picky", net.forward(x=np.ones(2))["y"])
try:
    caffe.Net("absent.prototxt", caffe.TEST)
except RuntimeError as error:
    print(error)
