"""Parts of passes, gradients of the input, and blobs written between two layers."""

import caffe
import numpy as np
from caffe import layers as L
from common import filled, show, show_net, write

n = caffe.NetSpec()
n.data = L.Input(shape={"dim": [2, 2, 6, 6]})
n.a = L.Convolution(n.data, **filled(num_output=3, kernel_size=3))
n.a_relu = L.PReLU(n.a, in_place=True)
n.b = L.Convolution(n.a_relu, **filled(num_output=3, kernel_size=1, param=[{"name": "w"}]))
n.b_squash = L.Sigmoid(n.b, in_place=True)
n.c = L.Convolution(n.b_squash, **filled(num_output=3, kernel_size=1, param=[{"name": "w"}]))
n.sum = L.Eltwise(n.a_relu, n.c)
n.flat = L.Flatten(n.sum)
n.flat_relu = L.ReLU(n.flat, in_place=True, negative_slope=0.3)
n.out = L.InnerProduct(n.flat_relu, **filled(num_output=4))
caffe.set_random_seed(4)
random = np.random.RandomState(0)

idle = caffe.Net(write("net.prototxt", n.to_proto()), caffe.TEST)
idle.forward(data=random.randn(2, 2, 6, 6))
show("without force_backward", idle.backward(out=np.ones((2, 4)))["data"])

net = caffe.Net(write("net.prototxt", f"force_backward: true\n{n.to_proto()}"), caffe.TEST)
source = net.blobs["data"]
picture = source.data[0]
source.data[...] = random.randn(2, 2, 6, 6)
for _ in range(3):  # Make the picture excite a layer.
    print(list(net.forward(end="b_squash")))
    net.blobs["b"].diff[:] = net.blobs["b"].data
    net.blobs["a_a_relu_0_split_1"].diff[...] = 0
    net.backward(start="b_squash")
    picture += source.diff[0] / np.abs(source.diff[0]).mean() * 0.1
    show("dream", source.data)

net.forward()
for unit in range(2):  # Two backward passes for one forward pass.
    net.blobs["out"].diff[...] = np.eye(4)[unit]
    show("saliency", net.backward()["data"])
show_net("summed", net)
net.clear_param_diffs()

net.blobs["c"].data[:, 1] = 0
show("ablated", net.forward(start="sum", blobs=["sum"])["out"])
for name, diff in sorted(net.backward(end="sum", diffs=["flat"]).items()):
    show(name, diff)
show_net("partial", net)

passes = net.forward_backward_all(data=random.randn(3, 2, 6, 6), out=random.randn(3, 4))
show("all outputs", passes[0]["out"])
show("all diffs", passes[1]["data"])

net.before_forward(lambda number: print("before", number))
net.after_backward(lambda number: print("after", number))
net.forward(start="b", end="c")
net.backward(start="c", end="b")

n = caffe.NetSpec()
fillers = [{"type": "constant", "value": 2}, {"type": "gaussian"}]
n.given, n.noise = L.DummyData(shape={"dim": [2, 3]}, data_filler=fillers, ntop=2)
n.product = L.Eltwise(n.given, n.noise, operation=0)
net = caffe.Net(write("net.prototxt", n.to_proto()), caffe.TRAIN)
show("constant", net.forward()["product"])
net.blobs["given"].data[0] = 5
caffe.set_random_seed(9)
show("written over", net.forward()["product"])
net.blobs["given"].reshape(4)
show("shrunk", net.blobs["given"].data)
net.blobs["given"].reshape(3, 3)
show("grown", net.blobs["given"].data)
