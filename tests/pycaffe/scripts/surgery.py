"""Turn a classifier into a fully convolutional net; then edit, share and prune weights."""

import caffe
import numpy as np
from caffe import layers as L
from caffe.proto import caffe_pb2
from common import filled, show, show_params, write


def spec(side, convolutional, width=4):
    n = caffe.NetSpec()
    n.data = L.Input(shape={"dim": [1, 3, side, side]})
    n.conv = L.Convolution(n.data, **filled(num_output=width, kernel_size=3, stride=2))
    n.relu = L.ReLU(n.conv, in_place=True)
    if convolutional:
        n["fc-conv"] = top = L.Convolution(n.relu, num_output=5, kernel_size=4)
    else:
        n.fc = top = L.InnerProduct(n.relu, **filled(num_output=5))
    n.prob = L.Softmax(top)
    return write("net.prototxt", n.to_proto())


caffe.set_random_seed(2)
net = caffe.Net(spec(9, False), caffe.TEST)
net.save("dense.caffemodel")
dense = (net.params["fc"][0].data, net.params["fc"][1].data)
full = caffe.Net(spec(17, True), caffe.TEST, weights="dense.caffemodel")
kernels = (full.params["fc-conv"][0].data, full.params["fc-conv"][1].data)
kernels[0].flat = dense[0].flat
kernels[1][...] = dense[1]
full.save("full.caffemodel")

image = np.random.RandomState(0).randn(1, 3, 17, 17)
show("map", full.forward(data=image)["prob"])
show("corner", net.forward(data=image[:, :, :9, :9])["prob"])
kernels[1][2] += 1
show("with a held bias changed", full.forward()["prob"])
show("loaded", caffe.Net("net.prototxt", "full.caffemodel", caffe.TEST).forward(data=image)["prob"])

full.save_hdf5("full.h5")
twin = caffe.Net("net.prototxt", caffe.TEST)
held = twin.params["conv"][0].data
twin.load_hdf5("full.h5")
show("held over a load", held)
twin.share_with(net)
net.params["conv"][0].data[1] *= -1
show("shared", twin.forward(data=image)["prob"])
show_params("shared", twin)

for blob in full.params["conv"]:
    kept = blob.data[:2].copy()
    blob.reshape(*kept.shape)
    blob.data[...] = kept
kept = full.params["fc-conv"][0].data[:, :2].copy()
full.params["fc-conv"][0].reshape(*kept.shape)
full.params["fc-conv"][0].data[...] = kept
full.save("pruned.caffemodel")
pruned = caffe.Net(spec(17, True, width=2), "pruned.caffemodel", caffe.TEST)
show("pruned", pruned.forward(data=image)["prob"])

model = caffe_pb2.NetParameter()
with open("pruned.caffemodel", "rb") as file:
    model.ParseFromString(file.read())
print([(layer.name, [list(blob.shape.dim) for blob in layer.blobs]) for layer in model.layer])
